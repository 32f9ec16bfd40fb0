"""Editing texts: `perturb`, where its edits may fall, and each kind of edit."""
