"""How an analysis declares a command of its own. The command line builds the flags from the analysis's options."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

    from perturbprop.engine.model import Model
    from perturbprop.framework.design import StudyDesign
    from perturbprop.framework.settings import StudySettings
    from perturbprop.framework.study_tables import StudyTables
    from perturbprop.results.base import Result

# What a command prints: lines of text, and tables.
type Output = Iterable[str | pd.DataFrame]


@dataclass(frozen=True)
class StudyCommand:
    """A command that runs its analysis alone as a study, so that it resumes and writes a report.

    Attributes:
        name: What is typed after `perturbprop`. The study's folder is `outputs/NAME` by default.
        help: What the command does.
        show: Gives what is printed, from the results that were asked for and the study that asked.
    """

    name: str
    help: str
    show: Callable[[StudyTables, StudyDesign], Output]


@dataclass(frozen=True)
class TableCommand:
    """A command that computes one result from one model and some texts, and saves it if it is given `--out`.

    Attributes:
        name: What is typed after `perturbprop`.
        help: What the command does.
        compute: Gives the result from the model, the texts, the settings, and whether to show progress.
    """

    name: str
    help: str
    compute: Callable[[Model, list[str], StudySettings, bool], Result]
