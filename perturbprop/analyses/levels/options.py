"""The options of `compare`."""

from typing import Literal, get_args

from perturbprop.options import GenerationOptions, NonNegativeInt, Options, PositiveInt

Level = Literal["behavior", "geometry", "attention"]
LEVELS: tuple[Level, ...] = get_args(Level)


class GeometryOptions(Options):
    """How two hidden states are compared, by `compare` and by `propagation`."""

    drop_dimensions: NonNegativeInt = 5
    """How many dimensions of the largest variance CKA and the cosine leave out, as those would swamp the rest."""


class CompareOptions(GeometryOptions, GenerationOptions):
    """The arguments of `compare` that a study also takes."""

    batch_size: PositiveInt | None = None
    """The most passages that are compared at once. By default, as many as fill a batch and fit in memory."""
