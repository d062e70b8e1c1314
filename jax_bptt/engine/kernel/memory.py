"""How much memory each buffer takes, and where in its array it lies. Sizes are in 4-byte words."""

from jax_bptt.engine.kernel.loop import Saved
from jax_bptt.engine.kernel.machine import Machine
from jax_bptt.engine.kernel.operations import (
    BLOCKS,
    PACKED,
    STEPS,
    TOTALS,
    Buffer,
    Place,
    Sizes,
    Span,
)
from jax_bptt.engine.kernel.sharing import Sharing

SLACK = 32
"""The words after an array of buffers. They cover a read past the end, and a cache line."""

# A block's rows repay one pass over the sums of outer products. While those sums stay in
# the cache, a shorter block stays there with them.
_BLOCK_ROWS, _LONG_BLOCK_ROWS, _CACHED_TOTALS = 128, 256, 100_000
_BLOCK_WORDS = 2**19  # A block's buffers may take this much, or as much as the weights.


class Memory:
    """Hands out a group's scratch, its totals and the packed weights.

    The scratch is the totals, the buffers of single steps, and then those of a block. The
    length of a block is chosen last, so their offsets are counted for one step.
    """

    def __init__(self, sharing: Sharing) -> None:
        self._machine, self._rows = sharing.machine, sharing.chunks.large
        self._used = dict.fromkeys([TOTALS, STEPS, BLOCKS, PACKED], 0)

    def buffer(self, width: int, span: Span) -> Place:
        stride = self._machine.padded(width)
        if stride % 128 == 0:  # Rows that are a power of two apart compete for the same cache sets.
            stride += 16
        name, steps = BLOCKS if span == "block" else STEPS, 2 if span == "two steps" else 1
        offset = self._take(name, steps * self._rows * stride)
        return Place(Buffer(name, offset, width, stride, span))

    def total(self, height: int, width: int) -> int:
        return self._take(TOTALS, height * self._machine.padded(width))

    def pack(self, inner: int, width: int) -> int:
        return self._take(PACKED, inner * self._machine.padded(width))

    def sizes(self) -> Sizes:
        totals, steps, each, packed = self._used.values()
        rows = _BLOCK_ROWS if totals <= _CACHED_TOTALS else _LONG_BLOCK_ROWS
        block = max(1, round(min(rows / self._rows, max(_BLOCK_WORDS, packed) / (each + 1))))
        scratch = totals + steps + block * each + SLACK
        return Sizes(block, totals, totals + steps, scratch, packed + SLACK)

    def _take(self, name: str, words: int) -> int:
        """Every part starts on a cache line."""
        offset = self._used[name]
        self._used[name] += -(-words // 16) * 16
        return offset


def saved_buffer(saved: Saved, machine: Machine) -> Buffer:
    """Rows are padded to whole vectors only where that takes little more memory."""
    width, padded = saved.node.width, machine.padded(saved.node.width)
    span = "all states" if saved.node.op == "state" else "all steps"
    return Buffer(saved.name, 0, width, padded if 8 * padded <= 9 * width else width, span)


def saved_words(saved: Saved, machine: Machine, rows: int, steps: int) -> int:
    buffer = saved_buffer(saved, machine)
    return (steps + (buffer.span == "all states")) * rows * buffer.stride + SLACK
