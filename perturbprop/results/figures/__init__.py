"""Plotly figures drawn from summary tables. They are returned, never shown."""
