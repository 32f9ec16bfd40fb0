"""The fused engine: one layer loop over the weights of four families."""
