"""Circuits: a score for every edge of the model, and how much of its behavior the best edges keep on their own."""
