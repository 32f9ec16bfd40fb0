"""From a study's settings to small units of work, and from pending units to tasks that share passes."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from perturbprop.errors import InputError, check_choice
from perturbprop.inputs.perturbations.kinds import PERTURBATIONS
from perturbprop.inputs.perturbations.windows import PASSAGE_TOKENS
from perturbprop.inputs.tasks.question import Question
from perturbprop.inputs.vocabulary import CHAT_DATE
from perturbprop.metrics.table import BEHAVIOR, METRICS
from perturbprop.settings import Settings
from perturbprop.study.columns import read_columns
from perturbprop.study.fingerprint import Fingerprint, digest
from perturbprop.study.kinds import ANALYSES, KINDS
from perturbprop.study.settings import StudySettings, SweepSettings
from perturbprop.study.sources import sources
from perturbprop.study.units import Request, Series, Tables, Task, Unit, unit_key

COMMON_SETTINGS = ("texts", "protocol", "max_tokens")  # every unit rests on these
DEFAULTS = StudySettings()


class Plan:
    """A study with its texts read and its units listed.

    `study` has the settings that the work runs under, without models or texts, so that it can be sent to a worker.
    `settings` holds those that the units rest on. A folder has one value of each.
    """

    def __init__(self, asked: StudySettings) -> None:
        for analysis in asked.chosen:
            check_choice("analysis", analysis, ANALYSES)
        self.sources, self.columns = sources(asked), read_columns(asked)
        self.size = min(len(self.columns["clean"]), asked.passages or len(self.columns["clean"]))
        self.request = _as_given(asked, "texts", "pairs", "task") | {
            "models": list(dict.fromkeys(s.name if s.is_loaded else s.model for s in self.sources.values()))
        }
        given = (asked.texts, asked.pairs, asked.task)
        self.inputs = [Path(source).expanduser() for source in given if isinstance(source, str | os.PathLike)]
        # A loaded model brings its own precision, which is then the one to record.
        precisions = {source.options["precision"] for source in self.sources.values()}
        if len(precisions) > 1:
            raise InputError(
                f"The models have the precisions {' and '.join(sorted(precisions))}: set one for the study."
            )
        self.study = _resolved(asked, digest(self.columns), precisions.pop())
        self.fingerprints = {label: Fingerprint(function, label) for label, function in asked.functions.items()}
        self.settings: dict[str, Any] = {}
        self.has_chats = any(Question.from_json(question).chat for question in self.columns.get("question", ()))

        kinds = [kind for kind in KINDS.values() if set(kind.analyses) & set(asked.chosen)]
        for kind in kinds:
            kind.check(self.study, self.columns)
        requests = [request for kind in kinds for request in kind.requests(self.study)]
        self.units: dict[Series, list[Unit]] = {}
        for model in self.sources:
            for request in requests:
                self._add(request, model)

    @property
    def scores_token_ids(self) -> bool:
        """Whether answers are given as token ids, which mean something under one tokenizer only."""
        answers = [*self.columns.get("correct", ()), *self.columns.get("incorrect", ())]
        scoring = [name for name, metric in METRICS.items() if metric.answers]
        scored = any(series.variant in scoring or series.kind == "answers" for series in self.units)
        return scored and not all(isinstance(answer, str) for answer in answers)

    def _add(self, request: Request, model: str) -> Series:
        """Plan a series. One that several kinds ask for gets the most passages that any of them wants."""
        read = None if request.reads is None else self._add(request.reads, model)
        basis = {**dict(read.basis if read else ()), **self._basis(request)}
        series = Series(
            request.kind,
            model,
            request.condition,
            request.variant,
            tuple(sorted(basis.items())),
            KINDS[request.kind].tables,
            read.kind if read else None,
        )
        size = min(self.size, request.passages or self.size)
        if series not in self.units or self.units[series][-1].stop < size:
            step, read_units = request.step or size, self.units[read] if read else []
            self.units[series] = []
            for start in range(0, size, step):
                stop = min(size, start + step)
                self.units[series].append(Unit(series, start, stop, unit_key(series, start, stop, read_units)))
        return series

    def _basis(self, request: Request) -> dict[str, str | int]:
        kind = KINDS[request.kind]
        basis: dict[str, str | int] = {f"kind {name}": KINDS[name].version for name in (*kind.builds_on, kind.name)}
        counted = self.study.edits is not None and request.condition.perturbation and request.condition.rate is None
        keys = (*COMMON_SETTINGS, *kind.settings, *request.settings, *(["edits"] if counted else ()))
        for key in keys:
            self.settings[key] = self.study.value_of(key)
            basis[f"setting {key}"] = setting_digest(key, self.settings[key])
        if self.has_chats:
            basis["chat date"] = CHAT_DATE.date().isoformat()
        metrics = BEHAVIOR if kind.name == "behavior" else [METRICS.get(str(request.variant))]
        basis |= {f"metric {metric.name}": metric.version for metric in metrics if metric}
        if perturbation := PERTURBATIONS.get(str(request.condition.perturbation)):
            basis[f"perturbation {perturbation.name}"] = perturbation.version
        for label in (f"perturbation {request.condition.perturbation}", f"metric {request.variant}", *keys):
            if label in self.fingerprints:
                basis[label] = self.fingerprints[label].digest
        return basis | dict(request.basis)

    def depth(self, series: Series) -> int:
        """How many rounds of other units must be stored before this series can be computed."""
        if series.reads is None:
            return 0
        return 1 + max(self.depth(other) for other in self.units if other.is_read_by(series))

    def units_of(self, model: str) -> Iterator[Unit]:
        return (unit for series, units in self.units.items() if series.model == model for unit in units)

    def cost(self, units: Iterable[Unit]) -> float:
        return sum(KINDS[unit.series.kind].cost(self.study, unit) for unit in units)

    def batches(self, units: Iterable[Unit]) -> list[list[Unit]]:
        """The units, grouped into those that one task computes together."""
        together = defaultdict(list)
        for unit in units:
            shared = KINDS[unit.series.kind].shares(self.study, unit)
            together[unit.series.model, unit.start, unit.stop, shared].append(unit)
        return list(together.values())

    def task(self, units: Sequence[Unit], stored: Tables) -> Task:
        first = units[0]
        leading = KINDS[first.series.kind].leading(self.study)
        return Task(
            units,
            {name: texts[first.start : first.stop] for name, texts in self.columns.items()},
            {name: texts[:leading] for name, texts in self.columns.items()},
            stored,
            sum(units[-1].stop for series, units in self.units.items() if series.kind == first.series.kind),
        )


def setting_digest(key: str, value: Any) -> str:
    """Options at their default are left out, so that a release with a new option keeps every unit's key."""
    if isinstance(value, dict):
        defaults = DEFAULTS.value_of(key)
        value = {name: option for name, option in value.items() if (name, option) not in defaults.items()}
    return digest(value)


