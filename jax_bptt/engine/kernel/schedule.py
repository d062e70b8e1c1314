"""From a loop's nodes to operations in order, with a place in memory for all that they pass on."""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jax_bptt.engine.kernel.cycles import Cycles, Time, latest
from jax_bptt.engine.kernel.fusion import Pass, fuse
from jax_bptt.engine.kernel.loop import Carry, Loop
from jax_bptt.engine.kernel.matrices import Outer
from jax_bptt.engine.kernel.memory import Memory, saved_buffer
from jax_bptt.engine.kernel.nodes import Node, Window, ancestors, placed
from jax_bptt.engine.kernel.operations import (
    Buffer,
    Map,
    Operation,
    OuterSum,
    Place,
    Product,
    Schedule,
    Stage,
    Sum,
    Term,
)
from jax_bptt.engine.kernel.sharing import Sharing

# With so many rows, an operand this narrow is cheaper in the loop than its product is ahead of it.
_FUSED_ROWS, _FUSED_INNER = 4, 64

_Timed = tuple[Time, Operation]


class _Columns(NamedTuple):
    """The columns of a product that one operation computes, and the nodes that lie in them."""

    first: int
    stop: int
    members: list[Node]


def schedule(loop: Loop, sharing: Sharing) -> Schedule:
    return _Scheduler(loop, sharing).schedule()


