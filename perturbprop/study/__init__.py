"""Studies: settings, the plan of units, the work, the store, and where it runs."""
