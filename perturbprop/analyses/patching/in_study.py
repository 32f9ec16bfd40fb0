"""`SweepAnalysis`: what patching sweeps and circuits share in a study. Each has a series per condition and metric."""

from collections.abc import Iterator, Sequence

from perturbprop.analyses.answers.analysis import AnswersAnalysis, check_can_be_evaluated, evaluate_in_study
from perturbprop.analyses.patching.settings import SweepSettings
from perturbprop.errors import InputError
from perturbprop.framework.analysis import PAIRS, Analysis
from perturbprop.framework.choices import Choice, choice_name
from perturbprop.framework.design import StudyDesign
from perturbprop.framework.shards import Basis, Request, SampleColumns, WorkItem
from perturbprop.inputs.perturbations.kinds import PERTURBATIONS
from perturbprop.metrics.record import Metric
from perturbprop.metrics.table import METRICS
lazy from perturbprop.engine.model import Model
lazy from perturbprop.framework.pairs import pairs_for
lazy from perturbprop.framework.samples import check_has_answers, with_answers
lazy from perturbprop.inputs.pairs.pairs import Pairs


class SweepAnalysis(Analysis):
    """An analysis whose table of settings is a `SweepSettings`."""

    def sweep(self, study: StudyDesign) -> SweepSettings:
        """Returns its table of settings."""
        raise NotImplementedError

    def built_in_metrics(self, study: StudyDesign) -> list[Metric]:
        names = map(choice_name, self.sweep(study).metrics_in(study.settings))
        return [METRICS[name] for name in names if name in METRICS]

    def check_settings(self, study: StudyDesign) -> None:
        if study.settings.edits is not None and self.sweep(study).rates:
            raise InputError("Both rates and edits say how much to edit: give one of them.")

    def check_samples(self, study: StudyDesign, columns: SampleColumns) -> None:
        if self.sweep(study).broken:
            check_can_be_evaluated("Patching the broken questions", study, columns)
        for metric in self.built_in_metrics(study):
            if metric.name == "logit_diff" and not (
                {"correct", "incorrect"} <= columns.keys() or "question" in columns
            ):
                raise InputError(
                    "The metric 'logit_diff' needs your own pairs, with columns named correct and incorrect, or a task."
                )
            if metric.needs_answers:
                check_has_answers(f"The metric {metric.name!r}", columns)
            if metric.needs_index_alignment and study.settings.protocol == "aligned":
                self._check_aligned_by_index(study, metric)

    def _check_aligned_by_index(self, study: StudyDesign, metric: Metric) -> None:
        for name, _, _ in study.conditions(self.sweep(study).perturbations):
            if name in PERTURBATIONS and PERTURBATIONS[name].level == "text":
                raise InputError(
                    f"The metric {metric.name!r} needs pairs aligned by index, and {name} pairs are not: "
                    "use 'kl' or 'clean_nll'."
                )

    def sweep_requests(self, study: StudyDesign, passages: int | None, shard_size: int | None) -> Iterator[Request]:
        """Yields one series for each condition and metric, and the pairs that they run on."""
        sweep = self.sweep(study)
        conditions = study.conditions(sweep.perturbations, sweep.rates)
        for condition in conditions:
            yield Request(PAIRS, condition, passages=passages)
        for name in map(choice_name, sweep.metrics_in(study.settings)):
            rests_on = ["generate"] if name in METRICS and METRICS[name].of_continuations else []
            basis: Basis = ()
            if sweep.broken:  # which questions are broken rests on all that the answers rest on
                answers = study.analyses[AnswersAnalysis.name]
                rests_on += answers.rests_on
                basis = ((f"kind {answers.name}", answers.version),)
            for condition in conditions:
                yield Request(self.name, condition, name, passages, shard_size, rests_on, basis)

    def pairs_and_metrics(self, model: Model, study: StudyDesign, work: WorkItem) -> tuple[Pairs, Sequence[Choice]]:
        """Returns a work item's pairs, with their answers if those are needed, and the metric of each of its shards."""
        only_broken = self.sweep(study).broken
        names = [str(shard.series.variant) for shard in work.shards]
        pairs = pairs_for(model, study, work, work.shards[0])
        if only_broken or any(map(self.scores_answers, names)):
            pairs = with_answers(pairs, work.columns)
        if pairs and only_broken:
            pairs = pairs.select(evaluate_in_study(model, study, [pairs]).broken)
        return pairs, [study.functions.get(f"metric {name}", name) for name in names]
