"""Has the model write its answers, by greedy decoding."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from perturbprop.engine.activations import Run
from perturbprop.engine.base import Engine
from perturbprop.inputs.vocabulary import Vocabulary


class WrittenAnswer(NamedTuple):
    text: str
    is_cut_off: bool  # by the limit on tokens, or by the context


def write_answers(
    engine: Engine, prefills: Sequence[Run], steps: int, vocabulary: Vocabulary, is_chat: bool
) -> list[WrittenAnswer]:
    """Returns what the model writes after each prompt, up to a stop token.

    Outside a chat a line break ends the answer too, or a base model would go on to ask the next question.
    """
    stop_tokens = engine.stop_tokens
    if not is_chat:
        # The engine ends a batch early once every row has reached one of its stop tokens.
        engine.stop_tokens = stop_tokens | vocabulary.line_breaks
    try:
        continuations = engine.generate(prefills, steps)
    finally:
        engine.stop_tokens = stop_tokens

    answers = []
    for continuation in continuations:
        before_stop = list(takewhile(lambda token: token not in stop_tokens, continuation))
        text = vocabulary.decode(before_stop)
        has_ended = len(before_stop) < len(continuation)
        if not is_chat and "\n" in text:
            text, _, _ = text.partition("\n")
            has_ended = True
        answers.append(WrittenAnswer(text.strip(), is_cut_off=not has_ended))
    return answers
