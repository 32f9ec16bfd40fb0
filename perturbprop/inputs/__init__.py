"""Texts, perturbations, pairs and their alignment. Needs a tokenizer, never a model."""
