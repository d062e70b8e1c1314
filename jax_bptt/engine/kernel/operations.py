"""The operations that a schedule is made of, and the memory that they work on."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from jax_bptt.engine.kernel.nodes import Array, Node, Window

SCRATCH, PACKED = "scratch", "packed"
TOTALS, STEPS, BLOCKS = "totals", "steps", "blocks"  # The parts of a group's scratch.
Span = Literal["step", "two steps", "block", "all steps", "all states"]


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """Memory for the rows of one chunk, a row every `stride` words, over some span of time.

    The rows of one step follow those of the step before, so a block is one matrix. A read
    may run a vector past the end of a row, and every array of buffers is padded for that.
    """

    name: str
    offset: int
    width: int
    stride: int
    span: Span


class Place(NamedTuple):
    """Where a node is: from `column` on, and `shift` steps ahead of the present one."""

    memory: Buffer | Array
    column: int = 0
    shift: int = 0

    @property
    def has_all_steps(self) -> bool:
        if isinstance(self.memory, Buffer):
            return self.memory.span in ("all steps", "all states")
        return self.memory.axis is not None

    def moved(self, columns: int) -> "Place":
        return self._replace(column=self.column + columns)


class Map(NamedTuple):
    """Elementwise work on `width` columns, in one pass.

    Attributes:
        width: the columns.
        loads: the nodes that it reads from memory.
        stores: the nodes that it writes.
        reductions: the reductions that it takes of its columns.
    """

    width: int
    loads: Mapping[Node, Place]
    stores: Sequence[tuple[Node, Place]]
    reductions: Sequence[tuple[Node, Place]] = ()


class Term(NamedTuple):
    """A left operand of `inner` columns, and its weights, which are packed at `packed`."""

    operand: Place
    inner: int
    weights: Window
    packed: int


class Product(NamedTuple):
    """result = start + the sum of the terms' products."""

    width: int
    terms: Sequence[Term]
    start: Place | None
    result: Place


class OuterSum(NamedTuple):
    """Add left^T right to the scratch at `total`. At the end that is added to `result`."""

    left: Place
    height: int
    right: Place
    width: int
    total: int
    result: Window


class Sum(NamedTuple):
    """Add all rows of `operand` to the group's row of `result`."""

    operand: Place
    width: int
    result: Array
    column: int


Operation = Map | Product | OuterSum | Sum


class Stage(NamedTuple):
    """Operations that run step by step, or else each for a whole block."""

    is_loop: bool
    operations: Sequence[Operation]


class Sizes(NamedTuple):
    """How much memory a schedule takes, in words.

    Attributes:
        block: the most steps in a block.
        totals: the start of a group's scratch, which is zero at first.
        before_blocks: all of its scratch before the buffers of a block.
        scratch: all of its scratch.
        packed: the packed weights.
    """

    block: int
    totals: int
    before_blocks: int
    scratch: int
    packed: int


class Schedule(NamedTuple):
    """A chunk does `start`, then the `stages` for each block of steps, then `finish`."""

    start: Sequence[Map]
    stages: Sequence[Stage]
    finish: Sequence[Map]
    sizes: Sizes

    @property
    def operations(self) -> list[Operation]:
        return [operation for stage in self.stages for operation in stage.operations]
