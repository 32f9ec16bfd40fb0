"""What a perturbation's function is given, and what it gives back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from perturbprop.inputs.alignment import Edits
from perturbprop.inputs.vocabulary import Vocabulary

type Synonyms = Callable[[str], Sequence[str]]


class CannotAct(Exception):
    """The perturbation finds nothing of its kind in a passage. The message is the reason for excluding that."""


class Edited(NamedTuple):
    """A perturbed text. A span that is empty on both sides is a forced boundary: no token may reach across it."""

    text: str
    spans: Edits
    achieved_rate: float


@dataclass(frozen=True)
class Noise:
    """One passage's source of randomness, and the settings that a perturbation reads.

    Attributes:
        rng: The only randomness that the perturbation may use.
        rate: The share of places to edit.
        protocol: `aligned` or `paper`.
        vocabulary: The model's tokenizer.
        editable: Which characters may change, or for an edit of tokens, which tokens.
        synonyms: The user's own thesaurus, if any.
        edits: An exact number of edits, which takes the place of the rate.
        token_ends: The character at which each clean token ends.
    """

    rng: np.random.Generator
    rate: float
    protocol: str
    vocabulary: Vocabulary
    editable: Bool[np.ndarray, " place"]
    synonyms: Synonyms | None = None
    edits: int | None = None
    token_ends: Int[np.ndarray, " pos"] = field(default_factory=lambda: np.zeros(0, dtype=np.int64))

    def count(self, places: int) -> int:
        """Returns how many of so many places to edit. A fraction rounds at random, or under `paper` down."""
        if self.edits is not None:
            self.require_room(places)
            return self.edits
        # Under `paper`, the tiny allowance keeps 0.29 * 100 = 28.999... from rounding down.
        rounding = self.rng.random() if self.protocol == "aligned" else 1e-9
        return min(places, math.floor(self.rate * places + rounding))

    def choose_independently(self, places: int) -> Int[np.ndarray, " chosen"]:
        """Returns some of so many places, in order: each with the probability `rate`, or exactly `edits` of them."""
        if self.edits is not None:
            return self.choose(places, self.count(places))
        return np.flatnonzero(self.rng.random(places) < self.rate)

    def choose(self, places: int, count: int) -> Int[np.ndarray, " chosen"]:
        """Returns `count` of so many places, in order. A rate may ask for more than there are, and then gets all."""
        self.require_room(places)
        return np.sort(self.rng.permutation(places)[:count])

    def replacements(self, pool: Sequence[Any] | np.ndarray, replaced: Sequence[Any] | np.ndarray) -> list[Any]:
        """Draws an item of the pool, uniformly, for each item that is replaced.

        Under a rate an item may happen to replace itself. An exact number counts real changes, so there it may not.
        """
        drawn = [pool[index] for index in self.rng.integers(len(pool), size=len(replaced)).tolist()]
        if self.edits is None:
            return drawn
        for place, old in enumerate(replaced):
            if drawn[place] == old:
                others = [item for item in pool if item != old]
                if not others:
                    raise CannotAct("there is nothing else to put in")
                drawn[place] = others[self.rng.integers(len(others))]
        return drawn

    def require_room(self, places: int) -> None:
        """Gives the passage up if it has fewer places than the exact number of edits that was asked for."""
        if self.edits is not None and places < self.edits:
            raise CannotAct(f"there is no room for {self.edits} edit(s)")

    def masked(self, text: str) -> str:
        """Returns the text with spaces in place of what may not be edited."""
        return from_code_points(np.where(self.editable, code_points(text), ord(" ")))


def code_points(text: str) -> Int[np.ndarray, " character"]:
    """Returns a text as an array, in which many characters can be edited at once."""
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")


def from_code_points(codes: Int[np.ndarray, " character"]) -> str:
    return codes.astype("<u4").tobytes().decode("utf-32-le")
