"""What a figure shows where a recovery is missing: the effect in the metric's own units, and the reason."""

from collections.abc import Iterable, Mapping

import pandas as pd

from perturbprop.results.figures import style

_SWEEP = ["model", "perturbation", "rate", "edits", "seed", "metric"]


def effect_title(metric: str, direction: str) -> str:
    """For an axis: the effect's unit, and which way it is counted."""
    unit = style.TITLES.get(metric, "").partition(" (")[2].removesuffix(")")
    unit = "metric's units" if unit in ("", "0 to 1") else unit
    return f"Effect ({unit})<br>{'perturbed − patched' if direction == 'clean_to_perturbed' else 'patched − clean'}"


def to_draw(summary: pd.DataFrame, value: str, title: str, direction: str) -> pd.DataFrame:
    """The summary with what each cell shows: its `drawn` value, the interval of that, and the title of its `scale`.

    Args:
        summary: The rows of one or more sweeps.
        value: The column that is asked for. A sweep in which no cell has it shows its effect, and is `undivided`.
        title: That column's title.
        direction: Of the patches.
    """
    sweeps = [summary[key] for key in _SWEEP if key in summary]
    undivided = ~summary[value].notna().groupby(sweeps, dropna=False).transform("any")
    rows = summary.assign(drawn=summary[value], scale=title, undivided=undivided)
    if f"{value}_low" in rows:
        rows = rows.assign(ci_low=rows[f"{value}_low"], ci_high=rows[f"{value}_high"])
    own = rows[undivided | (value == "effect")]
    rows.loc[own.index, "scale"] = own["metric"].map(lambda metric: effect_title(metric, direction))
    rows.loc[own.index, ["drawn", "ci_low", "ci_high"]] = own[["effect", "effect_low", "effect_high"]].to_numpy()
    return rows


def reason_of(rows: pd.DataFrame) -> str:
    """Why a sweep has no recovery. A cell without pairs, such as an absent head, has a reason that is only its own."""
    return rows["reason"].iloc[rows["n"].argmax()]


def notes(panels: Mapping[str, pd.DataFrame], ratio: str = "recovery") -> list[str]:
    """Sentences that say which of the panels, made by `to_draw`, show an effect, and why."""
    undivided = [rows for rows in panels.values() if rows["undivided"].any()]
    where = "The effect is drawn" if len(undivided) == len(panels) else "Panels marked * draw the effect"
    return [f"{where}, as there is no {ratio}: {reason}." for reason in _distinct(map(reason_of, undivided))]


def starred(panels: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """The panels, with a star after the names of those that show an effect, if others do not."""
    if all(rows["undivided"].any() for rows in panels.values()):
        return dict(panels)
    return {f"{name} *" if rows["undivided"].any() else name: rows for name, rows in panels.items()}


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(style.plain, texts)))
