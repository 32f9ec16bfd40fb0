"""`Sweep`: what every way of patching shares. It takes the pairs a few at a time, and makes the rows of the result.

A user's metric may be a sum of terms on different tokens: the logit difference of two long answers needs a run with
each of them appended. So one pair may make several trials, whose values are added up again afterwards.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from perturbprop.analyses.patching import noise_floor
from perturbprop.analyses.patching.ablation import ablation_values
from perturbprop.analyses.patching.exact import CellValues
from perturbprop.analyses.patching.options import PatchOptions
from perturbprop.analyses.patching.trial import Place, Trial, ends_are_aligned, run_unpatched
from perturbprop.analyses.row_blocks import RowBlock, RowBlocks, broadcast
from perturbprop.engine.base import Engine
from perturbprop.engine.memory import KEPT_SHARE
from perturbprop.engine.model import Model
from perturbprop.errors import InputError, check_choice
from perturbprop.inputs.pairs.pair import Pair, Side
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.inputs.pairs.regions import EDIT_SELECTIONS
from perturbprop.metrics.given import MetricLike, resolve_metrics
from perturbprop.metrics.record import NOTHING_COMPARED, Term
from perturbprop.progress import progress_bar

# This is the engines' error in a metric in float32, in nats or logits. A smaller gap is not divided by.
_FLOAT32_NOISE = 1e-3
NO_COMPONENT = "this layer has no such component"
MOST_ROWS = 5_000_000  # making and summarizing a table of this size takes about 5 GB


def check_row_count(count: int, subject: str = "This sweep") -> None:
    """Refuses a table that would not fit in memory, before anything is run."""
    if count > MOST_ROWS:
        raise InputError(
            f"{subject} would have {count:,} rows, one for each pair, cell and metric, and the limit is {MOST_ROWS:,}: "
            "choose fewer layers, heads, neurons, positions or pairs."
        )


@dataclass(frozen=True)
class Procedure:
    """One way of measuring trials, with what the sweep must know to prepare and batch them.

    Attributes:
        description: What the progress bar says.
        measure: Gives the value of every cell of each trial.
        kept_names: The activations that it reads from the unpatched runs.
        runs_per_place: About how many runs it makes of a pair, at each place.
        values_per_place: How many values it gives at each place, if that is more.
        floats_per_position: How many more numbers it holds for each position of a pair.
        held_share: The share of the memory budget that it holds between passes, which the unpatched runs give up.
        runs_perturbed_side: Whether it runs the unpatched perturbed side itself.
    """

    description: str
    measure: Callable[[Sequence[Trial]], list[CellValues]]
    kept_names: Sequence[str]
    runs_per_place: int = 0
    values_per_place: int = 0
    floats_per_position: int = 0
    held_share: float = 0
    runs_perturbed_side: bool = False


class PairValues(NamedTuple):
    """One pair's values of the user's metrics.

    Attributes:
        pair: The pair.
        places: Where it was patched.
        tokens: In a sweep by position, the clean token at each place.
        baselines: The values without any patch.
        noise: How far rounding alone may move each metric.
        patched: The value of each cell.
        has_place: Whether a metric has a place. One that reads the end, or an answer, has places that others lack.
    """

    pair: Pair
    places: list[Place]
    tokens: list[str]
    baselines: Float[np.ndarray, "side metric"]
    noise: Float[np.ndarray, " metric"]
    patched: CellValues
    has_place: Bool[np.ndarray, "place metric"]


class _Contribution(NamedTuple):
    """What one column of one trial adds to one of the user's metrics."""

    metric_index: int
    weight: float
    trial: Trial
    column: int


def _trials_in(contributions: Iterable[_Contribution]) -> list[Trial]:
    return list(dict.fromkeys(contribution.trial for contribution in contributions))


def _run_baselines(engine: Engine, trials: Sequence[Trial], procedure: Procedure) -> None:
    if engine.is_native:
        run_unpatched(engine, trials, [*procedure.kept_names, *noise_floor.KEPT_NAMES], with_perturbed=True)
        noise_floor.measure_noise(engine, trials)
    else:
        run_unpatched(engine, trials, procedure.kept_names, with_perturbed=not procedure.runs_perturbed_side)


