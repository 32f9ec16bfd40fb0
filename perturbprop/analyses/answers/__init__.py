"""Answers: which of a task's questions a model gets right, clean and perturbed."""
