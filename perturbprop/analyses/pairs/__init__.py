"""The record of a study's pairs, and of the passages that gave none."""