class _Scheduler:
    """It first finds what is stored and in which stages it is read, and then gives it a place.

    Attributes:
        stores: the places to write a node to, by time. A new one is added for its `home`.
        readers: the stages in which each node is read from memory.
        homes: where it is read from.
        states: where the loop that carries a state has it. Other stages read a copy.
    """

    def __init__(self, loop: Loop, sharing: Sharing) -> None:
        self.loop, self.sharing, self.cycles = loop, sharing, Cycles(loop)
        self.ready, self.loaded = self.cycles.times(), loop.loaded
        self.memory = Memory(sharing)
        self.stores: dict[tuple[Time, Node], list[Place]] = collections.defaultdict(list)
        self.readers: dict[Node, set[int]] = collections.defaultdict(set)
        self.homes: dict[Node, Place] = {}
        self.states: dict[Node, Place] = {}

    def schedule(self) -> Schedule:
        products = list(self._product_columns())
        self._place_results()
        for time, operand in self._operands(products):
            self._read(operand, time, as_matrix=True)
        passes = self._fuse()
        results = [self._place_product(columns) for columns in products]
        self._place_shared_nodes(passes)

        timed = [pair for both in zip(products, results) for pair in self._product(*both)]
        timed += [*self._totals(), *((now.time, self._map(now)) for now in passes if now.width)]
        timed.sort(key=lambda pair: pair[0])
        by_stage = itertools.groupby(timed, lambda pair: pair[0].stage)
        stages = [Stage(i % 2 == 1, [operation for _, operation in own]) for i, own in by_stage]
        start = [copy for carry in self.loop.carries for copy in self._start(carry)]
        finish = [self._finish(carry) for carry in self.loop.carries]
        return Schedule(start, stages, finish, self.memory.sizes())

    def _product_columns(self) -> Iterator[_Columns]:
        """A team computes each gate on its own, so that a core uses just what it computed."""
        families: dict[Node, list[Node]] = collections.defaultdict(list)
        for node in filter(self.cycles.is_product, self.cycles.nodes):
            families[node.base].append(node)
        for family in families.values():
            ranges: list[_Columns] = []
            for node in sorted(family, key=lambda node: node.first):
                own = _Columns(node.first, node.first + node.width, [node])
                if ranges and own.first < ranges[-1].stop + (self.sharing.team == 1):
                    first, stop, members = ranges.pop()
                    own = _Columns(first, max(stop, own.stop), [*members, node])
                ranges.append(own)
            yield from ranges

    def _place_results(self) -> None:
        """The places that do not depend on who reads them."""
        loop, machine = self.loop, self.sharing.machine
        for saved in loop.given:
            self.homes[saved.node] = Place(saved_buffer(saved, machine))
            if saved.following:
                self.homes[saved.following] = self.homes[saved.node]._replace(shift=1)
        for saved in loop.saves:
            place = Place(saved_buffer(saved, machine))
            if saved.node.op == "state":
                self.homes[saved.node] = self.states[saved.node] = place
            else:
                self.stores[self.ready[saved.node], saved.node].append(place)
        for state, _, pieces, _ in loop.carries:
            if state not in self.states:
                self.states[state] = self.memory.buffer(state.width, "two steps")
            for column, piece in placed(pieces):
                time = latest([self.ready[piece], self.ready[state]])
                self.stores[time, piece].append(Place(self.states[state].memory, column, 1))
        for array, pieces in loop.outputs:
            for column, piece in placed(pieces):
                self.stores[self.ready[piece], piece].append(Place(array, column))

    def _terms(self, product: Node) -> list[tuple[Time, Node, Window]]:
        """Each term with its time. Those that do not close a cycle may run ahead of the loop."""
        time, terms = self.ready[product].later(-1), []
        tall = self.sharing.chunks.small >= _FUSED_ROWS
        for operand, window in zip(product.base.args, product.base.detail):
            stays = self.cycles.closes_cycle(product, operand) or not time.is_in_loop
            stays |= tall and operand.width <= _FUSED_INNER
            terms.append((time if stays else Time(time.stage - 1, 2**20), operand, window))
        return terms

    def _operands(self, products: list[_Columns]) -> Iterator[tuple[Time, Node]]:
        for columns in products:
            yield from ((time, operand) for time, operand, _ in self._terms(columns.members[0]))
        for _, pieces in self.loop.sums:
            yield from ((self._after([piece]), piece) for piece in pieces)
        for _, _, matrix in self.loop.outers:
            for block in matrix:
                assert isinstance(block.content, Outer)
                yield from ((self._after([*block.content]), side) for side in block.content)

    def _after(self, summands: list[Node]) -> Time:
        return latest(self.ready[node] for node in summands).by_block().later(1)

    def _is_computed(self, node: Node) -> bool:
        return node.is_elementwise and node not in self.loaded

    def _holder(self, node: Node) -> Node:
        """The node whose place has this one in it."""
        return node if node in self.loaded or self.cycles.is_product(node) else node.base

    def _read(self, node: Node, time: Time, as_matrix: bool = False) -> None:
        """Note that a node is read. As a matrix it must be in a buffer, and may need a copy."""
        holder = self._holder(node)
        if holder.op == "read":
            if not as_matrix:
                return
            holder = node
        self.readers[holder].add(time.stage)
        elsewhere = holder in self.states and time.stage != self.ready[holder].stage
        copied = holder.base.op == "read" or (elsewhere and holder not in self.homes)
        if copied or self._is_computed(holder):
            self.stores.setdefault((self.ready[holder], holder), [])

    def _fuse(self) -> list[Pass]:
        """Reading a state in another stage adds a copy, so it takes two rounds."""
        reduces = [n for n in self.cycles.nodes if n.op == "reduce" and n not in self.loaded]
        reductions = [(self.ready[node].later(-2), node) for node in reduces]
        passes = []
        for _ in range(2):
            passes = fuse(list(self.stores), reductions, self._is_computed)
            for now in passes:
                for node in now.loaded:
                    if not self._is_computed(node):
                        self._read(node, now.time)
        for now in passes:
            for node in filter(self._is_computed, now.loaded):
                self.readers[node].add(now.time.stage)
        return passes

    def _new_home(self, width: int, time: Time, nodes: list[Node]) -> Place:
        stages = {time.stage}.union(*(self.readers.get(node, ()) for node in nodes))
        return self.memory.buffer(
            width, "step" if time.is_in_loop and len(stages) == 1 else "block"
        )

    def _place_product(self, columns: _Columns) -> Place:
        time = self.ready[columns.members[0]]
        result = self._new_home(columns.stop - columns.first, time, columns.members)
        self.homes |= {node: result.moved(node.first - columns.first) for node in columns.members}
        return result

    def _place_shared_nodes(self, passes: list[Pass]) -> None:
        """A node's home is written by the first pass that has it, unless it is saved there."""
        for now in passes:
            for node in [*now.stored, *now.shared]:
                if node in self.homes or node not in self.readers:
                    continue
                places = self.stores[now.time, node]
                if node in self.states and self.readers[node] == {now.time.stage}:
                    continue
                if self._holder(node) is node or node.base.op == "read":
                    lasting = [
                        p for p in places if isinstance(p.memory, Buffer) and p.has_all_steps
                    ]
                    if not lasting:
                        lasting = [self._new_home(node.width, now.time, [node])]
                        places += lasting
                    self.homes[node] = lasting[0]
            for node in now.reduced:
                self.homes[node] = self._new_home(1, now.time, [node])

    def _place(self, node: Node, time: Time, as_matrix: bool = False) -> Place:
        holder = self._holder(node)
        if holder.op == "read":
            return self.homes[node] if as_matrix else Place(holder.detail, node.first)
        own_loop = holder in self.states and time.stage == self.ready[holder].stage
        place = self.states[holder] if own_loop else self.homes[holder]
        return place if holder is node else place.moved(node.first)

    def _map(self, now: Pass) -> Map:
        written = dict.fromkeys([*now.stored, *now.shared])
        return Map(
            now.width,
            {node: self._place(node, now.time) for node in now.loaded},
            [(node, place) for node in written for place in self.stores[now.time, node]],
            [(node, self.homes[node]) for node in now.reduced],
        )

    def _product(self, columns: _Columns, result: Place) -> Iterator[_Timed]:
        width, start = columns.stop - columns.first, None
        by_time: dict[Time, list[Term]] = collections.defaultdict(list)
        for time, operand, window in self._terms(columns.members[0]):
            place, packed = self._place(operand, time, True), self.memory.pack(operand.width, width)
            by_time[time].append(Term(place, operand.width, window.moved(0, columns.first), packed))
        for time in sorted(by_time):
            own = result if time == max(by_time) else self.memory.buffer(width, "block")
            yield time, Product(width, by_time[time], start, own)
            start = own

    def _totals(self) -> Iterator[_Timed]:
        for array, pieces in self.loop.sums:
            for column, piece in placed(pieces):
                time = self._after([piece])
                yield time, Sum(self._place(piece, time, True), piece.width, array, column)
        for array, _, matrix in self.loop.outers:
            for block in matrix:
                assert isinstance(block.content, Outer)
                (left, right), time = block.content, self._after([*block.content])
                window = Window(array.name, 0, array.width, 1).moved(block.row, block.column)
                if left.width > right.width:  # The wider one fills the vectors better.
                    left, right, window = right, left, window.transposed()
                a, b = self._place(left, time, True), self._place(right, time, True)
                total = self.memory.total(left.width, right.width)
                yield time, OuterSum(a, left.width, b, right.width, total, window)

    def _start(self, carry: Carry) -> Iterator[Map]:
        for column, piece in placed(carry.first):
            reads = [node for node in ancestors([piece], lambda n: n.args) if node.op == "read"]
            loads = {node: Place(node.detail) for node in reads}
            yield Map(piece.width, loads, [(piece, self.states[carry.state].moved(column))])

    def _finish(self, carry: Carry) -> Map:
        state = carry.state
        return Map(state.width, {state: self.states[state]}, [(state, Place(carry.last))])
