"""The commands. Each checks what it can before it loads a model."""

import re
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
lazy import pandas as pd

import perturbprop as pp
from perturbprop.cli import options as o
from perturbprop.cli.options import flag
from perturbprop.cli.shared import study_command
from perturbprop.cli.terminal import say, show_table
from perturbprop.errors import InputError, as_list
from perturbprop.graph.sites import SITES
from perturbprop.study.file import read_study_file
lazy from perturbprop.analyses.patching.specification import Specification
lazy from perturbprop.inputs.files.text_formats import read_text
lazy from perturbprop.paper.claims import MODELS, judge
lazy from perturbprop.paper.reproduction import paper_studies
lazy from perturbprop.report.findings.patching import CHOSEN_BY_OUTCOME
lazy from perturbprop.results.figures.style import name_of
lazy from perturbprop.results.files import check_table_path, save_table
lazy from perturbprop.results.table import CONDITION, split
lazy from perturbprop.study.api import Study
lazy from perturbprop.study.estimate import estimate
lazy from perturbprop.study.folder import StudyResults
lazy from perturbprop.study.plan import Plan
lazy from perturbprop.study.runner import run_plans
lazy from perturbprop.study.storage.outputs import check_exportable, check_not_an_input, export


def _given(**settings: Any) -> dict[str, Any]:
    return {
        key: value
        for key, value in settings.items()
        if value is not None and value is not False and value not in ([], {})
    }


def _settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Those of a command's flags that were given and are settings of a study."""
    settings = _given(**{name: value for name, value in flags.items() if name in pp.Study.model_fields})
    if "template" in settings:  # a shell leaves the two characters of \n as they are
        settings["template"] = settings["template"].replace("\\n", "\n")
    if "few_shot" in settings:
        settings["few_shot"] = read_text(settings["few_shot"])
    if "marks" in settings:
        settings["marks"] = dict(map(_mark, settings["marks"]))
    if flags.get("no_choices"):
        settings["choices"] = False
    return settings


def _mark(flag: str) -> tuple[str, int | str]:
    name, _, place = flag.partition("=")
    if not name or not place:
        raise InputError(f"--mark {flag!r} lacks a name or a place: write it as END=-1, S2=John or S2={{COLUMN}}.")
    return name, int(place) if re.fullmatch(r"-?[0-9]+", place) else place


def _execute(
    studies: Sequence[Study], flags: dict[str, Any], out: Path, show: Callable[[StudyResults, Plan], None]
) -> int:
    """Run the studies and `show` their results, or print their estimate. Returns the exit status."""
    plans = [Plan(study) for study in studies]
    if flags["dry_run"]:
        left = pd.concat([estimate(plan, out) for plan in plans])
        show_table(left.round({"seconds": 0}).astype({"seconds": int}))
        units, minutes = int(left["units"].sum()), left["seconds"].sum() / 60
        say(f"{units} units to compute: about {minutes:.1f} minutes in one process.")
        return 0
    results = run_plans(plans, out, flags["workers"], flags["scheduler"], flags["progress"])
    show(results, plans[0])
    say(f"Report: {results.folder / 'report.html'}")
    return int(any(name in results.failures for plan in plans for name in plan.sources))


def _show_findings(results: StudyResults, plan: Plan) -> None:
    for finding in results.asked_by(plan).findings:
        say(f"- {finding}")


def _show_sweep(results: StudyResults, plan: Plan) -> None:
    asked = results.asked_by(plan)
    if plan.study.patching.broken and not asked.has("patching"):
        say("No question was broken, so there is nothing to patch.")
        return
    sweep = asked.patching
    show_table(sweep.highlights().head(15))
    if "screened" in sweep.frame:
        say()
        show_table(sweep.agreement())
    _say_if_broken(plan.study.patching.broken)


def _say_if_broken(broken: bool) -> None:
    if broken:
        say(CHOSEN_BY_OUTCOME)


