"""`StudyDesign`: everything that a study was asked to do, checked, before any text is read or model loaded."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from perturbprop.errors import InputError, check_choice
from perturbprop.framework.choices import Choice, check_choices, choice_name
from perturbprop.framework.settings import AnalysisSettings, StudySettings
from perturbprop.framework.shards import Condition
from perturbprop.inputs.perturbations.kinds import PERTURBATIONS
from perturbprop.metrics.table import PATCHING_METRICS
from perturbprop.options import Options

if TYPE_CHECKING:  # an analysis is given the design, and so imports this module
    from perturbprop.framework.analysis import Analysis

OWN_PAIRS = "custom"  # the perturbation that the tables give to the user's own pairs


def option_classes(analyses: Iterable[Analysis]) -> list[type[Options]]:
    """Returns each class of options that any of the analyses has, once."""
    return list(dict.fromkeys(options for analysis in analyses for options in analysis.options))


def study_keys(analyses: Iterable[Analysis]) -> list[str]:
    """Returns every key that a study of these analyses can have at its top level."""
    keys = list(StudySettings.model_fields)
    for options in option_classes(analyses):
        keys += [options.table] if options.table else options.model_fields
    return list(dict.fromkeys(keys))


@dataclass(frozen=True)
class StudyDesign:
    """A study's settings, its analyses, and their options.

    Attributes:
        settings: The settings that belong to no analysis.
        analyses: Every analysis that the study could run, by name: the built-in ones, and any of the user's.
        option_sets: The options of all those analyses, by their class.
    """

    settings: StudySettings
    analyses: Mapping[str, Analysis]
    option_sets: Mapping[type[Options], Options]

    @classmethod
    def from_keys(cls, given: Mapping[str, Any], analyses: Mapping[str, Analysis]) -> Self:
        """Gives each of a study's keys to the class that declares it, and checks that they fit together."""
        known_keys = study_keys(analyses.values())
        for key in given:
            check_choice("study key", key, known_keys)
        option_sets = {options: _parse_options(options, given) for options in option_classes(analyses.values())}
        study = cls(_parse_options(StudySettings, given), analyses, option_sets)
        study._check_tables_are_used(given)
        study._check_names()
        study._check_edits()
        for analysis in study.chosen:
            analysis.check_settings(study)
        return study

    def options[Kind: Options](self, kind: type[Kind]) -> Kind:
        """Returns the study's options of this class."""
        return cast(Kind, self.option_sets[kind])

    @cached_property
    def chosen(self) -> list[Analysis]:
        """The analyses that the study runs."""
        if self.settings.analyses is None:
            samples = "texts" if self.settings.task is None else "task"
            names = {analysis.name for analysis in self.analyses.values() if samples in analysis.default_for}
        else:
            names = set(map(choice_name, self.settings.analyses))
        return [analysis for analysis in self.analyses.values() if names & set(analysis.chosen_by)]

    def conditions(
        self, perturbations: Sequence[Choice] | None = None, rates: Sequence[float] | None = None
    ) -> list[Condition]:
        """Returns the study's conditions, or those of other perturbations or rates under its seeds."""
        settings = self.settings
        if settings.own_pairs:
            return [Condition(OWN_PAIRS, None, None)]
        names = dict.fromkeys(map(choice_name, perturbations or settings.perturbations))
        usual_rates: Sequence[float | None] = settings.rates if settings.edits is None else [None]
        return [
            Condition(name, rate, seed) for name in names for rate in rates or usual_rates for seed in settings.seeds
        ]

    @cached_property
    def functions(self) -> dict[str, Callable[..., Any]]:
        """The user's functions, under labels such as `perturbation my_typo`, `metric my_loss` and `judge`."""
        functions: dict[str, Callable[..., Any]] = {}
        for role, choices in (("perturbation", self._perturbations), ("metric", self._listed("metrics"))):
            functions |= {f"{role} {choice_name(choice)}": choice for choice in choices if callable(choice)}
        for options in self.option_sets.values():
            if options.table is None:
                functions |= {key: value for key, value in options if callable(value)}
        for analysis in self.chosen:
            functions |= analysis.functions()
        return functions

    def __getitem__(self, key: str) -> Any:
        """Returns the value of a top-level key: a setting, an option, or a whole table of options."""
        for options in (self.settings, *self.option_sets.values()):
            if options.table == key:
                return options
            if options.table is None and key in type(options).model_fields:
                return getattr(options, key)
        raise KeyError(key)

    def recorded_value(self, key: str) -> Any:
        """Returns a key's value as far as it changes a shard's numbers, in the plain form that a manifest holds."""
        value = self[key]
        if isinstance(value, AnalysisSettings):
            return value.that_change_numbers()
        if callable(value):
            return True  # a function is known by its fingerprint, and a change in that outdates shards
        return value

    def _listed(self, key: Literal["perturbations", "rates", "metrics"]) -> list[Choice]:
        """Returns all that the analyses' tables list under a key."""
        tables = [options for options in self.option_sets.values() if isinstance(options, AnalysisSettings)]
        return [choice for table in tables for choice in table.listed(key)]

    @property
    def _perturbations(self) -> list[Choice]:
        return [*self.settings.perturbations, *self._listed("perturbations")]

    def _check_tables_are_used(self, given: Mapping[str, object]) -> None:
        used = option_classes(self.chosen)
        for options in self.option_sets:
            if (table := options.table) in given and options not in used:
                raise InputError(f"There are {table} settings, but no such analysis: add {table!r} to analyses.")

    def _check_names(self) -> None:
        analyses = self.analyses.values()
        choosable = list(dict.fromkeys(name for analysis in analyses for name in analysis.chosen_by))
        for choice in self.settings.analyses or ():
            check_choice("analysis", choice_name(choice) if callable(choice) else choice, choosable)
        made_by_searches = [name for analysis in analyses for name in analysis.own_conditions]
        check_choices("perturbation", self._perturbations, PERTURBATIONS, [OWN_PAIRS, *made_by_searches])
        check_choices("metric", self._listed("metrics"), PATCHING_METRICS)

    def _check_edits(self) -> None:
        if self.settings.edits is None:
            return
        if "rates" in self.settings.model_fields_set:
            raise InputError("Both rates and edits say how much to edit: give one of them.")
        for choice in self._perturbations:
            if callable(choice) or (choice in PERTURBATIONS and not PERTURBATIONS[choice].countable):
                raise InputError(f"{choice_name(choice)!r} makes no separate edits that edits could count: give rates.")


def _parse_options[Kind: Options](kind: type[Kind], given: Mapping[str, Any]) -> Kind:
    """Returns one class's options, from its own table or from the top level of a study's keys."""
    if kind.table is None:
        return kind(**{key: value for key, value in given.items() if key in kind.model_fields})
    table = given.get(kind.table, {})
    if not isinstance(table, Mapping):
        raise InputError(f"{kind.table} cannot be {table!r}: it should be a table of settings.")
    return kind(**table)
