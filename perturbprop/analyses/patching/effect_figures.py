"""What a figure shows where a recovery is missing: the effect in the metric's own units, and the reason."""

from collections.abc import Mapping

import pandas as pd

from perturbprop.metrics.table import METRICS
from perturbprop.results.conditions import CONDITION
from perturbprop.results.figures.labels import plain

type Panels = Mapping[str, pd.DataFrame]  # the rows that `to_draw` made, under each panel's title


def effect_title(metric: str, formula: str) -> str:
    """Returns an axis title with the effect's unit, and which way it is counted."""
    title = METRICS[metric].title if metric in METRICS else ""
    _, _, unit = title.removesuffix(")").partition(" (")
    if unit in ("", "0 to 1"):
        unit = "metric's units"
    return f"Effect ({unit})<br>{formula}"


def to_draw(summary: pd.DataFrame, value: str, title: str) -> pd.DataFrame:
    """Returns the summary with what each cell shows: its `drawn` value, that one's interval, and its `scale`'s title.

    Args:
        summary: The rows of one or more sweeps.
        value: The column that is asked for. A sweep in which no cell has it shows its effect, and is `undivided`.
        title: That column's title.
    """
    sweep_of_row = [summary[key] for key in (*CONDITION, "seed", "metric") if key in summary]
    undivided = ~summary[value].notna().groupby(sweep_of_row, dropna=False).transform("any")
    rows = summary.assign(drawn=summary[value], scale=title, undivided=undivided)
    if f"{value}_low" in rows:
        rows = rows.assign(ci_low=rows[f"{value}_low"], ci_high=rows[f"{value}_high"])

    effects = rows if value == "effect" else rows[undivided]
    if not effects.empty:
        rows.loc[effects.index, "scale"] = list(
            map(effect_title, effects["metric"], effects["effect_formula"], strict=True)
        )
        values = effects[["effect", "effect_low", "effect_high"]].to_numpy()
        rows.loc[effects.index, ["drawn", "ci_low", "ci_high"]] = values
    return rows


def reason_of(rows: pd.DataFrame) -> str:
    """Returns why a sweep has no recovery. A cell without pairs, such as an absent head, has a reason of its own."""
    return rows["reason"].iloc[rows["n"].argmax()]


def starred(panels: Panels) -> dict[str, pd.DataFrame]:
    """Returns the panels, with a star after the titles of those that show an effect, if others do not."""
    if all(rows["undivided"].any() for rows in panels.values()):
        return dict(panels)
    return {f"{title} *" if rows["undivided"].any() else title: rows for title, rows in panels.items()}


def notes(panels: Panels, ratio: str = "recovery") -> list[str]:
    """Returns sentences that say which of the panels show an effect in place of the ratio, and why."""
    undivided = [rows for rows in panels.values() if rows["undivided"].any()]
    opening = "The effect is drawn" if len(undivided) == len(panels) else "Panels marked * draw the effect"
    reasons = dict.fromkeys(plain(reason_of(rows)) for rows in undivided)
    return [f"{opening}, as there is no {ratio}: {reason}." for reason in reasons]
