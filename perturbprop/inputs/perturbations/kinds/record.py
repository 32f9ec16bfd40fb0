"""What a perturbation is: its record, the settings that its function reads, and what that function returns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from perturbprop.inputs.alignment import Edits
from perturbprop.inputs.vocabulary import Vocabulary

Synonyms = Callable[[str], Sequence[str]]


class CannotAct(Exception):
    """The perturbation finds nothing of its kind in a passage. The message is the reason."""


class Edited(NamedTuple):
    """A perturbed text. A span that is empty on both sides is a cut: no token may reach across it."""

    text: str
    spans: Edits
    achieved_rate: float


@dataclass(frozen=True)
class Noise:
    """One passage's source of randomness, and the settings that a perturbation reads."""

    rng: np.random.Generator
    rate: float
    protocol: str
    vocabulary: Vocabulary
    editable: Bool[np.ndarray, " place"]  # which characters, or for an edit of tokens which tokens, may change
    synonyms: Synonyms | None = None
    edits: int | None = None  # an exact number of edits, which takes the place of the rate
    token_ends: Int[np.ndarray, " pos"] = field(default_factory=lambda: np.zeros(0, dtype=np.int64))  # in characters

    def count(self, n: int) -> int:
        """How many of n units to edit: `edits`, or rate * n, rounded down under `paper` and else at random."""
        if self.edits is not None:
            self.require(n)
            return self.edits
        # The allowance keeps 0.29 * 100 = 28.999... from rounding down.
        nudge = self.rng.random() if self.protocol == "aligned" else 1e-9
        return min(n, math.floor(self.rate * n + nudge))

    def hits(self, n: int) -> Int[np.ndarray, " hit"]:
        """Some of n places, in order: each with probability `rate`, or exactly `edits` of them."""
        if self.edits is not None:
            return self.sample(n, self.count(n))
        return np.flatnonzero(self.rng.random(n) < self.rate)

    def sample(self, n: int, count: int) -> Int[np.ndarray, " hit"]:
        """`count` of n places, in order. A rate may ask for more than there are, and then gets them all."""
        self.require(n)
        return np.sort(self.rng.permutation(n)[:count])

    def draw(self, pool: Any, replaced: Any) -> list[Any]:
        """A uniform item of the pool for each replaced one.

        Under a rate an item may happen to replace itself. An exact number counts real changes, so there it may not.
        """
        drawn = [pool[index] for index in self.rng.integers(len(pool), size=len(replaced)).tolist()]
        for place, old in enumerate(replaced):
            if self.edits is not None and drawn[place] == old:
                others = [item for item in pool if item != old]
                if not others:
                    raise CannotAct("there is nothing else to put in")
                drawn[place] = others[self.rng.integers(len(others))]
        return drawn

    def require(self, room: int) -> None:
        """Give the passage up if it has room for fewer edits than the exact number that was asked for."""
        if self.edits is not None and room < self.edits:
            raise CannotAct(f"there is no room for {self.edits} edit(s)")


@dataclass(frozen=True)
class Perturbation:
    """One kind of perturbation.

    Attributes:
        name: What users call it. It also seeds the randomness, so that kinds do not edit the same places.
        function: At the text level `(text, noise) -> Edited`, and at the token level `(ids, noise) -> ids`.
        level: What the function edits.
        keeps_index: Whether position i is always the same place on both sides of its pairs.
        version: Raise it when the same text and seed give another result, so that studies compute theirs again.
        description: One line, for help texts.
        countable: Whether it makes separate edits, so that `edits=` can ask for a number of them.
    """

    name: str
    function: Callable[[Any, Noise], Any]
    level: Literal["text", "token"]
    keeps_index: bool
    version: int
    description: str
    countable: bool = True
