"""Declares HotFlip as a source of pairs in a study, and its repetition with other lengths of shortlist."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Annotated

lazy import pandas as pd

from perturbprop.analyses.hotflip.options import ATTACK, CONTROL, HotflipOptions
from perturbprop.framework.analysis import PAIR_TABLES, PAIRS, Analysis
from perturbprop.framework.design import StudyDesign
from perturbprop.framework.search import Search
from perturbprop.framework.settings import AnalysisSettings, Rates
from perturbprop.framework.shards import Frames, Request, Shard, WorkItem
from perturbprop.options import NO_FLAG, Flag, PositiveInt
lazy from perturbprop.analyses.hotflip import report
lazy from perturbprop.analyses.hotflip.attack import attack_windows
lazy from perturbprop.analyses.hotflip.evaluation import shortlist_rows
lazy from perturbprop.analyses.hotflip.result import AttackComparison, ShortlistAblation
lazy from perturbprop.engine.model import Model
lazy from perturbprop.framework.claims import Finding
lazy from perturbprop.framework.pairs import labelled, pair_tables
lazy from perturbprop.framework.report_items import Item
lazy from perturbprop.framework.samples import only_of, texts_of
lazy from perturbprop.framework.study_tables import StudyTables
lazy from perturbprop.inputs.pairs.builder import PairBuilder
lazy from perturbprop.inputs.perturbations.windows import find_windows

SEARCH_VERSIONS = {"exact": 1, "fast": 1}  # raise one when that search alone changes
_TYPICAL_TOKENS = 128
_TRIAL_RATE = 0.06  # a dry run times only a few steps


class HotflipSettings(AnalysisSettings, HotflipOptions):
    """Which rates are attacked in a study, and on how many passages, beside the options of `hotflip`."""

    table = "hotflip"
    scope = frozenset({"passages", "rates", "shortlists"})

    passages: Annotated[PositiveInt | None, Flag("--hotflip-passages", in_run="every")] = None
    """Attack only the first so many samples."""

    rates: Annotated[Rates | None, NO_FLAG] = None
    """Attack at these rates, in place of the study's."""

    shortlists: Annotated[list[PositiveInt], NO_FLAG] = []
    """Further lengths of shortlist, with which the attack is repeated."""


class _Attacking(Analysis):
    """Attacks one passage at a time. A series' variant, if it has one, is its length of shortlist."""

    version = 2
    options = (HotflipSettings,)
    rests_on = ("hotflip", "precision")
    section = "HotFlip"

    @property
    def chosen_by(self) -> tuple[str, ...]:
        return ("hotflip",)

    def searches(self, study: StudyDesign) -> list[Request]:
        hotflip = study.options(HotflipSettings)
        basis = ((f"search {hotflip.search}", SEARCH_VERSIONS[hotflip.search]),)
        return [
            Request(self.name, condition, passages=hotflip.passages, shard_size=1, basis=basis)
            for condition in study.conditions([ATTACK], hotflip.rates or study.settings.rates)
        ]

    def _options_of(self, study: StudyDesign, shard: Shard) -> HotflipOptions:
        hotflip = study.options(HotflipSettings)
        return hotflip.model_copy(update={"candidates": shard.series.variant or hotflip.candidates})

    def cost(self, study: StudyDesign, shard: Shard) -> float:
        options = self._options_of(study, shard)
        passes_per_step = 5 if options.search == "fast" else 2 + options.candidates / 3
        steps = _TYPICAL_TOKENS * (shard.series.condition.rate or 0)
        return shard.size * (1 + steps * passes_per_step)

    def trial(self, study: StudyDesign, shard: Shard) -> Shard:
        condition = shard.series.condition
        milder = condition._replace(rate=min(condition.rate or 0, _TRIAL_RATE))
        return shard._replace(series=replace(shard.series, condition=milder))

    def compute(self, model: Model, study: StudyDesign, work: WorkItem) -> dict[Shard, Frames]:
        (shard,) = work.shards
        _, rate, seed = shard.series.condition
        options = self._options_of(study, shard)
        builder = PairBuilder(model, study.settings.protocol)
        texts = texts_of(work.columns)
        windows = find_windows(builder, texts, study.settings.max_tokens, shard.start, only_of(work.columns))
        attack, control = attack_windows(model, builder, windows, rate or 0, seed or 0, options, progress=False)
        tables = pair_tables(model, attack, control)
        if attack:
            tables["hotflip_steps"] = labelled(attack.steps, model, attack)
            tables["shortlist"] = labelled(shortlist_rows(model, attack, options.candidates), model, attack)
        return {shard: tables}


class HotflipAnalysis(_Attacking, Search):
    name = "attack"
    tables = (*PAIR_TABLES, "hotflip_steps", "shortlist")
    always_measured = ("behavior", "geometry")
    own_conditions = frozendict(
        {
            ATTACK: "Replaces the tokens that raise the model's loss most, as found by its gradient.",
            CONTROL: "Puts random tokens in the places that HotFlip chose.",
        }
    )

    order = 60
    results = frozendict(attack=lambda study: AttackComparison.of(study.levels))

    def is_in(self, study: StudyTables) -> bool:
        return study.has("behavior") and ATTACK in set(study.frames["behavior"]["perturbation"].unique())

    def conclusions(self, study: StudyTables) -> Mapping[str, pd.DataFrame]:
        is_measured = {ATTACK, CONTROL} <= set(study.disruption.frame["perturbation"])
        return {"attack_against_control": study.attack.summary()} if is_measured else {}

    def findings(self, study: StudyTables) -> Iterable[Finding]:
        return report.findings(study.attack) if "attack_against_control" in study.conclusions else ()

    def report(self, study: StudyTables) -> Iterable[Item]:
        return report.attack_section(study.attack) if "attack_against_control" in study.conclusions else ()


class ShortlistAnalysis(_Attacking):
    name = "shortlist"
    tables = ("shortlist",)
    builds_on = (PAIRS, HotflipAnalysis.name)

    order = 61
    results = frozendict(shortlist=lambda study: study.table(ShortlistAblation, "shortlist"))

    def requests(self, study: StudyDesign) -> Iterator[Request]:
        hotflip = study.options(HotflipSettings)
        # The attack itself writes the rows of its own length.
        for length in sorted(set(hotflip.shortlists) - {hotflip.candidates}):
            for search in self.searches(study):
                yield replace(search, variant=length)

    def report(self, study: StudyTables) -> Iterable[Item]:
        return report.shortlist_section(study.shortlist)


ANALYSES = [HotflipAnalysis(), ShortlistAnalysis()]
