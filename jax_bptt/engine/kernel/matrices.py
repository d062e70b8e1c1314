"""Matrices as lists of blocks, so that joining, cutting and transposing them costs nothing.

A block is part of an array of weights, or a sum of outer products over the batch's rows.
Where there is no block the matrix is zero, and no product multiplies by that.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jax_bptt.engine.kernel.nodes import Node, Nodes, Pieces, Unsupported, Window, placed


class Outer(NamedTuple):
    """The sum over the rows of left^T right."""

    left: Node
    right: Node

    def transposed(self) -> "Outer":
        return Outer(self.right, self.left)


class Block(NamedTuple):
    row: int
    column: int
    height: int
    width: int
    content: Window | Outer


Matrix = tuple[Block, ...]


def of_weights(name: str, height: int, width: int) -> Matrix:
    return (Block(0, 0, height, width, Window(name, 0, width, 1)),) if height * width else ()


def outer(left: Pieces, right: Pieces) -> Matrix:
    pairs = itertools.product(placed(left), placed(right))
    return tuple(Block(i, j, a.width, b.width, Outer(a, b)) for (i, a), (j, b) in pairs)


def transposed(matrix: Matrix) -> Matrix:
    return tuple(Block(b.column, b.row, b.width, b.height, b.content.transposed()) for b in matrix)


def shifted(matrix: Matrix, down: int, across: int) -> Matrix:
    return tuple(b._replace(row=b.row + int(down), column=b.column + int(across)) for b in matrix)


def part(nodes: Nodes, matrix: Matrix, start: Sequence[int], stop: Sequence[int]) -> Matrix:
    """matrix[start[0]:stop[0], start[1]:stop[1]]."""
    blocks = []
    for row, column, height, width, content in shifted(matrix, -start[0], -start[1]):
        top, left = max(-row, 0), max(-column, 0)
        height = min(height, int(stop[0] - start[0]) - row) - top
        width = min(width, int(stop[1] - start[1]) - column) - left
        if height <= 0 or width <= 0:
            continue
        if isinstance(content, Outer):
            sides = zip(content, (top, left), (height, width))
            content = Outer(*(nodes.columns(*side) for side in sides))
        else:
            content = content.moved(top, left)
        blocks.append(Block(row + top, column + left, height, width, content))
    return tuple(blocks)


def multiply(nodes: Nodes, vector: Pieces, matrix: Matrix, width: int) -> list[Node]:
    """vector @ matrix, as one product for each range of columns that has the same blocks."""
    inner = sum(piece.width for piece in vector)
    edges = {0, width, *(edge for b in matrix for edge in (b.column, b.column + b.width))}
    results = []
    for start, stop in itertools.pairwise(sorted(edges)):
        operands, windows = [], []
        for block in part(nodes, matrix, (0, start), (inner, stop)):
            if isinstance(block.content, Outer):
                raise Unsupported("the step multiplies by a matrix that is not a weight")
            for at, piece in placed(nodes.between(vector, block.row, block.row + block.height)):
                operands.append(piece)
                windows.append(block.content.moved(at, 0))
        if operands:
            results.append(nodes.make("product", operands, stop - start, "float32", tuple(windows)))
        else:
            results.append(nodes.spread(nodes.constant(0, "float32"), stop - start))
    return results
