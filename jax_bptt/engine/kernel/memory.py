"""How much memory each buffer takes, and where in its array it lies. Sizes are in 4-byte words."""

from jax_bptt.engine.kernel.loop import Loop, Saved
from jax_bptt.engine.kernel.machine import Machine
from jax_bptt.engine.kernel.operations import SCRATCH, Buffer, Place, Span
from jax_bptt.engine.kernel.sharing import Sharing

SLACK = 32
"""The words after an array of buffers. They cover a read past the end, and a cache line."""

# A block's rows repay one pass over the sums of outer products. While those sums stay in
# the cache, a shorter block stays there with them.
_BLOCK_ROWS, _LONG_BLOCK_ROWS, _CACHED_TOTALS = 128, 256, 100_000
_BLOCK_WORDS = 2**21


class Memory:
    """Hands out a group's scratch, its totals and the packed weights."""

    def __init__(self, loop: Loop, sharing: Sharing) -> None:
        self._machine, self._rows = sharing.machine, sharing.chunks.large
        totals = sum(b.height * b.width for _, _, matrix in loop.outers for b in matrix)
        widest = max((node.width for node in loop.nodes()), default=1)
        rows = _BLOCK_ROWS if totals <= _CACHED_TOTALS else _LONG_BLOCK_ROWS
        self.block = max(1, round(min(rows, _BLOCK_WORDS / widest) / self._rows))
        self._scratch = self._totals = self._packed = 0

    def buffer(self, width: int, span: Span) -> Place:
        stride = self._machine.padded(width)
        if stride % 128 == 0:  # Rows that are a power of two apart compete for the same cache sets.
            stride += 16
        buffer = Buffer(SCRATCH, self._scratch, width, stride, span)
        steps = {"step": 1, "two steps": 2, "block": self.block}[span]
        self._scratch += _whole_lines(steps * self._rows * stride)
        return Place(buffer)

    def total(self, height: int, width: int) -> int:
        offset = self._totals
        self._totals += _whole_lines(height * self._machine.padded(width))
        return offset

    def pack(self, inner: int, width: int) -> int:
        offset = self._packed
        self._packed += _whole_lines(inner * self._machine.padded(width))
        return offset

    def sizes(self) -> tuple[int, int, int]:
        """Those of `Schedule`."""
        return self._totals, self._totals + self._scratch + SLACK, self._packed + SLACK


def saved_buffer(saved: Saved, machine: Machine) -> Buffer:
    """Rows are padded to whole vectors only where that takes little more memory."""
    width, padded = saved.node.width, machine.padded(saved.node.width)
    span = "all states" if saved.node.op == "state" else "all steps"
    return Buffer(saved.name, 0, width, padded if 8 * padded <= 9 * width else width, span)


def saved_words(saved: Saved, machine: Machine, rows: int, steps: int) -> int:
    buffer = saved_buffer(saved, machine)
    return (steps + (buffer.span == "all states")) * rows * buffer.stride + SLACK


def _whole_lines(words: int) -> int:
    return -(-words // 16) * 16
