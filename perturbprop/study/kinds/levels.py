"""The pairs and the three levels of `compare`. All conditions of a group are one task, and share its clean pass."""

from collections import defaultdict
from typing import Any

from perturbprop.analyses.comparison import compare
from perturbprop.analyses.geometry import propagation
from perturbprop.engine.model import Model
from perturbprop.results.table import GROUP_SIZE, matching
from perturbprop.study.kinds.pairs import labelled, pair_tables, pairs_of
from perturbprop.study.kinds.record import Kind
from perturbprop.study.settings import StudySettings
from perturbprop.study.units import Request, Tables, Task, Unit, conditions


def _run(model: Model, study: StudySettings, task: Task) -> dict[Unit, Tables]:
    by_condition = defaultdict(list)
    for unit in task.units:
        by_condition[unit.series.condition].append(unit)
    found: dict[Unit, Tables] = {unit: {} for unit in task.units}
    # After a kill, conditions may lack different levels. Those that lack the same ones are measured in one call.
    by_levels: dict[Any, list[Any]] = defaultdict(list)
    for units in by_condition.values():
        pairs = pairs_of(model, study, task, units[0])
        found |= {unit: pair_tables(model, pairs) for unit in units if unit.series.kind == "pairs"}
        if pairs and (measured := [unit for unit in units if unit.series.kind != "pairs"]):
            by_levels[tuple(unit.series.kind for unit in measured)].append((pairs, measured))

    options = study.model_dump(include={"generate", "drop_dimensions", "batch_size"})
    for levels, members in by_levels.items():
        frames = compare(model, [pairs for pairs, _ in members], levels=levels, progress=False, **options).frames
        for pairs, units in members:
            for unit in units:
                found[unit] = {
                    name: matching(frames[name], pairs.condition) for name in unit.series.tables if name in frames
                }
                if unit.series.kind == "geometry" and unit.start == 0:
                    spread = propagation(model, pairs[0], drop_dimensions=study.drop_dimensions)
                    found[unit]["propagation_map"] = labelled(spread.frame, model, pairs)
                elif unit.size < GROUP_SIZE:
                    # As in `compare`, a last, smaller group has no dimension: the estimate depends on the pool's size.
                    found[unit].pop("dimension", None)
    return found


def _level(name: str, version: int, tables: tuple[str, ...], passes: float, settings: tuple[str, ...] = ()) -> Kind:
    return Kind(
        name,
        version,
        tables,
        analyses=() if name == "pairs" else (name,),
        requests=lambda study: [
            Request(kind, condition) for kind in ("pairs", name) for condition in conditions(study)
        ],
        run=_run,
        cost=lambda study, unit: passes * unit.size,
        settings=settings,
        shares=lambda study, unit: ("compare", unit.series.reads),
        work="compare",
    )


# Every other kind builds on the pairs, so raising this version computes every unit again.
PAIRS = _level("pairs", 2, ("pairs", "excluded"), 0.02)
BEHAVIOR = _level("behavior", 2, ("behavior",), 1, ("generate",))
GEOMETRY = _level("geometry", 2, ("geometry", "dimension", "propagation", "propagation_map"), 0.5, ("drop_dimensions",))
ATTENTION = _level("attention", 2, ("attention",), 0.5)
