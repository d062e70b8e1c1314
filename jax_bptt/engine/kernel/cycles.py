"""Which nodes of a loop must wait for the step before, and when each can run.

Time goes by in blocks of steps. Within a block the work is done in stages. An even stage
does each of its operations for all the block's steps at once. An odd stage is a loop
over those steps. Only products and reductions that lie on a cycle through the state need
be in a loop, so stacked cells get a loop each, with their input products between.
"""

from collections.abc import Iterable
from typing import NamedTuple

from jax_bptt.engine.kernel.loop import Loop
from jax_bptt.engine.kernel.nodes import Node


class Time(NamedTuple):
    """A stage, and a turn within it. Elementwise work has even turns, and products odd ones."""

    stage: int = 0
    turn: int = 0

    @property
    def is_in_loop(self) -> bool:
        return self.stage % 2 == 1

    def in_loop(self) -> "Time":
        """This time, or else the start of the next loop."""
        return self if self.is_in_loop else Time(self.stage + 1)

    def by_block(self) -> "Time":
        """This time, or else the end of its loop."""
        return Time(self.stage + 1) if self.is_in_loop else self

    def later(self, turns: int) -> "Time":
        return Time(self.stage, self.turn + turns)


class Cycles:
    """The dependencies of a loop's nodes on its states, over any number of steps."""

    def __init__(self, loop: Loop) -> None:
        self.nodes, self.parents, self._carries = loop.nodes(), loop.parents(), loop.carries
        self._loaded = loop.loaded
        self._waits_for: dict[Node, set[Node]] = {node: set() for node in self.nodes}
        self._feeds: dict[Node, set[Node]] = {node.base: set() for node in self.nodes}
        self._feeds |= {node: set() for node in self.nodes}
        for carry in loop.carries:
            for piece in carry.next:
                self._feeds[piece].add(carry.state)
        for node in reversed(self.nodes):
            for source in [node.base, *self.parents(node)]:
                self._feeds[source] |= self._feeds[node]
        for _ in loop.carries:
            for carry in loop.carries:
                earlier = (self._waits_for[piece] for piece in carry.next)
                self._waits_for[carry.state] = {carry.state}.union(*earlier)
            for node in self.nodes:
                self._waits_for[node].update(*(self._waits_for[p] for p in self.parents(node)))

    def is_product(self, node: Node) -> bool:
        """Whether the loop computes it by a product."""
        return node.base.op == "product" and self._loaded.isdisjoint([node, node.base])

    def closes_cycle(self, node: Node, operand: Node) -> bool:
        """Whether an operand waits for what the node gave at an earlier step."""
        return not self._feeds[node.base].isdisjoint(self._waits_for[operand])

    def is_on_cycle(self, node: Node) -> bool:
        return any(self.closes_cycle(node, operand) for operand in self.parents(node))

    def times(self) -> dict[Node, Time]:
        """The earliest time at which each node can be read."""
        ready = {carry.state: Time(1) for carry in self._carries}
        states = dict(ready)
        while True:
            for node in self.nodes:
                ready[node] = states.get(node) or self._ready(node, ready)
            stages = {c.state: latest(ready[p] for p in c.next).in_loop() for c in self._carries}
            later = {state: Time(time.stage) for state, time in stages.items()}
            if later == states:
                return ready
            states = later

    def _ready(self, node: Node, ready: dict[Node, Time]) -> Time:
        operands = self.parents(node)
        if not (self.is_product(node) or (node.op == "reduce" and operands)):
            return latest(ready[operand] for operand in operands)
        times = (ready[a] if self.closes_cycle(node, a) else ready[a].by_block() for a in operands)
        time = latest(times)
        return (time.in_loop() if self.is_on_cycle(node) else time).later(2)


def latest(times: Iterable[Time]) -> Time:
    return max(times, default=Time())
