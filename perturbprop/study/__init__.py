"""Studies: many models, conditions and analyses, computed in shards and stored in a folder that can be resumed.

`planning` turns settings into shards, `running` computes them, and `storage` keeps them. `provenance` tells whether a
model or a user's function is still the one that gave the stored numbers.
"""
