"""The code for matrix products.

The right operand is in panels a few vectors wide. A tile is a few rows of the result by
one panel, and stays in registers while it is summed over the inner index.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_bptt.engine.kernel.addresses import Frame, start_of
from jax_bptt.engine.kernel.builder import FLOAT, Builder, Index, Pointer, Value
from jax_bptt.engine.kernel.operations import PACKED, TOTALS, Buffer, OuterSum, Place, Product
from jax_bptt.engine.kernel.sharing import Cuts, Sharing

_CACHED_WORDS = 96 * 1024  # A panel and the left operand stay in the second cache up to here.
_CHAINS = 8  # So many independent sums keep the multipliers busy.


class _Operand(NamedTuple):
    """The strides of one term. Its length is `None` if that is known only at run time."""

    length: int | None
    left_row: int
    left_inner: int
    right_inner: int


class _Tile(NamedTuple):
    """A tile's size and strides. Without a stride for `start`, it starts from zero."""

    height: int
    vectors: int
    lanes: int
    operands: tuple[_Operand, ...]
    start_row: int | None
    result_row: int


def each_panel(
    b: Builder, sharing: Sharing, width: int, own: tuple[Index, Index], flip: Value | None = None
) -> Iterator[tuple[Index, int]]:
    """Loop over a range of panels. The body gets the first column and the number of vectors."""
    panels = sharing.panels(width)
    with b.loop(*own) as i:
        index = i if flip is None else flip.where(b.index(own[0] + own[1] - 1 - i), i)
        column = start_of(b, panels, index) * sharing.machine.lanes
        if not panels.larger:
            yield column, panels.small
            return
        with b.ir.if_else((b.index(index) < panels.larger).raw) as branches:
            for branch, vectors in zip(branches, (panels.large, panels.small)):
                with branch:
                    yield column, vectors


def emit_product(frame: Frame, work: Product) -> None:
    """In a loop, every other step takes the panels in reverse, and so finds the first cached."""
    b, sharing, lanes = frame.b, frame.sharing, frame.sharing.machine.lanes
    in_loop, start = isinstance(frame.count, int), work.start
    flip = (b.index(frame.step) & 1).equals(1) if in_loop else None
    own = frame.own(sharing.panels(work.width).count)
    for portion in _portions(
        work, sharing, sharing.chunks.large * (1 if in_loop else frame.longest)
    ):
        for column, vectors in each_panel(b, sharing, work.width, own, flip):
            operands, lefts, rights = [], [], []
            for i, first, length in portion:
                term = work.terms[i]
                operands.append(_Operand(length, _stride(term.operand), 1, vectors * lanes))
                lefts.append(frame.at(term.operand) + first)
                panel = frame.arrays[PACKED] + term.packed + column * term.inner
                rights.append(panel + first * vectors * lanes)
            strides = start and _stride(start), _stride(work.result)
            tile = _Tile(0, vectors, lanes, tuple(operands), *strides)
            ends = frame.at(start or work.result) + column, frame.at(work.result) + column
            height = _tallest(sharing, vectors)
            heights = _chunk_tiles(frame, height) if in_loop else _block_tiles(frame, height)
            _tiles(b, tile, heights, 0, [*ends, *lefts, *rights])
        start = work.result


