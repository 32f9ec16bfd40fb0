"""`Plan`: reads a study's samples, lists its shards, and groups those that are pending into work items."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from perturbprop.errors import InputError
from perturbprop.framework.analysis import Analysis
from perturbprop.framework.choices import choice_name
from perturbprop.framework.design import StudyDesign
from perturbprop.framework.samples import questions_of, read_samples
from perturbprop.framework.search import Search
from perturbprop.framework.shards import Frames, Request, Series, Shard, WorkItem
from perturbprop.inputs.perturbations.kinds import PERTURBATIONS
from perturbprop.inputs.perturbations.windows import PASSAGE_TOKENS
from perturbprop.inputs.vocabulary import CHAT_DATE
from perturbprop.options import Options
from perturbprop.study.planning.keys import setting_digest, shard_key
from perturbprop.study.planning.model_sources import model_sources
from perturbprop.study.provenance.digests import digest
from perturbprop.study.provenance.fingerprint import Fingerprint

COMMON_SETTINGS = ("texts", "protocol", "max_tokens")  # every shard rests on these
_SAMPLE_SOURCES = ("texts", "pairs", "task")


class Plan:
    """A study with its samples read and its shards listed.

    Attributes:
        sources: The models, by name.
        columns: The samples.
        size: How many of them are used.
        study: The design that the work runs under. It holds no models or texts, so that it can be sent to a worker.
        request: The settings as the user gave them, for the manifest.
        inputs: The files that the samples were read from.
        settings: The settings that the shards rest on. A folder has one value of each.
        shards: The shards of each series.
    """

    def __init__(self, asked: StudyDesign) -> None:
        self.sources = model_sources(asked.settings)
        self.columns = read_samples(asked.settings)
        available = len(self.columns["clean"])
        self.size = min(available, asked.settings.passages or available)
        self.study = _for_workers(asked, digest(self.columns), self._one_precision())

        paths = _sample_paths(asked)
        models = [source.name if source.is_loaded else source.model for source in self.sources.values()]
        self.request = _as_given(asked) | paths | {"models": list(dict.fromkeys(models))}
        self.inputs = [Path(path).expanduser() for path in paths.values()]

        self._fingerprints = {label: Fingerprint(function, label) for label, function in asked.functions.items()}
        self._has_chats = any(question.chat for question in questions_of(self.columns))
        self.settings: dict[str, Any] = {}
        self.shards: dict[Series, list[Shard]] = {}
        requests = self._requests()
        for model in self.sources:
            for request in requests:
                self._add(request, model)

    def _one_precision(self) -> str:
        """A loaded model brings its own precision, which is then the one to record."""
        precisions = {source.options["precision"] for source in self.sources.values()}
        if len(precisions) > 1:
            raise InputError(
                f"The models have the precisions {' and '.join(sorted(precisions))}: set one for the study."
            )
        return precisions.pop()

    def _requests(self) -> list[Request]:
        # Tables list conditions in the order in which they were planned, and a search's come after the ordinary ones.
        chosen = sorted(self.study.chosen, key=lambda analysis: isinstance(analysis, Search))
        for analysis in chosen:
            analysis.check_samples(self.study, self.columns)
        return [request for analysis in chosen for request in analysis.requests(self.study)]

    def _add(self, request: Request, model: str) -> Series:
        """Plans a series. One that several analyses ask for gets the most passages that any of them wants."""
        basis = self._basis(request)
        shards_read: list[Shard] = []
        if request.reads is not None:
            series_read = self._add(request.reads, model)
            basis = dict(series_read.basis) | basis
            shards_read = self.shards[series_read]
        series = Series(
            analysis=request.analysis,
            model=model,
            condition=request.condition,
            variant=request.variant,
            basis=tuple(sorted(basis.items())),
            tables=self.study.analyses[request.analysis].tables,
            reads=request.reads.analysis if request.reads else None,
        )
        size = min(self.size, request.passages or self.size)
        if series not in self.shards or self.shards[series][-1].stop < size:
            self.shards[series] = list(_cut(series, size, request.shard_size or size, shards_read))
        return series

    def _basis(self, request: Request) -> dict[str, str | int]:
        """Returns all that a series' numbers rest on besides its model. It also notes the settings among that."""
        analyses = self.study.analyses
        analysis = analyses[request.analysis]
        perturbation, rate, _ = request.condition
        basis: dict[str, str | int] = {}
        for name in (*analysis.builds_on, analysis.name):
            basis[f"kind {name}"] = analyses[name].version

        keys = [*COMMON_SETTINGS, *analysis.rests_on, *request.rests_on]
        if self.study.settings.edits is not None and perturbation and rate is None:
            keys.append("edits")
        for key in keys:
            self.settings[key] = self.study.recorded_value(key)
            basis[f"setting {key}"] = setting_digest(key, self.settings[key])

        if self._has_chats:
            basis["chat date"] = CHAT_DATE.date().isoformat()
        for metric in analysis.metrics(request.variant):
            basis[f"metric {metric.name}"] = metric.version
        if perturbation in PERTURBATIONS:
            basis[f"perturbation {perturbation}"] = PERTURBATIONS[perturbation].version
        for label in (f"perturbation {perturbation}", f"metric {request.variant}", *keys, *analysis.functions()):
            if label in self._fingerprints:
                basis[label] = self._fingerprints[label].digest
        return basis | dict(request.basis)

    def analysis_of(self, series: Series) -> Analysis:
        return self.study.analyses[series.analysis]

    @property
    def scores_token_ids(self) -> bool:
        """Whether answers are scored that are given as token ids, which mean something under one tokenizer only."""
        answers = [*self.columns.get("correct", ()), *self.columns.get("incorrect", ())]
        are_scored = any(self.analysis_of(series).scores_answers(series.variant) for series in self.shards)
        return are_scored and not all(isinstance(answer, str) for answer in answers)

    def round_of(self, series: Series) -> int:
        """Returns how many rounds of other shards must be stored before this series can be computed."""
        if series.reads is None:
            return 0
        return 1 + max(self.round_of(other) for other in self.shards if other.is_read_by(series))

    def shards_of(self, model: str) -> list[Shard]:
        return [shard for series, shards in self.shards.items() if series.model == model for shard in shards]

    def cost(self, shards: Iterable[Shard]) -> float:
        """Estimates the cost of some shards, in forward passes."""
        return sum(self.analysis_of(shard.series).cost(self.study, shard) for shard in shards)

    def batches(self, shards: Iterable[Shard]) -> list[list[Shard]]:
        """Groups shards into those that one work item computes together."""
        together = defaultdict(list)
        for shard in shards:
            batch_key = self.analysis_of(shard.series).batch_key(self.study, shard)
            together[shard.series.model, shard.start, shard.stop, batch_key].append(shard)
        return list(together.values())

    def work_item(self, batch: Sequence[Shard], stored: Frames) -> WorkItem:
        """Returns a batch of shards with the data that a worker needs. `stored` has the rows that they read."""
        first = batch[0]
        leading = self.analysis_of(first.series).leading_samples(self.study)
        sizes = [shards[-1].stop for series, shards in self.shards.items() if series.analysis == first.series.analysis]
        return WorkItem(
            shards=batch,
            columns={name: values[first.start : first.stop] for name, values in self.columns.items()},
            leading={name: values[:leading] for name, values in self.columns.items()},
            stored=stored,
            planned_samples=sum(sizes),
        )


