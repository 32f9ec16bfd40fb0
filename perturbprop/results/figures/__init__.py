"""What figures are made of: their style, labels and panels, and the curves and heatmaps that several results draw."""
