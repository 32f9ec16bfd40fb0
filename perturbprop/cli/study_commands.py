"""The commands that run or open a study: `run`, `report`, and those that analyses declare."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from perturbprop.analyses.registry import ANALYSES
from perturbprop.cli.flags import OptionFlag, flags_of, keys_from, with_flags
from perturbprop.cli.running import DryRun, Folder, Progress, Scheduler, Workers, execute
from perturbprop.cli.terminal import say, show_summary
from perturbprop.errors import InputError, as_list
from perturbprop.framework.analysis import Analysis
from perturbprop.framework.commands import StudyCommand
from perturbprop.framework.design import option_classes
from perturbprop.framework.settings import StudySettings
from perturbprop.study.api import Study
from perturbprop.study.planning.study_file import read_study_file
lazy from perturbprop.study.planning.plan import Plan
lazy from perturbprop.study.results import StudyResults, load_study


def _analysis_names() -> list[str]:
    return list(dict.fromkeys(name for analysis in ANALYSES.values() for name in analysis.chosen_by))


def _flags_of_run() -> list[OptionFlag]:
    """Returns the flags of all top-level keys, and those flags of the analyses' tables that are marked `in_run`."""
    flags = []
    for flag in flags_of(StudySettings):
        if flag.key == "analyses":  # the settings themselves do not know the registry
            flag = replace(flag, flag=replace(flag.flag, choices=_analysis_names))
        flags.append(flag)
    for options in option_classes(ANALYSES.values()):
        flags += [flag for flag in flags_of(options) if options.table is None or flag.flag.in_run]
    return flags


_RUN_FLAGS = _flags_of_run()


@with_flags(_RUN_FLAGS)
def run(
    study_file: Annotated[
        Path | None, Argument(help="A TOML study file. Flags override it.", show_default=False)
    ] = None,
    out: Annotated[
        Path | None, Option(help="The study's folder. Running again resumes. Default: under outputs/.", metavar="DIR")
    ] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    dry_run: DryRun = False,
    progress: Progress = True,
    **typed: Any,
) -> int:
    """Run a study, and write its tables and report."""
    keys = keys_from([flag for flag in _RUN_FLAGS if flag.options.table is None], typed)
    chosen = (read_study_file(study_file, keys) if study_file else keys).get("analyses", [])
    keys |= keys_from(_table_flags_that_apply(as_list(chosen)), typed)
    study = Study.from_toml(study_file, **keys) if study_file else Study(**keys)
    folder = out or Path("outputs", study_file.stem if study_file else "study")
    return execute([study], _show_findings, folder, workers, scheduler, dry_run, progress)


def _table_flags_that_apply(chosen_names: Sequence[object]) -> list[OptionFlag]:
    """Decides which tables each flag goes to, since `--metric`, say, belongs to more than one analysis.

    It goes to the chosen analyses that have it. If none has, it goes to the first that does, which is then either a
    default of the study or the cause of a clear error.
    """
    chosen = [analysis for analysis in ANALYSES.values() if any(name in analysis.chosen_by for name in chosen_names)]
    chosen_options = option_classes(chosen)
    by_name: dict[str, list[OptionFlag]] = {}
    for flag in _RUN_FLAGS:
        if flag.options.table is not None:
            by_name.setdefault(flag.parameter_name, []).append(flag)
    applying = []
    for alike in by_name.values():
        of_chosen = [flag for flag in alike if flag.options in chosen_options] or alike[:1]
        applying += of_chosen if alike[0].flag.in_run == "every" else of_chosen[:1]
    return applying


def _show_findings(results: StudyResults, plan: Plan) -> None:
    for finding in results.asked_by(plan).findings:
        say(f"- {finding}")


def for_analysis(analysis: Analysis, command: StudyCommand) -> Callable[..., int]:
    """Returns the command that runs one analysis alone as a study."""
    flags = [flag for flag in flags_of(StudySettings) if flag.key != "analyses"]
    for options in analysis.options:
        flags += flags_of(options)

    def show(results: StudyResults, plan: Plan) -> None:
        for output in command.show(results.asked_by(plan), plan.study):
            if isinstance(output, str):
                say(output)
            else:
                show_summary(output)

    @with_flags(flags)
    def run_alone(
        out: Folder = Path("outputs", command.name),
        workers: Workers = None,
        scheduler: Scheduler = None,
        dry_run: DryRun = False,
        progress: Progress = True,
        **typed: Any,
    ) -> int:
        keys = keys_from(flags, typed)
        study = Study(**_one_perturbation(keys) | keys, analyses=analysis.chosen_by[0])
        return execute([study], show, out, workers, scheduler, dry_run, progress)

    return run_alone


def _one_perturbation(keys: Mapping[str, object]) -> dict[str, Any]:
    """Returns the default perturbation of an analysis's own command, where a whole study would take six."""
    if "pairs" in keys:
        return {}
    return {"perturbations": "typo" if "task" in keys else "token"}


def report(
    folder: Annotated[Path, Argument(help="A study's folder.", show_default=False)],
    csv: Annotated[bool, Option("--csv", help="Also export every table to the folder's csv/.")] = False,
) -> None:
    """Rebuild a study's report, without loading a model."""
    results = load_study(folder)
    if not results.frames:
        raise InputError(f"{folder} holds no results yet: run the study again.")
    if csv:  # first, so that nothing is written if the export is refused
        say(f"Tables: {results.export_csv()}")
    say(f"Report: {results.write_report()}")
