"""Perturbations that edit token ids in place: `token` and `shuffle`."""

import numpy as np
from jaxtyping import Int

from perturbprop.inputs.perturbations.kinds.record import CannotAct, Noise, Perturbation


def token(ids: Int[np.ndarray, " pos"], noise: Noise) -> Int[np.ndarray, " pos"]:
    free, edited, ordinary = np.flatnonzero(noise.editable), ids.copy(), noise.vocabulary.ordinary
    places = free[noise.hits(len(free))]
    edited[places] = noise.draw(ordinary, ids[places])
    return edited


def shuffle(ids: Int[np.ndarray, " pos"], noise: Noise) -> Int[np.ndarray, " pos"]:
    free = np.flatnonzero(noise.editable)
    if len(set(ids[free].tolist())) < 2:
        raise CannotAct("shuffle cannot act on fewer than two distinct tokens")
    width, edited = noise.count(len(free)), ids.copy()
    start = noise.rng.integers(len(free) - width + 1)
    window = free[start : start + width]
    edited[window] = noise.rng.permutation(ids[window])
    return edited


KINDS = [
    Perturbation("token", token, "token", True, 1, "Replaces tokens by random ones."),
    Perturbation("shuffle", shuffle, "token", True, 1, "Permutes one window of tokens.", countable=False),
]
