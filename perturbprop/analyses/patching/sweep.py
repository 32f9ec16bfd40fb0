"""What every sweep shares: checked settings, the pairs a few at a time, and the rows of the result."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float

from perturbprop.analyses.patching.ablation import ablation_values
from perturbprop.analyses.patching.exact import Values
from perturbprop.analyses.patching.specification import Specification
from perturbprop.analyses.patching.trial import WHOLE_TEXT, Place, Trial, ends_aligned, run_trials
from perturbprop.analyses.rows import Columns, Rows, broadcast
from perturbprop.engine.base import Engine
from perturbprop.engine.model import Model
from perturbprop.errors import InputError, check_choice
from perturbprop.graph.sites import SITES
from perturbprop.inputs.pairs.pair import Pair
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.metrics.given import resolve_metrics
from perturbprop.metrics.record import NOTHING_COMPARED, Term
from perturbprop.progress import progress_bar

# The engines' error in a metric, in nats or logits, by the model's dtype. A smaller gap is not divided by.
_NOISE = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_FLOAT32_NOISE = 1e-3
NO_COMPONENT = "this layer has no such component"
MOST_ROWS = 5_000_000  # making and summarizing a table of this size takes about 5 GB


def check_rows(count: int, what: str = "This sweep") -> None:
    """Refuse a table that would not fit in memory, before anything is run."""
    if count > MOST_ROWS:
        raise InputError(
            f"{what} would have {count:,} rows, one for each pair, cell and metric, and the limit is {MOST_ROWS:,}: "
            "choose fewer layers, heads, neurons, positions or pairs."
        )


class Share(NamedTuple):
    """What one column of one trial adds to one of the user's metrics."""

    metric: int
    weight: float
    trial: Trial
    column: int


class Outcome(NamedTuple):
    """One pair's values of the user's metrics."""

    pair: Pair
    places: list[Place]
    tokens: list[str]  # in a sweep by position, the clean token at each place
    baselines: Float[np.ndarray, "side metric"]
    patched: Values
    present: Bool[np.ndarray, "place metric"]  # a metric that reads the end, or an answer, has places that others lack


@dataclass(frozen=True)
class Work:
    """What is done with the trials, and what it needs of their runs."""

    description: str
    measure: Callable[[Sequence[Trial]], list[Values]]
    names: Sequence[str]  # the activations that it reads
    runs: int  # about how many runs it makes of a pair, at each place
    runs_perturbed: bool = False  # whether it runs the unpatched perturbed side itself
    floats: int = 0  # how many more numbers it holds for each position of a pair
    results: int = 0  # how many values it gives for a pair, if that is more than `runs`


