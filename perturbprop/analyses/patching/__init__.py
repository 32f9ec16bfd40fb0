"""Activation patching: its metrics, one pair's trial, sweeps over components, and the causal test."""
