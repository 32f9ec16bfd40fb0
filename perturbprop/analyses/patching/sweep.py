"""What every sweep shares: the cells, checked settings, one trial per pair, and the rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch

from perturbprop.analyses.behavior import NOTHING_COMPARED
from perturbprop.analyses.patching.metrics import AnyMetric, Metric, as_list, resolve_metrics
from perturbprop.analyses.patching.trial import SITES, Cell, Intervention, Trial, Values, ends_aligned
from perturbprop.analyses.rows import Block, Rows, block
from perturbprop.engine.base import Engine
from perturbprop.engine.model import PRECISIONS, Model
from perturbprop.errors import InputError, check_choice, check_count, check_index
from perturbprop.inputs.pairs import Pairs
from perturbprop.progress import progress_bar
from perturbprop.results.patching import DIRECTIONS

# The engines' error in a metric, in nats or logits, by the model's dtype. A smaller gap is not divided by.
_NOISE = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_FLOAT32_NOISE = 1e-3
NO_COMPONENT = "this layer has no such component"


def select_cells(n_layers: int, n_heads: int, component: Any, layers: Any, heads: Any) -> list[Cell]:
    """`heads` holds head numbers, taken in every chosen layer, or (layer, head) pairs."""
    components = as_list(component)
    for one in components:
        check_choice("component", one, SITES)
    if heads is not None and "head" not in components:
        raise InputError("heads= selects among heads: use it with component='head'.")
    layers = list(range(n_layers)) if layers is None else as_list(layers)
    chosen: set[tuple[int, ...]] = set()
    for head in range(n_heads) if heads is None else as_list(heads):
        chosen |= {tuple(head)} if isinstance(head, list | tuple) else {(layer, head) for layer in layers}
    for layer in [*layers, *(layer for layer, _ in chosen)]:
        check_index("layer", layer, n_layers)
    for _, head in chosen:
        check_index("head", head, n_heads)
    cells = []
    for one in dict.fromkeys(components):
        if one == "head":
            cells += [Cell(one, layer, head) for layer, head in sorted(chosen) if layer in layers]
        else:
            cells += [Cell(one, layer) for layer in sorted(set(layers))]
    if not cells:
        raise InputError("The selection is empty: give at least one component, layer and head.")
    return cells


class Sweep:
    """Checked settings, and the trial of each pair in turn."""

    def __init__(
        self,
        model: Model,
        pairs: Pairs,
        metric: Any,
        cells: Sequence[Cell],
        direction: str,
        positions: Any,
        ablation: str | None,
        mean_over: Pairs | None,
        generate: int,
        precision: str | None,
    ) -> None:
        check_choice("direction", direction, DIRECTIONS)
        check_choice("precision", precision or model.precision, PRECISIONS)
        check_count("generate", generate)
        if ablation is not None:
            check_choice("ablation", ablation, ("zero", "mean"))
        if isinstance(positions, str):
            check_choice("positions", positions, ("all", "edited", "untouched"))
        else:
            positions, longest = as_list(positions), max(len(pair.clean_tokens) for pair in pairs)
            if not positions or not all(isinstance(p, Integral) and -longest <= int(p) < longest for p in positions):
                raise InputError(f"positions={positions!r} must be clean positions from {-longest} to {longest - 1}.")
        self.model, self.pairs, self.direction = model, pairs, direction
        self.mean_over = pairs if mean_over is None else mean_over
        model.check(self.mean_over)
        self.metrics = resolve_metrics(metric, pairs)
        for one in self.metrics:
            if isinstance(one, Metric) and not any(len(one.positions(pair, 0)) for pair in pairs):
                works = "'kl'" if any(len(pair.compared) for pair in pairs) else "LogitDiff"
                raise InputError(f"The metric {one.name!r} has no position to read in these pairs: use {works}.")
        known = model.bridge.hook_dict
        names = list(dict.fromkeys(cell.name for cell in cells if cell.name in known))
        if not names:
            raise InputError(f"{model.name} has no {cells[0].component} in these layers: choose another component.")
        into = int(direction == "clean_to_perturbed")
        self.plan = Intervention(names, into, positions, ablation, precision or model.precision, generate)
        self.precisions: set[str] = set()

    def trials(self, engine: Engine, description: str, progress: bool) -> Iterator[Trial]:
        if self.plan.ablation == "mean" and not self.plan.means:
            self.plan = replace(self.plan, means=self._means(engine))
        with progress_bar(len(self.pairs), description, progress) as bar:
            for pair in self.pairs:
                # Making the last positions patchable must not change the metrics that do not read them.
                groups: dict[bool, list[AnyMetric]] = {}
                for metric in self.metrics:
                    groups.setdefault(metric.reads_end and not ends_aligned(pair), []).append(metric)
                for metrics in groups.values():
                    trial = Trial(engine, pair, metrics, self.plan)
                    yield trial
                    self.precisions.add(trial.precision)
                bar.update()

    def _means(self, engine: Engine) -> dict[str, torch.Tensor]:
        sums: dict[str, Any] = dict.fromkeys(self.plan.names, 0)
        later = 0
        for pair in self.mean_over:
            run = engine.run([pair.tokens[self.plan.into]], self.plan.names)[0]
            later += len(run.tokens) - 1
            for name, value in run.activations.items():
                sums[name] += torch.stack([value[0].float(), value[1:].float().sum(0)])
        return {name: torch.stack([first / len(self.mean_over), rest / later]) for name, (first, rest) in sums.items()}

    def rows(self, trial: Trial, patched: Values, absent: Sequence[bool] = (False,), **labels: Any) -> Block:
        """One row per metric and per entry of `labels`. `absent` marks the components that the model lacks."""
        lacking = np.array(absent, dtype=bool)[:, None]
        clean, perturbed = trial.baseline(0), trial.baseline(1)
        scale = np.where([metric.relative for metric in trial.metrics], np.fmax(abs(clean), abs(perturbed)), 1)
        return block(
            sample=trial.pair.sample,
            **{name: np.asarray(values)[:, None] for name, values in labels.items()},
            metric=[metric.name for metric in trial.metrics],
            clean=clean,
            perturbed=perturbed,
            patched=np.where(lacking, np.nan, patched),
            direction=self.direction,
            noise=_NOISE.get(trial.engine.dtype, _FLOAT32_NOISE) * scale,
            reason=np.select([lacking, np.isnan(clean)], [NO_COMPONENT, NOTHING_COMPARED], ""),
        )

    def frame(self, blocks: Iterable[Block]) -> pd.DataFrame:
        return Rows(blocks).to_frame(model=self.model.name, **self.pairs.condition)

    def describe(self, engine: Engine) -> dict[str, Any]:
        return {
            **self.model.describe(engine),
            "precision": min(self.precisions, key=lambda precision: precision == engine.precision),
            "protocol": self.pairs.protocol,
            "direction": self.direction,
            "ablation": self.plan.ablation,
            "positions": self.plan.positions,
            "excluded": len(self.pairs.excluded),
        }
