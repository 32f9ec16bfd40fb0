"""`compare`: all three levels from one activation cache, a batch of passages at a time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import pandas as pd
import torch

from perturbprop.analyses.attention import measure_attention
from perturbprop.analyses.behavior import measure_behavior
from perturbprop.analyses.conditions import checked_conditions, in_order_of
from perturbprop.analyses.dimension import Clouds
from perturbprop.analyses.geometry import Residuals
from perturbprop.analyses.rows import Columns, Rows
from perturbprop.engine.activations import Run
from perturbprop.engine.base import Engine
from perturbprop.engine.memory import in_batches
from perturbprop.engine.model import ModelLike, as_model
from perturbprop.errors import InputError, check_choice, check_count
from perturbprop.graph.sites import hook_names
from perturbprop.inputs.pairs.pair import Pair
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.progress import progress_bar
from perturbprop.results.comparison import Comparison
from perturbprop.results.conclusions import LEVELS, UNPAIRED, Level

Found = list[tuple[int, str, Columns]]  # the condition's index, the table's name, and rows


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
    """Measure what the perturbation does to the predictions, the hidden states and the attention of each pair.

    Args:
        model: A `Model` or a `TransformerBridge`.
        pairs: One condition, or a list of them. Conditions over the same texts share the clean pass.
        levels: Which of `behavior`, `geometry` and `attention` to measure.
        generate: The length of the greedy continuations; 0 skips them.
        drop_dimensions: How many dimensions of most variance CKA and the cosine leave out.
        batch_size: The most passages held at once, by default what fills a batch and fits in memory.
        progress: Whether to show a progress bar.

    Returns:
        The tables `behavior`, `geometry`, `dimension`, `attention` and `propagation`, and conclusions across them.

    Example:
        >>> pp.compare(model, pp.perturb(model, texts, "typo", 0.1)).behavior.summary()
    """
    model = as_model(model)
    conditions = checked_conditions(model, pairs)
    levels = [levels] if isinstance(levels, str) else list(levels)
    if not levels:
        raise InputError(f"No level is chosen: give one or more of {', '.join(LEVELS)}.")
    for level in levels:
        check_choice("level", level, LEVELS)
    check_count("generate", generate, least=0)
    if batch_size is not None:
        check_count("batch_size", batch_size)
    if len({condition.protocol for condition in conditions}) > 1:
        raise InputError("These conditions use different protocols: compare each protocol in its own call.")

    samples = sorted({sample for condition in conditions for sample in condition.samples})
    found: dict[str, dict[int, Rows]] = defaultdict(lambda: defaultdict(Rows))
    with model.session() as engine, progress_bar(len(samples), "compare", progress) as bar:
        if len(conditions) >= 4:
            engine.expect_heavy_use()
        comparer = _Comparer(engine, conditions, samples, levels, generate, drop_dimensions)
        for done, rows in in_batches(samples, batch_size or comparer.batch_size, comparer.batch):
            for index, table, one in rows:
                found[table][index].add(one)
            bar.update(done)
    frames = {}
    for table, by_condition in found.items():
        parts = [
            in_order_of(conditions[index], rows.to_frame(model=model.name, **conditions[index].condition))
            for index, rows in sorted(by_condition.items())
        ]
        frames[table] = pd.concat(parts, ignore_index=True)
    excluded = sum(len(condition.excluded) for condition in conditions)
    info = {**model.describe(engine), "protocol": conditions[0].protocol, "excluded": excluded}
    return Comparison(frames, info | {UNPAIRED: not _share_texts(comparer.conditions)})


def _share_texts(conditions: Sequence[dict[int, Pair]]) -> bool:
    """Whether a sample number means one passage in all conditions. They may have cut it to different lengths."""
    first: dict[int, torch.Tensor] = {}
    for sample, pair in (item for pairs in conditions for item in pairs.items()):
        known, own = first.setdefault(sample, pair.clean_tokens), pair.clean_tokens
        if not torch.equal(known[: len(own)], own[: len(known)]):
            return False
    return True


class _Comparer:
    def __init__(
        self,
        engine: Engine,
        conditions: Sequence[Pairs],
        samples: list[int],
        levels: Sequence[str],
        generate: int,
        drop: int,
    ) -> None:
        self.engine, self.levels = engine, levels
        self.conditions = [{pair.sample: pair for pair in condition} for condition in conditions]
        self.generate = generate if "behavior" in levels else 0
        self.residuals = Residuals(engine, conditions[0].protocol, drop) if "geometry" in levels else None
        self.clouds = Clouds(samples, self.conditions)
        self.names = [
            *(self.residuals.names if self.residuals else ()),
            *(hook_names(["pattern"], engine.attention_layers) if "attention" in levels else ()),
            *(engine.prefix_names if self.generate else ()),
        ]
        pairs = [pair for condition in conditions for pair in condition]
        lengths = [max(len(pair.tokens[side]) for pair in pairs) for side in (0, 1)]
        fitting = engine.fitting(sum(engine.kept_floats(length, self.names) for length in lengths))
        self.batch_size = min(
            fitting, max(1, engine.batch_positions * len(pairs) // sum(len(p.clean_tokens) for p in pairs))
        )

    def batch(self, samples: Sequence[int]) -> tuple[int, Found]:
        conditions = [[own[sample] for sample in samples if sample in own] for own in self.conditions]
        clean = self._run((pair.clean_tokens for pairs in conditions for pair in pairs), gradient=True)
        continued: dict[Run, list[int]] = {}
        found = [
            (index, table, rows)
            for index, pairs in enumerate(conditions)
            for table, rows in self._condition(index, pairs, clean, continued)
        ]
        return len(samples), found + [(index, "dimension", rows) for index, rows in self.clouds.finished()]

    def _run(self, sequences: Iterable[torch.Tensor], gradient: bool = False) -> dict[bytes, Run]:
        """One run for each distinct sequence."""
        distinct = {_key(tokens): tokens for tokens in sequences}
        runs = self.engine.run(list(distinct.values()), self.names, argmax=True, gradient=gradient)
        return dict(zip(distinct, runs, strict=True))

    def _condition(
        self, index: int, pairs: list[Pair], clean: dict[bytes, Run], continued: dict[Run, list[int]]
    ) -> list[tuple[str, Columns]]:
        runs = clean | self._run(pair.perturbed_tokens for pair in pairs if not pair.unchanged)
        sides = [(clean[_key(pair.clean_tokens)], runs[_key(pair.perturbed_tokens)]) for pair in pairs]
        texts = dict(continued)
        if self.generate and (waiting := list({run: 0 for both in sides for run in both if run not in texts})):
            texts.update(zip(waiting, self.engine.generate(waiting, self.generate), strict=True))
            continued.update({run: texts[run] for run, _ in sides})

        found = []
        for pair, (old, new) in zip(pairs, sides, strict=True):
            if "behavior" in self.levels:
                continuations = (texts[old], texts[new]) if self.generate else ()
                found.append(("behavior", measure_behavior(pair, (old, new), continuations, self.engine.stop_tokens)))
            if "attention" in self.levels:
                found.append(("attention", measure_attention(pair, old, new, self.engine)))
            if self.residuals:
                geometry, propagation = self.residuals.measure(pair, old, new)
                found += [("geometry", geometry), ("propagation", propagation)]
                self.clouds.add(index, pair, (old, new), self.residuals)
        return found


def _key(tokens: torch.Tensor) -> bytes:
    return tokens.numpy().tobytes()
