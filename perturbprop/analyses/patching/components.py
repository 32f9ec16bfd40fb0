"""`patch`: one component at a time, exact, estimated or screened."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from perturbprop.analyses.patching.methods import check_method
from perturbprop.analyses.patching.metrics import METRICS
from perturbprop.analyses.patching.screening import merge_verified, screen
from perturbprop.analyses.patching.sweep import Sweep, select_cells
from perturbprop.analyses.patching.trial import Cell, Trial
from perturbprop.analyses.rows import Block
from perturbprop.engine.base import Engine
from perturbprop.engine.model import as_model
from perturbprop.errors import InputError, check_count
from perturbprop.inputs.pairs import Pairs
from perturbprop.results.patching import Patching


def patch(
    model: Any,
    pairs: Pairs,
    metric: Any = "kl",
    *,
    component: str | Sequence[str] = "head",
    method: str = "exact",
    layers: int | Sequence[int] | None = None,
    heads: int | Sequence[int] | Sequence[tuple[int, int]] | None = None,
    positions: str | int | Sequence[int] = "all",
    by_position: bool = False,
    direction: str = "clean_to_perturbed",
    ablation: str | None = None,
    mean_over: Pairs | None = None,
    top: int = 20,
    generate: int = 32,
    precision: str | None = None,
    progress: bool = True,
) -> Patching:
    """Patch each component in turn, through the alignment, and score the result. See docs/api.md."""
    model = as_model(model)
    model.check(pairs)
    check_count("top", top)
    cells = select_cells(model.n_layers, model.n_heads, component, layers, heads)
    sweep = Sweep(model, pairs, metric, cells, direction, positions, ablation, mean_over, generate, precision)
    check_method(method, [name for name, named in METRICS.items() if named in sweep.metrics], direction)

    def cells_of(trial: Trial, chosen: Callable[[Cell], bool] = lambda _: True) -> list[Cell]:
        places = trial.places if by_position else [None]
        return [one for cell in cells for place in places if chosen(one := cell._replace(position=place))]

    def table(engine: Engine, exact: bool, chosen: Callable[[Cell], bool] = lambda _: True) -> pd.DataFrame:
        def rows(trial: Trial) -> Block:
            own = cells_of(trial, chosen)
            values = trial.exact([[cell] for cell in own]) if exact else trial.estimate(own)
            labels = np.array(own, dtype=object).reshape(-1, 4).T
            absent = [cell.name not in sweep.plan.names for cell in own]
            return sweep.rows(trial, values, absent, **dict(zip(Cell._fields, labels, strict=True)), exact=[exact])

        frame = sweep.frame(map(rows, sweep.trials(engine, "patch" if exact else "attribution", progress)))
        return frame.astype({"layer": "int64", "head": _integer_type(cells), "position": "Int64"})

    with model.session() as engine:
        if method == "exact":
            engine.expect_heavy_use()
        frame = table(engine, exact=method == "exact")
        if frame.empty:
            raise InputError(f"No pair has an aligned position among positions={positions!r}: see pair.alignment.")
        if method == "screened":
            roles = screen(frame, top, direction)
            frame = merge_verified(frame, table(engine, True, roles.__contains__), roles)
    return Patching(frame, {**sweep.describe(engine), "method": method})


def _integer_type(cells: Sequence[Cell]) -> str:
    return "int64" if all(cell.head is not None for cell in cells) else "Int64"
