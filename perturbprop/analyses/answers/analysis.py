"""Declares the analysis `answers`, which runs `evaluate` in a study."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

lazy import pandas as pd

from perturbprop.analyses.answers.options import EvaluateOptions
from perturbprop.errors import InputError
from perturbprop.framework.analysis import Analysis, GlossaryEntry
from perturbprop.framework.design import StudyDesign
from perturbprop.framework.shards import Frames, SampleColumns, Shard, WorkItem
lazy from perturbprop.analyses.answers import report
lazy from perturbprop.analyses.answers.evaluate import NOTHING_TO_JUDGE, NOTHING_WRITTEN, evaluate, has_written_answers
lazy from perturbprop.analyses.answers.result import Answers
lazy from perturbprop.engine.model import Model
lazy from perturbprop.framework.claims import Finding
lazy from perturbprop.framework.pairs import pairs_for
lazy from perturbprop.framework.report_items import Damage, Item
lazy from perturbprop.framework.samples import check_has_answers, questions_of, with_answers
lazy from perturbprop.framework.study_tables import StudyTables
lazy from perturbprop.inputs.pairs.pairs import Pairs
lazy from perturbprop.results.frames import rows_where


class AnswersAnalysis(Analysis):
    name = "answers"
    version = 2
    tables = ("answers",)
    default_for = ("task",)
    options = (EvaluateOptions,)
    rests_on = ("generate", "judge")
    shard_size = 64  # questions are short, so it takes this many to fill the engine's batches
    passes_per_sample = 0.3
    measures_searched_pairs = True

    order = 10
    section = "Answers"
    results = frozendict(answers=lambda study: study.table(Answers, "answers"))
    glossary = (
        GlossaryEntry(
            "Broken", r"\bbroken\b", "A question whose clean answer is correct and whose perturbed one is not."
        ),
        GlossaryEntry(
            "Fixed", r"\bfixed\b", "A question whose clean answer is wrong and whose perturbed one is correct."
        ),
    )

    def check_samples(self, study: StudyDesign, columns: SampleColumns) -> None:
        check_can_be_evaluated("The analysis 'answers'", study, columns)

    def scores_answers(self, variant: str | int | None) -> bool:
        return True

    def batch_key(self, study: StudyDesign, shard: Shard) -> Hashable:
        """All conditions of some questions are computed together, since they share the clean answers."""
        return self.name, shard.series.reads

    def compute(self, model: Model, study: StudyDesign, work: WorkItem) -> dict[Shard, Frames]:
        pairs_by_shard = {
            shard: with_answers(pairs_for(model, study, work, shard), work.columns) for shard in work.shards
        }
        conditions = [pairs for pairs in pairs_by_shard.values() if pairs]
        if not conditions:
            return {shard: {} for shard in work.shards}
        rows = evaluate_in_study(model, study, conditions).frame
        return {shard: {"answers": rows_where(rows, pairs.condition)} for shard, pairs in pairs_by_shard.items()}

    def conclusions(self, study: StudyTables) -> Mapping[str, pd.DataFrame]:
        return {"accuracy": study.answers.summary()}

    def findings(self, study: StudyTables) -> Iterable[Finding]:
        return report.findings(study.answers)

    def report(self, study: StudyTables) -> Iterable[Item]:
        return report.section(study.answers)

    def overview(self, study: StudyTables) -> Item:
        return report.accuracy_figure(study.answers)

    def damage(self, study: StudyTables) -> Damage:
        rows = study.frames["answers"]
        change = rows["logprob_perturbed"] - rows["logprob_clean"]
        return Damage(rows.assign(damage=change), "change in the answer's log-probability", lower_is_worse=True)


def check_can_be_evaluated(needed_by: str, study: StudyDesign, columns: SampleColumns) -> None:
    """Refuses samples that `evaluate` would refuse, before any model is loaded."""
    check_has_answers(needed_by, columns)
    if "question" in columns:
        are_any_written = not all(question.choices for question in questions_of(columns))
    else:
        are_any_written = "incorrect" not in columns
    options = study.options(EvaluateOptions)
    if are_any_written and options.generate == 0:
        raise InputError(NOTHING_WRITTEN)
    if not are_any_written and options.judge is not None:
        raise InputError(NOTHING_TO_JUDGE)


def evaluate_in_study(model: Model, study: StudyDesign, conditions: Sequence[Pairs]) -> Answers:
    """Runs `evaluate` under a study's options."""
    options = study.options(EvaluateOptions)
    # A task may mix choices with written answers, so one shard may have nothing for the judge.
    judge = options.judge if any(map(has_written_answers, conditions)) else None
    return evaluate(model, conditions, generate=options.generate, judge=judge, progress=False)


ANALYSES = [AnswersAnalysis()]
