"""How a loop's work is cut up: over cores, into chunks of rows, and into register tiles.

The cuts depend on the loop and on the number of cores, and never on which thread runs
what. So the sums are taken in one order, and every run gives the same bits.
"""

import dataclasses
from typing import NamedTuple

from jax_bptt.engine.kernel.cycles import Cycles
from jax_bptt.engine.kernel.loop import Loop
from jax_bptt.engine.kernel.machine import Machine
from jax_bptt.engine.kernel.nodes import Node

_CHUNK_ROWS = 64  # More rows at once gain nothing, and push the weights out of the cache.
_LARGE_WEIGHTS = 400_000  # So many do not stay in one core's cache.
_GROUP_ROWS, _ROWS_FOR_LARGE_WEIGHTS = 2, 8  # The least that repay a core's pass over the weights.
_TEAM_WORK = 12_000  # The multiply-adds of one step that repay a core's wait for the others.
_LARGEST_TEAM = 8
_COPIED_WEIGHTS = 2**25  # Each group sums a gradient of its own. More than two stay within this.


@dataclasses.dataclass(frozen=True)
class Cuts:
    """`total` things in `count` nearly equal parts, the larger ones first."""

    total: int
    count: int

    @property
    def small(self) -> int:
        return self.total // self.count

    @property
    def large(self) -> int:
        return -(-self.total // self.count)

    @property
    def larger(self) -> int:
        """The number of parts that have one more than `small`."""
        return self.total % self.count


class Sharing(NamedTuple):
    """Either `groups` or `team` is one.

    Attributes:
        machine: the processor.
        chunks: the rows, in chunks that each go through all steps on their own.
        groups: the cores that take chunks. They never wait for each other.
        team: the cores that share each operation by columns. They meet at every step,
            but each keeps its own part of the weights in its cache.
    """

    machine: Machine
    chunks: Cuts
    groups: int
    team: int

    @property
    def parts(self) -> int:
        return self.groups * self.team

    def panels(self, width: int) -> Cuts:
        """The vectors of so many columns, in panels that the team can share evenly."""
        vectors = self.machine.vectors(width)
        rounds = -(-vectors // (self.machine.panel * self.team))
        return Cuts(vectors, min(vectors, rounds * self.team))


def share(loop: Loop, machine: Machine) -> Sharing:
    """The sharing for a loop, and for any loop that reads what it saves."""
    cycles, rows = Cycles(loop), loop.rows
    products = {node.base for node in cycles.nodes if cycles.is_product(node)}
    weights = sum(map(multiply_adds, products))
    in_loops = [multiply_adds(p) for p in products if cycles.is_on_cycle(p)]
    least = _ROWS_FOR_LARGE_WEIGHTS if max(in_loops, default=0) >= _LARGE_WEIGHTS else _GROUP_ROWS
    groups = max(1, min(machine.threads, rows // least, max(2, _COPIED_WEIGHTS // (weights + 1))))
    work = rows * sum(in_loops) // max(len(in_loops), 1)
    team = min(machine.threads, _LARGEST_TEAM, work // _TEAM_WORK)
    if team > groups:
        return Sharing(machine, Cuts(rows, -(-rows // _CHUNK_ROWS)), 1, team)
    return Sharing(machine, Cuts(rows, groups * -(-rows // (groups * _CHUNK_ROWS))), groups, 1)


def multiply_adds(product: Node) -> int:
    """For one row and step. It is also the number of weights."""
    return product.width * sum(operand.width for operand in product.base.args)
