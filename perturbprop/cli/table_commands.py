"""The commands that make one table from one model, without a study's folder: `perturb`, and those of analyses."""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from typer import Option
lazy import pandas as pd

import perturbprop as pp
from perturbprop.cli.flags import flags_of, keys_from, with_flags
from perturbprop.cli.running import Progress
from perturbprop.cli.terminal import say, show_summary
from perturbprop.errors import InputError
from perturbprop.framework.commands import TableCommand
from perturbprop.framework.settings import StudySettings
lazy from perturbprop.inputs.perturbations.windows import PASSAGE_TOKENS
lazy from perturbprop.results.files import check_table_path, save_table
lazy from perturbprop.study.storage.exports import check_not_an_input

TableFile = Annotated[Path | None, Option(help="Save as .csv, .parquet or .jsonl.", metavar="FILE")]

_COMMON_KEYS = ("models", "revisions", "texts", "n", "column", "protocol", "seeds", "max_tokens", "trust_remote_code")
_PERTURB_FLAGS = flags_of(StudySettings, (*_COMMON_KEYS, "perturbations", "rates", "edits", "only", "only_pattern"))
_ANALYSIS_FLAGS = flags_of(StudySettings, (*_COMMON_KEYS, "device", "dtype", "engine"))


def _prepare(keys: Mapping[str, Any], out: Path | None) -> tuple[pp.Model, list[str], StudySettings]:
    """Checks the settings and the output, reads the texts, and only then loads the model."""
    settings = pp.Study(**keys).design.settings
    settings = settings.model_copy(update={"max_tokens": settings.max_tokens or PASSAGE_TOKENS})
    if len(settings.models) > 1 or len(settings.revisions) > 1:
        raise InputError("This command takes one model and one revision: use perturbprop run for several.")
    if out is not None:
        check_not_an_input([check_table_path(out)], [settings.texts])
    texts = pp.load_texts(settings.texts, settings.n, column=settings.column)
    options = settings.model_dump(include={"device", "dtype", "engine", "trust_remote_code"})
    model = pp.load_model(settings.models[0], revision=next(iter(settings.revisions), None), **options)
    return model, texts, settings


def for_analysis(command: TableCommand) -> Callable[..., None]:
    """Returns the command that computes an analysis's result, prints its highlights, and perhaps saves it."""

    @with_flags(_ANALYSIS_FLAGS)
    def compute(out: TableFile = None, progress: Progress = True, **typed: Any) -> None:
        keys = keys_from(_ANALYSIS_FLAGS, typed)
        if len(keys.get("seeds", ())) > 1:
            raise InputError("This command takes one seed: give --seed once.")
        result = command.compute(*_prepare(keys, out), progress)
        show_summary(result.highlights())
        if out is not None:
            result.save(out)
            say(f"Saved: {out}")

    return compute


@with_flags(_PERTURB_FLAGS)
def perturb(out: TableFile = None, **typed: Any) -> None:
    """Show pairs, or save them. Here the default perturbation is typo."""
    keys = {"perturbations": "typo"} | keys_from(_PERTURB_FLAGS, typed)
    frames = []
    for pairs in _each_condition(*_prepare(keys, out)):
        say(repr(pairs).strip("<>"))
        if out is not None:
            frames.append(pairs.to_frame().assign(**pairs.condition))
            continue
        for pair in pairs:
            say(f"{pair.sample:>4} clean      {pair.clean_text}")
            say(f"     perturbed  {pair.perturbed_text}")
    if out is not None:
        table = pd.concat(frames)
        # The texts are repeated under the names that --pairs reads.
        save_table(table.assign(clean=table["clean_text"], perturbed=table["perturbed_text"]), out)
        say(f"Saved: {out}")


def _each_condition(model: pp.Model, texts: list[str], settings: StudySettings) -> Iterator[pp.Pairs]:
    rates = settings.rates if settings.edits is None else [None]
    only = re.compile(settings.only_pattern) if settings.only_pattern else settings.only
    options = settings.model_dump(include={"max_tokens", "protocol", "edits"})
    for kind, rate, seed in product(settings.perturbations, rates, settings.seeds):
        yield pp.perturb(model, texts, kind, rate, seed, only=only, **options)
