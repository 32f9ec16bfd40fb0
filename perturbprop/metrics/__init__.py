"""What a run is scored by. `table.py` has one record for each named metric."""
