"""The hooks engine: the TransformerLens bridge itself, for every architecture."""