def emit_outer_sum(frame: Frame, work: OuterSum) -> None:
    b, sharing, lanes = frame.b, frame.sharing, frame.sharing.machine.lanes
    own = frame.own(sharing.panels(work.width).count)
    for column, vectors in each_panel(b, sharing, work.width, own):
        operand = _Operand(None, 1, _stride(work.left), _stride(work.right))
        tile = _Tile(0, vectors, lanes, (operand,), vectors * lanes, vectors * lanes)
        total = frame.arrays[TOTALS] + work.total + column * work.height
        cuts = Cuts(work.height, -(-work.height // _tallest(sharing, vectors)))
        heights = [(cuts.small + 1, cuts.larger), (cuts.small, cuts.count - cuts.larger)]
        pointers = [total, total, frame.at(work.left), frame.at(work.right) + column]
        _tiles(b, tile, heights, frame.count * frame.rows, pointers)


def _stride(place: Place) -> int:
    assert isinstance(place.memory, Buffer)
    return place.memory.stride


def _tallest(sharing: Sharing, vectors: int) -> int:
    return 6 if vectors == sharing.machine.panel else 8


def _portions(work: Product, sharing: Sharing, rows: int) -> list[list[tuple[int, int, int]]]:
    """The inner index in portions that stay cached, as (term, first column, length)."""
    machine = sharing.machine
    inner = sum(term.inner for term in work.terms)
    most = inner if rows <= 6 else _CACHED_WORDS // (rows + machine.panel * machine.lanes)
    portions, remaining = [], 0
    for i, term in enumerate(work.terms):
        size = Cuts(term.inner, -(-term.inner // most)).large
        for first in range(0, term.inner, size):
            length = min(size, term.inner - first)
            if length > remaining:
                portions, remaining = [*portions, []], most + most // 4
            portions[-1].append((i, first, length))
            remaining -= length
    return portions


def _chunk_tiles(frame: Frame, height: int) -> list[tuple[int, Index]]:
    """(height, number) for the rows of one step. Eight rows are 4 + 4, and not 6 + 2."""
    chunks = frame.sharing.chunks
    count = -(-chunks.large // height)
    low = chunks.small // count
    taller = frame.rows - count * low
    return [(low + 1, taller), (low, count - taller)]


def _block_tiles(frame: Frame, height: int) -> list[tuple[int, Index]]:
    rows = frame.b.index(frame.count * frame.rows)
    return [(height, rows // height), (1, rows % height)]


def _tiles(
    b: Builder,
    tile: _Tile,
    heights: Sequence[tuple[int, Index]],
    length: Index,
    pointers: Sequence[Pointer],
) -> None:
    """Go down one panel. The pointers are the start, the result, the lefts and the rights."""
    strides = [tile.start_row or 0, tile.result_row, *(x.left_row for x in tile.operands)]
    row = 0
    for height, count in heights:
        if not isinstance(count, int) or count:
            moved = [pointer + row * stride for pointer, stride in zip(pointers, strides)]
            rights = pointers[len(strides) :]
            b.shared(_column_of_tiles, tile._replace(height=height), count, length, *moved, *rights)
            row += height * count


def _column_of_tiles(
    b: Builder,
    tile: _Tile,
    count: Value,
    length: Value,
    start: Pointer,
    result: Pointer,
    *both: Pointer,
) -> None:
    lanes, lefts, rights = tile.lanes, both[: len(tile.operands)], both[len(tile.operands) :]
    cells = [(i, j * lanes) for i in range(tile.height) for j in range(tile.vectors)]
    chains = max(1, min(4, _CHAINS // len(cells))) if tile.operands[0].length else 1
    with b.loop(0, count * tile.height, tile.height) as row:
        starts = start + row * (tile.start_row or 0)
        starts = [starts + (i * tile.start_row + j) for i, j in cells if tile.start_row]
        sums = [b.constant(0, FLOAT, lanes)] * (chains * len(cells))
        for operand, left, right in zip(tile.operands, lefts, rights):
            _accumulate(b, tile, operand, length, left + row * operand.left_row, right, sums)
        results = result + row * tile.result_row
        for n, (i, j) in enumerate(cells):
            parts = [
                *sums[n :: len(cells)],
                *(address.load(lanes) for address in starts[n : n + 1]),
            ]
            (results + (i * tile.result_row + j)).store(sum(parts[1:], parts[0]))


def _accumulate(
    b: Builder,
    tile: _Tile,
    operand: _Operand,
    length: Value,
    left: Pointer,
    right: Pointer,
    sums: list[Value],
) -> None:
    """Add one term to the sums. A small tile has several sets of them, which take turns."""
    cells = tile.height * tile.vectors
    chains = len(sums) // cells

    def add(first: Index, count: int) -> None:
        a, w = left + first * operand.left_inner, right + first * operand.right_inner
        for k in range(count):
            at = [w + (k * operand.right_inner + j * tile.lanes) for j in range(tile.vectors)]
            vectors = [address.load(tile.lanes) for address in at]
            for i in range(tile.height):
                x = (a + (k * operand.left_inner + i * operand.left_row)).load().splat(tile.lanes)
                for n, vector in enumerate(vectors, k * cells + i * tile.vectors):
                    sums[n] = x.times_plus(vector, sums[n])

    whole = operand.length - operand.length % chains if operand.length else length
    with b.loop(0, whole, chains, sums) as k:
        add(k, chains)
    add(whole, (operand.length or 0) % chains)
