"""The command `reproduce`, which runs the paper's study and judges its claims."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from perturbprop.cli.running import DryRun, Folder, Progress, Scheduler, Workers, execute
from perturbprop.cli.terminal import show_whole_table
lazy from perturbprop.paper.claims import judge
lazy from perturbprop.paper.design import MODELS
lazy from perturbprop.paper.reproduction import paper_studies
lazy from perturbprop.study.planning.plan import Plan
lazy from perturbprop.study.results import StudyResults
lazy from perturbprop.study.storage.exports import check_exportable, check_not_an_input, export

_VERDICTS = "verdicts.csv"


def reproduce(
    models: Annotated[
        list[str] | None,
        Option("--model", help="Only this model. Repeatable. Default: the paper's six.", metavar="NAME"),
    ] = None,
    texts: Annotated[
        str, Option(help="WikiText-2's raw test split as a file, or other texts.", metavar="SOURCE")
    ] = "wikitext2",
    n: Annotated[int | None, Option("--n", help="Only the first of the paper's 300 passages.", metavar="N")] = None,
    analyses: Annotated[
        list[str] | None,
        Option(
            "--analysis",
            help="Only this part: behavior, geometry, attention, patching, hotflip or shortlist. Repeatable.",
            metavar="NAME",
        ),
    ] = None,
    shortlists: Annotated[
        list[int] | None, Option("--shortlist", help="Only this length of shortlist. Repeatable.", metavar="N")
    ] = None,
    rates: Annotated[
        list[float] | None,
        Option("--rate", help="Only this of the paper's rates: 0.05, 0.3 or 0.5. Repeatable.", metavar="RATE"),
    ] = None,
    out: Folder = Path("outputs/reproduction"),
    protocol: Annotated[
        str | None, Option(help="paper (the default), or aligned to see what changes.", metavar="NAME")
    ] = None,
    device: Annotated[str | None, Option(help="cpu, cuda, cuda:1 or mps.", metavar="NAME")] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    dry_run: DryRun = False,
    progress: Progress = True,
) -> int:
    """Run the paper's study, and judge each of its figures and claims."""

    def show_verdicts(results: StudyResults, plan: Plan) -> None:
        """Runs into one folder add up to the paper's study, so the claims are judged on all that it holds."""
        verdicts = judge(results)
        export(out, {_VERDICTS: verdicts})
        show_whole_table(verdicts)

    check_not_an_input([out / _VERDICTS, *out.glob("*.parquet")], [texts])
    check_exportable(out, [_VERDICTS])
    narrowing: dict[str, Any] = {
        "analyses": analyses,
        "shortlists": shortlists,
        "rates": rates,
        "protocol": protocol,
        "device": device,
    }
    given = {name: value for name, value in narrowing.items() if value is not None}
    studies = paper_studies(models or MODELS, texts, n, **given)
    return execute(studies, show_verdicts, out, workers, scheduler, dry_run, progress)
