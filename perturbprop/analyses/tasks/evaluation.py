"""`evaluate`: a model's answers to the clean and the perturbed form of each question."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from perturbprop.analyses.conditions import checked_conditions, in_order_of
from perturbprop.analyses.tasks.scoring import Candidates, Written, greedy_answers, log_probabilities
from perturbprop.analyses.tasks.sharing import common_start, resuming, samples_at_once
from perturbprop.engine.activations import Run
from perturbprop.engine.base import Engine
from perturbprop.engine.memory import in_batches
from perturbprop.engine.model import ModelLike, as_model
from perturbprop.errors import InputError, check_count
from perturbprop.inputs.pairs.pair import Pair
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.inputs.tasks.grading import holds_answer
from perturbprop.progress import progress_bar
from perturbprop.results.answers import Answers

Judge = Callable[[str, Sequence[str]], bool]
SIDES = ("clean", "perturbed")
Reply = dict[str, Any]  # one side's columns


def evaluate(
    model: ModelLike,
    pairs: Pairs | Sequence[Pairs],
    *,
    generate: int = 32,
    judge: Judge | None = None,
    progress: bool = True,
) -> Answers:
    """Ask the model each question, clean and perturbed, and see which answers the perturbation breaks.

    With choices, the model's answer is the choice of highest summed log-probability. Without, it is the greedy
    continuation. Your own pairs choose between their `correct` and `incorrect` answers, if they have both.

    Args:
        model: A `Model` or a `TransformerBridge`.
        pairs: A task's pairs, or your own with `correct=`; or a list of such conditions, which share the clean runs.
        generate: The most tokens in an answer that the model writes.
        judge: A function `(text, accepted) -> bool` that grades a written answer. By default the text must hold one
            of the accepted answers as whole words, case and punctuation aside.
        progress: Whether to show a progress bar.

    Returns:
        One row per question and condition, with `.summary()` for the accuracies and `.broken` for the samples lost.

    Example:
        >>> answers = pp.evaluate(model, pp.perturb(model, pp.load_task("sample"), "swap", edits=1))
        >>> answers.summary()
    """
    model = as_model(model)
    conditions = checked_conditions(model, pairs)
    check_count("generate", generate)
    if judge is not None and not callable(judge):
        raise InputError(f"judge must be a function of a text and the accepted answers, not {type(judge).__name__}.")
    if any(pair.correct is None for condition in conditions for pair in condition):
        raise InputError("These pairs have no answers: perturb a task from pp.load_task, or give your own correct=.")
    if judge is not None and not any(map(has_written_answers, conditions)):
        raise InputError(
            "judge grades written answers, and here the model only chooses: drop it, or give load_task choices=False."
        )

    samples = sorted({pair.sample for condition in conditions for pair in condition})
    found: dict[int, list[dict[str, Any]]] = defaultdict(list)
    with model.session() as engine, progress_bar(len(samples), "evaluate", progress, "question") as bar:
        engine.expect_heavy_use()
        examiner = _Examiner(engine, conditions, generate, judge or holds_answer)
        for done, rows in in_batches(samples, examiner.batch_size, examiner.batch):
            for index, row in rows:
                found[index].append(row)
            bar.update(done)
    frames = [
        in_order_of(one, pd.DataFrame([{"model": model.name, **one.condition, **row} for row in found[i]]))
        for i, one in enumerate(conditions)
    ]
    excluded = sum(len(condition.excluded) for condition in conditions)
    return Answers(pd.concat(frames, ignore_index=True), {**model.describe(engine), "excluded": excluded})


def has_written_answers(pairs: Pairs) -> bool:
    """Whether the model writes any of these answers, as opposed to choosing them all."""
    return any(len(pair.candidates) == 1 for pair in pairs)


class _Key(NamedTuple):
    """How one pair's answers are scored and graded."""

    texts: tuple[str, ...]  # the choices, or else the accepted answers
    ids: tuple[tuple[int, ...], ...]  # of each choice, or else of the first accepted answer
    correct: int
    wrong: tuple[bool, ...]  # of each choice. One that repeats the correct choice is not wrong.
    chat: bool

    @property
    def chooses(self) -> bool:
        return len(self.ids) > 1

    @classmethod
    def of(cls, pair: Pair, context: int) -> _Key:
        given = pair.candidates
        ids = tuple(tuple(pair.answer_ids(answer)) for answer in given)
        if not all(0 < len(one) <= context + 1 - max(map(len, pair.tokens)) for one in ids):
            raise InputError(
                f"An answer of sample {pair.sample} is empty, or outgrows the context of {context} tokens."
            )
        texts = tuple(one if isinstance(one, str) else pair.vocabulary.label([one]) for one in given)
        assert pair.correct is not None
        correct = given.index(pair.correct)
        wrong = tuple(one in pair.wrong_answers and own != ids[correct] for one, own in zip(given, ids, strict=True))
        if pair.prompt is None:
            # A chat that the user wrote out shows by its special tokens, of which a passage has only the BOS.
            return cls(texts, ids, correct, wrong, bool(pair.vocabulary.is_markup(pair.clean_tokens[1:].numpy()).any()))
        question = pair.prompt.question
        if given == [question.correct]:
            texts = question.accepted
        return cls(texts, ids, correct, wrong, question.chat)


