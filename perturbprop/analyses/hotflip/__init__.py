"""HotFlip: searches for the replacements that raise the model's loss most, with a control at the same places."""
