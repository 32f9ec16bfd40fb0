"""The pieces that a study is cut into, as plain values."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from perturbprop.results.table import GROUP_SIZE
from perturbprop.study.fingerprint import digest
from perturbprop.study.settings import StudySettings, name_of

Tables = dict[str, pd.DataFrame]
Columns = Mapping[str, Sequence[Any]]  # see study/columns.py


class Condition(NamedTuple):
    """What was done to the texts.

    Your own pairs have no rate or seed, clean text has no perturbation or rate, and under `edits` there is no rate.
    """

    perturbation: str | None
    rate: float | None
    seed: int | None

    @property
    def labels(self) -> dict[str, Any]:
        """The values of the columns that name this condition."""
        return {name: float("nan") if value is None else value for name, value in self._asdict().items()}


@dataclass(frozen=True)
class Series:
    """One kind of result for one model and condition. Its passages are cut into units.

    `basis` names all that the numbers rest on besides the model, each with its version or digest: `kind behavior`,
    `setting generate`, `perturbation my_typo`. It includes the basis of the series that this one reads.
    """

    kind: str
    model: str
    condition: Condition
    variant: str | int | None  # the metric of a sweep, or the length of a shortlist
    basis: tuple[tuple[str, str | int], ...]
    tables: tuple[str, ...]
    reads: str | None = None  # the kind whose stored units, of the same rate and seed, this one is computed from
    sealed: bool = True  # whether its files carry a checksum of all their bytes, as they do since format 2

    @property
    def role(self) -> tuple[Any, ...]:
        """Series of one role fill the same rows, so only one can count. Clean text has one role under any seed."""
        return self.kind, self.model, self.condition if self.condition.perturbation else None, self.variant

    @property
    def settings(self) -> set[str]:
        return {name.removeprefix("setting ") for name, _ in self.basis if name.startswith("setting ")}

    def is_read_by(self, other: Series) -> bool:
        same_draw = (self.condition.rate, self.condition.seed) == (other.condition.rate, other.condition.seed)
        return (other.reads, other.model) == (self.kind, self.model) and same_draw


class Unit(NamedTuple):
    """The samples of a series from `start` to `stop`: what is stored at once, in files named by `key`."""

    series: Series
    start: int
    stop: int
    key: str

    @property
    def size(self) -> int:
        return self.stop - self.start

    def overlaps(self, other: Unit) -> bool:
        return self.start < other.stop and other.start < self.stop


@dataclass(frozen=True)
class Task:
    """Units of the same samples that are computed together, with the data that a worker needs for them."""

    units: Sequence[Unit]
    columns: Columns  # of the units' samples
    leading: Columns  # of the study's first samples, for a kind that averages over them
    stored: Tables  # the rows of the units that these units read
    planned_samples: int  # summed over all of the plan's series of this kind


@dataclass(frozen=True)
class Request:
    """A series as a kind asks for it, before the plan repeats it for each model and cuts it into units."""

    kind: str
    condition: Condition
    variant: str | int | None = None
    passages: int | None = None  # at most so many of the study's
    step: int | None = GROUP_SIZE  # passages in a unit; None keeps them all in one
    settings: Sequence[str] = ()  # that change this series' numbers, beyond those that change all of its kind
    basis: tuple[tuple[str, str | int], ...] = ()  # anything else that does, with its version
    reads: Request | None = None


def unit_key(series: Series, start: int, stop: int, read_units: Sequence[Unit]) -> str:
    """The name of a unit's files: a hash of its labels, its basis, its samples and the keys of the units that it reads.

    `read_units` are all units of the series that this one reads, in order.
    """
    first = bisect_right(read_units, start, key=lambda unit: unit.stop)
    last = bisect_left(read_units, stop, key=lambda unit: unit.start)
    inputs = [unit.key for unit in read_units[first:last]]
    labels = [series.kind, series.model, *series.condition, series.variant]
    return digest([*labels, start, stop, dict(series.basis), inputs])


def conditions(
    study: StudySettings, perturbations: Sequence[Any] | None = None, rates: Sequence[float] | None = None
) -> list[Condition]:
    """The study's conditions, or those of other perturbations or rates under its seeds."""
    if study.own_pairs:
        return [Condition("custom", None, None)]
    names = dict.fromkeys(map(name_of, perturbations or study.perturbations))
    amounts: Sequence[float | None] = rates or (study.rates if study.edits is None else [None])
    return [Condition(name, rate, seed) for name in names for rate in amounts for seed in study.seeds]
