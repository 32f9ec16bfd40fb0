"""Behavior, geometry, heads, patching and HotFlip, each written once against the engine interface."""
