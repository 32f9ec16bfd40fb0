"""`AnswerKey`: how one pair's answers are scored and graded."""

from typing import NamedTuple

from perturbprop.errors import InputError
from perturbprop.inputs.pairs.pair import Pair


class AnswerKey(NamedTuple):
    """One question's answers. Two pairs with the same clean prompt and the same key have the same clean reply.

    Attributes:
        texts: The choices, or for a written answer, the accepted ones.
        ids: The tokens of each choice, or of the first accepted answer.
        correct: The index of the correct choice.
        is_wrong: Whether each choice is wrong. One that repeats the correct choice is not.
        is_chat: Whether the prompt is a chat, where a line break does not end the reply.
    """

    texts: tuple[str, ...]
    ids: tuple[tuple[int, ...], ...]
    correct: int
    is_wrong: tuple[bool, ...]
    is_chat: bool

    @property
    def has_choices(self) -> bool:
        return len(self.ids) > 1

    @classmethod
    def of(cls, pair: Pair, context: int) -> AnswerKey:
        """Returns a pair's key, once its answers are known to fit in a context of so many tokens."""
        assert pair.correct is not None
        candidates = pair.candidates
        ids = tuple(tuple(pair.answer_ids(answer)) for answer in candidates)
        room = context - pair.longest + 1  # an answer's last token is predicted, but never run
        if not all(0 < len(tokens) <= room for tokens in ids):
            raise InputError(
                f"An answer of sample {pair.sample} is empty, or outgrows the context of {context} tokens."
            )
        correct = candidates.index(pair.correct)
        is_wrong = tuple(
            answer in pair.wrong_answers and tokens != ids[correct]
            for answer, tokens in zip(candidates, ids, strict=True)
        )
        if pair.prompt is not None and candidates == [pair.prompt.question.correct]:
            texts = pair.prompt.question.accepted
        else:
            texts = tuple(one if isinstance(one, str) else pair.vocabulary.label([one]) for one in candidates)
        return cls(texts, ids, correct, is_wrong, _is_chat(pair))


def _is_chat(pair: Pair) -> bool:
    if pair.prompt is not None:
        return pair.prompt.question.chat
    # A chat that the user wrote out shows by its special tokens, of which a passage has only the BOS.
    return bool(pair.vocabulary.is_markup(pair.clean_tokens[1:].numpy()).any())