class Sweep:
    """Some pairs, metrics and options, checked against each other and against the model."""

    def __init__(
        self,
        model: Model,
        pairs: Pairs,
        metric: MetricLike | Sequence[MetricLike],
        options: PatchOptions,
        mean_over: Pairs | None = None,
    ) -> None:
        self.model = model
        self.pairs = pairs
        self.options = options
        self.mean_over = pairs if mean_over is None else mean_over
        model.check(pairs)
        model.check(self.mean_over)
        self.metrics = resolve_metrics(metric, pairs)
        self._noises: list[Float[np.ndarray, " metric"]] = []  # of each pair that has been measured
        self._check_positions()
        self._check_patterns_fit()

    def _check_positions(self) -> None:
        positions = self.options.positions
        if not isinstance(positions, str):
            longest = max(len(pair.clean_tokens) for pair in self.pairs)
            if not all(-longest <= position < longest for position in positions):
                raise InputError(f"positions={positions!r} must be clean positions from {-longest} to {longest - 1}.")
        elif positions not in EDIT_SELECTIONS:
            regions = [name for pair in self.pairs for name in pair.regions()]
            check_choice("positions", positions, dict.fromkeys([*EDIT_SELECTIONS, *regions]))

    def _check_patterns_fit(self) -> None:
        if not any(site.spans_keys for site in self.options.sites):
            return
        for pair in self.pairs:
            if not pair.by_index:
                raise InputError(
                    f"A pattern has one weight for each key, and sample {pair.sample}'s sides have different keys, "
                    "as they tokenize differently: patch 'q' and 'k', or use pairs that are aligned by index."
                )

    def count_rows(self, n_targets: int) -> int:
        """Returns how many rows a sweep over so many targets has, apart from any for the positions of an answer."""
        n_places = len(self.pairs)
        if self.options.by_position:
            n_places = sum(len(Trial(pair, pair, [], self.options).places) for pair in self.pairs)
        return n_targets * n_places * len(self.metrics)

    # Measuring

    def run(self, engine: Engine, procedure: Procedure, progress: bool) -> Iterator[PairValues]:
        """Yields the values of each pair in turn. Only a few pairs' runs are held at a time."""
        values_to_ablate_with = ablation_values(engine, self.pairs, self.mean_over, self.options, procedure.kept_names)
        with progress_bar(len(self.pairs), procedure.description, progress) as bar:
            for chunk in self._chunks(engine, procedure):
                trials = [trial for contributions in chunk for trial in _trials_in(contributions)]
                for trial in trials:
                    trial.ablation_values = values_to_ablate_with(trial)
                _run_baselines(engine, trials, procedure)
                values = dict(zip(trials, procedure.measure(trials), strict=True))
                for trial in trials:
                    trial.runs = {}
                for contributions in chunk:
                    of_pair = self._added_up(contributions, values)
                    self._noises.append(of_pair.noise)
                    yield of_pair
                bar.update(len(chunk))

    def _contributions(self, pair: Pair, engine: Engine) -> list[_Contribution]:
        """Breaks the metrics into their terms, and makes one trial of the terms that can share their runs."""
        terms_by_trial: dict[tuple[tuple[int, ...], bool], list[tuple[int, Term]]] = defaultdict(list)
        for metric_index, metric in enumerate(self.metrics):
            terms = metric.terms(pair, engine) if metric.terms else [Term(1, metric)]
            for term in terms:
                # Making the last positions patchable must not change the metrics that do not read them.
                changes_alignment = term.metric.reads_last_position and not ends_are_aligned(pair)
                terms_by_trial[term.appended, changes_alignment].append((metric_index, term))

        contributions = []
        for (appended, _), indexed_terms in terms_by_trial.items():
            extended = pair
            if appended:
                extended = pair.extended(appended)
                self.model.check(extended, single=True)
            trial = Trial(pair, extended, [term.metric for _, term in indexed_terms], self.options)
            for column, (metric_index, term) in enumerate(indexed_terms):
                contributions.append(_Contribution(metric_index, term.weight, trial, column))
        return contributions

    def _chunks(self, engine: Engine, procedure: Procedure) -> Iterator[list[list[_Contribution]]]:
        """Yields enough pairs at a time to fill every layer's batches, as far as memory allows."""
        kept_names = [*procedure.kept_names, *engine.resume_names]
        values_per_place = max(procedure.runs_per_place, procedure.values_per_place)
        kept_share = KEPT_SHARE - procedure.held_share
        chunk: list[list[_Contribution]] = []
        kept_floats = 0
        unpatched_positions = 0
        patched_positions = 0
        for pair in self.pairs:
            chunk.append(self._contributions(pair, engine))
            for trial in _trials_in(chunk[-1]):
                length = trial.pair.longest
                kept_floats += len(Side) * engine.kept_floats(length, kept_names)
                kept_floats += procedure.floats_per_position * length
                kept_floats += 2 * values_per_place * len(trial.places)  # a float64 takes the room of two floats
                unpatched_positions += length
                after_prefix = max(1, length - pair.shared_prefix)
                patched_positions += procedure.runs_per_place * len(trial.places) * after_prefix
            fills_a_batch = unpatched_positions + length >= engine.batch_positions
            fills_every_layer = patched_positions >= engine.n_layers * engine.batch_positions
            # There must be room for one more pair like those so far.
            fills_the_memory = engine.fitting(kept_floats // len(chunk), kept_share) <= len(chunk)
            if fills_a_batch or fills_every_layer or fills_the_memory:
                yield chunk
                chunk = []
                kept_floats = unpatched_positions = patched_positions = 0
        if chunk:
            yield chunk

    def _added_up(self, contributions: Sequence[_Contribution], values: Mapping[Trial, CellValues]) -> PairValues:
        """Adds up the values of one pair's trials to those of the user's metrics."""
        trials = _trials_in(contributions)
        places = list(dict.fromkeys(place for trial in trials for place in trial.places))
        index_of_place = {place: index for index, place in enumerate(places)}
        n_targets = len(values[trials[0]])
        baselines = np.zeros((len(Side), len(self.metrics)))
        measured_noise = np.zeros(len(self.metrics))
        patched = np.zeros((n_targets, len(places), len(self.metrics)))
        has_place = np.zeros((len(places), len(self.metrics)), dtype=bool)
        for metric_index, weight, trial, column in contributions:
            own_places = [index_of_place[place] for place in trial.places]
            # At a place that this term lacks, nothing is patched in it, so it keeps its baseline.
            term = np.full((n_targets, len(places)), trial.baselines[trial.side, column])
            term[:, own_places] = values[trial][..., column]
            patched[..., metric_index] += weight * term
            baselines[:, metric_index] += weight * trial.baselines[:, column]
            measured_noise[metric_index] += abs(weight) * trial.noise[column]
            has_place[own_places, metric_index] = True
        tokens = _tokens_at(places, trials) if self.options.by_position is True else []
        noise = np.fmax(measured_noise, self._float32_noise(baselines))
        return PairValues(trials[0].prompt, places, tokens, baselines, noise, patched, has_place)

    def _float32_noise(self, baselines: Float[np.ndarray, "side metric"]) -> Float[np.ndarray, " metric"]:
        """Returns the engine's error in each metric. For a user's function, that is relative to its own size."""
        clean, perturbed = np.abs(baselines)
        scale = np.where([metric.has_unknown_scale for metric in self.metrics], np.fmax(clean, perturbed), 1)
        return _FLOAT32_NOISE * scale

    # The result

    def rows(
        self, values: PairValues, labels: Mapping[str, ArrayLike], is_absent: Sequence[bool] = (False,)
    ) -> RowBlock:
        """Returns a pair's row for each target, place and metric.

        Args:
            values: Its values.
            labels: The columns that name each target.
            is_absent: Whether the model lacks each target.
        """
        clean, perturbed = values.baselines
        absent = np.array(is_absent, dtype=bool)[:, None, None]
        rows = broadcast(
            sample=values.pair.sample,
            **{name: np.asarray(column)[:, None, None] for name, column in labels.items()},
            **self._place_columns(values),
            metric=[metric.name for metric in self.metrics],
            clean=clean,
            perturbed=perturbed,
            patched=np.where(absent, np.nan, values.patched),
            direction=self.options.direction,
            noise=values.noise,
            reason=np.select([absent, np.isnan(clean)], [NO_COMPONENT, NOTHING_COMPARED], ""),
        )
        if values.has_place.all():
            return rows
        is_kept = np.broadcast_to(values.has_place, values.patched.shape).ravel()
        return {name: column[is_kept] for name, column in rows.items()}

    def _place_columns(self, values: PairValues) -> dict[str, object]:
        places = np.array(values.places, dtype=object)[:, None]
        if self.options.by_position == "marks":
            return {"position": None, "mark": places}
        if self.options.by_position:
            return {"position": places, "token": np.array(values.tokens, dtype=object)[:, None]}
        return {"position": places}

    def frame(self, blocks: Iterable[RowBlock]) -> pd.DataFrame:
        """Returns the pairs' rows as one table, after the columns that name the model and the condition."""
        return RowBlocks(blocks).to_frame(model=self.model.name, **self.pairs.condition)

    def describe(self, engine: Engine, precision: str) -> dict[str, Any]:
        """Returns the `info` of the result."""
        info = {
            **self.model.describe(engine),
            "precision": precision,
            "protocol": self.pairs.protocol,
            "excluded": len(self.pairs.excluded),
            **self.options.model_dump(include={"direction", "ablation", "positions", "receivers"}),
        }
        if engine.is_native:
            floors = zip(self.metrics, np.mean(self._noises, axis=0), strict=True)
            info["noise_floor"] = {metric.name: float(f"{floor:.2g}") for metric, floor in floors}
        return info


def _tokens_at(places: Iterable[Place], trials: Sequence[Trial]) -> list[str]:
    """Returns the clean token at each position. After the prompt, each scored answer has its own, as in `Bu|La`."""
    prompt_length = len(trials[0].prompt.clean_tokens)
    labels_by_trial = [trial.pair.clean_labels for trial in trials]
    tokens = []
    for place in places:
        assert isinstance(place, int)
        position = place + prompt_length if place < 0 else place
        distinct = dict.fromkeys(labels[position] for labels in labels_by_trial if position < len(labels))
        tokens.append("|".join(distinct))
    return tokens
