"""`compare`: measures all three levels from one run of each sequence, a batch of passages at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from perturbprop.analyses.conditions import checked_conditions, count_excluded, in_order_of
from perturbprop.analyses.levels.attention import attention_rows, mean_entropy
from perturbprop.analyses.levels.behavior import BehaviorScores, behavior_row, behavior_scores
from perturbprop.analyses.levels.dimension import PointClouds
from perturbprop.analyses.levels.disruption import UNPAIRED
from perturbprop.analyses.levels.geometry import GeometryMeasures, Residuals, States, geometry_rows
from perturbprop.analyses.levels.options import LEVELS, CompareOptions, Level
from perturbprop.analyses.levels.result import Comparison
from perturbprop.analyses.row_blocks import RowBlock, RowBlocks
from perturbprop.engine.activations import Run
from perturbprop.engine.base import Engine, Tokens
from perturbprop.engine.generation import Prompt, generate
from perturbprop.engine.memory import KEPT_SHARE, in_batches
from perturbprop.engine.model import ModelLike, as_model
from perturbprop.engine.transfers import download
from perturbprop.errors import InputError, as_list, check_choice
from perturbprop.graph.sites import hook_names
from perturbprop.inputs.pairs.pair import Pair, Side
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.options import takes
from perturbprop.progress import progress_bar

_MANY_CONDITIONS = 4  # with this many, the engine's faster copies of the weights pay for themselves


@takes(CompareOptions)
def compare(
    model: ModelLike,
    pairs: Pairs | Sequence[Pairs],
    *,
    levels: Level | Sequence[Level] = LEVELS,
    generate: int = 32,
    drop_dimensions: int = 5,
    batch_size: int | None = None,
    progress: bool = True,
) -> Comparison:
    """Measures what the perturbation does to the predictions, the hidden states and the attention of each pair.

    Args:
        model: A `Model` or a `TransformerBridge`.
        pairs: One condition, or a list of them. Conditions over the same texts share the clean pass.
        levels: Which of `behavior`, `geometry` and `attention` to measure.
        progress: Whether to show a progress bar.

    Returns:
        The tables `behavior`, `geometry`, `dimension`, `attention` and `propagation`, and conclusions across them.

    Example:
        >>> pp.compare(model, pp.perturb(model, texts, "typo", 0.1)).behavior.summary()
    """
    options = CompareOptions.from_call(locals())
    model = as_model(model)
    conditions = checked_conditions(model, pairs)
    chosen_levels = _checked_levels(levels)
    if len({condition.protocol for condition in conditions}) > 1:
        raise InputError("These conditions use different protocols: compare each protocol in its own call.")

    samples = sorted({sample for condition in conditions for sample in condition.samples})
    # For each table, this holds each condition's rows by the condition's index.
    collected: dict[str, dict[int, RowBlocks]] = defaultdict(lambda: defaultdict(RowBlocks))
    with model.session() as engine, progress_bar(len(samples), "compare", progress) as bar:
        if len(conditions) >= _MANY_CONDITIONS:
            engine.expect_heavy_use()
        comparer = _Comparer(engine, conditions, samples, chosen_levels, options)
        for n_samples, measured in in_batches(samples, options.batch_size or comparer.batch_size, comparer.measure):
            for table, condition_index, block in measured:
                collected[table][condition_index].add(block)
            bar.update(n_samples)

    frames = {table: _joined(model.name, conditions, rows) for table, rows in collected.items()}
    info = {
        **model.describe(engine),
        "protocol": conditions[0].protocol,
        "excluded": count_excluded(conditions),
        UNPAIRED: not _share_texts(conditions),
    }
    return Comparison(frames, info)


def _checked_levels(given: Level | Sequence[Level]) -> list[Level]:
    levels = as_list(given)
    if not levels:
        raise InputError(f"No level is chosen: give one or more of {', '.join(LEVELS)}.")
    for level in levels:
        check_choice("level", level, LEVELS)
    return levels


def _joined(model_name: str, conditions: Sequence[Pairs], rows_by_condition: dict[int, RowBlocks]) -> pd.DataFrame:
    parts = []
    for index in sorted(rows_by_condition):
        frame = rows_by_condition[index].to_frame(model=model_name, **conditions[index].condition)
        parts.append(in_order_of(conditions[index], frame))
    return pd.concat(parts, ignore_index=True)


def _share_texts(conditions: Sequence[Pairs]) -> bool:
    """Returns whether a sample number means one passage in all conditions. They may have cut it to other lengths."""
    first_seen: dict[int, Tokens] = {}
    for condition in conditions:
        for pair in condition:
            known = first_seen.setdefault(pair.sample, pair.clean_tokens)
            length = min(len(known), len(pair.clean_tokens))
            if not torch.equal(known[:length], pair.clean_tokens[:length]):
                return False
    return True


class _Measured(NamedTuple):
    table: str
    condition_index: int
    block: RowBlock


class _PairMeasures(NamedTuple):
    """What each chosen level computes of one pair on the model's device. A whole batch's are downloaded at once."""

    behavior: BehaviorScores | None = None
    entropies: list[Float[Tensor, "layer head"]] | None = None
    geometry: GeometryMeasures | None = None
    points: Sequence[States] = ()


class _Comparer:
    """Runs batches of passages under every condition, and measures the chosen levels on them."""

    def __init__(
        self,
        engine: Engine,
        conditions: Sequence[Pairs],
        samples: Sequence[int],
        levels: Sequence[Level],
        options: CompareOptions,
    ) -> None:
        self.engine = engine
        self.levels = levels
        self.conditions = [{pair.sample: pair for pair in condition} for condition in conditions]
        self.generate = options.generate if "behavior" in levels else 0
        self.clouds = PointClouds(samples, self.conditions)

        self.residuals = None
        self.kept_names: list[str] = []
        if "geometry" in levels:
            self.residuals = Residuals(engine, conditions[0].protocol, options.drop_dimensions)
            self.kept_names += self.residuals.names
        if "attention" in levels:
            self.kept_names += hook_names(["pattern"], engine.attention_layers)
        if self.generate:
            self.kept_names += engine.prefix_names
        self.batch_size = self._batch_size([pair for condition in conditions for pair in condition])

    def _batch_size(self, pairs: Sequence[Pair]) -> int:
        longest_by_side = [max(len(pair.tokens[side]) for pair in pairs) for side in Side]
        floats_per_pair = sum(self.engine.kept_floats(length, self.kept_names) for length in longest_by_side)
        if self.residuals:
            # Each pair has three Gram matrices in every layer, and copies of the clean states and of a cloud's points.
            length = longest_by_side[Side.CLEAN]
            floats_per_pair += 3 * self.engine.n_layers * length * (length + self.engine.d_model)
        for_speed = self.engine.batch_positions * len(pairs) // sum(len(pair.clean_tokens) for pair in pairs)
        return min(self.engine.fitting(floats_per_pair, KEPT_SHARE), max(1, for_speed))

    def measure(self, samples: Sequence[int]) -> tuple[int, list[_Measured]]:
        """Returns how many samples were measured, and their rows under every condition."""
        conditions = [[own[sample] for sample in samples if sample in own] for own in self.conditions]
        # A clean run is the reference of every KL divergence, for which it keeps its normalizer's gradient.
        clean_runs = self._run_distinct((pair.clean_tokens for pairs in conditions for pair in pairs), gradient=True)
        clean_continuations: dict[Run, list[int]] = {}
        measured: list[_Measured] = []
        for index, pairs in enumerate(conditions):
            measured += self._measure_condition(index, pairs, clean_runs, clean_continuations)
        measured += [_Measured("dimension", index, block) for index, block in self.clouds.pop_finished()]
        return len(samples), measured

    def _run_distinct(self, sequences: Iterable[Tokens], gradient: bool = False) -> dict[bytes, Run]:
        distinct = {_as_key(tokens): tokens for tokens in sequences}
        runs = self.engine.run(list(distinct.values()), self.kept_names, argmax=True, gradient=gradient)
        return dict(zip(distinct, runs, strict=True))

    def _measure_condition(
        self, index: int, pairs: Sequence[Pair], clean_runs: dict[bytes, Run], clean_continuations: dict[Run, list[int]]
    ) -> Iterator[_Measured]:
        """Runs one condition's perturbed sides. It adds to `clean_continuations`, which the next condition reuses."""
        runs = clean_runs | self._run_distinct(pair.perturbed_tokens for pair in pairs if not pair.unchanged)
        runs_by_pair = [
            (clean_runs[_as_key(pair.clean_tokens)], runs[_as_key(pair.perturbed_tokens)]) for pair in pairs
        ]
        continuations = dict(clean_continuations)
        if self.generate:
            waiting = list(dict.fromkeys(run for both in runs_by_pair for run in both if run not in continuations))
            written = generate(self.engine, map(Prompt, waiting), self.generate)
            continuations.update(zip(waiting, written, strict=True))
            clean_continuations.update((clean, continuations[clean]) for clean, _ in runs_by_pair)

        on_device = [self._on_device(index, pair, both) for pair, both in zip(pairs, runs_by_pair, strict=True)]
        for pair, both, measures in zip(pairs, runs_by_pair, download(on_device), strict=True):
            if measures.behavior is not None:
                continued = [continuations[run] for run in both] if self.generate else []
                row = behavior_row(pair, measures.behavior, continued, self.engine.stop_tokens)
                yield _Measured("behavior", index, row)
            if measures.entropies is not None:
                yield _Measured("attention", index, attention_rows(pair, measures.entropies, self.engine))
            if measures.geometry is not None:
                geometry, propagation = geometry_rows(pair, measures.geometry)
                yield _Measured("geometry", index, geometry)
                yield _Measured("propagation", index, propagation)
                self.clouds.add(index, pair, measures.points)

    def _on_device(self, index: int, pair: Pair, runs: Sequence[Run]) -> _PairMeasures:
        measures = _PairMeasures()
        if "behavior" in self.levels:
            measures = measures._replace(behavior=behavior_scores(pair, runs))
        if "attention" in self.levels:
            measures = measures._replace(entropies=[mean_entropy(pair, side, runs[side], self.engine) for side in Side])
        if self.residuals:
            geometry = self.residuals.measure(pair, *runs)
            points = self.clouds.points(index, pair, runs, self.residuals)
            measures = measures._replace(geometry=geometry, points=points)
        return measures


def _as_key(tokens: Tokens) -> bytes:
    return tokens.numpy().tobytes()
