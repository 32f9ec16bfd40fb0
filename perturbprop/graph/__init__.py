"""Sites, nodes and edges as plain values. Nothing here needs a model."""
