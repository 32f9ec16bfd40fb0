"""The flags that say how a study is run, and the step from those flags to its results."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from typer import Option
lazy import pandas as pd

from perturbprop.cli.terminal import say, show_whole_table
from perturbprop.study.api import Study
lazy from perturbprop.study.planning.plan import Plan
lazy from perturbprop.study.results import StudyResults
lazy from perturbprop.study.running.estimate import estimate
lazy from perturbprop.study.running.runner import run_plans

Folder = Annotated[Path, Option(help="The study's folder. Running again resumes.", metavar="DIR")]
Workers = Annotated[
    int | None, Option(help="Start this many Dask workers, one per GPU where there are GPUs.", metavar="N")
]
Scheduler = Annotated[str | None, Option(help="Use the workers of this Dask scheduler.", metavar="ADDRESS")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the plan and a measured time estimate, and stop.")]
Progress = Annotated[bool, Option(help="Show progress.")]


def execute(
    studies: Sequence[Study],
    show: Callable[[StudyResults, Plan], None],
    out: Path,
    workers: int | None,
    scheduler: str | None,
    dry_run: bool,
    progress: bool,
) -> int:
    """Runs the studies and shows their results, or prints their estimate. Returns the exit status."""
    plans = [Plan(study.design) for study in studies]
    if dry_run:
        _show_estimate(pd.concat([estimate(plan, out) for plan in plans]))
        return 0
    results = run_plans(plans, out, workers, scheduler, progress)
    show(results, plans[0])
    say(f"Report: {results.folder / 'report.html'}")
    has_failures = any(name in results.failures for plan in plans for name in plan.sources)
    return 1 if has_failures else 0


def _show_estimate(pending: pd.DataFrame) -> None:
    show_whole_table(pending.round({"seconds": 0}).astype({"seconds": int}))
    minutes = pending["seconds"].sum() / 60
    say(f"{int(pending['shards'].sum())} shards to compute: about {minutes:.1f} minutes in one process.")
