"""What one loop should save, so that a second need not repeat its products."""

import collections
from collections.abc import Sequence

from jax_bptt.engine.graph import COMPARISONS
from jax_bptt.engine.kernel.cycles import Cycles
from jax_bptt.engine.kernel.loop import Carry, Loop, Saved
from jax_bptt.engine.kernel.nodes import Node

_CHEAP_INNER = 32  # Such a product, for a whole block, takes about as long as saving it.


def states(carries: Sequence[Carry], second: Loop) -> list[Saved]:
    compared = _compared(second)

    def following(carry: Carry) -> Node | None:
        node, *others = carry.next
        is_computed = node.is_elementwise and node.op not in ("constant", "spread")
        return node if is_computed and not others and node not in compared else None

    return [Saved(f"saved {c.state.detail}", c.state, following(c)) for c in carries]


def values(first: Loop, second: Loop) -> list[Saved]:
    """For each product that the second loop would repeat, the last node that it alone leads to.

    For a gate that is its activation, so the second loop need not repeat that either.
    Those on a cycle come first, and then the narrow ones.
    """
    cycles, nodes, parents = Cycles(first), second.nodes(), second.parents()
    computed, compared = set(cycles.nodes) - second.loaded, _compared(second)
    readers = collections.defaultdict(set)
    for node in nodes:
        for parent in parents(node):
            readers[parent].add(node)
    kept = {*second.summands(), *(piece for carry in second.carries for piece in carry.next)}

    def last_of(node: Node) -> Node:
        while len(readers[node]) == 1 and node not in kept:
            (reader,) = readers[node]
            alike = reader.is_elementwise and reader.width == node.width
            alike &= reader.dtype == node.dtype
            if reader not in computed or not alike or reader in compared:
                break
            node = reader
        return node

    def is_cheap(node: Node) -> bool:
        return not cycles.is_on_cycle(node) and sum(a.width for a in node.base.args) <= _CHEAP_INNER

    products = [n for n in nodes if n in computed and cycles.is_product(n) and not is_cheap(n)]
    products.sort(key=lambda node: (not cycles.is_on_cycle(node), node.width))
    return [
        Saved(f"saved {i}", node) for i, node in enumerate(dict.fromkeys(map(last_of, products)))
    ]


def _compared(loop: Loop) -> set[Node]:
    """What it compares with anything but a constant, and so must compute again."""
    pairs = (node.args for node in loop.nodes() if node.op in COMPARISONS)
    return {x for pair in pairs if all(a.op != "constant" for a in pair) for x in pair}
