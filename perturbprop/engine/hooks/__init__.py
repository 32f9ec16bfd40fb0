"""The hooks engine, which runs the TransformerLens bridge itself and so serves every architecture."""
