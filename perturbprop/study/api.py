"""`Study`: a study's settings, and the calls that run them."""

import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from re import Pattern
from typing import Any, Literal

lazy import pandas as pd

from perturbprop.analyses.registry import ANALYSES
from perturbprop.framework.choices import Choice
from perturbprop.framework.design import study_keys
from perturbprop.framework.settings import StudySettings
from perturbprop.options import takes
from perturbprop.study.planning.design import design_study
from perturbprop.study.planning.study_file import read_study_file
lazy from perturbprop.study.planning.plan import Plan
lazy from perturbprop.study.results import StudyResults
lazy from perturbprop.study.running.estimate import estimate
lazy from perturbprop.study.running.runner import run_plans

type OneOrMore[Value] = Value | Sequence[Value]
type _Choices = OneOrMore[Choice | Mapping[str, Choice]]


class Study:
    """Models × perturbations × rates × seeds × analyses, over one set of texts.

    Making a study only checks its settings, so that a mistake is reported at once. `run` computes it into a folder,
    and `dry_run` says how long that would take.

    Example:
        >>> study = pp.Study(models=model, n=2, max_tokens=32, perturbations="typo", analyses="geometry")
    """

    @takes(StudySettings)
    def __init__(
        self,
        *,
        models: Any = None,
        revisions: OneOrMore[str] | Mapping[str, OneOrMore[str]] | None = None,
        texts: Any = None,
        n: int | None = None,
        column: str | None = None,
        pairs: Any = None,
        clean: str | None = None,
        perturbed: str | None = None,
        correct: str | None = None,
        incorrect: str | None = None,
        task: Any = None,
        template: str | None = None,
        chat: bool | None = None,
        system: str | None = None,
        few_shot: str | None = None,
        question: str | None = None,
        answer: str | None = None,
        choices: bool | OneOrMore[str] | None = None,
        answer_as: str | None = None,
        bos: bool | None = None,
        passages: int | None = None,
        perturbations: _Choices | None = None,
        rates: OneOrMore[float] | None = None,
        edits: int | None = None,
        only: str | Pattern[str] | Sequence[object] | None = None,
        only_pattern: str | None = None,
        marks: Mapping[str, object] | None = None,
        seeds: OneOrMore[int] | None = None,
        seed: OneOrMore[int] | None = None,
        protocol: Literal["aligned", "paper"] | None = None,
        max_tokens: int | None = None,
        analyses: _Choices | None = None,
        device: str | None = None,
        dtype: Literal["auto", "float32", "bfloat16", "float16"] | None = None,
        engine: Literal["auto", "hooks", "fused"] | None = None,
        precision: Literal["auto", "float32", "bfloat16", "native"] | None = None,
        memory_gb: float | None = None,
        trust_remote_code: bool | None = None,
        **options: Any,
    ) -> None:
        """Checks the settings. A single value may stand for a list, and None for the default.

        Args:
            **options: The options of the analyses. Some stand alone, as in `generate=16`, and others in a table, as in
                `patching={"component": "mlp"}`. docs/studies.md lists them.
            seed: Another spelling of `seeds`.
        """
        arguments = locals()
        given = {key: arguments[key] for key in (*StudySettings.model_fields, "seed")} | options
        self.design = design_study({key: value for key, value in given.items() if value is not None})

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str], **overrides: Any) -> Study:
        """Reads a study file.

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
        """Computes what a folder still lacks, writes its tables and report, and returns all that it holds.

        Args:
            out: The study's folder. Running into it again resumes or extends the study.
            workers: Start this many Dask workers on this machine.
            client: A Dask `Client`, or a scheduler's address, whose workers to use.
            progress: Whether to show a bar for each model.

        Returns:
            The folder's tables, such as `behavior` and `patching`, with its `findings` and `conclusions`.

        Example:
            >>> study = pp.Study(models=model, n=2, max_tokens=32, perturbations="typo", analyses="geometry")
            >>> results = study.run("outputs/first")
        """
        return run_plans([Plan(self.design)], Path(out), workers, client, progress)

    def dry_run(self, out: str | os.PathLike[str] | None = None) -> pd.DataFrame:
        """Returns the plan, with times that were measured on a small part of it. Nothing is written.

        Args:
            out: A study's folder, whose finished shards are left out of the plan.

        Returns:
            For each model and analysis, the `shards` that are left to compute and their estimated `seconds`.

        Example:
            >>> pp.Study(models=model, n=2, max_tokens=32, perturbations="typo").dry_run()
        """
        return estimate(Plan(self.design), None if out is None else Path(out))

    def __getattr__(self, key: str) -> Any:
        """Returns a setting's checked value, as in `study.rates`."""
        try:
            return vars(self)["design"][key]
        except KeyError:
            raise AttributeError(f"A study has no setting {key!r}") from None

    def __repr__(self) -> str:
        analyses = dict.fromkeys(analysis.chosen_by[0] for analysis in self.design.chosen)
        conditions = len(self.design.conditions())
        return f"<Study of {len(self.models)} model(s) and {conditions} condition(s): {', '.join(analyses)}>"


def _signature_with_every_key() -> inspect.Signature:
    """Returns `Study`'s signature with the analyses' keys in place of `**options`, so that notebooks complete them."""
    *parameters, _ = inspect.signature(Study).parameters.values()
    for key in study_keys(ANALYSES.values()):
        if key not in StudySettings.model_fields:
            parameters.append(inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None))
    return inspect.Signature(parameters)


Study.__signature__ = _signature_with_every_key()  # type: ignore[attr-defined]
