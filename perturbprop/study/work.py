"""What a worker does: keep one model loaded, and turn tasks into tables. It never touches the study's folder."""

import gc
import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from perturbprop.analyses.attacks.attack import make_attacks, make_strategy
from perturbprop.analyses.attacks.evaluation import shortlist_rows
from perturbprop.analyses.comparison import compare
from perturbprop.analyses.geometry import propagation
from perturbprop.analyses.heads import head_scores
from perturbprop.analyses.patching.components import patch
from perturbprop.analyses.patching.metrics import LogitDiff
from perturbprop.engine.hooks import has_user_hooks
from perturbprop.engine.loading import load_model
from perturbprop.engine.model import Model
from perturbprop.inputs.pairs import PairBuilder, Pairs
from perturbprop.inputs.perturbations import make_pairs, windows
from perturbprop.results.conclusions import ATTACK, CONTROL, GROUP_SIZE, LEVELS
from perturbprop.results.table import matching
from perturbprop.study.plan import Task, Unit
from perturbprop.study.settings import Study

Tables = dict[str, pd.DataFrame]


@dataclass(frozen=True)
class Source:
    """How to get a model: a name or folder with `load_model`'s arguments, or the user's own object."""

    model: Any
    options: Mapping[str, Any]

    @classmethod
    def of(cls, study: Study, model: Any) -> "Source":
        running = {"engine", "precision", "memory_gb"}
        if not isinstance(model, str | os.PathLike):
            own = {name: getattr(model, name) for name in running} if isinstance(model, Model) else {}
            return cls(model, own | study.model_dump(include=running & study.model_fields_set))
        options = study.model_dump(include=running | {"device", "dtype", "trust_remote_code"})
        return cls(os.fspath(model), options | {"revision": study.revisions.get(os.fspath(model))})


class _Resident:
    """The one model that this process holds."""

    lock = threading.RLock()  # a Dask worker may have several threads
    held: tuple[Any, Model, dict[str, Any]] | None = None

    @classmethod
    def get(cls, source: Source, run: str) -> tuple[Model, dict[str, Any]]:
        if cls.held is None or cls.held[0] != (run, source):
            release()
            model = load_model(source.model, **source.options)
            with model.session() as engine:
                identity = {
                    # Hooks cannot be hashed, but results with and without them must not mix.
                    "weights": model.weight_hash() + " with hooks" * has_user_hooks(model.bridge),
                    "revision": source.options.get("revision"),
                    "architecture": model.bridge.original_model.config.model_type,
                    "layers": model.n_layers,
                    "heads": model.n_heads,
                    "compatibility_mode": bool(model.bridge.compatibility_mode),
                    "ran": [f"{engine.name} engine, {engine.device}, {engine.precision}"],
                }
            cls.held = (run, source), model, identity
        return cls.held[1:]


def release() -> None:
    with _Resident.lock:
        if _Resident.held is not None:
            _Resident.held = None
            gc.collect()  # a bridge refers to itself


def perform(source: Source, run: str, task: Task | None) -> tuple[dict[str, Any], dict[Unit, Tables]]:
    """The model's identity, and the tables of each unit of the task. A new `run` loads the model afresh."""
    with _Resident.lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* passages excluded")  # they go into a table
        model, identity = _Resident.get(source, run)
        if task is None:
            return identity, {}
        work = {"heads": _heads, "patching": _patching, "attack": _attack, "shortlist": _attack}
        return identity, work.get(task.units[0].kind, _levels)(model, task)


def _pairs(model: Model, task: Task, unit: Unit, columns: Mapping[str, Sequence[str]], start: int) -> Pairs:
    settings = task.settings
    builder = PairBuilder(model, settings["protocol"])
    if unit.perturbation in (ATTACK, CONTROL):
        labels = {"perturbation": unit.perturbation, "rate": unit.rate}
        rows = task.attacks if task.attacks.empty else matching(task.attacks, labels)
        lacking = dict.fromkeys(set(range(unit.start, unit.stop)) - set(rows.get("sample", ())), "not attacked")
        return Pairs.from_frame(model, rows, settings["protocol"], **labels, excluded=lacking)
    if "perturbed" in columns:
        builder.add_own(list(columns["clean"]), list(columns["perturbed"]), settings["max_tokens"], start)
        return builder.build()
    spans = windows(builder, list(columns["clean"]), settings["max_tokens"], start)
    return make_pairs(builder, spans, unit.perturbation or "token", unit.rate or 0, settings["seed"])


