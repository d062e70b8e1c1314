"""A schedule as one function: pack the weights, take the rows through time, gather the sums."""

from collections.abc import Iterator, Sequence

from jax_bptt.engine.kernel import maps, packing, products
from jax_bptt.engine.kernel.addresses import Frame, portion, size_of, start_of
from jax_bptt.engine.kernel.builder import Index
from jax_bptt.engine.kernel.loop import Loop
from jax_bptt.engine.kernel.operations import (
    BLOCKS,
    SCRATCH,
    STEPS,
    TOTALS,
    Map,
    Operation,
    OuterSum,
    Place,
    Product,
    Schedule,
)
from jax_bptt.engine.kernel.threads import Team


class Emitter:
    def __init__(self, loop: Loop, schedule: Schedule, team: Team) -> None:
        self.loop, self.schedule, self.team = loop, schedule, team

    def emit(self, frame: Frame) -> None:
        with self.team.phase() as part:
            self._prepare(frame, part)
        if frame.sharing.team > 1:
            self._group(frame, 0)
        else:
            with self.team.phase() as group:
                self._group(frame, group)
        for work in self.schedule.operations:
            if isinstance(work, OuterSum):
                with self.team.phase() as part:
                    scratch = frame.arrays[SCRATCH]
                    packing.emit_unpack(frame, part, work, scratch, self.schedule.sizes.scratch)

    def _prepare(self, frame: Frame, part: Index) -> None:
        sharing = frame.sharing
        for work in self.schedule.operations:
            if isinstance(work, Product):
                for term in work.terms:
                    packing.emit_pack(frame, part, term, work.width)
        sizes = [(array, sharing.groups * array.width) for array, _ in self.loop.sums]
        for array, size in [*sizes, *((a, height * a.width) for a, height, _ in self.loop.outers)]:
            first, stop = portion(size, part, sharing.parts)
            (frame.arrays[array.name] + first).clear(stop - first)
        group, member = (0, part) if sharing.team > 1 else (part, 0)
        first, stop = portion(self.schedule.sizes.totals, member, sharing.team)
        (frame.arrays[SCRATCH] + group * self.schedule.sizes.scratch + first).clear(stop - first)

    def _group(self, frame: Frame, group: Index) -> None:
        b, chunks, sizes = frame.b, frame.sharing.chunks, self.schedule.sizes
        scratch = frame.arrays[SCRATCH] + group * sizes.scratch
        parts = {TOTALS: 0, STEPS: sizes.totals, BLOCKS: sizes.before_blocks}
        arrays = {**frame.arrays, **{name: scratch + start for name, start in parts.items()}}
        with b.loop(*portion(chunks.count, group, frame.sharing.groups)) as chunk:
            rows = {"first_row": start_of(b, chunks, chunk), "rows": size_of(b, chunks, chunk)}
            self._chunk(frame.but(arrays=arrays, group=group, **rows))

    def _chunk(self, frame: Frame) -> None:
        b, schedule, steps = frame.b, self.schedule, frame.steps
        first, last = (steps - 1, -1) if self.loop.reverse else (0, steps)
        self._phase(frame.but(step=first), schedule.start)
        with b.loop(0, steps, frame.longest) as done:
            count = b.index(b.least(steps - done, frame.longest))
            block = steps - done - count if self.loop.reverse else done
            for is_loop, operations in schedule.stages:
                if is_loop:
                    self._steps(frame.but(block=block), count, operations)
                    continue
                for work in operations:
                    self._phase(frame.but(block=block, step=block, count=count), [work])
        self._phase(frame.but(step=last), schedule.finish)

    def _steps(self, frame: Frame, count: Index, operations: Sequence[Operation]) -> None:
        with frame.b.loop(0, count) as i:
            step = frame.block + (count - 1 - i if self.loop.reverse else i)
            for together in _without_waiting(operations):
                self._phase(frame.but(step=step), together)

    def _phase(self, frame: Frame, operations: Sequence[Operation]) -> None:
        """Operations that the members of a team do without waiting for each other."""
        if frame.sharing.team == 1:
            self._operations(frame, operations)
        elif operations:
            with self.team.phase() as member:
                self._operations(frame.but(member=member), operations)

    def _operations(self, frame: Frame, operations: Sequence[Operation]) -> None:
        for work in operations:
            if isinstance(work, Map):
                maps.emit_map(frame, work, -1 if self.loop.reverse else 1)
            elif isinstance(work, Product):
                products.emit_product(frame, work)
            elif isinstance(work, OuterSum):
                products.emit_outer_sum(frame, work)
            else:
                maps.emit_sum(frame, work)


def _without_waiting(operations: Sequence[Operation]) -> Iterator[list[Operation]]:
    """Runs of a step's operations in which a member reads only the columns that it wrote."""
    run: list[Operation] = []
    written: list[tuple[Place, int | None]] = []
    for work in operations:
        reads, writes = _accesses(work)
        if any(_overlaps(a, b) and (a != b or not a[1]) for a in reads for b in written):
            yield run
            run, written = [], []
        run.append(work)
        written += writes
    yield run


_Access = tuple[Place, int | None]
"""A place, and the width by which a team shares its columns, if it does so."""


def _accesses(work: Operation) -> tuple[list[_Access], list[_Access]]:
    if isinstance(work, Product):
        return [(term.operand, None) for term in work.terms], [(work.result, work.width)]
    assert isinstance(work, Map)
    shared = work.width if maps.splits_columns(work) else None
    reads = [(place, shared if node.width > 1 else None) for node, place in work.loads.items()]
    return reads, [(place, shared) for _, place in [*work.stores, *work.reductions]]


def _overlaps(a: _Access, b: _Access) -> bool:
    return a[0].memory == b[0].memory and a[0].shift == b[0].shift
