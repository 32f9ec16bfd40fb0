"""Speeds up many runs that are close to one known run, by computing their differences from it in low precision.

`differences` runs the layers, `readout` passes over the vocabulary, and `sweep` corrects the scores of a patching sweep
for the rounding.
"""
