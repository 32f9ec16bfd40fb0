"""Runs a study's work items on Dask workers."""