def _labelled(frame: pd.DataFrame, model: Model, pairs: Pairs) -> pd.DataFrame:
    labels = pd.DataFrame({"model": model.name, **pairs.condition}, index=frame.index)
    return labels.join(frame.drop(columns="model", errors="ignore"))


def _pair_tables(model: Model, *conditions: Pairs) -> Tables:
    def excluded(pairs: Pairs) -> pd.DataFrame:
        return pd.DataFrame(pairs.excluded.items(), columns=["sample", "reason"])

    return {
        name: pd.concat([_labelled(rows(pairs), model, pairs) for pairs in conditions], ignore_index=True)
        for name, rows in (("pairs", Pairs.to_frame), ("excluded", excluded))
    }


def _levels(model: Model, task: Task) -> dict[Unit, Tables]:
    by_condition = defaultdict(list)
    for unit in task.units:
        by_condition[unit.perturbation, unit.rate].append(unit)
    found: dict[Unit, Tables] = {unit: {} for unit in task.units}
    by_levels = defaultdict(list)
    for units in by_condition.values():
        pairs = _pairs(model, task, units[0], task.columns, units[0].start)
        found |= {unit: _pair_tables(model, pairs) for unit in units if unit.kind == "pairs"}
        if pairs and (measured := [unit for unit in units if unit.kind in LEVELS]):
            by_levels[tuple(unit.kind for unit in measured)].append((pairs, measured))

    options = {
        name: task.settings[name] for name in ("generate", "drop_dimensions", "batch_size") if name in task.settings
    }
    for levels, conditions in by_levels.items():
        frames = compare(model, [pairs for pairs, _ in conditions], levels=levels, progress=False, **options).frames
        for pairs, units in conditions:
            for unit in units:
                found[unit] = {name: matching(frames[name], pairs.condition) for name in unit.tables if name in frames}
                if unit.kind == "geometry" and unit.start == 0:
                    spread = propagation(model, pairs[0], drop_dimensions=options["drop_dimensions"])
                    found[unit]["propagation_map"] = _labelled(spread.frame, model, pairs)
                elif unit.stop - unit.start < GROUP_SIZE:
                    found[unit].pop("dimension", None)  # an incomplete group, and not the only one
    return found


def _heads(model: Model, task: Task) -> dict[Unit, Tables]:
    (unit,) = task.units
    pairs = _pairs(model, task, unit, task.columns, 0).announced()
    return {unit: {"head_scores": head_scores(model, pairs, seed=task.settings["seed"], progress=False).frame}}


def _patching(model: Model, task: Task) -> dict[Unit, Tables]:
    first, columns = task.units[0], task.columns
    pairs = _pairs(model, task, first, columns, first.start)
    if not pairs:
        return {unit: {} for unit in task.units}
    metrics = [
        LogitDiff(columns["correct"], columns["incorrect"]) if u.variant == "logit_diff" else u.variant
        for u in task.units
    ]
    options = {**task.settings["patching"], "generate": task.settings.get("generate") or 32}
    if task.reference["clean"]:
        options["mean_over"] = _pairs(model, task, first, task.reference, 0)
    result = patch(model, pairs, metrics, progress=False, **options)
    rows = result.frame.assign(precision=result.info["precision"])
    return {unit: {"patching": rows[rows["metric"] == unit.variant]} for unit in task.units}


def _attack(model: Model, task: Task) -> dict[Unit, Tables]:
    (unit,), settings = task.units, task.settings
    options = settings["hotflip"] | ({"candidates": unit.variant} if unit.kind == "shortlist" else {})
    strategy = make_strategy(model, **options, precision=None)
    window = settings["max_tokens"], settings["protocol"]
    attack, control = make_attacks(
        model, list(task.columns["clean"]), unit.rate or 0, settings["seed"], strategy, *window, False, unit.start
    )
    tables = _pair_tables(model, attack, control) | {"hotflip_steps": _labelled(attack.steps, model, attack)}
    if attack:
        tables["shortlist"] = shortlist_rows(model, attack, strategy.candidates)
    return {unit: tables}
