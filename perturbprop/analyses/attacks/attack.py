"""`hotflip`: the attack and its position-matched control, as ordinary pairs."""

import time
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from perturbprop.analyses.attacks.search import Search, Strategy
from perturbprop.engine.low_precision.differences import LowPrecision
from perturbprop.engine.model import PRECISIONS, Model, ModelLike, as_model
from perturbprop.errors import check_choice, check_count, check_rate
from perturbprop.inputs.pairs.builder import PairBuilder
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.inputs.perturbations.kinds.record import Noise
from perturbprop.inputs.perturbations.perturb import passage_rng
from perturbprop.inputs.perturbations.windows import windows
from perturbprop.progress import progress_bar
from perturbprop.results.conclusions import ATTACK, CONTROL

SEARCHES = ("exact", "fast")
OBJECTIVES = ("nll", "untouched")


def hotflip(
    model: ModelLike,
    texts: Any,
    rate: float = 0.3,
    seed: int = 0,
    *,
    candidates: int = 50,
    search: Literal["exact", "fast"] = "exact",
    objective: Literal["nll", "untouched"] = "nll",
    only: Any = None,
    max_tokens: int | None = None,
    protocol: str = "aligned",
    precision: str | None = None,
    progress: bool = True,
) -> tuple[Pairs, Pairs]:
    """Replace tokens, one position after another, by the candidates that raise the model's NLL most.

    Args:
        model: A `Model` or a `TransformerBridge`.
        texts: As for `perturb`. Of a task's prompts, only the question is attacked.
        rate: The share of positions to visit.
        seed: Seeds the positions and the control's tokens.
        candidates: How many tokens the gradient shortlists at each position.
        search: `exact` runs every candidate in full. `fast` also shortlists tokens for their own surprisal, scores the
            shortlist on the next few tokens, and runs only the best few in full.
        objective: `nll` counts every token, and `untouched` only those outside the positions chosen at the start.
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
    model = as_model(model)
    strategy = make_strategy(model, candidates, search, objective, precision)
    attack, control = make_attacks(model, texts, rate, seed, strategy, max_tokens, protocol, progress, only=only)
    return attack.announced(), control


def make_strategy(model: Model, candidates: int, search: str, objective: str, precision: str | None) -> Strategy:
    check_count("candidates", candidates)
    check_choice("search", search, SEARCHES)
    check_choice("objective", objective, OBJECTIVES)
    check_choice("precision", precision or model.precision, PRECISIONS)
    return Strategy(
        candidates, search, objective, precision or model.precision, torch.tensor(model.vocabulary.ordinary)
    )


def make_attacks(
    model: Model,
    texts: Any,
    rate: float,
    seed: int,
    strategy: Strategy,
    max_tokens: int | None,
    protocol: str,
    progress: bool,
    first_sample: int = 0,
    only: Any = None,
) -> tuple[Pairs, Pairs]:
    """Unlike `hotflip`, this is silent about exclusions and may return no pair."""
    check_rate(rate)
    check_count("seed", seed, least=0)
    attacks, controls = PairBuilder(model, protocol), PairBuilder(model, protocol)
    spans, ordinary = windows(attacks, texts, max_tokens, first_sample, only), model.vocabulary.ordinary
    controls.excluded.update(attacks.excluded)
    controls.prompts.update(attacks.prompts)
    plans = []
    for sample, window in spans.items():
        ids, rng = window.encoded.ids[: spans.cut], passage_rng(seed, "hotflip", window.text)
        clean = attacks.with_bos(sample, ids)
        editable = np.pad(window.editable_tokens(model.vocabulary)[: spans.cut], (len(clean) - len(ids), 0))
        count = Noise(rng, rate, protocol, model.vocabulary, editable).count(editable.sum())
        # Nothing is predicted from the last token, so its gradient is zero.
        free = np.flatnonzero(editable[: len(clean) - (protocol == "aligned")])
        plans.append((sample, clean, len(clean) - len(ids), rng.permutation(free)[:count].tolist(), rng))

    total = sum(len(positions) for *_, positions, _ in plans)
    with model.session() as engine, progress_bar(total, "hotflip", progress, "step") as bar:
        engine.expect_heavy_use()
        strategy = replace(strategy, ordinary=strategy.ordinary.to(engine.device))
        low = LowPrecision.of(engine, strategy.precision)
        for sample, clean, bos, positions, rng in plans:
            search, control, steps = Search(engine, torch.from_numpy(clean), positions, strategy, low), clean.copy(), []
            for index, position in enumerate(positions):
                began, evaluated = time.perf_counter(), search.evaluated
                step = search.step(position)
                cost = {"evaluated": search.evaluated - evaluated, "seconds": time.perf_counter() - began}
                steps.append({"step": index, **step, **cost, "engine": engine.name, "precision": search.precision})
                # Drawn at every step, so that a position's token does not depend on what else was accepted.
                random_token = rng.choice(ordinary[ordinary != clean[position]])
                control[position] = random_token if step["accepted"] else clean[position]
                bar.update()
            encoded, editable = spans[sample].encoded, spans[sample].editable_tokens(model.vocabulary)
            attacks.add_tokens(sample, encoded, np.array(search.tokens[bos:].tolist()), editable, spans.cut)
            controls.add_tokens(sample, encoded, control[bos:], editable, spans.cut)
            if sample not in attacks.excluded:
                attacks.items[-1] = replace(attacks.items[-1], steps=tuple(steps))
    return Pairs.collected(attacks, ATTACK, rate, seed), Pairs.collected(controls, CONTROL, rate, seed)
