"""An array of the traced step as one row of the batch sees it, and moving its entries about."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jax_bptt.engine.kernel.nodes import Node, Nodes, Pieces, Unsupported

MOST_PIECES = 64
Shape = tuple[int, ...]


class Kind(enum.Enum):
    """How an array relates to the rows of the batch."""

    ROWS = "Its first axis runs over the rows, and `Value.shape` is one row's share."
    SAME = "Every row sees all of it."
    SUMMED = "It is the sum of what the rows see."


class Value(NamedTuple):
    """The entries in row-major order. `weights` names the array, if it can be a matrix of them."""

    pieces: Pieces
    shape: Shape
    kind: Kind
    weights: str | None = None


def rearranged(
    nodes: Nodes, values: Sequence[Value], rearrange: Callable[..., np.ndarray], kind: Kind
) -> Value:
    """What `rearrange`, a NumPy function that only moves entries, makes of the values.

    It is run on the entries' positions, and each run of positions becomes a piece.
    """
    sizes = [math.prod(value.shape) for value in values]
    positions = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    moved = rearrange(*(x.reshape(value.shape) for x, value in zip(positions, values)))
    source = [piece for value in values for piece in value.pieces]
    return Value(_gathered(nodes, source, moved.ravel()), moved.shape, kind)


def broadcast(nodes: Nodes, value: Value, shape: Shape) -> Value:
    """As in NumPy."""
    size = math.prod(shape)
    if size == math.prod(value.shape):
        return Value(value.pieces, shape, value.kind)
    if size and len(value.pieces) == 1 and (number := _only_number(value.pieces[0])):
        return Value([nodes.spread(number, size)], shape, value.kind)
    return rearranged(nodes, [value], lambda x: np.broadcast_to(x, shape), value.kind)


def _only_number(node: Node) -> Node | None:
    return node.args[0] if node.op == "spread" else node if node.width == 1 else None


def _gathered(nodes: Nodes, source: Pieces, positions: np.ndarray) -> list[Node]:
    pieces: list[Node] = []
    while len(positions):
        first, steps = int(positions[0]), np.diff(positions)
        stride = 0 if len(steps) and steps[0] == 0 else 1
        count = 1 + int(np.argmax(np.append(steps != stride, True)))
        run = nodes.between(source, first, first + 1 + stride * (count - 1))
        pieces += run if stride else [nodes.spread(run[0], count)]
        positions = positions[count:]
        if len(pieces) > MOST_PIECES:
            raise Unsupported(f"the step cuts an array into more than {MOST_PIECES} pieces")
    return pieces
