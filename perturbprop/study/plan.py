"""From a study's settings to small units of work, and from pending units to tasks that share passes."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from perturbprop.errors import InputError
from perturbprop.inputs.texts import load_pairs, load_texts
from perturbprop.results.conclusions import ATTACK, CONTROL, GROUP_SIZE, LEVELS
from perturbprop.study.settings import Study

# Each kind of unit: the version of its definition, and the tables that it writes. Raise a version whenever
# the kind's numbers change meaning; the next run then computes those units again.
KINDS = {
    "pairs": (1, ["pairs", "excluded"]),
    "behavior": (1, ["behavior"]),
    "geometry": (1, ["geometry", "dimension", "propagation", "propagation_map"]),
    "attention": (1, ["attention"]),
    "heads": (1, ["head_scores"]),
    "patching": (1, ["patching"]),
    "attack": (1, ["pairs", "excluded", "hotflip_steps", "shortlist"]),
    "shortlist": (1, ["shortlist"]),
}
SEARCH_REVISIONS = {"exact": 0, "fast": 1}  # added to the version of every unit that rests on such an attack
MEAN_PASSAGES = 64  # mean ablation averages over this many of the first passages


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Unit:
    """One kind of result, for one model and condition, on the samples from `start` to `stop`."""

    kind: str
    model: str
    perturbation: str | None
    rate: float | None
    variant: str | int | None  # the metric of a sweep, or the length of a shortlist
    start: int
    stop: int
    version: int
    settings: str  # a digest of the settings that affect it
    tables: Sequence[str] = field(compare=False)

    @property
    def slot(self) -> tuple[Any, ...]:
        """Units of one slot are alternatives: the one of the latest version, then with the most samples, counts."""
        return self.kind, self.model, self.perturbation, self.rate, self.variant, self.start

    @property
    def analysis(self) -> str:
        return "hotflip" if self.perturbation in (ATTACK, CONTROL) else self.kind

    @cached_property
    def key(self) -> str:
        return digest([*self.slot, self.stop, self.version, self.settings])

    def record(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Task:
    """Units that are computed together, with everything that a worker needs but the model."""

    units: Sequence[Unit]
    settings: Mapping[str, Any]
    columns: Mapping[str, Sequence[str]]  # the units' samples: `clean`, and for own pairs the other columns
    reference: Mapping[str, Sequence[str]]  # the samples that mean ablation averages over
    attacks: Any = None  # stored HotFlip pairs, where the units measure them


def model_name(model: Any) -> str:
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    from perturbprop.engine.model import as_model

    return as_model(model).name


class Plan:
    """A study with its texts read."""

    def __init__(self, study: Study) -> None:
        self.study, self.own = study, study.pairs is not None
        if type(study.pairs).__name__ == "Pairs":
            raise InputError("A study tokenizes for each model: give pairs=[(p.clean_text, p.perturbed_text), ...].")
        self.columns = (
            load_pairs(study.pairs) if self.own else {"clean": load_texts(study.texts, study.n, column=study.column)}
        )
        self.models = {model_name(model): model for model in study.models}
        if len(self.models) < len(study.models):
            raise InputError("Two of the models have one name, which their rows would share: run them as two studies.")
        self.size = min(len(self.columns["clean"]), study.passages or len(self.columns["clean"]))
        # What every unit depends on, then what each kind also does. A folder holds one value of each.
        self.settings: dict[str, Any] = {
            "texts": digest(self.columns),
            "max_tokens": study.max_tokens or (None if self.own else 128),
            **study.model_dump(include={"protocol", "seed", "dtype"}),
        }
        chosen = study.chosen
        self._common = dict(self.settings)
        if {"behavior", "hotflip"} & set(chosen) or "generation_divergence" in study.patching.metrics:
            self.settings["generate"] = study.generate
        if {"geometry", "hotflip"} & set(chosen):
            self.settings["drop_dimensions"] = study.drop_dimensions
        if {"patching", "hotflip"} & set(chosen):
            self.settings["precision"] = study.precision
        if "patching" in chosen:
            self._check_patching()
            self.settings["patching"] = study.patching.model_dump(
                mode="json", exclude={"passages", "perturbations", "rates", "metrics"}
            )
        if "hotflip" in chosen:
            self.settings["hotflip"] = study.hotflip.model_dump(include={"candidates", "search", "objective"})
        self.units = [unit for model in self.models for unit in self._units(model)]

    def request(self) -> dict[str, Any]:
        """The study as it was asked for, in the keys of a study file. Texts held in memory are left out."""
        asked = self.study.model_dump(mode="json", exclude={"models", "texts", "pairs"}, exclude_unset=True)
        for key in self.study.model_fields_set & {"texts", "pairs"}:
            if isinstance(source := getattr(self.study, key), str | os.PathLike):
                asked[key] = os.fspath(source)
        return {"models": list(self.models), **{key: value for key, value in asked.items() if value is not None}}

    def _check_patching(self) -> None:
        study, metrics = self.study, self.study.patching.metrics
        if "logit_diff" in metrics and not {"correct", "incorrect"} <= self.columns.keys():
            raise InputError("The metric 'logit_diff' needs your own pairs, with columns named correct and incorrect.")
        kinds = [] if self.own else study.patching.perturbations or study.perturbations
        shifting = [kind for kind in kinds if kind not in ("token", "shuffle")]
        if "nll" in metrics and study.protocol == "aligned" and shifting:
            raise InputError(
                f"The metric 'nll' needs pairs aligned by index, and {shifting[0]} "
                "pairs are not: use 'kl' or 'clean_nll'."
            )

    def _conditions(
        self, kinds: Sequence[str] | None = None, rates: Sequence[float] | None = None
    ) -> list[tuple[str, float | None]]:
        if self.own:
            return [("custom", None)]
        return [(kind, rate) for kind in kinds or self.study.perturbations for rate in rates or self.study.rates]

    def _units(self, model: str) -> Iterator[Unit]:
        study, chosen = self.study, self.study.chosen

        def units(
            kind: str, conditions: Iterable[Any], most: int | None = None, step: int = GROUP_SIZE, variant: Any = None
        ) -> list[Unit]:
            size, (version, tables) = min(self.size, most or self.size), KINDS[kind]
            return [
                Unit(
                    kind,
                    model,
                    name,
                    rate,
                    variant,
                    start,
                    min(size, start + step),
                    version + (SEARCH_REVISIONS[study.hotflip.search] if name in (ATTACK, CONTROL) else 0),
                    self._digest(kind, name, variant),
                    tables,
                )
                for name, rate in conditions
                for start in range(0, size, step)
            ]

        levels = [level for level in LEVELS if level in chosen]
        if levels:
            for kind in ("pairs", *levels):
                yield from units(kind, self._conditions())
        if {"attention", "heads"} & set(chosen):
            yield from units("heads", [(None, None)], step=self.size)
        if "patching" in chosen:
            patched = self._conditions(study.patching.perturbations, study.patching.rates)
            yield from units(
                "pairs", [c for c in patched if not levels or c not in self._conditions()], study.patched_passages
            )
            # Screening ranks cells over all passages, so it cannot be cut into groups.
            step = self.size if study.patching.method == "screened" else GROUP_SIZE
            for metric in study.patching.metrics:
                yield from units("patching", patched, study.patched_passages, step, metric)
        if "hotflip" in chosen:
            attack = study.hotflip
            yield from units("attack", self._conditions([ATTACK], attack.rates), attack.passages, step=1)
            for level in dict.fromkeys(["behavior", "geometry", *levels]):
                yield from units(level, self._conditions([ATTACK, CONTROL], attack.rates), attack.passages)
            for size in sorted(set(attack.shortlists) - {attack.candidates}):
                yield from units("shortlist", self._conditions([ATTACK], attack.rates), attack.passages, 1, size)

    def _digest(self, kind: str, perturbation: str | None, variant: Any) -> str:
        names = {"behavior": ["generate"], "geometry": ["drop_dimensions"], "patching": ["patching", "precision"]}.get(
            kind, []
        )
        names += ["generate"] * (variant == "generation_divergence") + ["hotflip", "precision"] * (
            perturbation in (ATTACK, CONTROL)
        )
        return digest([self._common, {name: self.settings[name] for name in names}])

    def tasks(self, pending: Iterable[Unit]) -> list[Task]:
        """Levels and conditions of one group share a task, and so the clean pass; so do the metrics of one sweep."""
        together = defaultdict(list)
        for unit in pending:
            if unit.kind in ("pairs", *LEVELS):
                shared: Any = ("compare", unit.perturbation in (ATTACK, CONTROL))
            elif unit.kind == "patching" and self.study.patching.method != "screened":
                shared = (unit.kind, unit.perturbation, unit.rate)
            else:
                shared = unit.slot
            together[unit.model, unit.start, unit.stop, shared].append(unit)
        return [self.task(units) for units in together.values()]

    def task(self, units: Sequence[Unit]) -> Task:
        averaged = MEAN_PASSAGES if self.study.patching.ablation == "mean" and units[0].kind == "patching" else 0
        return Task(
            units,
            {**self.settings, "batch_size": self.study.batch_size},
            {name: texts[units[0].start : units[0].stop] for name, texts in self.columns.items()},
            {name: texts[:averaged] for name, texts in self.columns.items()},
        )


def measures_attacks(task: Task) -> bool:
    """Whether the task reads HotFlip pairs that other units must have stored first."""
    return task.units[0].kind in LEVELS and task.units[0].perturbation in (ATTACK, CONTROL)