def _cut(series: Series, size: int, shard_size: int, shards_read: Sequence[Shard]) -> Iterator[Shard]:
    for start in range(0, size, shard_size):
        stop = min(size, start + shard_size)
        yield Shard(series, start, stop, shard_key(series, start, stop, shards_read))


def _for_workers(asked: StudyDesign, samples_digest: str, precision: str) -> StudyDesign:
    """Returns the design with its defaults filled in, and without its models and samples."""
    settings = asked.settings
    are_passages = not settings.own_pairs and settings.task is None
    changes: dict[str, object] = {
        "max_tokens": settings.max_tokens or (PASSAGE_TOKENS if are_passages else None),
        "precision": precision,
        "models": [],
        # The digest stands for all the samples, with their `only` and marks.
        "texts": samples_digest,
        "only": None,
        "marks": {},
        # An empty tuple still says that the study has its own pairs, or a task.
        "pairs": None if settings.pairs is None else (),
        "task": None if settings.task is None else (),
    }
    return replace(asked, settings=settings.model_copy(update=changes))


def _sample_paths(study: StudyDesign) -> dict[str, str]:
    """Returns the sources of samples that were given as a path or a name."""
    given = {key: study[key] for key in _SAMPLE_SOURCES if key in study.settings.model_fields_set}
    return {key: os.fspath(source) for key, source in given.items() if isinstance(source, str | os.PathLike)}


def _as_given(study: StudyDesign) -> dict[str, object]:
    """Returns the keys that the user set, as a study file would have them, apart from the models and the samples."""
    given = _plain_options(study.settings, skip=("models", *_SAMPLE_SOURCES))
    for options in study.option_sets.values():
        if options.table is None:
            given |= _plain_options(options)
        elif options.model_fields_set:
            given[options.table] = _plain_options(options)
    return given


def _plain_options(options: Options, skip: Sequence[str] = ()) -> dict[str, object]:
    wanted = options.model_fields_set.difference(skip)
    return {key: _plain_value(value) for key, value in options if key in wanted and value is not None}


def _plain_value(value: object) -> object:
    """Returns a value as JSON can hold it. A function goes by its name."""
    if isinstance(value, list | tuple):
        return list(map(_plain_value, value))
    if callable(value):
        return choice_name(value) if hasattr(value, "__name__") else "function"
    return value
