"""Edges of the residual stream: patching them, scoring all of them, and testing a set of them."""
