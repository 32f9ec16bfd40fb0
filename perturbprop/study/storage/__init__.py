"""A study's folder on disk: its manifest, its shards' files and their checksums.

The files call a shard a `unit`, and its analysis its `kind`. docs/study-format.md describes them.
"""
