"""What a study can be asked for. Nothing heavy is imported, so that a mistake is reported at once."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from perturbprop.analyses.patching.specification import Specification, check_steps_apply
from perturbprop.errors import InputError, as_list, check_choice, check_rate
from perturbprop.inputs.perturbations.kinds import PAPER_PERTURBATIONS, PERTURBATIONS
from perturbprop.settings import SEVERAL, Count, Index, Settings, distinct
lazy from perturbprop.metrics.table import PATCHING_METRICS

DEFAULT_ANALYSES = ("behavior", "geometry", "attention", "patching")
TASK_ANALYSES = ("answers", "word_recovery", "patching")
# The arguments of `load_task`.
TASK_SETTINGS = ("template", "chat", "system", "few_shot", "question", "answer", "choices", "answer_as", "bos")
PAIR_COLUMNS = ("clean", "perturbed", "correct", "incorrect")


def name_of(choice: Any) -> str:
    """What the tables call a perturbation or metric, which is a built-in's name or the user's function."""
    return choice if isinstance(choice, str) else choice.__name__


def _rate(value: Any) -> Any:
    check_rate(value)
    return value


def _plain(value: Any) -> Any:
    """Words, positions and spans in the values that a manifest can hold."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if value is not None and not isinstance(value, str | int):
        raise InputError(f"only and marks take words and whole numbers, not {type(value).__name__} values.")
    return value


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise InputError(f"only_pattern is no regular expression ({error}): correct it.") from None
    return text


def _with_named_functions(value: Any) -> list[Any]:
    """Give every function a `__name__`: its own, or its key if it comes in a dict."""
    choices = []
    for entry in as_list(value):
        for key, choice in entry.items() if isinstance(entry, Mapping) else [(None, entry)]:
            if not callable(choice):
                choices.append(entry)  # a built-in's name, or a mistake that `_check_choices` reports
                continue
            own = getattr(getattr(choice, "func", choice), "__name__", type(choice).__name__)
            name = str(key or getattr(choice, "__name__", own)).strip("<>")
            if name != getattr(choice, "__name__", None):
                choice = partial(choice)
                choice.__name__ = name  # type: ignore[attr-defined]
            choices.append(choice)
    return choices


def _check_choices(what: str, choices: Sequence[Any], built_in: Collection[str], reserved: Sequence[str] = ()) -> None:
    functions: dict[str, Any] = {}
    for function in filter(callable, choices):
        name = name_of(function)
        if name in (*built_in, *reserved) or functions.setdefault(name, function) is not function:
            raise InputError(f"The name {name!r} is taken by another {what}: rename it, as in {{'mine': function}}.")
    for choice in choices:
        if not callable(choice):
            check_choice(what, choice, [*built_in, *functions])


Rates = Annotated[list[Annotated[float, BeforeValidator(_rate)]], *SEVERAL]
Choices = Annotated[list[Any], BeforeValidator(_with_named_functions), Field(min_length=1)]
Revisions = Annotated[list[str], Field(min_length=1), AfterValidator(distinct)]


class AnalysisSettings(Settings):
    """The table of one analysis. A new option's default must do what the analysis did before it had the option."""

    scope: ClassVar[set[str]]  # the keys that choose which units are run, and leave each unit's numbers alone

    def options(self) -> dict[str, Any]:
        """The keys that change the numbers, as arguments of the analysis's Python call."""
        return self.model_dump(mode="json", exclude=self.scope)


class SweepSettings(AnalysisSettings):
    """Which conditions are patched, on how many passages and by which metrics."""

    scope = {"passages", "perturbations", "rates", "metrics"}

    passages: Count | None = None
    perturbations: Choices | None = None
    rates: Rates | None = None
    metrics: Choices = ["kl"]  # for a task, the plan makes the default `answer_logprob`
    broken: bool = False  # patch only the questions that the perturbation broke


