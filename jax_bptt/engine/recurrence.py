"""The forward pass of x(k), y(k) = F(w, x(k-1), u(k))."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.extend.core import Var
from jax.interpreters import ad

from jax_bptt.engine.blocks import Blocks
from jax_bptt.engine.graph import Atom, Graph, aval, variables
from jax_bptt.engine.plan import Plan
from jax_bptt.engine.sweep import Loop

Arrays = list[Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Recurrence:
    """The step F as a graph, with the role of each of its variables. It holds no weights.

    With `total`, the outputs are summed over time, block by block.
    """

    graph: Graph
    weights: Sequence[Var]
    state: Sequence[Var]
    inputs: Sequence[Var]
    next_state: Sequence[Atom]
    outputs: Sequence[Atom]
    blocks: Blocks
    plan: Plan
    unroll: int
    total: bool

    @property
    def saved(self) -> list[Var]:
        """What the adjoint may read. `jit` prunes the entries that it does not."""
        return variables([*self.next_state, *self.plan.saved])

    def block(
        self, w: Arrays, x: Arrays, u: Arrays, wanted: Sequence[Atom], steps: int
    ) -> tuple[Arrays, Arrays]:
        """One block of steps from the state `x`: the last state, and `wanted` at every step."""
        ahead = self.plan.ahead_forward
        loop = Loop(self.graph, self.state, self.next_state, False, ahead, self.unroll)
        return loop.sweep(x, dict(zip(self.weights, w)), dict(zip(self.inputs, u)), wanted, steps)

    def forward(
        self, w: Arrays, x0: Arrays, u: Arrays, saving: bool = False
    ) -> tuple[Arrays, Arrays, list[Any]]:
        """x(K), y(1..K), and if `saving`, each block's first state and what it saved."""
        saved = self.saved if saving and not self.plan.checkpoint else []
        # An output that is saved too, as h often is, is stored once.
        shared = {} if self.total else {id(v): i for i, v in enumerate(saved)}
        others = [a for a in self.outputs if id(a) not in shared]

        def block(steps: int, carry: Any, u: Arrays, _: None) -> tuple[Any, Any]:
            x, sums = carry
            end, values = self.block(w, x, u, [*saved, *others], steps)
            values, y = values[: len(saved)], values[len(saved) :]
            sums = [so_far + part.sum(0, so_far.dtype) for so_far, part in zip(sums, y)]
            return (end, sums), ((x if saving else None, values), [] if self.total else y)

        def outputs(values: Arrays, y: Arrays) -> Arrays:
            rest = iter(y)
            return [values[shared[id(a)]] if id(a) in shared else next(rest) for a in self.outputs]

        zeros = [ad.zeros_like_aval(aval(a)) for a in self.outputs if self.total]
        (x, y), parts = self.blocks.scan(block, (x0, zeros), u)
        if not self.total:
            y = self.blocks.join([outputs(values, y) for (_, values), y in parts])
        return x, y, [kept for kept, _ in parts]
