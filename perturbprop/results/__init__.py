"""What all results share: their base classes, summaries with intervals, displays, figures and files."""
