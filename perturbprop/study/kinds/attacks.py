"""HotFlip: each attacked passage is a unit, which the levels then read. Other shortlists repeat the attack."""

from collections.abc import Iterator
from dataclasses import replace

from perturbprop.analyses.attacks.attack import make_attacks, make_strategy
from perturbprop.analyses.attacks.evaluation import shortlist_rows
from perturbprop.engine.model import Model
from perturbprop.results.conclusions import ATTACK, CONTROL, LEVELS
from perturbprop.study.columns import only_of, texts_of
from perturbprop.study.kinds.pairs import labelled, pair_tables
from perturbprop.study.kinds.record import Kind
from perturbprop.study.settings import StudySettings
from perturbprop.study.units import Request, Tables, Task, Unit, conditions

SEARCH_VERSIONS = {"exact": 1, "fast": 1}  # raise one when that search alone changes


def _attacks(study: StudySettings) -> list[Request]:
    hotflip = study.hotflip
    search = ((f"search {hotflip.search}", SEARCH_VERSIONS[hotflip.search]),)
    return [
        Request("attack", condition, passages=hotflip.passages, step=1, basis=search)
        for condition in conditions(study, [ATTACK], hotflip.rates or study.rates)
    ]


def _attacks_and_their_levels(study: StudySettings) -> Iterator[Request]:
    levels: list[str] = [level for level in LEVELS if level in ("behavior", "geometry", *study.chosen)]
    levels += ["answers"] if "answers" in study.chosen else []
    yield from _attacks(study)
    for name in (ATTACK, CONTROL):
        for attack in _attacks(study):
            condition = attack.condition._replace(perturbation=name)
            yield from (Request(level, condition, passages=attack.passages, reads=attack) for level in levels)


def _other_shortlists(study: StudySettings) -> Iterator[Request]:
    for size in sorted(set(study.hotflip.shortlists) - {study.hotflip.candidates}):
        yield from (replace(one, kind="shortlist", variant=size) for one in _attacks(study))


def _candidates(study: StudySettings, unit: Unit) -> int:
    return int(unit.series.variant or study.hotflip.candidates)


def _run(model: Model, study: StudySettings, task: Task) -> dict[Unit, Tables]:
    (unit,) = task.units
    _, rate, seed = unit.series.condition
    options = study.hotflip.options()
    options["candidates"] = _candidates(study, unit)
    strategy = make_strategy(model, **options, precision=None)
    texts, length, only = texts_of(task.columns), study.max_tokens, only_of(task.columns)
    attack, control = make_attacks(model, texts, rate, seed, strategy, length, study.protocol, False, unit.start, only)  # type: ignore[arg-type]
    tables = pair_tables(model, attack, control) | {"hotflip_steps": labelled(attack.steps, model, attack)}
    if attack:
        tables["shortlist"] = labelled(shortlist_rows(model, attack, strategy.candidates), model, attack)
    return {unit: tables}


def _cost(study: StudySettings, unit: Unit) -> float:
    each_step = 5 if study.hotflip.search == "fast" else 2 + _candidates(study, unit) / 3
    return unit.size * (1 + 128 * (unit.series.condition.rate or 0) * each_step)


def _a_few_steps(study: StudySettings, unit: Unit) -> Unit:
    condition = unit.series.condition
    return unit._replace(series=replace(unit.series, condition=condition._replace(rate=min(condition.rate or 0, 0.06))))


ATTACKS = Kind(
    "attack",
    version=2,
    tables=("pairs", "excluded", "hotflip_steps", "shortlist"),
    analyses=("hotflip",),
    requests=_attacks_and_their_levels,
    run=_run,
    cost=_cost,
    settings=("hotflip", "precision"),
    trial=_a_few_steps,
)
SHORTLISTS = replace(
    ATTACKS,
    name="shortlist",
    version=2,
    tables=("shortlist",),
    requests=_other_shortlists,
    builds_on=("pairs", "attack"),
)
