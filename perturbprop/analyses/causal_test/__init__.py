"""The causal test: whether the heads that score highest matter more than others from the same layers."""