class PatchingSettings(SweepSettings, Specification):
    """A sweep's scope, beside `patch`'s own specification."""

    @model_validator(mode="after")
    def _metrics_fit_the_method(self) -> Self:
        if "metrics" in self.model_fields_set or self.method != "exact":
            _check_choices("metric", self.metrics, PATCHING_METRICS)
            self.check_metrics(
                PATCHING_METRICS[name] for name in map(name_of, self.metrics) if name in PATCHING_METRICS
            )
        return self

    @property
    def ranks_all_passages(self) -> bool:
        """Screening picks its cells from all passages at once, so such a sweep cannot be cut into groups."""
        return self.method == "screened"

    @property
    def passes(self) -> float:
        """Roughly how many forward passes one pair's sweep costs."""
        return {"exact": 60, "screened": 18, "integrated": 2 * self.steps + 2, "attribution": 4}[self.method]

    def check_cells(self, n_layers: int, n_heads: int) -> None:
        """Refuse a layer or head that a model of this shape lacks. Neurons are checked once it is loaded."""
        self.model_copy(update={"neurons": None}).nodes(n_layers, {"head": n_heads, "kv_head": n_heads, "neuron": 1})

    @property
    def selects_cells(self) -> bool:
        return self.layers is not None or self.heads is not None


class CircuitSettings(SweepSettings):
    """A search's scope, and the arguments of `find_circuit` and `faithfulness`."""

    method: Literal["integrated", "attribution", "exact"] = "integrated"
    steps: Count = 5
    verify: Index = 100
    sizes: Annotated[list[Index], *SEVERAL] | None = None
    hold_out: bool = True  # find the circuit on every other pair, and test its faithfulness on the rest

    @model_validator(mode="after")
    def _metrics_can_score_edges(self) -> Self:
        if "metrics" in self.model_fields_set:
            usable = [name for name, metric in PATCHING_METRICS.items() if not metric.of_continuations]
            _check_choices("circuit metric", self.metrics, usable)
        return self

    @model_validator(mode="after")
    def _steps_apply(self) -> Self:
        if "steps" in self.model_fields_set:
            check_steps_apply(self.method)
        return self

    @property
    def passes(self) -> float:
        """Roughly how many forward passes one pair costs."""
        scores = {"exact": 15_000, "integrated": 2 * self.steps + 2, "attribution": 4}[self.method]
        return (scores + self.verify / 3 + 30) / (2 if self.hold_out else 1)


class HotflipSettings(AnalysisSettings):
    """Which rates are attacked, on how many passages, and the arguments of `hotflip`."""

    scope = {"passages", "rates", "shortlists"}

    passages: Count | None = None
    rates: Rates | None = None
    candidates: Count = 50
    search: Literal["exact", "fast"] = "exact"
    objective: Literal["nll", "untouched"] = "nll"
    shortlists: list[Count] = []  # further lengths of shortlist, for the ablation


