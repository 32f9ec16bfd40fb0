"""Limits how much input is read. Each limit is well above real use, and is checked before the memory is spent."""

from perturbprop.errors import InputError

MAX_FILE_BYTES = 256_000_000
MAX_UNPACKED_BYTES = 512_000_000
MAX_ROWS = 2_000_000
MAX_CELLS = 20_000_000
MAX_PASSAGE_CHARACTERS = 1_000_000


def check_size(origin: str, size: int, limit: int, counted: str) -> None:
    """Refuses a source that is past a limit. `counted` says what the size counts, such as "rows"."""
    if size > limit:
        raise InputError(f"{origin} is over the limit of {limit:,} {counted}: give a smaller part of it.")
