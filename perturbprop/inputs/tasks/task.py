"""`Task`: questions with their answers, ready to be perturbed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import overload

lazy import pandas as pd

from perturbprop.errors import InputError
from perturbprop.inputs.files.tables import quoted_list
from perturbprop.inputs.tasks.question import Question


@dataclass(frozen=True, eq=False, repr=False)
class Task(Sequence[Question]):
    """Questions with their answers, ready for `perturb`. Make one with `load_task`.

    `columns` holds the source's other columns of text, in the order of the questions.
    """

    questions: tuple[Question, ...]
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.questions)

    @overload
    def __getitem__(self, index: int) -> Question: ...
    @overload
    def __getitem__(self, index: slice) -> Task: ...
    def __getitem__(self, index: int | slice) -> Question | Task:
        if isinstance(index, slice):
            return self.take(range(len(self))[index])
        return self.questions[index]

    def take(self, rows: Sequence[int]) -> Task:
        """Returns the task with only these questions, in this order."""
        columns = {name: [values[row] for row in rows] for name, values in self.columns.items()}
        return Task(tuple(self.questions[row] for row in rows), columns)

    def column(self, name: str) -> list[str]:
        """Returns another column of the source, such as the words to give to `perturb`'s `only=`."""
        if name not in self.columns:
            raise InputError(f"The task has no other column {name!r}: it has {quoted_list(self.columns) or 'none'}.")
        return list(self.columns[name])

    def to_frame(self) -> pd.DataFrame:
        """Returns one row for each question. `message` is the filled template, before any chat template."""
        rows = [
            {
                "sample": sample,
                "question": question.text,
                "choices": list(question.options),
                "correct": question.correct,
                "message": question.before + question.text + question.after,
            }
            for sample, question in enumerate(self)
        ]
        frame = pd.DataFrame(rows)
        return frame.assign(**{name: values for name, values in self.columns.items() if name not in frame})

    def __repr__(self) -> str:
        text = f"{len(self)} questions"
        if any(question.options for question in self):
            text += " with choices"
        if any(question.chat for question in self):
            text += ", as chats"
        return f"<Task: {text}>"