def _show_circuits(results: StudyResults, plan: Plan) -> None:
    asked = results.asked_by(plan)
    if not asked.has("circuit"):
        say("No question was broken, so there is nothing to trace." if plan.study.circuit.broken else "No results.")
        return
    for labels, _ in split(asked.frames["circuit"], [*CONDITION, "seed", "metric"]):
        say(name_of(labels))
        show_table(asked.circuit.select(**labels).highlights().head(10))
        say()
    show_table(asked.faithfulness.summary())
    _say_if_broken(plan.study.circuit.broken)


@study_command
def run(
    study_file: Annotated[
        Path | None, Argument(help="A TOML study file. Flags override it.", show_default=False)
    ] = None,
    analyses: Annotated[
        list[str] | None,
        flag(
            "behavior, geometry, attention, answers, word_recovery, patching, circuit or hotflip; repeatable. "
            "Default: the first three, or for a task the next two, and patching on 8 passages.",
            "--analysis",
        ),
    ] = None,
    out: Annotated[
        Path | None, flag("The study's folder; running again resumes. Default: under outputs/.", metavar="DIR")
    ] = None,
    method: o.Method = None,
    patch_passages: Annotated[
        int | None, flag("Patch, and find circuits, on only the first passages.", metavar="N")
    ] = None,
    hotflip_passages: Annotated[int | None, flag("Attack only the first passages.", metavar="N")] = None,
    search: Annotated[str | None, flag("HotFlip's search: exact (the default) or fast.")] = None,
    candidates: Annotated[int | None, flag("HotFlip's shortlist. Default: 50.", metavar="N")] = None,
    objective: Annotated[str | None, flag("HotFlip's objective: nll (the default) or untouched.")] = None,
    batch_size: Annotated[
        int | None, flag("The most pairs held at once. Default: what memory allows.", metavar="N")
    ] = None,
    **flags: Any,
) -> int:
    """Run a study, and write its tables and report."""
    settings = _settings(flags) | _given(
        analyses=analyses,
        batch_size=batch_size,
        hotflip=_given(passages=hotflip_passages, search=search, candidates=candidates, objective=objective),
    )
    if analyses is None and study_file:
        analyses = as_list(read_study_file(study_file, settings).get("analyses", []))
    sweeps = [name for name in ("patching", "circuit") if name in (analyses or ())] or ["patching"]
    for name in sweeps:
        # An exact circuit costs hundreds of exact sweeps, so where there are both, --method is the sweep's alone.
        own_method = method if name == sweeps[0] else None
        table = _given(passages=patch_passages, metrics=flags["metrics"], method=own_method, broken=flags["broken"])
        settings |= _given(**{name: table})
    study = pp.Study.from_toml(study_file, **settings) if study_file else pp.Study(**settings)
    return _execute([study], flags, out or Path("outputs", study_file.stem if study_file else "study"), _show_findings)


@study_command
def patch(
    method: o.Method = None,
    component: Annotated[list[str] | None, flag(f"{', '.join(SITES)}; repeatable. Default: head.")] = None,
    layer: Annotated[list[int] | None, flag("Only this layer; repeatable.", metavar="N")] = None,
    head: Annotated[
        list[str] | None, flag("Only this head, as 5 or as 9.5 for one layer's; repeatable.", metavar="HEAD")
    ] = None,
    neuron: Annotated[list[str] | None, flag("Only this neuron, written like a head; repeatable.", metavar="N")] = None,
    together: Annotated[bool, Option("--together", help="Patch the whole selection as one set.")] = False,
    receivers: Annotated[
        list[str] | None,
        flag("Patch only the paths into this, such as 'a9.h6<q>' or logits; repeatable.", "--receiver"),
    ] = None,
    positions: Annotated[
        str | None,
        flag(
            "all (the default), edited, untouched, next, later, last, a mark, or clean positions such as 3,4,-1.",
            metavar="WHICH",
        ),
    ] = None,
    by_position: Annotated[bool, Option("--by-position", help="Patch one position at a time.")] = False,
    by_role: Annotated[
        bool,
        Option(
            "--by-role", "--by-mark", help="Patch each mark in turn, or else the edited, next, later and last tokens."
        ),
    ] = False,
    direction: Annotated[str | None, flag("clean_to_perturbed (the default) or perturbed_to_clean.")] = None,
    ablation: Annotated[str | None, flag("Patch in zero, mean or position_mean, not the other run's values.")] = None,
    top: Annotated[int | None, flag("How many cells screening patches exactly. Default: 20.", metavar="N")] = None,
    steps: o.Steps = None,
    out: o.Folder = Path("outputs/patch"),
    **flags: Any,
) -> int:
    """Run a patching sweep, by default on token noise, or for a task on typos."""
    given = dict(locals())
    parsed = {
        "layers": layer,
        "heads": [one.split(".") if "." in one else one for one in head or ()],
        "neurons": [one.split(".") if "." in one else one for one in neuron or ()],
        "positions": positions if positions is None or positions[:1].isalpha() else positions.split(","),
        "by_position": "marks" if by_role else by_position,
    }
    sweep = _given(**{name: (given | parsed)[name] for name in Specification.model_fields})
    return _execute([_one_analysis("patching", sweep, flags)], flags, out, _show_sweep)


