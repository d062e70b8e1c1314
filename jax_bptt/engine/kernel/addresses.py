"""Where generated code finds a place, and which share of the work is a core's."""

import dataclasses
from collections.abc import Mapping

from jax_bptt.engine.kernel.builder import BYTE, FLOAT, INT, Builder, Index, Pointer
from jax_bptt.engine.kernel.nodes import Array
from jax_bptt.engine.kernel.operations import BLOCKS, STEPS, Buffer, Place
from jax_bptt.engine.kernel.sharing import Cuts, Sharing


@dataclasses.dataclass(frozen=True)
class Frame:
    """What the code of an operation knows of where it runs.

    Attributes:
        b: the builder.
        sharing: how the work is cut up.
        longest: the most steps in a block.
        arrays: the operands and results by name, and the parts of the group's scratch.
        steps: the length of the whole loop.
        group: the group that runs it.
        member: the member of the team that runs it.
        first_row: the chunk's first row in the batch.
        rows: its number of rows.
        block: the block's first step.
        step: the first step to work on.
        count: the number of steps to work on.
    """

    b: Builder
    sharing: Sharing
    longest: int
    arrays: Mapping[str, Pointer]
    steps: Index
    group: Index = 0
    member: Index = 0
    first_row: Index = 0
    rows: Index = 0
    block: Index = 0
    step: Index = 0
    count: Index = 1

    def but(self, **changes: Index) -> "Frame":
        return dataclasses.replace(self, **changes)

    def at(self, place: Place, dtype: str = "float32", row: Index = 0) -> Pointer:
        """The place's first column in a row of the chunk, at `step`. Buffers hold words only."""
        memory, step = place.memory, self.step + place.shift
        start = self.arrays[memory.name].to(FLOAT if dtype == "float32" else INT)
        if isinstance(memory, Buffer):
            line = self._first_line(memory, step) + row
            offset = memory.offset * (self.longest if memory.name == BLOCKS else 1)
            return start + (offset + place.column) + line * memory.stride
        start = start.to(BYTE) if dtype == "bool" else start
        return start + place.column + self._line(memory, step, row) * memory.width

    def _first_line(self, buffer: Buffer, step: Index) -> Index:
        if buffer.name in (STEPS, BLOCKS):
            slot = {"step": 0, "two steps": step & 1, "block": step - self.block}[buffer.span]
            return slot * self.rows
        return self.first_row * (self.steps + (buffer.span == "all states")) + step * self.rows

    def _line(self, array: Array, step: Index, row: Index) -> Index:
        row, rows = (self.first_row + row, self.sharing.chunks.total) if array.by_row else (0, 1)
        if array.axis is None:
            return row
        return row * self.steps + step if array.axis else step * rows + row

    def own(self, count: Index) -> tuple[Index, Index]:
        """This member's range out of so many things."""
        return portion(count, self.member, self.sharing.team)

    def own_columns(self, width: int) -> tuple[Index, Index]:
        """This member's columns, which are those of its panels."""
        if self.sharing.team == 1:
            return 0, width
        panels, lanes = self.sharing.panels(width), self.sharing.machine.lanes
        first, stop = (lanes * start_of(self.b, panels, i) for i in self.own(panels.count))
        return first, self.b.least(stop, width)


def portion(count: Index, part: Index, parts: int) -> tuple[Index, Index]:
    """One of so many nearly equal ranges."""
    return (0, count) if parts == 1 else (count * part // parts, count * (part + 1) // parts)


def start_of(b: Builder, cuts: Cuts, part: Index) -> Index:
    return part * cuts.small + (b.least(part, cuts.larger) if cuts.larger else 0)


def size_of(b: Builder, cuts: Cuts, part: Index) -> Index:
    return (
        (b.index(part) < cuts.larger).where(cuts.large, cuts.small) if cuts.larger else cuts.small
    )
