"""Scores given answers after their prompts, by teacher forcing: each token follows the answer's earlier ones."""

from collections.abc import Sequence
from itertools import accumulate, takewhile

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.engine.activations import Run
from perturbprop.engine.base import Engine, Tokens
from perturbprop.engine.batch import Row
from perturbprop.engine.transfers import upload


class ForcedAnswers:
    """The token ids of the answers that are scored after one prompt.

    Args:
        answers: Each answer's tokens.
        share_stem: Whether the tokens that all answers begin with are run once, as part of the prompt.

    Attributes:
        stem: Those tokens. It never includes an answer's last token, from which nothing is predicted.
    """

    def __init__(self, answers: Sequence[Sequence[int]], share_stem: bool) -> None:
        self.answers = [list(ids) for ids in answers]
        self.stem: list[int] = []
        if share_stem:
            columns = zip(*(ids[:-1] for ids in self.answers), strict=False)
            self.stem = [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, columns)]

    def prefill(self, prompt: Tokens) -> Tokens:
        """Returns the tokens that are run before the answers part ways."""
        return torch.cat([prompt, torch.tensor(self.stem, dtype=prompt.dtype)])

    def branches(self) -> list[list[int]]:
        """Returns the tokens of each answer that must be run after the stem. Many answers have none."""
        return [ids[len(self.stem) : -1] for ids in self.answers]


def answer_log_probabilities(
    engine: Engine, prefills: Sequence[Run], answer_sets: Sequence[ForcedAnswers]
) -> list[Float[np.ndarray, " answer"]]:
    """Returns, for each prompt, the summed log-probability of each of its answers.

    Args:
        engine: The engine that made the runs.
        prefills: The run of each prompt's `ForcedAnswers.prefill`, with its KV cache.
        answer_sets: Each prompt's answers.
    """
    outputs, output_of_token = _predicting_outputs(engine, prefills, answer_sets)
    answers = [ids for answer_set in answer_sets for ids in answer_set.answers]
    tokens = upload(np.array([token for ids in answers for token in ids]), outputs.device)

    readout = engine.readout
    step = min(engine.batch_positions, engine.fitting(readout.working_floats))
    logsumexp = torch.cat([readout.predict(part).summary.logsumexp for part in outputs.split(step)])
    by_token = [
        readout.pick(outputs[places], targets) - logsumexp[places]
        for places, targets in zip(output_of_token.split(step), tokens.split(step), strict=True)
    ]

    answer_starts = [0, *accumulate(len(ids) for ids in answers[:-1])]
    by_answer = np.add.reduceat(torch.cat(by_token).cpu().double().numpy(), answer_starts)
    later_set_starts = list(accumulate(len(answer_set.answers) for answer_set in answer_sets[:-1]))
    return np.split(by_answer, later_set_starts)


def _predicting_outputs(
    engine: Engine, prefills: Sequence[Run], answer_sets: Sequence[ForcedAnswers]
) -> tuple[Float[Tensor, "output width"], Int[Tensor, " token"]]:
    """Runs the answers' branches. Returns the outputs that predict any answer's token, and which predicts each token.

    An output is listed once, however many answers read it, so that it passes over the vocabulary once.
    """
    rows = [
        Row(torch.cat([run.tokens, torch.tensor(branch)]), run, start=len(run.tokens))
        for run, answer_set in zip(prefills, answer_sets, strict=True)
        for branch in answer_set.branches()
        if branch
    ]
    branch_outputs = iter(engine.read(rows))

    outputs: list[Tensor] = []
    count = 0

    def add(output: Float[Tensor, "pos width"]) -> range:
        nonlocal count
        outputs.append(output)
        count += len(output)
        return range(count - len(output), count)

    output_of_token: list[int] = []
    for run, answer_set in zip(prefills, answer_sets, strict=True):
        # The prompt's last position and the stem's predict the stem, and the first token after it.
        shared = add(run.prediction.output[-len(answer_set.stem) - 1 :])
        for branch in answer_set.branches():
            output_of_token += shared
            if branch:
                output_of_token += add(next(branch_outputs))
    joined = torch.cat(outputs).float()
    return joined, upload(np.array(output_of_token), joined.device)
