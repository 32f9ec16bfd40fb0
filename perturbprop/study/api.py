"""`Study`: the settings, and the calls that run them."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

lazy import pandas as pd

from perturbprop.study.file import read_study_file
from perturbprop.study.settings import StudySettings
lazy from perturbprop.study.estimate import estimate
lazy from perturbprop.study.folder import StudyResults
lazy from perturbprop.study.plan import Plan
lazy from perturbprop.study.runner import run_plans


class Study(StudySettings):
    """Models x perturbations x rates x seeds x analyses, over one set of texts. docs/studies.md lists the settings.

    The methods import PyTorch only when they are called, so that a mistake in the settings is reported at once.
    """

    if TYPE_CHECKING:  # a single value may stand for a list, and a dict for a table of settings

        def __init__(self, **settings: Any) -> None: ...

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str], **overrides: Any) -> Study:
        """Read a study file.

        Args:
            path: The TOML file. Paths in it are relative to its folder.
            **overrides: Settings that replace the file's. A dict is merged into the file's table of that name.

        Returns:
            The study, checked but not yet run.

        Example:
            >>> pp.Study.from_toml("data/demo.toml", n=4)
        """
        return cls(**read_study_file(Path(path), overrides))

    def run(
        self, out: str | os.PathLike[str], *, workers: int | None = None, client: Any = None, progress: bool = True
    ) -> StudyResults:
        """Compute what a folder still lacks, write its tables and report, and return all that it holds.

        Args:
            out: The study's folder. Running into it again resumes or extends the study.
            workers: Start this many Dask workers on this machine.
            client: A Dask `Client`, or a scheduler's address, whose workers to use.
            progress: Show a bar for each model.

        Returns:
            The folder's tables, such as `behavior` and `patching`, with its `findings` and `conclusions`.

        Example:
            >>> study = pp.Study(models=model, n=2, max_tokens=32, perturbations="typo", analyses="geometry")
            >>> results = study.run("outputs/first")
        """
        return run_plans([Plan(self)], Path(out), workers, client, progress)

    def dry_run(self, out: str | os.PathLike[str] | None = None) -> pd.DataFrame:
        """The plan, with seconds measured on a small part of it. Writes nothing.

        Args:
            out: A study's folder, whose finished units are left out of the plan.

        Returns:
            For each model and analysis, the units left to compute and their estimated seconds.

        Example:
            >>> pp.Study(models=model, n=2, max_tokens=32, perturbations="typo").dry_run()
        """
        return estimate(Plan(self), None if out is None else Path(out))
