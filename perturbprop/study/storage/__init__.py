"""A study's folder on disk: its manifest, its units' files and their checksums."""
