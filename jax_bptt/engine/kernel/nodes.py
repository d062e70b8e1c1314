"""What one row of the batch computes in one step, as a graph of vectors.

Equal expressions are one node, even if they come from two traces. So one loop can
recognise what another has saved.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

MOST_NODES, MOST_DEPTH = 4000, 200  # The depth is that of a chain of elementwise operations.
_IN_MEMORY = frozenset({"read", "state", "product"})
_NOT_ELEMENTWISE = _IN_MEMORY | {"view", "reduce"}


class Unsupported(Exception):
    """The reason why a loop cannot be compiled."""


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A vector of `width` numbers. Where an argument has one number, it serves every column.

    | op | args | detail |
    |---|---|---|
    | read | | The `Array` that it comes from |
    | state | | The name of a carried value |
    | constant | | The number, as text |
    | spread | One number | |
    | view | A read, a state or a product | The first column |
    | product | The left operands | A `Window` of weights for each. The products are added |
    | reduce | A vector | The elementwise op that combines its columns |
    | An elementwise primitive | Its operands | Its parameter, if it has one |
    """

    op: str
    args: tuple["Node", ...]
    width: int
    dtype: str
    detail: Any
    depth: int

    @property
    def is_elementwise(self) -> bool:
        return self.op not in _NOT_ELEMENTWISE

    @property
    def base(self) -> "Node":
        """The node that this is a view of, or itself."""
        return self.args[0] if self.op == "view" else self

    @property
    def first(self) -> int:
        """Its first column in `base`."""
        return self.detail if self.op == "view" else 0


Pieces = Sequence[Node]
"""A vector as nodes, end to end."""


class Array(NamedTuple):
    """An operand or a result of the loop, with `width` numbers for each row and step.

    Attributes:
        name: what the caller knows it by.
        width: the numbers for one row in one step.
        dtype: "float32", "int32" or "bool".
        by_row: whether each row has its own numbers.
        axis: 0 if time comes before the rows, 1 if after them, and `None` if it has no time.
    """

    name: str
    width: int
    dtype: str
    by_row: bool
    axis: int | None = None


class Window(NamedTuple):
    """Part of a matrix of weights, whose entry (i, j) is at `offset + i * down + j * across`."""

    name: str
    offset: int
    down: int
    across: int

    def moved(self, row: int, column: int) -> "Window":
        return self._replace(offset=self.offset + row * self.down + column * self.across)

    def transposed(self) -> "Window":
        return self._replace(down=self.across, across=self.down)


class Nodes:
    """Makes nodes, and never the same one twice."""

    def __init__(self) -> None:
        self._made: dict[Any, Node] = {}
        self._cut: dict[tuple[Node, int, int], Node] = {}

    def make(self, op: str, args: Pieces, width: int, dtype: str, detail: Any = None) -> Node:
        key = op, tuple(args), int(width), dtype, detail
        if key not in self._made:
            depth = 0 if op in _NOT_ELEMENTWISE else 1 + max((a.depth for a in args), default=0)
            if len(self._made) >= MOST_NODES or depth > MOST_DEPTH:
                raise Unsupported("the step has too many operations")
            self._made[key] = Node(*key, depth)
        return self._made[key]

    def read(self, array: Array) -> Node:
        return self.make("read", (), array.width, array.dtype, array)

    def constant(self, value: Any, dtype: str) -> Node:
        return self.make("constant", (), 1, dtype, repr(float(np.asarray(value, dtype))))

    def spread(self, node: Node, width: int) -> Node:
        return node if node.width == width else self.make("spread", [node], width, node.dtype)

    def elementwise(self, op: str, args: Pieces, dtype: str, detail: Any = None) -> Node:
        """What is the same in all columns is computed once."""
        plain = [a.args[0] if a.op == "spread" else a for a in args]
        if op == "select_n" and plain[1] is plain[2]:
            result = plain[1]
        else:
            result = self.make(op, plain, max(a.width for a in plain), dtype, detail)
        return self.spread(result, max(a.width for a in args))

    def columns(self, node: Node, first: int, width: int) -> Node:
        """Part of a node. An elementwise node is computed for just those columns."""
        if width == node.width:
            return node
        if node.op == "spread":
            return self.spread(node.args[0], width)
        if node.base.op in _IN_MEMORY:
            return self.make("view", [node.base], width, node.dtype, node.first + int(first))
        if (key := (node, first, width)) not in self._cut:
            args = [a if a.width == 1 else self.columns(a, first, width) for a in node.args]
            self._cut[key] = self.elementwise(node.op, args, node.dtype, node.detail)
        return self._cut[key]

    def between(self, pieces: Pieces, start: int, stop: int) -> list[Node]:
        """The columns from `start` up to `stop`."""
        cuts = ((p, max(start - at, 0), min(stop - at, p.width)) for at, p in placed(pieces))
        return [self.columns(piece, low, high - low) for piece, low, high in cuts if low < high]

    def aligned(self, vectors: Sequence[Pieces]) -> Iterator[list[Node]]:
        """Vectors of one length, cut wherever any of them is: their first pieces, and so on."""
        edges = {at + piece.width for pieces in vectors for at, piece in placed(pieces)}
        for start, stop in itertools.pairwise([0, *sorted(edges)]):
            yield [self.between(pieces, start, stop)[0] for pieces in vectors]


def placed(pieces: Pieces) -> Iterator[tuple[int, Node]]:
    """Each piece, with its first column."""
    return zip(itertools.accumulate((piece.width for piece in pieces), initial=0), pieces)


def is_zero(pieces: Pieces) -> bool:
    plain = (piece.args[0] if piece.op == "spread" else piece for piece in pieces)
    return all(node.op == "constant" and float(node.detail) == 0 for node in plain)


def ancestors(roots: Iterable[Node], parents: Callable[[Node], Pieces]) -> list[Node]:
    """The roots and all that they are made from, each after its parents."""
    found: dict[Node, None] = {}
    path: list[tuple[Any, Iterator[Node]]] = [(None, iter(roots))]
    while path:
        if (parent := next((x for x in path[-1][1] if x not in found), None)) is not None:
            path.append((parent, iter(parents(parent))))
        elif (node := path.pop()[0]) is not None:
            found[node] = None
    return list(found)
