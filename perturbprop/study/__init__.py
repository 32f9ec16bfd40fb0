"""Studies: settings are planned into units, workers compute them, and a folder stores them. Start at `api.py`."""
