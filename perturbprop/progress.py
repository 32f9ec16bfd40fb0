"""Progress bars with time left, in terminals and notebooks."""

from tqdm.auto import tqdm


def progress_bar(total: int, description: str, show: bool, unit: str | None = "pair") -> tqdm:
    """A bar that stays hidden for a second. One without a unit shows at once, without counts."""
    counts = f"{{n_fmt}}/{{total_fmt}} {unit}s, " if unit else ""
    layout = f"{{l_bar}}{{bar}}| {counts}{{elapsed}} gone, {{remaining}} left"
    return tqdm(total=total, desc=description, bar_format=layout, disable=not show, delay=bool(unit), smoothing=0.05)
