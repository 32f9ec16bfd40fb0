"""Word recovery: by layer, how far a model has rebuilt an edited word."""
