"""Computes a plan's pending shards, in this process or on Dask workers."""
