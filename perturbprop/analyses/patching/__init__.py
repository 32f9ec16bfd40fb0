"""Activation patching, of nodes and of edges: sweeps, paths, circuits and their faithfulness, and the causal test."""
