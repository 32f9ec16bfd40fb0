"""The options of `evaluate`."""

from collections.abc import Callable, Sequence
from typing import Annotated

from perturbprop.options import NO_FLAG, GenerationOptions

type Judge = Callable[[str, Sequence[str]], bool]


class EvaluateOptions(GenerationOptions):
    """How written answers are made and graded."""

    judge: Annotated[Judge | None, NO_FLAG] = None
    """A function `(text, accepted) -> bool` that grades a written answer. By default the text must hold one of the
    accepted answers as whole words, case and punctuation aside."""
