"""All that a study knows about one kind of unit."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from perturbprop.engine.model import Model
from perturbprop.study.settings import StudySettings
from perturbprop.study.units import Columns, Request, Tables, Task, Unit


@dataclass(frozen=True)
class Kind:
    """One kind of unit.

    Args:
        name: As the manifest has it.
        version: Raise it whenever the kind's numbers change meaning. Its stored units, and all units that read
            them, are then computed again.
        tables: The tables that each unit writes.
        analyses: The values of a study's `analyses` that ask for it.
        requests: The series that a study asks for. They may be of other kinds too.
        run: Computes the tables of each unit of a task, on a worker.
        cost: A unit's cost in rough forward passes, for the progress bar and the dry run.
        settings: The keys that change its numbers, beyond the texts, `protocol` and `max_tokens`.
        builds_on: The kinds whose code it uses. Raising one of their versions computes its units again, too.
        check: Refuses settings or data that it cannot run, before any model is loaded.
        shares: Units of the same samples for which this gives the same value are one task, and so share passes.
        work: What a dry run calls its tasks, if not by the kind's name.
        trial: A smaller unit, whose time a dry run scales up.
        leading: How many of the study's first samples its tasks need besides their own.
    """

    name: str
    version: int
    tables: tuple[str, ...]
    analyses: tuple[str, ...]
    requests: Callable[[StudySettings], Iterable[Request]]
    run: Callable[[Model, StudySettings, Task], dict[Unit, Tables]]
    cost: Callable[[StudySettings, Unit], float]
    settings: tuple[str, ...] = ()
    builds_on: tuple[str, ...] = ("pairs",)
    check: Callable[[StudySettings, Columns], None] = lambda study, columns: None
    shares: Callable[[StudySettings, Unit], Hashable] = lambda study, unit: unit.series
    work: str | None = None
    trial: Callable[[StudySettings, Unit], Unit] = lambda study, unit: unit
    leading: Callable[[StudySettings], int] = lambda study: 0
