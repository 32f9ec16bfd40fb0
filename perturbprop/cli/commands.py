"""The commands. Each checks what it can before it loads a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import perturbprop as pp
from perturbprop.cli import options as o
from perturbprop.cli.options import flag
from perturbprop.cli.terminal import say, show_table
from perturbprop.errors import InputError

if TYPE_CHECKING:
    from perturbprop.study.folder import StudyResults
    from perturbprop.study.settings import Study


def _given(**settings: Any) -> dict[str, Any]:
    return {
        key: value
        for key, value in settings.items()
        if value is not None and value is not False and value not in ([], {})
    }


def _settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Those of a command's flags that were given and are settings of a study."""
    return _given(**{name: value for name, value in flags.items() if name in pp.Study.model_fields})


def _execute(studies: Sequence["Study"], flags: dict[str, Any], out: Path) -> "StudyResults | None":
    if flags["dry_run"]:
        import pandas as pd

        plan = pd.concat([study.dry_run(out) for study in studies])
        show_table(plan.round({"seconds": 0}).astype({"seconds": int}))
        say(
            f"{int(plan['units'].sum())} units to compute: about "
            f"{plan['seconds'].sum() / 60:.1f} minutes in one process."
        )
        return None
    from perturbprop.study.runner import run_studies

    return run_studies(studies, out, flags["workers"], flags["scheduler"], flags["progress"])


def _finish(results: "StudyResults", studies: Sequence["Study"]) -> int:
    say(f"Report: {results.folder / 'report.html'}")
    return int(any(str(model) in results.failures for study in studies for model in study.models))


def run(
    study_file: Annotated[
        Path | None, Argument(help="A TOML study file. Flags override it.", show_default=False)
    ] = None,
    models: o.Models = None,
    texts: o.Texts = None,
    pairs: o.PairsFile = None,
    n: o.N = None,
    column: o.Column = None,
    perturbations: o.Kinds = None,
    rates: o.Rates = None,
    analyses: Annotated[
        list[str] | None,
        flag(
            "behavior, geometry, attention, patching or hotflip; repeatable. Default: "
            "the first three, and patching on 8 passages.",
            "--analysis",
        ),
    ] = None,
    out: Annotated[
        Path | None, flag("The study's folder; running again resumes. Default: under outputs/.", metavar="DIR")
    ] = None,
    protocol: o.Protocol = None,
    seed: o.Seed = None,
    max_tokens: o.MaxTokens = None,
    generate: o.Generate = None,
    metrics: o.Metrics = None,
    method: o.Method = None,
    patch_passages: Annotated[int | None, flag("Patch only the first passages.", metavar="N")] = None,
    hotflip_passages: Annotated[int | None, flag("Attack only the first passages.", metavar="N")] = None,
    search: Annotated[str | None, flag("HotFlip's search: exact (the default) or fast.")] = None,
    candidates: Annotated[int | None, flag("HotFlip's shortlist. Default: 50.", metavar="N")] = None,
    objective: Annotated[str | None, flag("HotFlip's objective: nll (the default) or untouched.")] = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    engine: o.Engine = None,
    precision: o.Precision = None,
    batch_size: Annotated[
        int | None, flag("The most pairs held at once. Default: what memory allows.", metavar="N")
    ] = None,
    memory_gb: o.MemoryGb = None,
    trust_remote_code: o.Trust = False,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
    dry_run: o.DryRun = False,
    progress: o.Progress = True,
) -> int:
    """Run a study, and write its tables and report."""
    flags = dict(locals())
    settings = _settings(flags) | _given(
        patching=_given(passages=patch_passages, metrics=metrics, method=method),
        hotflip=_given(passages=hotflip_passages, search=search, candidates=candidates, objective=objective),
    )
    study = pp.Study.from_toml(study_file, **settings) if study_file else pp.Study(**settings)
    results = _execute([study], flags, out or Path("outputs", study_file.stem if study_file else "study"))
    if results is None:
        return 0
    for finding in results.findings:
        say(f"- {finding}")
    return _finish(results, [study])