@study_command
def circuit(
    method: Annotated[str | None, flag("How edges are scored: integrated (the default), attribution or exact.")] = None,
    steps: o.Steps = None,
    verify: Annotated[
        int | None, flag("How many of the strongest edges are also patched exactly. Default: 100.", metavar="N")
    ] = None,
    sizes: Annotated[
        list[int] | None,
        flag("Test the faithfulness of this many edges; repeatable. Default: 0.1% to all.", "--size", metavar="N"),
    ] = None,
    hold_out: Annotated[bool, Option(help="Find the circuit on every other pair, and test it on the rest.")] = True,
    out: o.Folder = Path("outputs/circuit"),
    **flags: Any,
) -> int:
    """Score every edge, and test how faithful the strongest are. By default on token noise, or for a task on typos."""
    search = _given(method=method, steps=steps, verify=verify, sizes=sizes) | {"hold_out": hold_out}
    return _execute([_one_analysis("circuit", search, flags)], flags, out, _show_circuits)


def _one_analysis(analysis: str, sweep: dict[str, Any], flags: dict[str, Any]) -> Study:
    defaults = {} if flags["pairs"] else {"perturbations": "typo" if flags["task"] else "token"}
    table = {analysis: sweep | _given(metrics=flags["metrics"], broken=flags["broken"])}
    return pp.Study(**defaults | _settings(flags) | table, analyses=analysis)


def _prepare(flags: dict[str, Any]) -> tuple[Study, list[str], Any]:
    """Checked settings and texts, and only then the model."""
    study = pp.Study(**_settings(flags))
    if flags["out"] is not None:
        check_not_an_input([check_table_path(flags["out"])], [study.texts])
    texts = pp.load_texts(study.texts, study.n, column=study.column)
    options = study.model_dump(include={"device", "dtype", "engine", "trust_remote_code"})
    return study, texts, pp.load_model(flags["model"], revision=flags["revision"], **options)


def perturb(
    model: o.Model = "gpt2",
    revision: o.Revision = None,
    texts: o.Texts = None,
    n: o.N = None,
    column: o.Column = None,
    perturbations: o.Kinds = None,
    rates: o.Rates = None,
    edits: o.Edits = None,
    only: o.Only = None,
    only_pattern: o.OnlyPattern = None,
    out: o.TableFile = None,
    protocol: o.Protocol = None,
    seeds: o.Seeds = None,
    max_tokens: o.MaxTokens = None,
    trust_remote_code: o.Trust = False,
) -> None:
    """Show pairs, or save them. By default the perturbation is typo."""
    study, passages, loaded = _prepare({**locals(), "perturbations": perturbations or "typo"})
    window: dict[str, Any] = {"max_tokens": study.max_tokens or 128, "protocol": study.protocol}
    window |= {"edits": edits, "only": re.compile(only_pattern) if only_pattern else only}
    frames = []
    for kind in study.perturbations:
        for rate, seed in product(study.rates if edits is None else [None], study.seeds):
            made = pp.perturb(loaded, passages, kind, rate, seed, **window)
            say(repr(made)[1:-1])
            if out is not None:
                frames.append(made.to_frame().assign(**made.condition))
                continue
            for pair in made:
                say(f"{pair.sample:>4} clean      {pair.clean_text}")
                say(f"     perturbed  {pair.perturbed_text}")
    if out is not None:
        # The names that --pairs reads.
        save_table(
            pd.concat(frames).assign(clean=lambda f: f["clean_text"], perturbed=lambda f: f["perturbed_text"]), out
        )
        say(f"Saved: {out}")


