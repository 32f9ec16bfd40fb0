"""How the findings write a number with its interval, and name a condition."""

from typing import Any

import pandas as pd

from perturbprop.results.figures.style import name_of


def with_interval(row: Any, value: str = "mean", style: str = ".3g") -> str:
    around = "" if pd.isna(row["ci_low"]) else f" (95% interval {row['ci_low']:{style}} to {row['ci_high']:{style}})"
    return f"{row[value]:{style}}{around}"


def condition_name(row: Any) -> str:
    if row["perturbation"] == "custom":
        return "your own pairs"
    return name_of({key: row[key] for key in ("perturbation", "rate")})