def patch(
    models: o.Models = None,
    texts: o.Texts = None,
    pairs: o.PairsFile = None,
    n: o.N = None,
    column: o.Column = None,
    perturbations: o.Kinds = None,
    rates: o.Rates = None,
    metrics: o.Metrics = None,
    method: o.Method = None,
    component: Annotated[list[str] | None, flag("head (the default), attention, mlp or residual; repeatable.")] = None,
    layer: Annotated[list[int] | None, flag("Only this layer; repeatable.", metavar="N")] = None,
    head: Annotated[
        list[str] | None, flag("Only this head, as 5 or as 9.5 for one layer's; repeatable.", metavar="HEAD")
    ] = None,
    positions: Annotated[
        str | None, flag("all (the default), edited, untouched, or clean positions such as 3,4,-1.", metavar="WHICH")
    ] = None,
    by_position: Annotated[bool, Option("--by-position", help="Patch one position at a time.")] = False,
    direction: Annotated[str | None, flag("clean_to_perturbed (the default) or perturbed_to_clean.")] = None,
    ablation: Annotated[str | None, flag("Patch in zero or the mean, not the other run's values.")] = None,
    top: Annotated[int | None, flag("How many cells screening patches exactly. Default: 20.", metavar="N")] = None,
    out: o.Folder = Path("outputs/patch"),
    protocol: o.Protocol = None,
    seed: o.Seed = None,
    max_tokens: o.MaxTokens = None,
    generate: o.Generate = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    engine: o.Engine = None,
    precision: o.Precision = None,
    memory_gb: o.MemoryGb = None,
    trust_remote_code: o.Trust = False,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
    dry_run: o.DryRun = False,
    progress: o.Progress = True,
) -> int:
    """Run a patching sweep, by default on token noise."""
    flags = dict(locals())
    sweep = _given(
        metrics=metrics,
        method=method,
        component=component,
        layers=layer,
        heads=[one.split(".") if "." in one else one for one in head or ()],
        positions=positions if positions is None or positions.isalpha() else positions.split(","),
        by_position=by_position,
        direction=direction,
        ablation=ablation,
        top=top,
    )
    defaults = {} if pairs else {"perturbations": "token"}
    study = pp.Study(**defaults | _settings(flags), analyses="patching", patching=sweep)
    results = _execute([study], flags, out)
    if results is None:
        return 0
    show_table(results.patching.highlights().head(15))
    if study.patching.method == "screened":
        say()
        show_table(results.patching.agreement())
    return _finish(results, [study])


def _prepare(flags: dict[str, Any]) -> tuple["Study", list[str], Any]:
    """Checked settings and texts, and only then the model."""
    from perturbprop.results.files import check_table_path

    study = pp.Study(**_settings(flags))
    if flags["out"] is not None:
        check_table_path(flags["out"])
    texts = pp.load_texts(study.texts, study.n, column=study.column)
    return (
        study,
        texts,
        pp.load_model(flags["model"], **study.model_dump(include={"device", "dtype", "engine", "trust_remote_code"})),
    )


def perturb(
    model: o.Model = "gpt2",
    texts: o.Texts = None,
    n: o.N = None,
    column: o.Column = None,
    perturbations: o.Kinds = None,
    rates: o.Rates = None,
    out: o.TableFile = None,
    protocol: o.Protocol = None,
    seed: o.Seed = None,
    max_tokens: o.MaxTokens = None,
    trust_remote_code: o.Trust = False,
) -> None:
    """Show pairs, or save them. By default the perturbation is typo."""
    study, passages, loaded = _prepare({**locals(), "perturbations": perturbations or "typo"})
    import pandas as pd

    from perturbprop.results.files import save_table

    window: dict[str, Any] = {"max_tokens": study.max_tokens or 128, "protocol": study.protocol}
    frames = []
    for kind in study.perturbations:
        for rate in study.rates:
            made = pp.perturb(loaded, passages, kind, rate, study.seed, **window)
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
    study, passages, loaded = _prepare(dict(locals()))
    scores = pp.head_scores(
        loaded,
        passages,
        protocol=study.protocol,
        max_tokens=study.max_tokens or 128,
        seed=study.seed,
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
    say(f"Report: {results.write_report()}")
    if csv:
        say(f"Tables: {results.export_csv()}")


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
    from perturbprop.results.files import save_table
    from perturbprop.study.claims import MODELS, judge
    from perturbprop.study.reproduction import paper_studies

    studies = paper_studies(
        models or MODELS, texts, n, **_given(analyses=analyses, shortlists=shortlists, protocol=protocol, device=device)
    )
    results = _execute(studies, flags, out)
    if results is None:
        return 0
    verdicts = judge(results)
    save_table(verdicts, out / "verdicts.csv")
    show_table(verdicts)
    return _finish(results, studies)
