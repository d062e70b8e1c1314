"""The code that copies weights into panels, and sums of outer products out of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax_bptt.engine.kernel.addresses import Frame, portion
from jax_bptt.engine.kernel.builder import Builder, Index, Pointer, Value
from jax_bptt.engine.kernel.operations import PACKED, OuterSum, Term
from jax_bptt.engine.kernel.products import each_panel


class _Copy(NamedTuple):
    lanes: int
    transposes: bool
    adds: bool


def emit_pack(frame: Frame, part: Index, term: Term, width: int) -> None:
    """One part's share of the panels. A team's member packs the ones that it will use."""
    b, sharing, window = frame.b, frame.sharing, term.weights
    own, lanes = portion(sharing.panels(width).count, part, sharing.parts), sharing.machine.lanes
    for column, vectors in each_panel(b, sharing, width, own):
        source = frame.arrays[window.name] + window.offset + column * window.across
        panel = frame.arrays[PACKED] + term.packed + column * term.inner
        copy = _Copy(lanes, transposes=window.across != 1, adds=False)
        stride = window.across if copy.transposes else window.down
        size = term.inner, b.least(vectors * lanes, width - column)
        b.shared(_copy, copy, panel, vectors * lanes, source, stride, *size)


def emit_unpack(frame: Frame, part: Index, work: OuterSum, totals: Pointer, apart: int) -> None:
    """Add one part's share of every group's total to the result. Groups are so far `apart`."""
    b, sharing, window = frame.b, frame.sharing, work.result
    lanes = sharing.machine.lanes
    own = portion(sharing.panels(work.width).count, part, sharing.parts)
    for column, vectors in each_panel(b, sharing, work.width, own):
        result = frame.arrays[window.name] + window.offset + column * window.across
        copy = _Copy(lanes, transposes=window.across != 1, adds=True)
        stride = window.across if copy.transposes else window.down
        size = [work.height, b.least(vectors * lanes, work.width - column)]
        size = size[::-1] if copy.transposes else size
        with b.loop(0, sharing.groups) as group:
            panel = totals + group * apart + work.total + column * work.height
            b.shared(_copy, copy, result, stride, panel, vectors * lanes, *size)


def _copy(
    b: Builder,
    copy: _Copy,
    target: Pointer,
    target_stride: Value,
    source: Pointer,
    source_stride: Value,
    height: Value,
    width: Value,
) -> None:
    """Fill a target of this height and width, and touch nothing outside either matrix."""
    lanes, lines = copy.lanes, copy.lanes if copy.transposes else 1

    def tile(row: Index, column: Index, mask_of: Callable[[Any, Any], Value | None]) -> None:
        if copy.transposes:
            corner = source + column * source_stride + row
            masks = (mask_of(column + i < width, height - row) for i in range(lanes))
            vectors = [(corner + i * source_stride).load(lanes, m) for i, m in enumerate(masks)]
            vectors = _transposed(vectors)
        else:
            mask = mask_of(row < height, width - column)
            vectors = [(source + row * source_stride + column).load(lanes, mask)]
        for i, vector in enumerate(vectors):
            mask = mask_of(row + i < height, width - column)
            address = target + (row + i) * target_stride + column
            address.store(vector + address.load(lanes, mask) if copy.adds else vector, mask)

    with b.loop(0, height, lines) as row, b.loop(0, width, lanes) as column:
        is_whole = (row + lines <= height) & (column + lanes <= width)
        with b.ir.if_else(is_whole.raw) as (whole, at_an_edge):
            with whole:
                tile(row, column, lambda *_: None)
            with at_an_edge:
                tile(row, column, lambda is_inside, count: b.mask(is_inside.where(count, 0), lanes))


def _transposed(vectors: list[Value]) -> list[Value]:
    """Interleaving the first half with the second, log2(n) times, transposes a square."""
    size, half = len(vectors), len(vectors) // 2
    zips = [[start + i // 2 + size * (i % 2) for i in range(size)] for start in (0, half)]
    for _ in range(half.bit_length()):
        vectors = [a.shuffled(z, b) for a, b in zip(vectors[:half], vectors[half:]) for z in zips]
    return vectors
