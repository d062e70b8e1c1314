"""The code for elementwise work, for reductions over columns, and for sums over rows."""

from jax_bptt.engine.kernel import elementary
from jax_bptt.engine.kernel.addresses import Frame
from jax_bptt.engine.kernel.builder import Index, Pointer, Value
from jax_bptt.engine.kernel.elementary import ELEMENTS, RULES
from jax_bptt.engine.kernel.nodes import Node, ancestors
from jax_bptt.engine.kernel.operations import Buffer, Map, Place, Sum


def splits_columns(work: Map) -> bool:
    """Whether a team shares one step of it by columns. Otherwise it does so by rows."""
    return not work.reductions and work.width > 1


def emit_map(frame: Frame, work: Map, ahead: int = 0) -> None:
    """`ahead` is the step, counted from this one, whose memory is to be fetched meanwhile."""
    b, steps, rows, columns = frame.b, (0, frame.count), (0, frame.rows), (0, work.width)
    if not isinstance(frame.count, int):
        steps = frame.own(frame.count)
    elif splits_columns(work):
        columns = frame.own_columns(work.width)
    else:
        rows = frame.own(frame.rows)
    with b.loop(*steps) as step, b.loop(*rows) as row:
        _Row(frame.but(step=frame.step + step), work, row, ahead).emit(*columns)


class _Row:
    """One row of a map. A node that is one number has a vector of one lane."""

    def __init__(self, frame: Frame, work: Map, row: Index, ahead: int) -> None:
        self.frame, self.work, self.row, self.ahead = frame, work, row, ahead
        self.lanes = min(frame.sharing.machine.lanes, 1 << (work.width - 1).bit_length())
        roots = [*(node for node, _ in work.stores), *(node.args[0] for node, _ in work.reductions)]
        self.nodes = ancestors(roots, lambda node: () if node in work.loads else node.args)
        self.values: dict[Node, Value] = {}

    def emit(self, first: Index, stop: Index) -> None:
        b, work, lanes = self.frame.b, self.work, self.lanes
        self._compute([node for node in self.nodes if node.width == 1], 0, None)
        if work.width == 1:
            for node, place in work.stores:
                self._store(node, place, self.values[node].first_lane(), 0, None)
            return
        neutral = [
            b.constant(elementary.identity_of(node.detail, node.dtype), ELEMENTS[node.dtype], lanes)
            for node, _ in work.reductions
        ]
        partial = list(neutral)
        with b.loop(first, stop, lanes, partial) as column:
            mask = b.mask(work.width - column, lanes) if work.width % lanes else None
            self._compute([node for node in self.nodes if node.width > 1], column, mask)
            for node, place in work.stores:
                self._store(node, place, self.values[node], column, mask)
            for i, (node, _) in enumerate(work.reductions):
                x = self.values[node.args[0]]
                partial[i] = RULES[node.detail](
                    partial[i], mask.where(x, neutral[i]) if mask else x
                )
        for (node, place), vector in zip(work.reductions, partial):
            self._store(node, place, _across_lanes(node.detail, vector), 0, None)

    def _compute(self, nodes: list[Node], column: Index, mask: Value | None) -> None:
        for node in nodes:
            if node in self.work.loads:
                value = self._load(node, self.work.loads[node], column, mask)
            elif node.op == "constant":
                value = self.frame.b.constant(float(node.detail), ELEMENTS[node.dtype], 1)
            else:
                value = elementary.apply(node, [self._operand(a, node) for a in node.args])
            self.values[node] = value

    def _operand(self, node: Node, of: Node) -> Value:
        value = self.values[node]
        return value.shuffled([0] * self.lanes) if node.width < of.width else value

    def _address(self, node: Node, place: Place, column: Index) -> Pointer:
        if place.has_all_steps and self.ahead and node.width > 1:
            later = self.frame.at(
                place._replace(shift=place.shift + self.ahead), node.dtype, self.row
            )
            (later + column).prefetch()
        return self.frame.at(place, node.dtype, self.row) + column

    def _load(self, node: Node, place: Place, column: Index, mask: Value | None) -> Value:
        address = self._address(node, place, column)
        if node.width == 1:
            value = address.load(1)
        else:
            value = address.load(self.lanes, None if isinstance(place.memory, Buffer) else mask)
        return value.differs(0) if node.dtype == "bool" else value

    def _store(
        self, node: Node, place: Place, value: Value, column: Index, mask: Value | None
    ) -> None:
        address, memory = self._address(node, place, column), place.memory
        if isinstance(memory, Buffer) and place.column + node.width == memory.width:
            padded = self.frame.sharing.machine.padded(node.width)
            mask = None if place.column + padded <= memory.stride else mask
        address.store(value.cast("zext", address.element) if node.dtype == "bool" else value, mask)


def _across_lanes(op: str, vector: Value) -> Value:
    while (half := (vector.lanes or 0) // 2) > 0:
        vector = RULES[op](vector.shuffled(range(half)), vector.shuffled(range(half, 2 * half)))
    return vector.first_lane()


def emit_sum(frame: Frame, work: Sum) -> None:
    """A block is summed on its own first, so that small terms are not lost beside a large total."""
    b, lanes, dtype = frame.b, frame.sharing.machine.lanes, work.result.dtype
    operand = frame.at(work.operand, dtype)
    result = frame.arrays[work.result.name].to(operand.element)
    result += frame.group * work.result.width + work.column
    assert isinstance(work.operand.memory, Buffer)
    with b.loop(*frame.own_columns(work.width), lanes) as column:
        total, mask = [b.constant(0, operand.element, lanes)], b.mask(work.width - column, lanes)
        with b.loop(0, frame.count * frame.rows, 1, total) as row:
            total[0] += (operand + column + row * work.operand.memory.stride).load(lanes)
        (result + column).store((result + column).load(lanes, mask) + total[0], mask)
