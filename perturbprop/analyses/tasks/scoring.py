"""The log-probabilities of candidate answers, and greedy answers, for many prompts at once."""

from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float

from perturbprop.engine.activations import Run
from perturbprop.engine.base import Engine, Tokens
from perturbprop.engine.batch import Row
from perturbprop.inputs.vocabulary import Vocabulary


class Candidates:
    """The token ids of the answers that are scored after one prompt."""

    def __init__(self, answers: Sequence[Sequence[int]], share: bool) -> None:
        self.answers, self.share = [list(ids) for ids in answers], share

    @cached_property
    def stem(self) -> list[int]:
        """The tokens that all answers begin with, which are run once, as part of the prompt."""
        columns = zip(*(ids[:-1] for ids in self.answers), strict=False) if self.share else ()
        return [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, columns)]

    def after(self, prompt: Tokens) -> Tokens:
        return torch.cat([prompt, torch.tensor(self.stem, dtype=prompt.dtype)])


class Written(NamedTuple):
    text: str
    finished: bool  # False if the limit on tokens, or the context, cut it off


def log_probabilities(
    engine: Engine, runs: Sequence[Run], candidates: Sequence[Candidates]
) -> list[Float[np.ndarray, " answer"]]:
    """Each answer's summed log-probability, given the run of each prompt with its candidates' stem."""
    rows = [
        Row(torch.cat([run.tokens, torch.tensor(rest)]), run, len(run.tokens))
        for run, own in zip(runs, candidates, strict=True)
        for ids in own.answers
        if (rest := ids[len(own.stem) : -1])
    ]
    branches = iter(engine.read(rows))

    # Outputs are listed once, however many answers read them, so that each passes over the vocabulary once.
    outputs, count = [], 0
    places: list[int] = []
    for run, own in zip(runs, candidates, strict=True):
        outputs.append(run.prediction.output[-len(own.stem) - 1 :])
        shared = range(count, count := count + len(own.stem) + 1)
        for ids in own.answers:
            places += [*shared, *range(count, count := count + len(ids) - len(shared))]
            if len(ids) > len(shared):
                outputs.append(next(branches))

    output, readout = torch.cat(outputs).float(), engine.readout
    step = min(engine.batch_positions, engine.fitting(readout.working_floats))
    logsumexp = torch.cat([readout.predict(part).summary.logsumexp for part in output.split(step)])
    answers = [ids for own in candidates for ids in own.answers]
    targets = torch.tensor([token for ids in answers for token in ids], device=output.device)
    read = torch.tensor(places, device=output.device)
    parts = zip(read.split(step), targets.split(step), strict=True)
    each = torch.cat([readout.pick(output[some], tokens) - logsumexp[some] for some, tokens in parts])
    sums = np.add.reduceat(each.cpu().double().numpy(), np.cumsum([0, *map(len, answers[:-1])]))
    return np.split(sums, np.cumsum([len(own.answers) for own in candidates[:-1]], dtype=int))


def greedy_answers(
    engine: Engine, runs: Sequence[Run], steps: int, vocabulary: Vocabulary, chat: bool
) -> list[Written]:
    """What the model writes, up to a stop token. Outside a chat a line break ends it too, or it would go on asking."""
    stops = engine.stop_tokens
    # The engine ends a batch early once every row has reached one of its stop tokens.
    engine.stop_tokens = stops if chat else stops | vocabulary.line_breaks
    try:
        continuations = engine.generate(runs, steps)
    finally:
        engine.stop_tokens = stops
    written = []
    for ids in continuations:
        end = next((index for index, token in enumerate(ids) if token in stops), len(ids))
        text = vocabulary.decode(ids[:end])
        line = text if chat else text.partition("\n")[0]
        written.append(Written(line.strip(), end < len(ids) or line != text))
    return written
