"""Digests of plain values and of files."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path


def digest(value: object) -> str:
    """Returns twenty hex digits that stand for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def file_digest(path: str | Path) -> str | None:
    """Returns the digest of a file's content, or None if this is not a readable file with a suffix."""
    _, suffix = os.path.splitext(path)
    if suffix and os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return None
