"""`evaluate`: a model's answers to the clean and the perturbed form of each question."""

from collections.abc import Sequence

import pandas as pd

from perturbprop.analyses.answers.asking import Examiner
from perturbprop.analyses.answers.options import EvaluateOptions, Judge
from perturbprop.analyses.answers.result import Answers
from perturbprop.analyses.conditions import checked_conditions, count_excluded, in_order_of
from perturbprop.engine.model import ModelLike, as_model
from perturbprop.errors import InputError
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.inputs.tasks.grading import holds_answer
from perturbprop.options import takes

NOTHING_TO_JUDGE = (
    "judge grades written answers, and here the model only chooses: drop it, or load the task with choices=False."
)
NOTHING_WRITTEN = "With generate=0 the model writes nothing, and these questions have no choices: raise generate."


@takes(EvaluateOptions)
def evaluate(
    model: ModelLike,
    pairs: Pairs | Sequence[Pairs],
    *,
    generate: int = 32,
    judge: Judge | None = None,
    progress: bool = True,
) -> Answers:
    """Asks the model each question, clean and perturbed, to see which answers the perturbation breaks.

    With choices, the model's answer is the choice of highest summed log-probability. Without, it is the greedy
    continuation. Your own pairs choose between their `correct` and `incorrect` answers, if they have both.

    Args:
        model: A `Model` or a `TransformerBridge`.
        pairs: A task's pairs, or your own with `correct=`; or a list of such conditions, which share the clean runs.
        progress: Whether to show a progress bar.

    Returns:
        One row per question and condition, with `.summary()` for the accuracies and `.broken` for the samples lost.

    Example:
        >>> answers = pp.evaluate(model, pp.perturb(model, pp.load_task("sample"), "swap", edits=1))
        >>> answers.summary()
    """
    options = EvaluateOptions.from_call(locals())
    model = as_model(model)
    conditions = checked_conditions(model, pairs)
    _check_questions(conditions, options)

    with model.session() as engine:
        engine.expect_heavy_use()
        examiner = Examiner(engine, conditions, options.generate, options.judge or holds_answer)
        rows_by_condition = examiner.examine(progress)

    frames = []
    for condition, rows in zip(conditions, rows_by_condition, strict=True):
        labels = {"model": model.name, **condition.condition}
        frames.append(in_order_of(condition, pd.DataFrame([labels | row for row in rows])))
    info = {**model.describe(engine), "excluded": count_excluded(conditions)}
    return Answers(pd.concat(frames, ignore_index=True), info)


def has_written_answers(pairs: Pairs) -> bool:
    """Returns whether the model writes any of these answers, as opposed to choosing them all."""
    return any(len(pair.candidates) == 1 for pair in pairs)


def _check_questions(conditions: Sequence[Pairs], options: EvaluateOptions) -> None:
    if any(pair.correct is None for condition in conditions for pair in condition):
        raise InputError("These pairs have no answers: perturb a task from pp.load_task, or give your own correct=.")
    if any(map(has_written_answers, conditions)):
        if options.generate == 0:
            raise InputError(NOTHING_WRITTEN)
    elif options.judge is not None:
        raise InputError(NOTHING_TO_JUDGE)
