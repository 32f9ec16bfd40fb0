"""`compare`: all three levels from one activation cache, streamed over groups of passages."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import pandas as pd
import torch

from perturbprop.analyses.attention import measure_attention
from perturbprop.analyses.behavior import measure_behavior
from perturbprop.analyses.geometry import Cloud, Residuals
from perturbprop.analyses.rows import Block, Rows
from perturbprop.engine.activations import Run, hook_names
from perturbprop.engine.base import Engine
from perturbprop.engine.memory import in_batches
from perturbprop.engine.model import as_model
from perturbprop.errors import InputError, check_choice, check_count
from perturbprop.inputs.pair import Pair
from perturbprop.inputs.pairs import Pairs
from perturbprop.progress import progress_bar
from perturbprop.results.comparison import Comparison
from perturbprop.results.conclusions import GROUP_SIZE, LEVELS, UNPAIRED

Found = list[tuple[int, str, Block]]  # the condition's index, the table's name, and rows


def compare(
    model: Any,
    pairs: Pairs | Sequence[Pairs],
    *,
    levels: str | Sequence[str] = LEVELS,
    generate: int = 32,
    drop_dimensions: int = 5,
    batch_size: int | None = None,
    progress: bool = True,
) -> Comparison:
    """Behavior, geometry and attention of each pair.

    A list of `Pairs` over the same texts shares the clean pass. `generate` is the length of the greedy
    continuations; 0 skips them. `batch_size` is the most pairs held at once, by default what memory allows.
    """
    model = as_model(model)
    conditions: list[Any] = list(pairs) if isinstance(pairs, list | tuple) and pairs else [pairs]
    for condition in conditions:
        model.check(condition)
    levels = [levels] if isinstance(levels, str) else list(levels)
    for level in levels or [""]:
        check_choice("level", level, LEVELS)
    check_count("generate", generate, least=0)
    if batch_size is not None:
        check_count("batch_size", batch_size)
    if len({condition.protocol for condition in conditions}) > 1:
        raise InputError("These conditions use different protocols: compare each protocol in its own call.")
    if len({repr(condition.condition) for condition in conditions}) < len(conditions):
        raise InputError("Two conditions have the same perturbation, rate and seed: give your own pairs each a name=.")

    samples = sorted({sample for condition in conditions for sample in condition.samples})
    by_sample = [{pair.sample: pair for pair in condition} for condition in conditions]
    found: dict[str, dict[int, Rows]] = defaultdict(lambda: defaultdict(Rows))
    with model.session() as engine, progress_bar(len(samples), "compare", progress) as bar:
        if len(conditions) >= 4:
            engine.expect_heavy_use()
        comparer = _Comparer(engine, conditions[0].protocol, levels, generate, drop_dimensions)
        for start in range(0, len(samples), GROUP_SIZE):
            group = samples[start : start + GROUP_SIZE]
            members = [{sample: own[sample] for sample in group if sample in own} for own in by_sample]
            pooled = len(group) == GROUP_SIZE or start == 0
            for index, table, rows in comparer.group(group, members, pooled, batch_size):
                found[table][index].add(rows)
            bar.update(len(group))
    frames = {
        table: pd.concat(
            [parts[i].to_frame(model=model.name, **conditions[i].condition) for i in sorted(parts)], ignore_index=True
        )
        for table, parts in found.items()
    }
    excluded = sum(len(condition.excluded) for condition in conditions)
    info = {**model.describe(engine), "protocol": conditions[0].protocol, "excluded": excluded}
    return Comparison(frames, info | {UNPAIRED: not _share_texts(by_sample)})


def _share_texts(conditions: Sequence[dict[int, Pair]]) -> bool:
    """Whether a sample number means one passage in all conditions. They may have cut it to different lengths."""
    first: dict[int, torch.Tensor] = {}
    for sample, pair in (item for pairs in conditions for item in pairs.items()):
        known, own = first.setdefault(sample, pair.clean_tokens), pair.clean_tokens
        if not torch.equal(known[: len(own)], own[: len(known)]):
            return False
    return True


class _Comparer:
    def __init__(self, engine: Engine, protocol: str, levels: Sequence[str], generate: int, drop: int) -> None:
        self.engine, self.levels = engine, levels
        self.generate = generate if "behavior" in levels else 0
        self.residuals = Residuals(engine, protocol, drop) if "geometry" in levels else None
        self.names = [
            *(self.residuals.names if self.residuals else ()),
            *(hook_names(["pattern"], engine.attention_layers) if "attention" in levels else ()),
            *(engine.generate_names if self.generate else ()),
        ]

    def group(self, samples: list[int], members: list[dict[int, Pair]], pooled: bool, size: int | None) -> Found:
        """Every row of one group. `members` holds each condition's pairs by sample."""
        pairs = [pair for own in members for pair in own.values()]
        if not pairs:
            return []
        measured: dict[Any, Any] = {}
        clouds = {
            index: Cloud(samples[0] // GROUP_SIZE, list(own.values()), measured)
            for index, own in enumerate(members)
            if own and pooled and self.residuals
        }
        lengths = (max(len(pair.clean_tokens) for pair in pairs), max(len(pair.perturbed_tokens) for pair in pairs))
        size = size or self.engine.fitting(sum(self.engine.kept_floats(length, self.names) for length in lengths))
        found = [row for rows in in_batches(samples, size, partial(self._batch, members, clouds)) for row in rows]
        return found + [(index, "dimension", cloud.result) for index, cloud in clouds.items() if cloud.result]

    def _batch(self, members: list[dict[int, Pair]], clouds: dict[int, Cloud], samples: Sequence[int]) -> Found:
        conditions = [[own[sample] for sample in samples if sample in own] for own in members]
        clean = self._run((pair.clean_tokens for pairs in conditions for pair in pairs), slope=True)
        continued: dict[Run, list[int]] = {}
        return [
            (index, table, rows)
            for index, pairs in enumerate(conditions)
            for table, rows in self._condition(pairs, clean, continued, clouds.get(index))
        ]

    def _run(self, sequences: Iterable[torch.Tensor], slope: bool = False) -> dict[bytes, Run]:
        """One run for each distinct sequence."""
        distinct = {_key(tokens): tokens for tokens in sequences}
        runs = self.engine.run(list(distinct.values()), self.names, best=True, slope=slope)
        return dict(zip(distinct, runs, strict=True))

    def _condition(
        self, pairs: list[Pair], clean: dict[bytes, Run], continued: dict[Run, list[int]], cloud: Cloud | None
    ) -> list[tuple[str, Block]]:
        runs = clean | self._run(pair.perturbed_tokens for pair in pairs if not pair.unchanged)
        sides = [(clean[_key(pair.clean_tokens)], runs[_key(pair.perturbed_tokens)]) for pair in pairs]
        texts = dict(continued)
        if self.generate and (waiting := list({run: 0 for both in sides for run in both if run not in texts})):
            texts.update(zip(waiting, self.engine.generate(waiting, self.generate), strict=True))
            continued.update({run: texts[run] for run, _ in sides})

        found = []
        for pair, (old, new) in zip(pairs, sides, strict=True):
            if "behavior" in self.levels:
                continuations = (texts[old], texts[new]) if self.generate else None
                found.append(("behavior", measure_behavior(pair, old, new, continuations, self.engine.stop_tokens)))
            if "attention" in self.levels:
                found.append(("attention", measure_attention(pair, old, new, self.engine)))
            if self.residuals:
                geometry, propagation = self.residuals.measure(pair, old, new)
                found += [("geometry", geometry), ("propagation", propagation)]
                if cloud:
                    cloud.add(pair, (old, new), self.residuals)
        return found


def _key(tokens: torch.Tensor) -> bytes:
    return tokens.numpy().tobytes()
