"""Pairs: a clean and a perturbed token sequence, and the alignment that says which of their positions correspond."""
