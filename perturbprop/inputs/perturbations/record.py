"""The record that describes a kind of perturbation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Perturbation:
    """One kind of perturbation.

    Attributes:
        name: What users call it. It also seeds the randomness, so that kinds do not edit the same places.
        function: At the text level `(text, noise) -> Edited`, and at the token level `(ids, noise) -> ids`.
        description: One sentence, for the report's glossary.
        colour: Its colour in every figure, as `#rrggbb`. Without one it is given a free colour.
        level: What the function edits. Edits of tokens keep position i the same place on both sides.
        version: Raise it when the same text and seed give another result, so that studies compute theirs again.
        countable: Whether it makes separate edits, so that `edits=` can ask for a number of them.
    """

    name: str
    function: Callable[..., Any]
    description: str = ""
    colour: str = ""
    level: Literal["text", "token"] = "text"
    version: int = 1
    countable: bool = True
