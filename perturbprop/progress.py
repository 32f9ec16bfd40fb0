"""Progress bars with time left, in terminals and notebooks."""

from tqdm.auto import tqdm


def progress_bar(total: int, description: str, show: bool, unit: str = "pair") -> tqdm:
    """A bar that stays hidden during calls that take under a second."""
    return tqdm(total=total, desc=description, unit=unit, disable=not show, delay=1, smoothing=0.05)
