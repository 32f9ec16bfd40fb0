"""Shows progress bars with the time left, in terminals and notebooks."""

import sys

from tqdm import tqdm


def progress_bar(total: int, description: str, show: bool, unit: str | None = "pair") -> tqdm:
    """Returns a progress bar, to be used as a context manager.

    Args:
        total: How many steps the work has.
        description: The text in front of the bar.
        show: Whether to draw the bar at all.
        unit: The noun for one step, as in "3/8 pairs". A bar with one stays hidden for a second, so that quick work
            prints nothing. A bar with None shows at once, without counts.
    """
    if unit:
        counts = f"{{n_fmt}}/{{total_fmt}} {unit}s, "
        delay_seconds = 1
    else:
        counts = ""
        delay_seconds = 0

    # In a notebook the bar is plain text that clears itself, since a saved widget reopens as an error.
    in_notebook = "ipykernel" in type(sys.stdout).__module__
    notebook_options = {"file": sys.stdout, "leave": False, "ncols": 90} if in_notebook else {}
    return tqdm(
        total=total,
        desc=description,
        bar_format=f"{{l_bar}}{{bar}}| {counts}{{elapsed}} gone, {{remaining}} left",
        disable=not show,
        delay=delay_seconds,
        smoothing=0.05,
        **notebook_options,
    )
