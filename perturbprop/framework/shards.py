"""The pieces that a study is cut into, as plain values.

A *series* is one analysis's results for one model and condition. Its samples are cut into *shards*, each of which is
computed and stored at once. A *work item* is the shards that one worker computes together.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

lazy import pandas as pd

from perturbprop.results.conditions import GROUP_SIZE

type Frames = dict[str, pd.DataFrame]  # tables by name
type SampleColumns = Mapping[str, Sequence[Any]]  # described in `framework/samples.py`
type Basis = tuple[tuple[str, str | int], ...]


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
class Request:
    """A series as an analysis asks for it, before the plan repeats it for each model and cuts it into shards.

    Attributes:
        analysis: The name of the analysis that computes it.
        condition: What is done to the texts.
        variant: What else tells it from others of its analysis, such as the metric of a sweep.
        passages: At most so many of the study's samples are used.
        shard_size: How many samples are in a shard. With None they are all in one.
        rests_on: The keys of the study that change its numbers, beyond those that change all of its analysis's.
        basis: Anything else that does, with its version.
        reads: The series whose stored pairs it measures.
    """

    analysis: str
    condition: Condition
    variant: str | int | None = None
    passages: int | None = None
    shard_size: int | None = GROUP_SIZE
    rests_on: Sequence[str] = ()
    basis: Basis = ()
    reads: Request | None = None


@dataclass(frozen=True)
class Series:
    """One analysis's results for one model and condition.

    Attributes:
        analysis: The name of the analysis that computes it.
        model: The model's name.
        condition: What was done to the texts.
        variant: The metric of a sweep, or the length of a shortlist.
        basis: All that the numbers rest on besides the model, each with its version or digest. The names look like
            `kind behavior`, `setting generate` and `perturbation my_typo`. It includes the basis of what it reads.
        tables: The tables that each shard writes.
        reads: The analysis whose stored shards, of the same rate and seed, this series is computed from.
        sealed: Whether its files carry a checksum of all their bytes.
    """

    analysis: str
    model: str
    condition: Condition
    variant: str | int | None
    basis: Basis
    tables: tuple[str, ...]
    reads: str | None = None
    sealed: bool = True

    @property
    def labels(self) -> tuple[str | float | None, ...]:
        """The values that name it."""
        return self.analysis, self.model, *self.condition, self.variant

    @property
    def slot(self) -> Hashable:
        """Series with one slot fill the same rows, so only one can count. Clean text has one slot under any seed."""
        condition = self.condition if self.condition.perturbation else None
        return self.analysis, self.model, condition, self.variant

    @property
    def settings(self) -> set[str]:
        """The keys of the study that its numbers rest on."""
        return {name.removeprefix("setting ") for name, _ in self.basis if name.startswith("setting ")}

    def is_read_by(self, other: Series) -> bool:
        """Returns whether the other series is computed from this one's stored pairs."""
        return (
            other.reads == self.analysis
            and other.model == self.model
            and other.condition.rate == self.condition.rate
            and other.condition.seed == self.condition.seed
        )


class Shard(NamedTuple):
    """The samples of a series from `start` to `stop`. Its files are named by `key`."""

    series: Series
    start: int
    stop: int
    key: str

    @property
    def size(self) -> int:
        return self.stop - self.start

    def first(self, count: int) -> Shard:
        """Returns the shard with at most its first `count` samples, for a trial."""
        return self._replace(stop=min(self.stop, self.start + count))

    def overlaps(self, other: Shard) -> bool:
        return self.start < other.stop and other.start < self.stop


@dataclass(frozen=True)
class WorkItem:
    """Shards of the same samples that are computed together, with all the data that a worker needs for them.

    Attributes:
        shards: What is to be computed.
        columns: The shards' samples.
        leading: The study's first samples, for an analysis that averages over them.
        stored: The rows of the shards that these shards read.
        planned_samples: How many samples the plan has for this analysis, summed over all its series.
    """

    shards: Sequence[Shard]
    columns: SampleColumns
    leading: SampleColumns
    stored: Frames
    planned_samples: int
