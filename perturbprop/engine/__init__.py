"""The model, its activation cache, and two ways to run it: hooks and fused."""
