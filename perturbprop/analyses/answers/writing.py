"""Says where a written answer ends, and reads it from the tokens that the model wrote."""

from collections.abc import Sequence, Set
from itertools import takewhile
from typing import NamedTuple

from perturbprop.inputs.vocabulary import Vocabulary


class WrittenAnswer(NamedTuple):
    text: str
    is_cut_off: bool  # by the limit on tokens, or by the context


class AnswerEnding(NamedTuple):
    """An answer ends at a stop token. Outside a chat a line break ends it too, or a base model would go on to ask."""

    vocabulary: Vocabulary
    stop_tokens: Set[int]
    is_chat: bool

    def has_ended(self, written: Sequence[int]) -> bool:
        """Returns whether the last of these tokens ends the answer."""
        last = written[-1]
        return last in self.stop_tokens or (not self.is_chat and last in self.vocabulary.line_breaks)

    def read(self, written: Sequence[int]) -> WrittenAnswer:
        """Returns the answer that some tokens hold."""
        before_stop = list(takewhile(lambda token: token not in self.stop_tokens, written))
        text = self.vocabulary.decode(before_stop)
        has_ended = len(before_stop) < len(written)
        if not self.is_chat and "\n" in text:
            text, _, _ = text.partition("\n")
            has_ended = True
        return WrittenAnswer(text.strip(), is_cut_off=not has_ended)
