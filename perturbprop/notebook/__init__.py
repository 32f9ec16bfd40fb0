"""Inspecting heads in a notebook."""
