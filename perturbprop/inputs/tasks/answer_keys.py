"""Works out which choice each answer names.

"2" may be an index or a choice's text, and "A" a letter or a text. Each such way is a *reading*. The reading that fits
every question is taken, and where two readings that fit name different choices, the user is asked.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from string import ascii_uppercase
from typing import Literal, get_args

from perturbprop.errors import InputError, to_builtin
from perturbprop.inputs.files.tables import quoted_list
from perturbprop.inputs.tasks.cells import AnswerOptions, cell_text

Reading = Literal["index", "letter", "text", "index_from_1"]
READINGS: tuple[Reading, ...] = get_args(Reading)
# Counting from 1 fits many files that count from 0, so it is only ever taken on request.
_USUAL_READINGS: tuple[Reading, ...] = ("index", "letter", "text")

_LETTER_OR_INDEX = re.compile(r"[A-Za-z]|[0-9]{1,2}(\.0)?")
_WHOLE_NUMBER = re.compile(r"[0-9]{1,9}(\.0*)?")

type _Named = Mapping[Reading, int]  # the choice that an answer names, under each reading that fits it


def correct_choices(
    answers: Sequence[object], options: Sequence[AnswerOptions], reading: Reading | None, origin: str
) -> list[int | None]:
    """Returns the index of each question's correct choice, or None for a question without choices.

    Args:
        answers: Each question's cell in the column of answers.
        options: Each question's choices.
        reading: The reading that the user asked for, if any.
        origin: What errors call the source.
    """
    named = {row: _named_choices(answers[row], own, origin, row) for row, own in enumerate(options) if own.texts}
    if not named:
        return [None] * len(answers)
    _check_no_choices_are_missing(answers, named, origin)

    allowed = _USUAL_READINGS if reading is None else (reading,)
    # An answer that fits no reading is reported first, since it is why no reading fits throughout.
    for row, by_reading in named.items():
        if by_reading.keys().isdisjoint(allowed):
            hint = " To count from 1, set answer_as to 'index_from_1'." if "index_from_1" in by_reading else ""
            raise InputError(
                f"{origin}: the answer {quoted_list([answers[row]])} of question {row} is not among its choices "
                f"{quoted_list(options[row].texts)}: give a choice's text, its letter, or its index from 0.{hint}"
            )

    fit_throughout = [name for name in allowed if all(name in by_reading for by_reading in named.values())]
    if "index" in fit_throughout and all(isinstance(answers[row], Integral) for row in named):
        fit_throughout = ["index"]  # the source holds numbers, and not text that looks like them
    indices: list[int | None] = [None] * len(answers)
    for row, by_reading in named.items():
        fitting = {name: by_reading[name] for name in fit_throughout or allowed if name in by_reading}
        if len(set(fitting.values())) > 1:
            raise InputError(
                f"{origin}: the answer {quoted_list([answers[row]])} of question {row} names one choice as "
                f"{' and another as '.join(fitting)}: say which is meant with answer_as."
            )
        indices[row] = next(iter(fitting.values()))
    return indices


def _check_no_choices_are_missing(answers: Sequence[object], rows_with_choices: Collection[int], origin: str) -> None:
    """Among questions with choices, a bare letter or index is no text to write: that row has lost its choices."""
    for row, answer in enumerate(answers):
        if row not in rows_with_choices and _LETTER_OR_INDEX.fullmatch(str(answer).strip()):
            raise InputError(
                f"{origin}: question {row} has the answer {quoted_list([answer])}, but no choices: add them."
            )


def _named_choices(answer: object, options: AnswerOptions, origin: str, row: int) -> _Named:
    answer = to_builtin(answer)
    if isinstance(answer, list | tuple) and len(answer) == 1:
        answer = answer[0]
    text = cell_text(answer, origin, row, "answer").strip()
    count = len(options.texts)
    named: dict[Reading, int] = {}

    labels = [label.upper() for label in options.labels] or list(ascii_uppercase[:count])
    if (label := text.strip("().").upper()) in labels:
        named["letter"] = labels.index(label)

    # A digit that is one of the source's own labels is that label, and no index.
    is_own_label = "letter" in named and bool(options.labels)
    if _WHOLE_NUMBER.fullmatch(text) and not is_own_label:
        number = int(float(text))
        if number < count:
            named["index"] = number
        if 1 <= number <= count:
            named["index_from_1"] = number - 1

    texts = [choice.strip() for choice in options.texts]
    caseless_texts = [choice.casefold() for choice in texts]
    if text in texts:
        named["text"] = texts.index(text)
    elif text.casefold() in caseless_texts:
        named["text"] = caseless_texts.index(text.casefold())
    return named
