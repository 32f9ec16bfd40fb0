"""`Examiner`: puts a batch of questions to the model, and grades its replies.

No token is run twice. All clean prompts resume the run of their common prefix, each perturbed prompt resumes its clean
one, and conditions that were made from one task share their clean replies.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from perturbprop.analyses.answers.answer_key import AnswerKey
from perturbprop.analyses.answers.options import Judge
from perturbprop.analyses.answers.writing import WrittenAnswer, write_answers
from perturbprop.analyses.shared_prefixes import resuming, run_common_prefix, samples_at_once
from perturbprop.engine.activations import Run
from perturbprop.engine.base import Engine, Tokens
from perturbprop.inputs.pairs.pair import Pair
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.metrics.teacher_forcing import ForcedAnswers, answer_log_probabilities


class _Query(NamedTuple):
    """One prompt to put to the model, with a run that begins as it does."""

    tokens: Tokens
    key: AnswerKey
    base: Run | None


class _Reply(NamedTuple):
    """The run of one prompt, and that side's columns in the result."""

    run: Run
    columns: dict[str, object]


class ExaminedBatch(NamedTuple):
    n_samples: int
    rows_by_condition: list[list[dict[str, object]]]


type _CleanReplies = dict[tuple[bytes, AnswerKey], _Reply]  # by the prompt's tokens and its key


class Examiner:
    """Asks the questions of some conditions.

    Args:
        engine: Runs the model.
        conditions: The pairs of each condition.
        generate: The most tokens of a written answer.
        judge: Grades a written answer.
    """

    def __init__(self, engine: Engine, conditions: Sequence[Pairs], generate: int, judge: Judge) -> None:
        self.engine = engine
        self.generate = generate
        self.judge = judge
        self.vocabulary = conditions[0].vocabulary
        self.conditions = [{pair.sample: pair for pair in condition} for condition in conditions]

        pairs = [pair for condition in conditions for pair in condition]
        self.prefix = run_common_prefix(engine, [pair.clean_tokens for pair in pairs], engine.prefix_names)
        lengths = [pair.longest if len(pair.candidates) > 1 else pair.longest + generate for pair in pairs]
        self.batch_size = samples_at_once(engine, lengths, self.prefix, engine.prefix_names)

    def examine(self, samples: Sequence[int]) -> ExaminedBatch:
        """Returns each condition's rows for some samples."""
        rows_by_condition = []
        known: _CleanReplies = {}
        for condition in self.conditions:
            pairs = [condition[sample] for sample in samples if sample in condition]
            keys = [AnswerKey.of(pair, self.engine.context) for pair in pairs]
            clean = self._clean_replies(pairs, keys, known)
            perturbed = self._perturbed_replies(pairs, keys, clean)
            rows_by_condition.append(list(map(_row, pairs, keys, clean, perturbed, strict=True)))
        return ExaminedBatch(len(samples), rows_by_condition)

    def _clean_replies(self, pairs: Sequence[Pair], keys: Sequence[AnswerKey], known: _CleanReplies) -> list[_Reply]:
        """Asks only the prompts that are not `known`. Afterwards `known` holds just these pairs' replies."""
        prompts = [(pair.clean_tokens.numpy().tobytes(), key) for pair, key in zip(pairs, keys, strict=True)]
        for unneeded in known.keys() - set(prompts):
            del known[unneeded]
        queries = {
            prompt: _Query(pair.clean_tokens, key, self.prefix)
            for prompt, pair, key in zip(prompts, pairs, keys, strict=True)
            if prompt not in known
        }
        known.update(zip(queries, self._ask(list(queries.values())), strict=True))
        return [known[prompt] for prompt in prompts]

    def _perturbed_replies(
        self, pairs: Sequence[Pair], keys: Sequence[AnswerKey], clean: Sequence[_Reply]
    ) -> list[_Reply]:
        """A pair without any change keeps its clean reply."""
        changed = [index for index, pair in enumerate(pairs) if not pair.unchanged]
        queries = [_Query(pairs[index].perturbed_tokens, keys[index], clean[index].run) for index in changed]
        replies = list(clean)
        for index, reply in zip(changed, self._ask(queries), strict=True):
            replies[index] = reply
        return replies

    def _ask(self, queries: Sequence[_Query]) -> list[_Reply]:
        if not queries:
            return []
        # A written answer continues the bare prompt, so there the prefill must not go on into the correct answer.
        forced = [ForcedAnswers(query.key.ids, share_stem=query.key.has_choices) for query in queries]
        rows = [resuming(own.prefill(query.tokens), query.base) for query, own in zip(queries, forced, strict=True)]
        runs = self.engine.run(rows, self.engine.prefix_names)
        log_probabilities = answer_log_probabilities(self.engine, runs, forced)
        written = self._write(queries, runs)

        replies = []
        for index, (query, run, scores) in enumerate(zip(queries, runs, log_probabilities, strict=True)):
            graded = (
                _grade_choice(query.key, scores) if query.key.has_choices else self._grade(query.key, written[index])
            )
            replies.append(_Reply(run, {"logprob": scores[query.key.correct], **graded}))
        return replies

    def _write(self, queries: Sequence[_Query], runs: Sequence[Run]) -> dict[int, WrittenAnswer]:
        """Returns the written answers, by the index of their query. Chats and plain prompts stop differently."""
        written: dict[int, WrittenAnswer] = {}
        for is_chat in (False, True):
            indices = [
                index
                for index, query in enumerate(queries)
                if not query.key.has_choices and query.key.is_chat == is_chat
            ]
            if indices:
                prefills = [runs[index] for index in indices]
                answers = write_answers(self.engine, prefills, self.generate, self.vocabulary, is_chat)
                written.update(zip(indices, answers, strict=True))
        return written

    def _grade(self, key: AnswerKey, written: WrittenAnswer) -> dict[str, object]:
        is_correct = bool(self.judge(written.text, list(key.texts)))
        return {"answer": written.text, "correct": is_correct, "cut_off": float(written.is_cut_off)}


def _grade_choice(key: AnswerKey, log_probabilities: Float[np.ndarray, " choice"]) -> dict[str, object]:
    chosen = int(log_probabilities.argmax())
    per_character = log_probabilities / [len(text) for text in key.texts]
    return {
        "answer": key.texts[chosen],
        "correct": not key.is_wrong[chosen],
        "correct_normalized": float(not key.is_wrong[int(per_character.argmax())]),
        "choice_logprobs": log_probabilities.tolist(),
    }


def _row(pair: Pair, key: AnswerKey, clean: _Reply, perturbed: _Reply) -> dict[str, object]:
    def question_in(text: str) -> str:
        return text if pair.prompt is None else pair.prompt.inside(text)

    row: dict[str, object] = {
        "sample": pair.sample,
        "question_clean": question_in(pair.clean_text),
        "question_perturbed": question_in(pair.perturbed_text),
        "edited_words": "; ".join(" → ".join(pair.spelling(word)) for word in pair.edited_words),
        "expected": key.texts[key.correct],
    }
    for name in clean.columns:
        row[f"{name}_clean"] = clean.columns[name]
        row[f"{name}_perturbed"] = perturbed.columns[name]
    row["added_tokens"] = len(pair.perturbed_tokens) - len(pair.clean_tokens)
    row["achieved_rate"] = pair.achieved_rate
    return row