class _Examiner:
    def __init__(self, engine: Engine, conditions: Sequence[Pairs], generate: int, judge: Judge) -> None:
        self.engine, self.generate, self.judge, self.vocabulary = engine, generate, judge, conditions[0].vocabulary
        self.conditions = [{pair.sample: pair for pair in condition} for condition in conditions]
        pairs = [pair for condition in conditions for pair in condition]
        self.start = common_start(engine, [pair.clean_tokens for pair in pairs], engine.prefix_names)
        lengths = [max(map(len, pair.tokens)) + (0 if len(pair.candidates) > 1 else generate) for pair in pairs]
        self.batch_size = samples_at_once(engine, lengths, self.start, engine.prefix_names)

    def batch(self, samples: Sequence[int]) -> tuple[int, list[tuple[int, dict[str, Any]]]]:
        """The rows of some samples, each with the index of its condition."""
        rows = []
        # Conditions that were made from one task have the same clean prompts, which are then answered once.
        known: dict[tuple[bytes, _Key], tuple[Run, Reply]] = {}
        for index, condition in enumerate(self.conditions):
            pairs = [condition[sample] for sample in samples if sample in condition]
            keys = [_Key.of(pair, self.engine.context) for pair in pairs]
            prompts = [(pair.clean_tokens.numpy().tobytes(), key) for pair, key in zip(pairs, keys, strict=True)]
            known = {prompt: known[prompt] for prompt in prompts if prompt in known}
            new = {prompt: pair for prompt, pair in zip(prompts, pairs, strict=True) if prompt not in known}
            asked = [(pair.clean_tokens, key, self.start) for (_, key), pair in new.items()]
            known |= zip(new, self._ask(asked), strict=True)

            clean = [known[prompt] for prompt in prompts]
            changed = [place for place, pair in enumerate(pairs) if not pair.unchanged]
            asked = [(pairs[place].perturbed_tokens, keys[place], clean[place][0]) for place in changed]
            perturbed = {place: reply for place, (_, reply) in zip(changed, self._ask(asked), strict=True)}
            for place, (pair, key, (_, reply)) in enumerate(zip(pairs, keys, clean, strict=True)):
                rows.append((index, _row(pair, key, reply, perturbed.get(place, reply))))
        return len(samples), rows

    def _ask(self, asked: Sequence[tuple[Any, _Key, Run | None]]) -> list[tuple[Run, Reply]]:
        """The run and the reply for each prompt, given with its key and a run that begins as it does."""
        if not asked:
            return []
        engine, keys = self.engine, [key for _, key, _ in asked]
        # A written answer continues the bare prompt, so there the run must not go on into the correct answer.
        candidates = [Candidates(key.ids, share=key.chooses) for key in keys]
        rows = [resuming(own.after(tokens), base) for (tokens, _, base), own in zip(asked, candidates, strict=True)]
        runs = engine.run(rows, engine.prefix_names)
        scores = log_probabilities(engine, runs, candidates)
        written: dict[int, Written] = {}
        for chat in (False, True):
            if places := [place for place, key in enumerate(keys) if not key.chooses and key.chat == chat]:
                texts = greedy_answers(engine, [runs[place] for place in places], self.generate, self.vocabulary, chat)
                written |= zip(places, texts, strict=True)
        return [(run, self._reply(keys[i], scores[i], written.get(i))) for i, run in enumerate(runs)]

    def _reply(self, key: _Key, scores: np.ndarray, written: Written | None) -> Reply:
        reply: Reply = {"logprob": scores[key.correct]}
        if written is not None:
            correct = bool(self.judge(written.text, list(key.texts)))
            return reply | {"answer": written.text, "correct": correct, "cut_off": float(not written.finished)}
        chosen, normalized = int(scores.argmax()), int((scores / list(map(len, key.texts))).argmax())
        return reply | {
            "answer": key.texts[chosen],
            "correct": not key.wrong[chosen],
            "correct_normalized": float(not key.wrong[normalized]),
            "choice_logprobs": scores.tolist(),
        }


def _row(pair: Pair, key: _Key, *replies: Reply) -> dict[str, Any]:
    texts = [pair.clean_text, pair.perturbed_text]
    questions = texts if pair.prompt is None else map(pair.prompt.inside, texts)
    return {
        "sample": pair.sample,
        **{f"question_{side}": text for side, text in zip(SIDES, questions, strict=True)},
        "edited_words": "; ".join(" → ".join(pair.spelling(word)) for word in pair.edited_words),
        "expected": key.texts[key.correct],
        **{f"{name}_{side}": reply[name] for name in replies[0] for side, reply in zip(SIDES, replies, strict=True)},
        "added_tokens": len(pair.perturbed_tokens) - len(pair.clean_tokens),
        "achieved_rate": pair.achieved_rate,
    }
