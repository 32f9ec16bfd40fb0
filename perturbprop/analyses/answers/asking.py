"""`Examiner`: puts questions to the model, and grades its replies.

No token is run twice. All clean prompts resume the run of their common prefix, each perturbed prompt resumes its clean
one, and conditions that were made from one task share their clean replies. Written answers of both sides and all
conditions share one batch.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from perturbprop.analyses.answers.answer_key import AnswerKey
from perturbprop.analyses.answers.options import Judge
from perturbprop.analyses.answers.writing import AnswerEnding
from perturbprop.analyses.shared_prefixes import resuming, run_common_prefix, samples_at_once
from perturbprop.engine.activations import Run
from perturbprop.engine.base import Engine, Tokens
from perturbprop.engine.generation import CACHE_SHARE, Prompt, generate
from perturbprop.engine.memory import KEPT_SHARE, in_batches
from perturbprop.inputs.pairs.pair import Pair, Side
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.metrics.teacher_forcing import ForcedAnswers, answer_log_probabilities
from perturbprop.progress import progress_bar


class _Query:
    """One prompt to put to the model.

    Attributes:
        tokens: The prompt.
        key: Its answers.
        clean: For a perturbed prompt, the query of its clean twin.
        columns: Its side's columns in the result, which are filled as the model replies.
    """

    def __init__(self, tokens: Tokens, key: AnswerKey, clean: _Query | None = None) -> None:
        self.tokens = tokens
        self.key = key
        self.clean = clean
        self.columns: dict[str, object] = {}


class _Question(NamedTuple):
    """One pair, with the query of each side."""

    pair: Pair
    clean: _Query
    perturbed: _Query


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
        # Each sample's distinct queries, by their tokens, key and side.
        self._queries: dict[int, dict[tuple[bytes, AnswerKey, Side], _Query]] = {}
        self.questions = [[self._question(pair) for pair in condition] for condition in conditions]
        prompts = [pair.clean_tokens for condition in conditions for pair in condition]
        self.prefix = run_common_prefix(engine, prompts, engine.prefix_names)

    def _question(self, pair: Pair) -> _Question:
        """A pair without any change keeps its clean reply."""
        key = AnswerKey.of(pair, self.engine.context)
        known = self._queries.setdefault(pair.sample, {})

        def query(side: Side, clean: _Query | None = None) -> _Query:
            tokens = pair.tokens[side]
            return known.setdefault((tokens.numpy().tobytes(), key, side), _Query(tokens, key, clean))

        clean = query(Side.CLEAN)
        return _Question(pair, clean, clean if pair.unchanged else query(Side.PERTURBED, clean))

    def examine(self, progress: bool) -> list[list[dict[str, object]]]:
        """Asks all the questions, and returns each condition's rows."""
        by_sample = [list(self._queries[sample].values()) for sample in sorted(self._queries)]
        to_write = [query for queries in by_sample for query in queries if not query.key.has_choices]
        if to_write:
            with progress_bar(len(to_write) * self.generate, "evaluate", progress, "token") as bar:
                self._write(by_sample, bar)
        else:
            with progress_bar(len(by_sample), "evaluate", progress, "question") as bar:
                for n_samples, _ in self._prefills(by_sample, KEPT_SHARE):
                    bar.update(n_samples)
        return [list(map(_row, questions)) for questions in self.questions]

    # Running the prompts, which is all that a choice needs

    def _prefills(
        self, by_sample: Sequence[Sequence[_Query]], budget_share: float
    ) -> Iterator[tuple[int, dict[_Query, Run]]]:
        """Runs a few samples at a time. Yields how many, and the runs of those queries whose answers are written."""
        lengths = [len(query.tokens) for queries in by_sample for query in queries]
        runs_per_sample = max(map(len, by_sample))
        engine = self.engine
        size = samples_at_once(engine, lengths, self.prefix, engine.prefix_names, runs_per_sample, budget_share)

        def work(samples: Sequence[Sequence[_Query]]) -> tuple[int, dict[_Query, Run]]:
            queries = [query for own in samples for query in own]
            runs = self._run({query: self.prefix for query in queries if query.clean is None})
            runs |= self._run({query: runs[query.clean] for query in queries if query.clean is not None})
            return len(samples), {query: run for query, run in runs.items() if not query.key.has_choices}

        return in_batches(by_sample, size, work)

    def _run(self, bases: dict[_Query, Run | None]) -> dict[_Query, Run]:
        """Runs each query from a run that begins as it does, and scores its answers."""
        if not bases:
            return {}
        # A written answer continues the bare prompt, so there the prefill must not go on into the correct answer.
        forced = {query: ForcedAnswers(query.key.ids, share_stem=query.key.has_choices) for query in bases}
        rows = [resuming(forced[query].prefill(query.tokens), base) for query, base in bases.items()]
        runs = self.engine.run(rows, self.engine.prefix_names)
        log_probabilities = answer_log_probabilities(self.engine, runs, list(forced.values()))
        for query, scores in zip(bases, log_probabilities, strict=True):
            query.columns["logprob"] = scores[query.key.correct]
            if query.key.has_choices:
                query.columns |= _grade_choice(query.key, scores)
        return dict(zip(bases, runs, strict=True))

    # Written answers

    def _write(self, by_sample: Sequence[Sequence[_Query]], bar: tqdm) -> None:
        endings: dict[_Query, AnswerEnding] = {}

        def prompts() -> Iterator[Prompt]:
            for _, runs in self._prefills(by_sample, 1 - CACHE_SHARE):
                for query in list(runs):
                    endings[query] = AnswerEnding(self.vocabulary, self.engine.stop_tokens, query.key.is_chat)
                    # A run is let go as it is handed over, since the KV cache makes its own copy.
                    yield Prompt(runs.pop(query), endings[query].has_ended)

        replies = generate(self.engine, prompts(), self.generate, bar)
        for (query, ending), tokens in zip(endings.items(), replies, strict=True):
            written = ending.read(tokens)
            is_correct = bool(self.judge(written.text, list(query.key.texts)))
            query.columns |= {"answer": written.text, "correct": is_correct, "cut_off": float(written.is_cut_off)}


def _grade_choice(key: AnswerKey, log_probabilities: Float[np.ndarray, " choice"]) -> dict[str, object]:
    chosen = int(log_probabilities.argmax())
    per_character = log_probabilities / [len(text) for text in key.texts]
    return {
        "answer": key.texts[chosen],
        "correct": not key.is_wrong[chosen],
        "correct_normalized": float(not key.is_wrong[int(per_character.argmax())]),
        "choice_logprobs": log_probabilities.tolist(),
    }


def _row(question: _Question) -> dict[str, object]:
    pair, clean, perturbed = question

    def question_in(text: str) -> str:
        return text if pair.prompt is None else pair.prompt.inside(text)

    row: dict[str, object] = {
        "sample": pair.sample,
        "question_clean": question_in(pair.clean_text),
        "question_perturbed": question_in(pair.perturbed_text),
        "edited_words": "; ".join(" → ".join(pair.spelling(word)) for word in pair.edited_words),
        "expected": clean.key.texts[clean.key.correct],
    }
    for name in clean.columns:
        row[f"{name}_clean"] = clean.columns[name]
        row[f"{name}_perturbed"] = perturbed.columns[name]
    row["added_tokens"] = len(pair.perturbed_tokens) - len(pair.clean_tokens)
    row["achieved_rate"] = pair.achieved_rate
    return row
