"""Perturbations: the kinds of edit, and `perturb`, which applies one to texts or to a task's questions."""
