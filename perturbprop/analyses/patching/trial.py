"""One pair, ready to be patched any number of times: exactly, or by a gradient estimate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.analyses.behavior import generation_divergence
from perturbprop.analyses.patching.metrics import AnyMetric, GenerationDivergence, Metric, Subject
from perturbprop.engine.activations import Patch, Run, Scoring, Variant, hook_name
from perturbprop.engine.base import Engine
from perturbprop.engine.memory import in_batches
from perturbprop.engine.readout import Prediction
from perturbprop.errors import InputError
from perturbprop.inputs.pair import Pair

SITES = {"head": "z", "attention": "attn_out", "mlp": "mlp_out", "residual": "resid_post"}
Values = Float[np.ndarray, "trial metric"]


class Cell(NamedTuple):
    """A thing to patch. `position`, a clean position, narrows it from every selected position to one."""

    component: str
    layer: int
    head: int | None = None
    position: int | None = None

    @property
    def name(self) -> str:
        return hook_name(SITES[self.component], self.layer)


@dataclass(frozen=True)
class Intervention:
    """What every pair of one sweep has in common."""

    names: Sequence[str]  # the activations that get patched
    into: int  # the side that is run with patches: 1 for perturbed, 0 for clean
    positions: str | Sequence[int]
    ablation: str | None
    precision: str
    generate: int
    # For mean ablation: by name, the mean at position 0, whose scale is its own, and at all later positions.
    means: dict[str, Float[Tensor, "2 *width"]] = field(default_factory=dict)


def ends_aligned(pair: Pair) -> bool:
    return pair.alignment[-1:].tolist() == [[len(pair.clean_tokens) - 1, len(pair.perturbed_tokens) - 1]]


class Trial:
    def __init__(self, engine: Engine, pair: Pair, metrics: Sequence[AnyMetric], plan: Intervention) -> None:
        self.engine, self.pair, self.metrics, self.plan = engine, pair, metrics, plan
        self.precision = engine.precision
        self.reads = {m: m.positions(pair, plan.into) for m in metrics if isinstance(m, Metric)}
        self.scored = [metric for metric, read in self.reads.items() if len(read)]
        self.best = any(metric.name == "divergence" for metric in metrics)
        self.rows = self._selected_rows()
        # Before the first edit both sides hold the same values, and patching one into the other does nothing.
        self.active = self.rows if plan.ablation else self.rows[self.rows.amax(1) >= pair.shared]
        self._runs: dict[int, Run] = {}

    def _selected_rows(self) -> Int[Tensor, "n 2"]:
        """The (clean, perturbed) positions to patch. An ablation's unaligned positions have -1 for the other side."""
        pair, rows, wanted, into = self.pair, self.pair.alignment, self.plan.positions, self.plan.into
        if any(metric.reads_end for metric in self.metrics) and not ends_aligned(pair):
            last = torch.tensor([[len(side) - 1 for side in self.pair.tokens]])
            rows = torch.cat([rows[(rows < last).all(1)], last])
        if self.plan.ablation:  # it needs no value from the other run, and so reaches every position of its own
            whole = torch.full((len(pair.tokens[into]), 2), -1)
            whole[:, into], whole[rows[:, into]] = torch.arange(len(whole)), rows
            rows = whole
        if not isinstance(wanted, str):
            chosen = torch.tensor([self._resolved(position) for position in wanted])
            return rows[torch.isin(rows[:, 0], chosen[chosen >= 0])]
        same = (rows >= 0).all(1) & (pair.clean_tokens[rows[:, 0]] == pair.perturbed_tokens[rows[:, 1]])
        return {"all": rows, "edited": rows[~same], "untouched": rows[same]}[wanted]

    def _resolved(self, position: int) -> int:
        return position + len(self.pair.clean_tokens) if position < 0 else position

    @property
    def places(self) -> list[int]:
        """The clean positions of a sweep by position. One that was asked for from the end keeps that name."""
        found = [position for position in self.rows[:, 0].tolist() if position >= 0]
        if isinstance(self.plan.positions, str):
            return found
        return [position for position in sorted(set(self.plan.positions)) if self._resolved(position) in found]

    def run(self, side: int) -> Run:
        """One side's unpatched run."""
        side = 0 if self.pair.unchanged else side
        if side not in self._runs:
            names = [*self.plan.names, *self.engine.resume_names]
            slope = side == 0 and any(metric.name == "kl" for metric in self.metrics)
            self._runs[side] = self.engine.run([self.pair.tokens[side]], names, best=self.best, slope=slope)[0]
            for metric in self.reads if side == 0 else ():
                metric.check(self.pair, self._runs[0])
        return self._runs[side]

    def _score(self, metric: Metric, run: Run, side: int) -> Tensor:
        return metric.score(run.prediction.at(metric.positions(self.pair, side)), Subject(self.pair, side, self.run(0)))

    def baseline(self, side: int) -> Float[np.ndarray, " metric"]:
        """Each metric on one side's unpatched run; missing where it has no position to read."""
        run, values = self.run(side), []
        for metric in self.metrics:
            if isinstance(metric, GenerationDivergence):
                values.append(self._generation_scores([run])[0] if side else 0.0)
            else:
                values.append(float(self._score(metric, run, side)) if len(self.reads[metric]) else math.nan)
        return np.array(values)

    @cached_property
    def _continuation(self) -> list[int]:
        return self.engine.generate([self.run(0)], self.plan.generate)[0]

    def _generation_scores(self, runs: Sequence[Run]) -> list[float]:
        # Both sides get the steps that the longer has room for.
        steps = min(self.plan.generate, self.engine.context + 1 - max(map(len, self.pair.tokens)))
        texts = self.engine.generate(runs, steps)
        return [
            generation_divergence(self.pair.vocabulary, self._continuation, text, self.engine.stop_tokens)
            for text in texts
        ]

    def variant(self, cells: Sequence[Cell]) -> Variant:
        """The patches that set these cells together. Those that can change nothing are left out."""
        patches, plan = [], self.plan
        for cell in cells:
            rows = self.active
            if cell.position is not None:
                rows = rows[rows[:, 0] == self._resolved(cell.position)]
            if not len(rows) or cell.name not in plan.names:
                continue
            if plan.ablation == "mean":
                source, at = plan.means[cell.name], rows[:, plan.into].clamp_max(1)
            elif plan.ablation == "zero":
                source, at = self.run(plan.into).activations[cell.name], rows[:, plan.into]
            else:
                source, at = self.run(1 - plan.into).activations[cell.name], rows[:, 1 - plan.into]
            values = source[at] if cell.head is None else source[at, cell.head]
            values = torch.zeros_like(values) if plan.ablation == "zero" else values
            patches.append(Patch(SITES[cell.component], cell.layer, cell.head, rows[:, plan.into], values))
        return patches

    def exact(self, trials: Sequence[Sequence[Cell]]) -> Values:
        """Each metric with each set of cells patched, by running the model."""
        values = np.tile(self.baseline(self.plan.into), (len(trials), 1))
        starts = {}
        for index, cells in enumerate(trials):
            if variant := self.variant(cells):
                starts[index] = (min(int(patch.positions[0]) for patch in variant), min(p.layer for p in variant))
        # Neighbours in this order share their first position and layer, below which a batch does no work.
        order = sorted(starts, key=starts.__getitem__)
        if not order:
            return values
        base = self.run(self.plan.into)
        if self.scored:
            scoring, variants = self._scoring(), [partial(self.variant, trials[i]) for i in order]
            engine = self._engine_for(trials, base, scoring.start(variants[0]()), scoring)
            columns = [self.metrics.index(metric) for metric in self.scored]
            values[np.ix_(order, columns)] = engine.patched(base, variants, scoring).numpy()
        for column, metric in enumerate(self.metrics):
            if isinstance(metric, GenerationDivergence):
                values[order, column] = self._generated([trials[i] for i in order], base)
        return values

    def _scoring(self) -> Scoring:
        reads = [self.reads[metric].contiguous() for metric in self.scored]
        read, subject = torch.cat(reads).unique(), Subject(self.pair, self.plan.into, self.run(0))

        def score(prediction: Prediction) -> Float[Tensor, "variant metric"]:
            parts = (
                prediction if len(own) == len(read) else prediction.at(torch.searchsorted(read, own)) for own in reads
            )
            scores = [metric.score(part, subject) for metric, part in zip(self.scored, parts, strict=True)]
            return torch.stack([one.cpu().double() for one in scores], -1)

        return Scoring(read, self.best, len(reads), score)

    def _engine_for(self, trials: Sequence[Sequence[Cell]], base: Run, start: int, scoring: Scoring) -> Engine:
        """bfloat16 differences serve many single heads, whose effects are small, scored over many positions."""
        positions = len(scoring.later(start))
        forced = self.plan.precision == "bfloat16"
        small = all(len(cells) == 1 and cells[0].component == "head" for cells in trials)
        suits = forced or (self.plan.precision == "auto" and small and len(trials) >= 16 and positions >= 24)
        if not suits or not all(metric.averaged for metric in self.reads):
            return self.engine
        engine = self.engine.near(base, start, forced, scoring)
        self.precision = engine.precision
        return engine

    def _generated(self, trials: Sequence[Sequence[Cell]], base: Run) -> list[float]:
        engine, names = self.engine, self.engine.generate_names

        def score(batch: Sequence[Sequence[Cell]]) -> list[float]:
            variants = [self.variant(cells) for cells in batch]
            return self._generation_scores(engine.run([base.tokens] * len(batch), names, variants))

        size = engine.fitting(2 * engine.kept_floats(len(base.tokens) + self.plan.generate, names))
        return [value for values in in_batches(trials, min(size, 48), score) for value in values]

    def estimate(self, cells: Sequence[Cell]) -> Values:
        """Each metric with each cell patched, to first order, from one backward pass per metric."""
        into, scored = self.plan.into, self.scored

        def losses(run: Run) -> list[Tensor]:
            found = [self._score(metric, run, into) for metric in scored]
            for metric, loss in zip(scored, found, strict=True):
                if not loss.requires_grad:
                    raise InputError(f"The metric {metric.name!r} has no gradient: use method='exact'.")
            return found

        self.run(0)  # the reference, before gradients are switched on
        run, gradients = self.engine.gradients(self.pair.tokens[into], self.plan.names, losses)
        self._runs.setdefault(into, run)
        values = np.tile(self.baseline(into), (len(cells), 1))
        for row, cell in enumerate(cells):
            for patch in self.variant([cell]):
                where = patch.positions if cell.head is None else (patch.positions, cell.head)
                step = patch.values.float() - run.activations[cell.name][where].float()
                for metric, gradient in zip(scored, gradients, strict=True):
                    values[row, self.metrics.index(metric)] += float((step * gradient[cell.name][where]).sum())
        return values
