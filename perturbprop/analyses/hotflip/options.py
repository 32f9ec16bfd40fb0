"""The options of `hotflip`."""

from typing import Annotated, Literal

from perturbprop.options import Flag, Options, PositiveInt

# These are the names of the two conditions that HotFlip makes.
ATTACK = "hotflip"
CONTROL = "hotflip_control"

SearchName = Literal["exact", "fast"]
Objective = Literal["nll", "untouched"]


class HotflipOptions(Options):
    """How the attack chooses each replacement."""

    candidates: Annotated[PositiveInt, Flag(in_run="every")] = 50
    """How many tokens HotFlip's gradient shortlists at each position."""

    search: Annotated[SearchName, Flag(in_run="every")] = "exact"
    """HotFlip's `exact` search runs every candidate in full. `fast` also shortlists tokens for their own surprisal,
    scores the shortlist on the next few tokens, and runs only the best few in full."""

    objective: Annotated[Objective, Flag(in_run="every")] = "nll"
    """The loss that HotFlip raises. `nll` counts every token, and `untouched` only those outside the positions that
    were chosen at the start."""