class StudySettings(Settings):
    """Every key of a study. docs/studies.md says what each means."""

    models: Annotated[list[Any], *SEVERAL] = ["gpt2"]
    revisions: dict[str, str | Revisions] | Annotated[Revisions, BeforeValidator(as_list)] = {}
    texts: Any = Field("sample", repr=False)
    n: Count | None = None
    column: str | None = None
    pairs: Any = Field(None, repr=False)
    clean: str | None = None
    perturbed: str | None = None
    correct: str | None = None
    incorrect: str | None = None
    task: Any = Field(None, repr=False)
    template: str = "{question}"
    chat: bool = False
    system: str | None = None
    few_shot: str = ""
    question: str | None = None
    answer: str | None = None
    choices: bool | str | list[str] | None = None
    answer_as: str | None = None
    bos: bool | None = None
    judge: Callable[..., Any] | None = None
    passages: Count | None = None
    perturbations: Choices = list(PAPER_PERTURBATIONS)
    rates: Rates = [0.3]
    edits: Count | None = None
    only: Annotated[Any, BeforeValidator(_plain)] = Field(None, repr=False)
    only_pattern: Annotated[str, AfterValidator(_pattern)] | None = None
    marks: dict[str, Annotated[Any, BeforeValidator(_plain)]] = Field({}, repr=False)
    seeds: Annotated[list[Index], *SEVERAL] = [0]
    analyses: Annotated[list[str], *SEVERAL] | None = None
    protocol: Literal["aligned", "paper"] = "aligned"
    max_tokens: Count | None = None
    generate: Index = 32
    drop_dimensions: Index = 5
    patching: PatchingSettings = PatchingSettings()
    circuit: CircuitSettings = CircuitSettings()
    hotflip: HotflipSettings = HotflipSettings()
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    engine: Literal["auto", "hooks", "fused"] = "auto"
    device: str | None = None
    batch_size: Count | None = None
    memory_gb: Annotated[float, Field(gt=0)] | None = None
    trust_remote_code: bool = False

    def __init__(self, **settings: Any) -> None:
        if "seed" in settings:
            if "seeds" in settings:
                raise InputError("The study has both seed and seeds: list them all under seeds.")
            settings["seeds"] = settings.pop("seed")
        if isinstance(settings.get("only"), re.Pattern):
            pattern = settings.pop("only")
            flags = "".join(letter for letter in "aimsx" if pattern.flags & getattr(re, letter.upper()))
            settings["only_pattern"] = f"(?{flags})" * bool(flags) + pattern.pattern
        if settings.get("edits") is not None and "perturbations" not in settings and "pairs" not in settings:
            settings["perturbations"] = [name for name in PAPER_PERTURBATIONS if PERTURBATIONS[name].countable]
        super().__init__(**settings)

    @model_validator(mode="after")
    def _task_fits(self) -> Self:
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
    def _edits_fit(self) -> Self:
        if self.only is not None and self.only_pattern is not None:
            raise InputError("Both only and only_pattern say where to edit: give one of them.")
        if self.edits is not None:
            if "rates" in self.model_fields_set or self.patching.rates or self.circuit.rates:
                raise InputError("Both rates and edits say how much to edit: give one of them.")
            for kind in self._perturbations if not self.own_pairs else ():
                if callable(kind) or (kind in PERTURBATIONS and not PERTURBATIONS[kind].countable):
                    raise InputError(f"{name_of(kind)!r} makes no separate edits that edits could count: give rates.")
        return self

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        given = self.model_fields_set
        if self.own_pairs:
            if unused := given & {"texts", "n", "column", "perturbations", "rates", "edits", "only", "only_pattern"}:
                raise InputError(
                    f"Your own pairs are not read from texts or perturbed again: drop the setting {min(unused)}."
                )
            if len(self.seeds) > 1:
                raise InputError("Your own pairs are the same under every seed: drop the setting seeds.")
            if "hotflip" in self.chosen:
                raise InputError("HotFlip makes its own pairs: give it texts, not pairs.")
        elif unused := given & set(PAIR_COLUMNS):
            raise InputError(f"The setting {min(unused)} names a column of your own pairs: give pairs, or drop it.")
        for analysis in given:
            if isinstance(getattr(self, analysis), AnalysisSettings) and analysis not in self.chosen:
                raise InputError(f"There are {analysis} settings, but no such analysis: add {analysis!r} to analyses.")
        _check_choices("perturbation", self._perturbations, PERTURBATIONS, ["custom", "hotflip", "hotflip_control"])
        own = list(filter(callable, [*self.patching.metrics, *self.circuit.metrics]))
        _check_choices("metric", own, ())
        names = [os.fspath(model) for model in self.models if isinstance(model, str | os.PathLike)]
        for name in self.revisions if isinstance(self.revisions, dict) else ():
            check_choice("model in revisions", name, names)
        return self

    @property
    def own_pairs(self) -> bool:
        return self.pairs is not None

    @property
    def chosen(self) -> Sequence[str]:
        """The analyses to run."""
        return self.analyses or (DEFAULT_ANALYSES if self.task is None else TASK_ANALYSES)

    @property
    def _perturbations(self) -> list[Any]:
        return [*self.perturbations, *(self.patching.perturbations or ()), *(self.circuit.perturbations or ())]

    @property
    def functions(self) -> dict[str, Callable[..., Any]]:
        """The user's functions, under labels such as `perturbation my_typo` and `metric my_loss`."""
        roles = {"perturbation": self._perturbations, "metric": [*self.patching.metrics, *self.circuit.metrics]}
        named = {f"{role} {name_of(one)}": one for role, choices in roles.items() for one in choices if callable(one)}
        return named | ({} if self.judge is None else {"judge": self.judge})

    def value_of(self, key: str) -> Any:
        """A setting as far as it changes a unit's numbers, in plain values."""
        value = getattr(self, key)
        if callable(value):
            return True  # a function is known by its fingerprint, and a change in that outdates units
        return value.options() if isinstance(value, AnalysisSettings) else value
