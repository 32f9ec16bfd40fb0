"""Progress bars with time left, in terminals and notebooks."""

import sys

from tqdm import tqdm


def progress_bar(total: int, description: str, show: bool, unit: str | None = "pair") -> tqdm:
    """A bar that stays hidden for a second. One without a unit shows at once, without counts.

    In a notebook it is plain text that clears itself, since a saved widget reopens as an error.
    """
    counts = f"{{n_fmt}}/{{total_fmt}} {unit}s, " if unit else ""
    layout = f"{{l_bar}}{{bar}}| {counts}{{elapsed}} gone, {{remaining}} left"
    place = {"file": sys.stdout, "leave": False, "ncols": 90} if "ipykernel" in type(sys.stdout).__module__ else {}
    return tqdm(
        total=total, desc=description, bar_format=layout, disable=not show, delay=bool(unit), smoothing=0.05, **place
    )