def _resolved(asked: StudySettings, texts: str, precision: str) -> StudySettings:
    """The settings with their defaults filled in, and with a digest in place of the data, which `columns` holds."""
    is_task = asked.task is not None
    sweeps = {
        name: sweep.model_copy(update={"metrics": ["answer_logprob"]})
        for name, sweep in asked
        if is_task and isinstance(sweep, SweepSettings) and "metrics" not in sweep.model_fields_set
    }
    max_tokens = asked.max_tokens or (None if asked.own_pairs or is_task else PASSAGE_TOKENS)
    data = {"texts": texts, "pairs": () if asked.own_pairs else None, "task": () if is_task else None}
    dropped: dict[str, Any] = {"models": [], "only": None, "marks": {}}
    return asked.model_copy(update={"max_tokens": max_tokens, "precision": precision, **sweeps, **data, **dropped})


def _as_given(settings: Settings, *paths: str) -> dict[str, Any]:
    """The settings that were set, in the keys of a study file. Functions go by name, and texts only as a path."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [plain(one) for one in value]
        return (
            _as_given(value)
            if isinstance(value, Settings)
            else getattr(value, "__name__", "function")
            if callable(value)
            else value
        )

    given = {key: value for key, value in settings if key in settings.model_fields_set and value is not None}
    named = {key: os.fspath(given[key]) for key in paths if isinstance(given.get(key), str | os.PathLike)}
    return {key: plain(value) for key, value in given.items() if key not in ("models", *paths)} | named
