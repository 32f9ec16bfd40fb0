"""Perturbations that replace single characters in place: `char` and `typo`."""

import re
import string

import numpy as np
from jaxtyping import Int

from perturbprop.inputs.alignment import single_edits
from perturbprop.inputs.perturbations.kinds.keyboard import NEIGHBOURS
from perturbprop.inputs.perturbations.kinds.record import CannotAct, Edited, Noise, Perturbation


def _keyboard() -> tuple[Int[np.ndarray, "code neighbour"], Int[np.ndarray, " code"]]:
    """For each ASCII code, the codes that it is mistyped as, and how many there are."""
    table, counts = np.zeros((128, 6), dtype=np.uint32), np.zeros(128, dtype=np.int64)
    for key, others in NEIGHBOURS.items():
        table[ord(key), : len(others)], counts[ord(key)] = list(map(ord, others)), len(others)
    return table, counts


_NEIGHBOURS, _NEIGHBOUR_COUNTS = _keyboard()
_SYMBOLS = np.array(list(map(ord, string.ascii_letters + string.digits + string.punctuation)), dtype=np.uint32)


def _codes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")


def _with_codes(codes: np.ndarray, places: np.ndarray, new: np.ndarray | list[int], units: int) -> Edited:
    edited = codes.copy()
    edited[places] = new
    changed = np.flatnonzero(edited != codes)
    return Edited(edited.tobytes().decode("utf-32-le"), single_edits(changed), len(changed) / units)


def char(text: str, noise: Noise) -> Edited:
    codes, free = _codes(text), np.flatnonzero(noise.editable)
    places = free[noise.hits(len(free))]
    return _with_codes(codes, places, noise.draw(_SYMBOLS, codes[places]), len(free))


def typo(text: str, noise: Noise) -> Edited:
    if not re.search("[A-Za-z]", masked(text, noise)):
        raise CannotAct("typo cannot act on text without QWERTY letters")
    codes = _codes(text)
    keys = np.flatnonzero(_NEIGHBOUR_COUNTS[np.minimum(codes, 127)] * noise.editable)
    places = keys[noise.hits(len(keys))]
    new = _NEIGHBOURS[codes[places], noise.rng.integers(_NEIGHBOUR_COUNTS[codes[places]])]
    # Letters off the keyboard count too, so that the achieved rate shows how little could be reached.
    foreign = sum(chr(code).isalpha() for code in codes[(codes > 127) & noise.editable].tolist())
    return _with_codes(codes, places, new, len(keys) + foreign)


def masked(text: str, noise: Noise) -> str:
    """The text with spaces in place of what may not be edited."""
    return np.where(noise.editable, _codes(text), ord(" ")).astype("<u4").tobytes().decode("utf-32-le")


KINDS = [
    Perturbation("char", char, "text", False, 1, "Replaces characters by random ones."),
    Perturbation("typo", typo, "text", False, 1, "Replaces letters by neighbouring keys."),
]
