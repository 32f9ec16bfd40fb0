"""Progress bars with time left, in terminals and notebooks."""

from tqdm.auto import tqdm


def progress_bar(total: int, description: str, show: bool, unit: str | None = "pair") -> tqdm:
    """A bar that stays hidden during calls that take under a second. Without a unit it shows no counts."""
    counts = f"{{n_fmt}}/{{total_fmt}} {unit}s, " if unit else ""
    layout = f"{{l_bar}}{{bar}}| {counts}{{elapsed}} gone, {{remaining}} left"
    return tqdm(total=total, desc=description, bar_format=layout, disable=not show, delay=1, smoothing=0.05)
