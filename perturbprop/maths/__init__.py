"""Model-free mathematics: tensors and arrays in, tensors and arrays out."""
