"""Checks the token ids and the answers that a user gives for their own pairs."""

from collections.abc import Iterable, Sized

import numpy as np
from jaxtyping import Int

from perturbprop.errors import InputError, is_whole_number, to_builtin
from perturbprop.inputs.files.passages import as_passages
from perturbprop.inputs.pairs.pair import Answer, Pair
from perturbprop.inputs.vocabulary import Tokenization


def check_counts(clean: Sized, perturbed: Sized) -> None:
    """Refuses sides that do not make whole pairs."""
    if len(clean) != len(perturbed):
        raise InputError(f"There are {len(clean)} clean and {len(perturbed)} perturbed items: give one of each.")


def checked_answer(answer: object, argument: str, pair: Pair) -> Answer:
    """Returns an answer, once it is known to be a text or a token id. `argument` is `correct` or `incorrect`."""
    if isinstance(answer, str) and answer:
        return as_passages(answer)[0]
    size = pair.vocabulary.size
    if not is_whole_number(answer) or not 0 <= answer < size:
        raise InputError(
            f"{argument}= has {repr(answer)[:80]} for sample {pair.sample}: give a text, or a token id below {size}."
        )
    return int(answer)


def checked_sequences(ids: Iterable[object], tokenization: Tokenization) -> list[Int[np.ndarray, " pos"]]:
    """Returns one sequence of token ids, or a batch of them, as a list of arrays that the model can read."""
    sequences = [np.array(to_builtin(item)) for item in ids]
    if sequences and sequences[0].ndim == 0:  # the items were the ids of one sequence
        sequences = [np.array(sequences)]
    size = tokenization.vocabulary.size
    for sample, sequence in enumerate(sequences):
        if not _are_token_ids(sequence, size):
            raise InputError(f"Sequence {sample} is not a list of token ids from 0 to {size - 1}.")
        if len(sequence) > tokenization.context:
            raise InputError(
                f"Sequence {sample} has {len(sequence)} tokens: the model's context is {tokenization.context}."
            )
    return [sequence.astype(np.int64) for sequence in sequences]


def _are_token_ids(sequence: np.ndarray, vocabulary_size: int) -> bool:
    if sequence.ndim != 1:
        return False
    if sequence.size == 0:
        return True
    return np.issubdtype(sequence.dtype, np.integer) and sequence.min() >= 0 and sequence.max() < vocabulary_size
