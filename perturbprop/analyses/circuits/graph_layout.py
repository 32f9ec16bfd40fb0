"""Places a circuit's nodes and bends its edges. All sizes are in pixels."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

WIDTH = 980
ROW_HEIGHT = 56
BOX_WIDTH = 50
BOX_HEIGHT = 20

# A head's or an MLP's name. `role` is `kv` for a key/value head, and `port` is a receiver's `q`, `k` or `v`.
NODE_NAME = re.compile(r"(?P<kind>[am])(?P<layer>\d+)(?:\.(?P<role>h|kv)(?P<head>\d+))?(?:<(?P<port>.)>)?")

_SORTING_ROUNDS = 8
_GOLDEN_RATIO = 0.618  # its multiples spread evenly over the unit interval
_BOWS = (0, 30, -30, 60, -60, 100, -100)  # how far an edge may swing sideways, least first

type Point = Float[np.ndarray, "2"]
type Points = Float[np.ndarray, "point 2"]


def _depth(node: str) -> float:
    """Returns a number that orders the rows: the input, each layer's heads and then its MLP, and the logits."""
    match = NODE_NAME.fullmatch(node)
    if match is None:
        return -math.inf if node == "input" else math.inf
    return int(match["layer"]) + (0.5 if match["kind"] == "m" else 0)


def place_nodes(edges: Sequence[tuple[str, str]]) -> dict[str, Point]:
    """Returns each node's centre. Within its row, a node is moved towards the nodes that it is joined to."""
    neighbours = defaultdict(list)
    for sender, receiver in edges:
        neighbours[sender].append(receiver)
        neighbours[receiver].append(sender)
    rows = defaultdict(list)
    for node in sorted(neighbours, key=lambda node: (_depth(node), node)):
        rows[_depth(node)].append(node)

    x = dict.fromkeys(neighbours, WIDTH / 2)
    for _ in range(_SORTING_ROUNDS):
        for row_index, (depth, row) in enumerate(rows.items()):
            row.sort(key=lambda node: np.mean([x[other] for other in neighbours[node]]))
            # Rows are shifted in turn, or the edges of nodes that are alone in theirs would all lie on one line.
            shift = 0 if math.isinf(depth) else 0.62 * ((_GOLDEN_RATIO * row_index) % 1 - 0.5)
            x |= {node: WIDTH * (place + 0.5 + shift) / len(row) for place, node in enumerate(row)}
    return {node: np.array([x[node], ROW_HEIGHT * index]) for index, row in enumerate(rows.values()) for node in row}


def route_edge(start: Point, end: Point, centres: Points) -> Points:
    """Returns a curve that leaves and arrives upright, bowed as little as keeps it clear of the most nodes."""
    t = np.linspace(0, 1, 41)[:, None]
    rise = np.array([0, min(70, (end[1] - start[1]) / 2)])
    bezier = (
        (1 - t) ** 3 * start + 3 * (1 - t) ** 2 * t * (start + rise) + 3 * (1 - t) * t**2 * (end - rise) + t**3 * end
    )
    # A curve may pass this near a node's centre: with some room at its sides, and touching its top or bottom.
    clearance = (BOX_WIDTH / 2 + 6, BOX_HEIGHT / 2 - 1)

    def count_crossed_nodes(curve: Points) -> int:
        is_inside = (np.abs(curve[1:-1, None] - centres) < clearance).all(-1)
        return int(is_inside.any(0).sum())

    return min((bezier + np.sin(np.pi * t) * [bow, 0] for bow in _BOWS), key=count_crossed_nodes)
