"""Perturbations that replace single characters in place: `char` and `typo`."""

import re
import string
from functools import cache

lazy import numpy as np
lazy from jaxtyping import Int

from perturbprop.inputs.perturbations.keyboard import NEIGHBOURS
from perturbprop.inputs.perturbations.record import Perturbation
lazy from perturbprop.inputs.alignment import single_edits
lazy from perturbprop.inputs.perturbations.noise import CannotAct, Edited, Noise, code_points, from_code_points

_SYMBOLS = tuple(map(ord, string.ascii_letters + string.digits + string.punctuation))
_LAST_ASCII = 127  # this code is no key, so it can stand for every character beyond ASCII


def char(text: str, noise: Noise) -> Edited:
    codes = code_points(text)
    editable = np.flatnonzero(noise.editable)
    places = editable[noise.choose_independently(len(editable))]
    return _replaced(codes, places, noise.replacements(_SYMBOLS, codes[places]), len(editable))


def typo(text: str, noise: Noise) -> Edited:
    if not re.search("[A-Za-z]", noise.masked(text)):
        raise CannotAct("typo cannot act on text without QWERTY letters")
    neighbours, neighbour_counts = _neighbour_table()
    codes = code_points(text)
    has_neighbours = neighbour_counts[np.minimum(codes, _LAST_ASCII)] > 0
    keys = np.flatnonzero(has_neighbours & noise.editable)
    places = keys[noise.choose_independently(len(keys))]
    intended = codes[places]
    typed = neighbours[intended, noise.rng.integers(neighbour_counts[intended])]
    # Letters off the keyboard count too, so that the achieved rate shows how little could be reached.
    beyond_ascii = codes[(codes > _LAST_ASCII) & noise.editable].tolist()
    other_letters = [code for code in beyond_ascii if chr(code).isalpha()]
    return _replaced(codes, places, typed, len(keys) + len(other_letters))


@cache
def _neighbour_table() -> tuple[Int[np.ndarray, "code neighbour"], Int[np.ndarray, " code"]]:
    """Returns, for each ASCII code, the codes that it is mistyped as, and how many of those there are."""
    most = max(map(len, NEIGHBOURS.values()))
    neighbours = np.zeros((_LAST_ASCII + 1, most), dtype=np.uint32)
    counts = np.zeros(_LAST_ASCII + 1, dtype=np.int64)
    for key, others in NEIGHBOURS.items():
        neighbours[ord(key), : len(others)] = list(map(ord, others))
        counts[ord(key)] = len(others)
    return neighbours, counts


def _replaced(
    codes: Int[np.ndarray, " character"],
    places: Int[np.ndarray, " chosen"],
    new_codes: Int[np.ndarray, " chosen"] | list[int],
    n_places: int,
) -> Edited:
    """Returns the text with new characters at some places. The rate is that of real changes among `n_places`."""
    edited = codes.copy()
    edited[places] = new_codes
    changed = np.flatnonzero(edited != codes)
    return Edited(from_code_points(edited), single_edits(changed), len(changed) / n_places)


# The paper's six kinds have the colours of Okabe and Ito's palette, which colour-blind readers can tell apart.
KINDS = [
    Perturbation(name="char", function=char, description="Replaces characters by random ones.", colour="#D55E00"),
    Perturbation(name="typo", function=typo, description="Replaces letters by neighbouring keys.", colour="#E69F00"),
]
