"""The settings that every study has, whatever its analyses, and the base of an analysis's own table of settings.

Each field's docstring is its help, in `help(pp.Study)` and on the command line.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from perturbprop.errors import InputError, as_list, check_choice, check_rate, to_builtin
from perturbprop.framework.choices import Choice, Choices
from perturbprop.inputs.perturbations.kinds import PAPER_PERTURBATIONS, PERTURBATIONS
from perturbprop.options import NO_FLAG, ONE_OR_MORE, Flag, NonNegativeInt, Options, PositiveInt
lazy from perturbprop.inputs.files.text_formats import read_text

# These settings are passed on to `load_task` and to `load_pairs`.
TASK_SETTINGS = ("template", "chat", "system", "few_shot", "question", "answer", "choices", "answer_as", "bos")
PAIR_COLUMNS = ("clean", "perturbed", "correct", "incorrect")


def _checked_rate(value: object) -> object:
    check_rate(value)
    return value


def _plain_values(value: object) -> object:
    """Returns words, positions and spans as the lists, strings and integers that a manifest can hold."""
    value = to_builtin(value)
    if isinstance(value, list | tuple):
        return list(map(_plain_values, value))
    if value is not None and not isinstance(value, str | int):
        raise InputError(f"only and marks take words and whole numbers, not {type(value).__name__} values.")
    return value


def _checked_pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise InputError(f"only_pattern is no regular expression ({error}): correct it.") from None
    return text


def _pattern_text(pattern: re.Pattern[str]) -> str:
    """Returns a compiled pattern as text, with its flags written into it."""
    flags = "".join(letter for letter in "aimsx" if pattern.flags & getattr(re, letter.upper()))
    return f"(?{flags}){pattern.pattern}" if flags else pattern.pattern


def _with_line_breaks(text: str) -> str:
    r"""Reads the two characters `\n`, which a shell leaves as they are, as a line break."""
    return text.replace("\\n", "\n")


def _file_content(path: str) -> str:
    return read_text(Path(path))


def _name_and_place(text: str) -> tuple[str, int | str]:
    name, _, place = text.partition("=")
    if not name or not place:
        raise InputError(f"--mark {text!r} lacks a name or a place: write it as END=-1, S2=John or S2={{COLUMN}}.")
    is_position = re.fullmatch(r"-?[0-9]+", place)
    return name, int(place) if is_position else place


Rates = Annotated[list[Annotated[float, BeforeValidator(_checked_rate)]], *ONE_OR_MORE]
_Revisions = Annotated[list[str], *ONE_OR_MORE]
_Places = Annotated[Any, BeforeValidator(_plain_values)]

_TEMPLATE_FLAG = Flag(metavar="TEXT", hint=r"Write \n for a line break.", parse=_with_line_breaks)
_FEW_SHOT_FLAG = Flag(metavar="FILE", hint="They are read from this file.", parse=_file_content)
_NO_CHOICES_FLAG = Flag("--no-choices", help="Have the model write its answers, and not choose them.", sets=False)
_MARK_FLAG = Flag("--mark", "NAME=PLACE", "Write END=-1, S2=John or S2={COLUMN}.", parse=_name_and_place)
_PERTURBATION_FLAG = Flag("--perturbation", choices=lambda: list(PERTURBATIONS))


class StudySettings(Options):
    """The settings of a study that belong to no analysis."""

    # The models

    models: Annotated[list[Any], *ONE_OR_MORE, Flag("--model")] = ["gpt2"]
    """Hub names or folders. A study that runs in one process also takes loaded models."""

    revisions: Annotated[dict[str, str | _Revisions] | _Revisions, Flag("--revision", repeatable=True)] = {}
    """Hub branches, tags or commits at which to run each model."""

    # The samples: texts, pairs or a task

    texts: Annotated[Any, Flag(metavar="SOURCE")] = "sample"
    """The passages: a file, `-` for standard input, `wikitext2` or `sample`."""

    n: PositiveInt | None = None
    """Use a seeded sample of this many passages or questions, and not all."""

    column: str | None = None
    """The column that holds the passages."""

    pairs: Annotated[Any, Flag(metavar="FILE")] = None
    """Your own pairs, in place of texts and perturbations: a file with the columns `clean` and `perturbed`."""

    clean: str | None = None
    """The pairs' column of clean texts."""

    perturbed: str | None = None
    """The pairs' column of perturbed texts."""

    correct: str | None = None
    """The pairs' column of correct answers."""

    incorrect: str | None = None
    """The pairs' column of incorrect answers."""

    task: Annotated[Any, Flag(metavar="FILE")] = None
    """Questions with answers, in place of texts: a file, `-` or `sample`. Only the question is perturbed."""

    template: Annotated[str, _TEMPLATE_FLAG] = "{question}"
    """The text around each question."""

    chat: bool = False
    """Put each question into the model's chat template."""

    system: Annotated[str | None, Flag(metavar="TEXT")] = None
    """The chat's system prompt."""

    few_shot: Annotated[str, _FEW_SHOT_FLAG] = ""
    """Examples that are put before every question."""

    question: str | None = None
    """The task's column of questions."""

    answer: str | None = None
    """The task's column of answers."""

    choices: Annotated[bool | str | list[str] | None, Flag(repeatable=True), _NO_CHOICES_FLAG] = None
    """The task's column of choices, or one column for each choice."""

    answer_as: str | None = None
    """Read the task's answers as `index`, `index_from_1`, `letter` or `text`."""

    bos: Annotated[bool | None, NO_FLAG] = None
    """Whether a task's prompts start with the BOS token. By default the tokenizer decides."""

    passages: PositiveInt | None = None
    """Use only the first so many samples. A later run can raise it, and keeps what was computed."""

    # The conditions

    perturbations: Annotated[Choices, _PERTURBATION_FLAG] = list(PAPER_PERTURBATIONS)
    """What is done to the texts."""

    rates: Annotated[Rates, Flag("--rate", "RATE")] = [0.3]
    """The share of letters, words or tokens that is edited, from 0 to 1."""

    edits: PositiveInt | None = None
    """Make exactly this many edits in each text, in place of a rate."""

    only: Annotated[_Places, Flag(metavar="WORD")] = None
    """Edit only this word, or with `{COLUMN}` each row's own."""

    only_pattern: Annotated[Annotated[str, AfterValidator(_checked_pattern)] | None, Flag(metavar="REGEX")] = None
    """Edit only what this regular expression matches."""

    marks: Annotated[dict[str, _Places], _MARK_FLAG] = {}
    """Names for positions, each given as a position, as a text, or as `{COLUMN}` for each row's own."""

    seeds: Annotated[list[NonNegativeInt], *ONE_OR_MORE, Flag("--seed")] = [0]
    """Each condition is drawn once for each seed."""

    protocol: Literal["aligned", "paper"] = "aligned"
    """How the two sides of a pair are matched: by their text, or position by position as in the paper."""

    max_tokens: PositiveInt | None = None
    """Cut passages to this many tokens, by default 128. Your own pairs are not cut by default, and a task never is."""

    analyses: Annotated[Choices | None, Flag("--analysis")] = None
    """What is measured. By default the three levels, or for a task its answers and word recovery; and a small sweep."""

    # How the models are run

    device: str | None = None
    """`cpu`, `cuda`, `cuda:1` or `mps`. By default TransformerLens chooses."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """How the weights are stored. `auto` takes float32 where there is room to spare, and otherwise the checkpoint's."""

    engine: Literal["auto", "hooks", "fused"] = "auto"
    """Which implementation runs the model. `auto` takes the fused one wherever a probe confirms it."""

    precision: Literal["auto", "float32", "bfloat16", "native"] = "auto"
    """With `float32`, long sweeps take no path of reduced precision. `native` computes in the weights' own dtype."""

    memory_gb: Annotated[Annotated[float, Field(gt=0)] | None, Flag(metavar="GB")] = None
    """The memory for activations, which sets the batch sizes."""

    trust_remote_code: bool = False
    """Allow a model's own code to run."""

    def __init__(self, **given: Any) -> None:
        if isinstance(given.get("only"), re.Pattern):
            given["only_pattern"] = _pattern_text(given.pop("only"))
        if "edits" in given and not {"perturbations", "pairs"} & given.keys():
            given["perturbations"] = [name for name in PAPER_PERTURBATIONS if PERTURBATIONS[name].countable]
        super().__init__(**given)

    @property
    def own_pairs(self) -> bool:
        """Whether the user gave the pairs, so that nothing is perturbed."""
        return self.pairs is not None

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        given = self.model_fields_set
        if self.task is None:
            if unused := given & set(TASK_SETTINGS):
                raise InputError(f"The setting {min(unused)} belongs to a task: give task, or drop it.")
        elif unused := given & {"texts", "column", "pairs"}:
            raise InputError(f"A task's questions take the place of texts and pairs: drop the setting {min(unused)}.")
        elif self.protocol == "paper":
            raise InputError("The paper protocol cuts its texts, and a task's prompt is never cut: use 'aligned'.")
        return self

    @model_validator(mode="after")
    def _check_where_to_edit(self) -> Self:
        if self.only is not None and self.only_pattern is not None:
            raise InputError("Both only and only_pattern say where to edit: give one of them.")
        return self

    @model_validator(mode="after")
    def _check_own_pairs(self) -> Self:
        given = self.model_fields_set
        if not self.own_pairs:
            if unused := given & set(PAIR_COLUMNS):
                raise InputError(f"The setting {min(unused)} names a column of your own pairs: give pairs, or drop it.")
        elif unused := given & {"texts", "n", "column", "perturbations", "rates", "edits", "only", "only_pattern"}:
            raise InputError(
                f"Your own pairs are not read from texts or perturbed again: drop the setting {min(unused)}."
            )
        elif len(self.seeds) > 1:
            raise InputError("Your own pairs are the same under every seed: drop the setting seeds.")
        return self

    @model_validator(mode="after")
    def _check_revisions(self) -> Self:
        if isinstance(self.revisions, dict):
            names = [os.fspath(model) for model in self.models if isinstance(model, str | os.PathLike)]
            for name in self.revisions:
                check_choice("model in revisions", name, names)
        return self


class AnalysisSettings(Options):
    """The table of one analysis in a study, such as `[patching]`.

    Options at their default are left out of a shard's key. So a new option's default must do what the analysis did
    before it had that option.
    """

    # These keys choose which shards are run, and leave each shard's numbers alone.
    scope: ClassVar[frozenset[str]] = frozenset()

    def that_change_numbers(self) -> dict[str, Any]:
        """Returns the keys outside `scope` with their values, as a manifest holds them."""
        return self.model_dump(mode="json", exclude=set(self.scope))

    def listed(self, key: Literal["perturbations", "rates", "metrics"]) -> Sequence[Choice]:
        """Returns what the table lists under one of these keys, which the study checks together with its own."""
        return as_list(getattr(self, key, None) or [])
