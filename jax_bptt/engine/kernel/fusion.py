"""Which elementwise nodes are computed together, in one pass over the columns.

A node runs in the first pass that needs it. It is stored only if a later one needs it too.
"""

import dataclasses
from collections.abc import Callable, Iterable

from jax_bptt.engine.kernel.cycles import Time
from jax_bptt.engine.kernel.nodes import Node, ancestors


@dataclasses.dataclass
class Pass:
    """Nodes of one width that are computed at one time.

    Attributes:
        stored: the nodes that it must write somewhere.
        reduced: the reductions that it takes.
        shared: the nodes that it computes and later passes read.
        loaded: the nodes that it reads.
    """

    time: Time
    width: int
    stored: list[Node] = dataclasses.field(default_factory=list)
    reduced: list[Node] = dataclasses.field(default_factory=list)
    shared: list[Node] = dataclasses.field(default_factory=list)
    loaded: list[Node] = dataclasses.field(default_factory=list)


def fuse(
    stores: Iterable[tuple[Time, Node]],
    reductions: Iterable[tuple[Time, Node]],
    is_computed: Callable[[Node], bool],
) -> list[Pass]:
    """The passes, in order. `is_computed` is false for a node that they find in memory."""
    passes: dict[tuple[Time, int], Pass] = {}
    for time, node in stores:
        passes.setdefault((time, node.width), Pass(time, node.width)).stored.append(node)
    for time, node in reductions:
        width = node.args[0].width
        passes.setdefault((time, width), Pass(time, width)).reduced.append(node)

    owners: dict[Node, Pass] = {}

    def is_new(node: Node) -> bool:
        return is_computed(node) and node not in owners

    ordered = sorted(passes.values(), key=lambda now: now.time)
    for now in ordered:
        roots = [*now.stored, *(node.args[0] for node in now.reduced)]
        for node in ancestors(roots, lambda node: node.args if is_new(node) else ()):
            if not is_new(node):
                now.loaded.append(node)
                if node in owners and node not in owners[node].shared:
                    owners[node].shared.append(node)
            elif node.width > 1 and node.op != "spread":  # One number is cheap to compute again.
                owners[node] = now
    return ordered