class Sweep:
    """Checked settings, and the outcome of each pair in turn."""

    def __init__(
        self, model: Model, pairs: Pairs, metric: Any, spec: Specification, mean_over: Pairs | None = None
    ) -> None:
        self.model, self.pairs, self.spec = model, pairs, spec
        self.mean_over = pairs if mean_over is None else mean_over
        model.check(pairs)
        model.check(self.mean_over)
        self.metrics = resolve_metrics(metric, pairs)
        spec.check_metrics(self.metrics)
        if isinstance(spec.positions, str):
            if spec.positions not in WHOLE_TEXT:
                named = dict.fromkeys([*WHOLE_TEXT, *(name for pair in pairs for name in pair.regions())])
                check_choice("positions", spec.positions, named)
        elif not all(-(longest := max(len(p.clean_tokens) for p in pairs)) <= one < longest for one in spec.positions):
            raise InputError(f"positions={spec.positions!r} must be clean positions from {-longest} to {longest - 1}.")
        if any(SITES[one].spans_keys for one in spec.component) and (shifted := [p for p in pairs if not p.by_index]):
            raise InputError(
                f"A pattern has one weight for each key, and sample {shifted[0].sample}'s sides have different keys, "
                "as they tokenize differently: patch 'q' and 'k', or use pairs that are aligned by index."
            )

    def count_rows(self, targets: int) -> int:
        """The rows of a sweep over so many targets, apart from any for the positions of an answer."""
        places = len(self.pairs)
        if self.spec.by_position:
            places = sum(len(Trial(pair, pair, [], self.spec).places) for pair in self.pairs)
        return targets * places * len(self.metrics)

    def _shares(self, pair: Pair, engine: Engine) -> list[Share]:
        # Metrics share a trial if they run the same tokens. Making the last positions patchable must not change the
        # metrics that do not read them.
        groups: dict[Any, list[tuple[int, Term]]] = defaultdict(list)
        for index, metric in enumerate(self.metrics):
            for term in metric.terms(pair, engine) if metric.terms else [Term(1, metric)]:
                groups[term.appended, term.metric.reads_end and not ends_aligned(pair)].append((index, term))
        shares = []
        for (appended, _), terms in groups.items():
            whole = pair.extended(list(appended)) if appended else pair
            if appended:
                self.model.check(whole, single=True)
            trial = Trial(pair, whole, [term.metric for _, term in terms], self.spec)
            shares += [Share(index, term.weight, trial, column) for column, (index, term) in enumerate(terms)]
        return shares

    def _chunks(self, engine: Engine, work: Work) -> Iterator[list[list[Share]]]:
        """Enough pairs at a time to fill every layer's batches, as far as memory allows."""
        chunk: list[list[Share]] = []
        kept = held = positions = 0
        for pair in self.pairs:
            chunk.append(self._shares(pair, engine))
            for trial in dict.fromkeys(share.trial for share in chunk[-1]):
                length = max(map(len, trial.pair.tokens))
                kept += 2 * engine.kept_floats(length, [*work.names, *engine.resume_names])
                kept += work.floats * length + 2 * max(work.runs, work.results) * len(trial.places)
                held += length
                positions += work.runs * len(trial.places) * (length - min(length - 1, pair.shared))
            full = held >= engine.batch_positions - length or positions >= engine.n_layers * engine.batch_positions
            if full or engine.fitting(kept) < 3:
                yield chunk
                chunk, kept, held, positions = [], 0, 0, 0
        if chunk:
            yield chunk

    def outcomes(self, engine: Engine, work: Work, progress: bool) -> Iterator[Outcome]:
        means = ablation_values(engine, self.pairs, self.mean_over, self.spec, work.names)
        with progress_bar(len(self.pairs), work.description, progress) as bar:
            for chunk in self._chunks(engine, work):
                trials = list(dict.fromkeys(share.trial for shares in chunk for share in shares))
                for trial in trials:
                    trial.means = means(trial)
                run_trials(engine, trials, work.names, not work.runs_perturbed)
                values = dict(zip(trials, work.measure(trials), strict=True))
                for trial in trials:
                    trial.runs = {}
                yield from (self._combined(shares, values) for shares in chunk)
                bar.update(len(chunk))

    def _combined(self, shares: Sequence[Share], values: dict[Trial, Values]) -> Outcome:
        places = {name: None for share in shares for name in share.trial.places}
        order, count = {name: index for index, name in enumerate(places)}, len(self.metrics)
        baselines, present = np.zeros((2, count)), np.zeros((len(places), count), dtype=bool)
        patched = np.zeros((len(values[shares[0].trial]), len(places), count))
        for metric, weight, trial, column in shares:
            own = [order[name] for name in trial.places]
            # At a place that this term lacks, nothing is patched in it.
            term = np.full(patched.shape[:2], trial.baselines[self.spec.into, column])
            term[:, own], present[own, metric] = values[trial][..., column], True
            patched[..., metric] += weight * term
            baselines[:, metric] += weight * trial.baselines[:, column]
        tokens = _tokens_at(places, [share.trial for share in shares]) if self.spec.by_position is True else []
        return Outcome(shares[0].trial.prompt, list(places), tokens, baselines, patched, present)

    def noise(self, engine: Engine, baselines: Float[np.ndarray, "side metric"]) -> Float[np.ndarray, " metric"]:
        scale = np.where([metric.relative for metric in self.metrics], np.fmax(*abs(baselines)), 1)
        return _NOISE.get(engine.dtype, _FLOAT32_NOISE) * scale

    def rows(self, engine: Engine, outcome: Outcome, absent: Sequence[bool] = (False,), **labels: Any) -> Columns:
        """One row per target, place and metric. `labels` name the targets, and `absent` marks those the model lacks."""
        lacking, (clean, perturbed) = np.array(absent, dtype=bool)[:, None, None], outcome.baselines
        places = np.array(outcome.places, dtype=object)[:, None]
        where: dict[str, Any] = {"position": places}
        if self.spec.by_position == "marks":
            where = {"position": None, "mark": places}
        elif self.spec.by_position:
            where["token"] = np.array(outcome.tokens, dtype=object)[:, None]
        rows = broadcast(
            sample=outcome.pair.sample,
            **{name: np.asarray(values)[:, None, None] for name, values in labels.items()},
            **where,
            metric=[metric.name for metric in self.metrics],
            clean=clean,
            perturbed=perturbed,
            patched=np.where(lacking, np.nan, outcome.patched),
            direction=self.spec.direction,
            noise=self.noise(engine, outcome.baselines),
            reason=np.select([lacking, np.isnan(clean)], [NO_COMPONENT, NOTHING_COMPARED], ""),
        )
        kept = np.broadcast_to(outcome.present, outcome.patched.shape).ravel()
        return rows if kept.all() else {name: values[kept] for name, values in rows.items()}

    def frame(self, blocks: Iterable[Columns]) -> pd.DataFrame:
        return Rows(blocks).to_frame(model=self.model.name, **self.pairs.condition)

    def describe(self, engine: Engine, precision: str) -> dict[str, Any]:
        settings = self.spec.model_dump(include={"direction", "ablation", "positions", "receivers"})
        about = {"precision": precision, "protocol": self.pairs.protocol, "excluded": len(self.pairs.excluded)}
        return self.model.describe(engine) | about | settings


def _tokens_at(places: Iterable[Place], trials: Sequence[Trial]) -> list[str]:
    """The clean token at each position. After the prompt, each answer that is scored has its own, as in `Bu|La`."""
    prompt_length = len(trials[0].prompt.clean_tokens)
    sequences = [trial.pair.clean_labels for trial in trials]
    tokens = []
    for place in places:
        assert isinstance(place, int)
        position = place + prompt_length if place < 0 else place
        tokens.append("|".join(dict.fromkeys(labels[position] for labels in sequences if position < len(labels))))
    return tokens