def heads(
    model: o.Model = "gpt2",
    revision: o.Revision = None,
    texts: o.Texts = None,
    n: o.N = None,
    column: o.Column = None,
    out: o.TableFile = None,
    protocol: o.Protocol = None,
    seed: o.Seed = None,
    max_tokens: o.MaxTokens = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    engine: o.Engine = None,
    trust_remote_code: o.Trust = False,
    progress: o.Progress = True,
) -> None:
    """Score every head, and show the top five by each score."""
    study, passages, loaded = _prepare({**locals(), "seeds": seed})
    scores = pp.head_scores(
        loaded,
        passages,
        protocol=study.protocol,
        max_tokens=study.max_tokens or 128,
        seed=study.seeds[0],
        progress=progress,
    )
    top = scores.highlights()
    names = top["layer"].astype(str) + "." + top["head"].astype(str)
    show_table(top.assign(head=names)[["metric", "rank", "head", "mean", "ci_low", "ci_high"]])
    if out is not None:
        scores.save(out)
        say(f"Saved: {out}")


def report(
    folder: Annotated[Path, Argument(help="A study's folder.", show_default=False)],
    csv: Annotated[bool, Option("--csv", help="Also export every table to the folder's csv/.")] = False,
) -> None:
    """Rebuild a study's report, without loading a model."""
    results = pp.load_study(folder)
    if not results.frames:
        raise InputError(f"{folder} holds no results yet: run the study again.")
    if csv:  # first, so that nothing is written if it is refused
        say(f"Tables: {results.export_csv()}")
    say(f"Report: {results.write_report()}")


def reproduce(
    models: Annotated[
        list[str] | None, flag("Only this model; repeatable. Default: the paper's six.", "--model")
    ] = None,
    texts: Annotated[
        str, Option(help="WikiText-2's raw test split as a file, or other texts.", metavar="SOURCE")
    ] = "wikitext2",
    n: Annotated[int | None, flag("Only the first of the paper's 300 passages.", "--n", metavar="N")] = None,
    analyses: Annotated[
        list[str] | None,
        flag("Only behavior, geometry, attention, patching, hotflip or shortlist; repeatable.", "--analysis"),
    ] = None,
    shortlists: Annotated[
        list[int] | None, flag("Only this length of shortlist; repeatable.", "--shortlist", metavar="N")
    ] = None,
    rates: Annotated[
        list[float] | None,
        flag("Only this of the paper's rates: 0.05, 0.3 or 0.5; repeatable.", "--rate", metavar="RATE"),
    ] = None,
    out: o.Folder = Path("outputs/reproduction"),
    protocol: Annotated[str | None, flag("paper (the default), or aligned to see what changes.")] = None,
    device: o.Device = None,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
    dry_run: o.DryRun = False,
    progress: o.Progress = True,
) -> int:
    """Run the paper's study, and judge each of its figures and claims."""
    flags = dict(locals())

    def show_verdicts(results: StudyResults, plan: Plan) -> None:
        """Runs into one folder add up to the paper's study, so the claims are judged on all that it holds."""
        verdicts = judge(results)
        export(out, {"verdicts.csv": verdicts})
        show_table(verdicts)

    check_not_an_input([out / "verdicts.csv", *out.glob("*.parquet")], [texts])
    check_exportable(out, ["verdicts.csv"])
    narrowed = _given(analyses=analyses, shortlists=shortlists, rates=rates, protocol=protocol, device=device)
    return _execute(paper_studies(models or MODELS, texts, n, **narrowed), flags, out, show_verdicts)
