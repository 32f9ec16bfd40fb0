"""`hotflip`: the attack and its position-matched control, as ordinary pairs."""

import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from perturbprop.analyses.attacks.search import Search, Strategy
from perturbprop.engine.low_precision.differences import LowPrecision
from perturbprop.engine.model import PRECISIONS, Model, as_model
from perturbprop.errors import check_choice, check_count, check_rate
from perturbprop.inputs.builder import PairBuilder
from perturbprop.inputs.kinds.record import Noise
from perturbprop.inputs.pairs import Pairs
from perturbprop.inputs.perturbations import passage_rng
from perturbprop.inputs.windows import windows
from perturbprop.progress import progress_bar
from perturbprop.results.conclusions import ATTACK, CONTROL

SEARCHES = ("exact", "fast")
OBJECTIVES = ("nll", "untouched")


def hotflip(
    model: Any,
    texts: Any,
    rate: float = 0.3,
    seed: int = 0,
    *,
    candidates: int = 50,
    search: str = "exact",
    objective: str = "nll",
    only: Any = None,
    max_tokens: int | None = None,
    protocol: str = "aligned",
    precision: str | None = None,
    progress: bool = True,
) -> tuple[Pairs, Pairs]:
    """The attack, whose `.steps` records the search, and a control with random tokens at the accepted positions.

    `search="fast"` also shortlists tokens for their own surprisal, scores the shortlist on the next few tokens,
    and verifies only the best few.
    `objective="untouched"` counts only the tokens outside the positions chosen at the start.
    `texts`, `only` and `max_tokens` are as for `perturb`: of a task's prompts, only the question is attacked.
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
