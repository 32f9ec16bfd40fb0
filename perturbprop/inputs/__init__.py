"""Reads texts, perturbs them, and aligns each clean text with its perturbed form. It never runs a model."""
