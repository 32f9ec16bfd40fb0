"""Activation patching: gives a node or an edge the value that it has in the other run, and scores the result.

A *target* is what is patched at once: usually one node. A *place* is where it is patched: at all positions, or at one
position or mark. A *cell* is one target at one place. docs/architecture.md follows a call through these files.
"""
