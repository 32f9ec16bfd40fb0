"""A clean and a perturbed text with their alignment, and the pairs of one condition."""
