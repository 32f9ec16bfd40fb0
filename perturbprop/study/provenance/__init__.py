"""Tells whether a model, or a user's function, is still the one that gave a folder's results."""
