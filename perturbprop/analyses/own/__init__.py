"""A user's own analysis: a function from a model and some pairs to a data frame, which a study runs like any other."""
