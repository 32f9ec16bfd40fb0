"""`Analysis`: all that a study, the command line and the report know about one analysis.

Each folder of `perturbprop.analyses` declares its own in `analysis.py`, where the registry finds it. That file is read
even for `perturbprop --help`, so whatever it needs only for computing or reporting is a `lazy import`.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

lazy import pandas as pd

from perturbprop.framework.commands import StudyCommand, TableCommand
from perturbprop.framework.design import StudyDesign
from perturbprop.framework.shards import Frames, Request, SampleColumns, Shard, WorkItem
from perturbprop.metrics.record import Metric
from perturbprop.metrics.table import METRICS
from perturbprop.options import Options
from perturbprop.results.conditions import GROUP_SIZE
lazy from perturbprop.engine.model import Model
lazy from perturbprop.framework.claims import Finding
lazy from perturbprop.framework.pairs import pairs_for
lazy from perturbprop.framework.report_items import Damage, Item
lazy from perturbprop.inputs.pairs.pairs import Pairs
lazy from perturbprop.results.base import Result

if TYPE_CHECKING:  # a study's tables hold analyses themselves
    from perturbprop.framework.study_tables import StudyTables

PAIRS = "pairs"  # the analysis that stores the pairs, on which all others build
PAIR_TABLES = ("pairs", "excluded")


class GlossaryEntry(NamedTuple):
    """A term that the report defines wherever the regular expression `pattern` finds it in use."""

    term: str
    pattern: str
    meaning: str


class ModelShape(NamedTuple):
    """What can be known of a model without loading its weights."""

    n_layers: int
    n_heads: int


class Analysis:
    """The declaration of an analysis. A subclass sets `name` and `tables`, and overrides `measure` or `compute`.

    Everything else has a default. An analysis without tables computes nothing, and only reports on others' tables.

    Attributes:
        name: What the manifest calls it.
        version: Raise it whenever the numbers change meaning. Its stored shards, and all shards that read them, are
            then computed again.
        tables: The tables that each of its shards writes.
        also_chosen_by: Further values of a study's `analyses` that ask for it, besides its name.
        default_for: The kinds of study that run it when they name no analyses.
        options: The classes of its options. A study file has their keys, and the command line has their flags.
        rests_on: The keys of a study that change its numbers, beyond the texts, `protocol` and `max_tokens`.
        builds_on: The analyses whose code it uses. Raising one of their versions computes its shards again too.
        shard_size: How many samples are computed and stored at once.
        passes_per_sample: Its cost in forward passes, roughly, for the progress bar and the dry run.
        measures_searched_pairs: Whether a study also runs it on the attack and the control of a search.
        own_conditions: The perturbations that it makes itself, as a search does, each with its description.
        order: Its place among the findings and the sections of a report, lowest first.
        section: The title of its section in the report. Several analyses may share one.
        results: The attributes that it gives to an opened study, each with the function that makes it.
        glossary: The terms that its findings and captions use.
        command: Its own command, if it has one.
    """

    name: str
    version: int = 1
    tables: tuple[str, ...] = ()
    also_chosen_by: tuple[str, ...] = ()
    default_for: tuple[Literal["texts", "task"], ...] = ()
    options: tuple[type[Options], ...] = ()
    rests_on: tuple[str, ...] = ()
    builds_on: tuple[str, ...] = (PAIRS,)
    shard_size: int = GROUP_SIZE
    passes_per_sample: float = 1
    measures_searched_pairs: bool = False
    own_conditions: Mapping[str, str] = frozendict()

    order: int = 500
    section: str = ""
    results: Mapping[str, Callable[[StudyTables], Result]] = frozendict()
    glossary: tuple[GlossaryEntry, ...] = ()
    command: StudyCommand | TableCommand | None = None

    # Planning a study

    @property
    def chosen_by(self) -> tuple[str, ...]:
        """The values of a study's `analyses` that ask for it."""
        return (self.name, *self.also_chosen_by) if self.tables else ()

    def check_settings(self, study: StudyDesign) -> None:
        """Refuses settings that it cannot run under, before anything is read."""

    def check_samples(self, study: StudyDesign, columns: SampleColumns) -> None:
        """Refuses texts, pairs or questions that it cannot run on, before any model is loaded."""

    def check_model(self, study: StudyDesign, read_shape: Callable[[], ModelShape | None]) -> None:
        """Refuses a model that does not fit its options, before the weights are loaded."""

    def requests(self, study: StudyDesign) -> Iterator[Request]:
        """Yields the series that a study needs for it: by default, its own and the pairs', for each condition."""
        for condition in study.conditions():
            yield Request(PAIRS, condition)
            yield Request(self.name, condition, shard_size=self.shard_size)

    def metrics(self, variant: str | int | None) -> Sequence[Metric]:
        """Returns the built-in metrics that a series uses, so that a change in one's version outdates that series."""
        return [METRICS[variant]] if isinstance(variant, str) and variant in METRICS else []

    def scores_answers(self, variant: str | int | None) -> bool:
        """Returns whether a series reads the pairs' answers."""
        return any(metric.needs_answers for metric in self.metrics(variant))

    def functions(self) -> Mapping[str, Callable[..., object]]:
        """Returns any code of the user's that its numbers rest on, under labels that are unique in a study."""
        return {}

    def cost(self, study: StudyDesign, shard: Shard) -> float:
        """Estimates a shard's cost in forward passes."""
        return self.passes_per_sample * shard.size

    @property
    def work_name(self) -> str:
        """What a dry run calls its work. Analyses that are computed together have the same name here."""
        return self.name

    def batch_key(self, study: StudyDesign, shard: Shard) -> Hashable:
        """Returns a key that is equal for those shards of the same samples that should be computed together."""
        return shard.series

    def trial(self, study: StudyDesign, shard: Shard) -> Shard:
        """Returns a shard that is quicker to compute, whose time a dry run scales up."""
        return shard

    def leading_samples(self, study: StudyDesign) -> int:
        """Returns how many of the study's first samples each work item needs, besides its own."""
        return 0

    # Computing, on a worker

    def compute(self, model: Model, study: StudyDesign, work: WorkItem) -> dict[Shard, Frames]:
        """Returns the tables of each shard of a work item. By default, each shard's pairs are measured alone."""
        tables = {}
        for shard in work.shards:
            pairs = pairs_for(model, study, work, shard)
            tables[shard] = self.measure(model, study, pairs) if pairs else {}
        return tables

    def measure(self, model: Model, study: StudyDesign, pairs: Pairs) -> Frames:
        """Returns its tables for some pairs of one condition."""
        raise NotImplementedError

    # Reporting, without a model

    def is_in(self, study: StudyTables) -> bool:
        """Returns whether a study has anything for it to report. The methods below are called only if so."""
        return any(study.has(table) for table in self.tables)

    def conclusions(self, study: StudyTables) -> Mapping[str, pd.DataFrame]:
        """Returns the summaries that `study.conclusions` holds and `--csv` exports."""
        return {}

    def findings(self, study: StudyTables) -> Iterable[Finding]:
        """Returns what the data say, the most important first."""
        return ()

    def report(self, study: StudyTables) -> Iterable[Item]:
        """Returns the figures and tables of its section."""
        return ()

    def overview(self, study: StudyTables) -> Item | None:
        """Returns a figure for the report's first screen. The first analysis that offers one is taken."""
        return None

    def main_result(self, study: StudyTables) -> Result | None:
        """Returns the result that stands for the whole study in `summary()` and `plot()`, if it has such a one."""
        return None

    def damage(self, study: StudyTables) -> Damage | None:
        """Returns how badly each pair fared, by which the report picks its examples. The first offer is taken."""
        return None
