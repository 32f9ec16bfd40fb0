"""Perturbations that edit token ids in place: `token` and `shuffle`."""

lazy import numpy as np
lazy from jaxtyping import Int

from perturbprop.inputs.perturbations.record import Perturbation
lazy from perturbprop.inputs.perturbations.noise import CannotAct, Noise


def token(ids: Int[np.ndarray, " pos"], noise: Noise) -> Int[np.ndarray, " pos"]:
    editable = np.flatnonzero(noise.editable)
    places = editable[noise.choose_independently(len(editable))]
    edited = ids.copy()
    edited[places] = noise.replacements(noise.vocabulary.ordinary, ids[places])
    return edited


def shuffle(ids: Int[np.ndarray, " pos"], noise: Noise) -> Int[np.ndarray, " pos"]:
    editable = np.flatnonzero(noise.editable)
    if len(set(ids[editable].tolist())) < 2:
        raise CannotAct("shuffle cannot act on fewer than two distinct tokens")
    width = noise.count(len(editable))
    start = noise.rng.integers(len(editable) - width + 1)
    places = editable[start : start + width]
    edited = ids.copy()
    edited[places] = noise.rng.permutation(ids[places])
    return edited


KINDS = [
    Perturbation(
        name="token",
        function=token,
        description="Replaces tokens by random ones.",
        colour="#0072B2",
        level="token",
    ),
    Perturbation(
        name="shuffle",
        function=shuffle,
        description="Permutes one window of tokens.",
        colour="#009E73",
        level="token",
        countable=False,
    ),
]
