"""`hotflip`: makes the attack and its position-matched control, as ordinary pairs."""

import time
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool
from tqdm import tqdm

from perturbprop.analyses.hotflip.options import ATTACK, CONTROL, HotflipOptions, Objective, SearchName
from perturbprop.analyses.hotflip.search import GreedySearch
from perturbprop.engine.low_precision.differences import LowPrecision
from perturbprop.engine.model import Model, ModelLike, Precision, as_model
from perturbprop.errors import check_count, check_rate
from perturbprop.inputs.files.passages import Texts
from perturbprop.inputs.pairs.builder import Ids, PairBuilder
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.inputs.perturbations.noise import Noise
from perturbprop.inputs.perturbations.perturb import passage_rng
from perturbprop.inputs.perturbations.windows import Only, Window, Windows, find_windows
from perturbprop.inputs.tasks.task import Task
from perturbprop.options import takes
from perturbprop.progress import progress_bar


@takes(HotflipOptions)
def hotflip(
    model: ModelLike,
    texts: Texts | Task,
    rate: float = 0.3,
    seed: int = 0,
    *,
    candidates: int = 50,
    search: SearchName = "exact",
    objective: Objective = "nll",
    only: Only | None = None,
    max_tokens: int | None = None,
    protocol: str = "aligned",
    precision: Precision | None = None,
    progress: bool = True,
) -> tuple[Pairs, Pairs]:
    """Replaces tokens, one position after another, by the candidates that raise the model's NLL most.

    Args:
        model: A `Model` or a `TransformerBridge`.
        texts: As for `perturb`. Of a task's prompts, only the question is attacked.
        rate: The share of positions to visit.
        seed: Seeds the positions and the control's tokens.
        only: As for `perturb`.
        max_tokens: As for `perturb`.
        protocol: `aligned` or `paper`.
        precision: Overrides the model's.
        progress: Whether to show a progress bar.

    Returns:
        The attack, whose `steps` records the search, and a control with random tokens at the accepted positions.

    Example:
        >>> attack, control = pp.hotflip(model, texts, rate=0.1, max_tokens=16, search="fast")
    """
    options = HotflipOptions.from_call(locals())
    model = as_model(model).with_precision(precision)
    check_rate(rate)
    check_count("seed", seed, least=0)
    builder = PairBuilder(model, protocol)
    windows = find_windows(builder, texts, max_tokens, only=only)
    attack, control = attack_windows(model, builder, windows, rate, seed, options, progress)
    return attack.report_exclusions(), control


class _Passage(NamedTuple):
    """One passage, with the positions that will be visited, in their order."""

    sample: int
    window: Window
    editable: Bool[np.ndarray, " pos"]
    ids: Ids  # with any BOS
    bos_length: int
    positions: list[int]
    rng: np.random.Generator


def attack_windows(
    model: Model,
    attacks: PairBuilder,
    windows: Windows,
    rate: float,
    seed: int,
    options: HotflipOptions,
    progress: bool,
) -> tuple[Pairs, Pairs]:
    """Attacks the windows that a builder has found. This is silent about exclusions, and may return no pair."""
    controls = PairBuilder(model, attacks.protocol)
    controls.excluded.update(attacks.excluded)
    controls.prompts.update(attacks.prompts)
    passages = [_choose_positions(attacks, sample, windows, rate, seed) for sample in windows.by_sample]

    n_steps = sum(len(passage.positions) for passage in passages)
    with model.session() as engine, progress_bar(n_steps, "hotflip", progress, "step") as bar:
        engine.expect_heavy_use()
        insertable = torch.tensor(model.vocabulary.ordinary, device=engine.device)
        low_precision = LowPrecision.of(engine, model.precision)
        for passage in passages:
            tokens = torch.from_numpy(passage.ids)
            search = GreedySearch(engine, tokens, passage.positions, options, insertable, low_precision)
            steps = _run_steps(search, passage.positions, bar)
            control_ids = _control_ids(passage, steps, model.vocabulary.ordinary)
            for builder, ids in ((attacks, search.tokens.numpy()), (controls, control_ids)):
                edited = ids[passage.bos_length :]
                builder.add_edited_tokens(passage.sample, passage.window.encoded, edited, passage.editable, windows.cut)
            if passage.sample not in attacks.excluded:
                attacks.items[-1] = replace(attacks.items[-1], steps=tuple(steps))
    attack = replace(Pairs.from_builder(attacks, ATTACK, rate, seed), arm="attack")
    control = replace(Pairs.from_builder(controls, CONTROL, rate, seed), arm="control")
    return attack, control


def _choose_positions(builder: PairBuilder, sample: int, windows: Windows, rate: float, seed: int) -> _Passage:
    window = windows.by_sample[sample]
    bare_ids = window.encoded.ids[: windows.cut]
    ids = builder.with_bos(sample, bare_ids)
    bos_length = len(ids) - len(bare_ids)
    editable = window.editable_tokens(builder.vocabulary)
    free = np.flatnonzero(editable[: windows.cut]) + bos_length

    rng = passage_rng(seed, ATTACK, window.text)
    count = Noise(rng, rate, builder.protocol, builder.vocabulary, editable).count(len(free))
    if builder.protocol == "aligned":  # nothing is predicted from the last token, so its gradient is zero
        free = free[free < len(ids) - 1]
    return _Passage(sample, window, editable, ids, bos_length, rng.permutation(free)[:count].tolist(), rng)


def _run_steps(search: GreedySearch, positions: list[int], bar: tqdm) -> list[dict[str, Any]]:
    """Visits each position, and returns what happened there and what it cost."""
    steps = []
    for index, position in enumerate(positions):
        began = time.perf_counter()
        evaluated_before = search.evaluated
        flip = search.step(position)
        steps.append(
            {
                "step": index,
                **flip._asdict(),
                "evaluated": search.evaluated - evaluated_before,
                "seconds": time.perf_counter() - began,
                "engine": search.engine.name,
                "precision": search.precision_used,
            }
        )
        bar.update()
    return steps


def _control_ids(passage: _Passage, steps: list[dict[str, Any]], insertable: Ids) -> Ids:
    """Returns the clean ids with a random other token wherever the attack replaced one."""
    ids = passage.ids.copy()
    for step in steps:
        position = step["position"]
        # A token is drawn at every step, so that a position's does not depend on what else was accepted.
        random_token = passage.rng.choice(insertable[insertable != passage.ids[position]])
        if step["accepted"]:
            ids[position] = random_token
    return ids
