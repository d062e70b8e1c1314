"""One block of steps, with only the truly sequential work inside the loop."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from jax import Array, lax
from jax.extend.core import Var

from jax_bptt.engine.graph import Atom, Graph, Values, variables
from jax_bptt.engine.products import in_bfloat16, to_bfloat16


class Loop(NamedTuple):
    """A loop over a graph, in which `result` of one step is `carry` of the next.

    `ahead` names the primitives that are cheaper for many steps at once.
    """

    graph: Graph
    carry: Sequence[Var]
    result: Sequence[Atom]
    reverse: bool
    ahead: Container[str]
    unroll: int

    def sweep(
        self,
        start: Sequence[Array],
        fixed: Values,
        stacked: Values,
        wanted: Sequence[Atom],
        steps: int,
    ) -> tuple[list[Array], list[Array]]:
        """Run `steps` steps from `start`; return the last carry and `wanted` at every step.

        There are three stages. Costly work that does not wait for the carry is
        done before the loop, for all steps at once. The loop does what the next
        carry needs. Everything else is done after it, again for all steps at once.
        """
        graph, given = self.graph, {*fixed, *stacked}
        chained, eqns = graph.reached(self.carry), graph.needs(self.result, given)
        costly = {v for e in eqns if e.primitive.name in self.ahead for v in e.outvars} - chained
        early = [v for v in graph.reads(self.result, given | costly) if v not in fixed]
        stacked = {**stacked, **dict(zip(early, graph.run_block(fixed, stacked, early, steps)))}

        in_loop = {*self.carry, *(v for e in eqns for v in e.outvars if v in chained)}
        in_loop -= given
        kept = [v for v in graph.reads(wanted, {*fixed, *stacked, *in_loop}) if v in in_loop]

        # A weight that only bfloat16 products read is rounded once, and not at every step.
        exact = variables(a for e in graph.eqns if not in_bfloat16(e) for a in e.invars)
        rounded = {v for e in eqns if in_bfloat16(e) for v in variables(e.invars)} - {*exact}
        weights = {v: to_bfloat16(w) if v in rounded else w for v, w in fixed.items()}

        def step(carry: list[Array], now: list[Array]) -> tuple[list[Any], list[Any]]:
            known = {**weights, **dict(zip(early, now)), **dict(zip(self.carry, carry))}
            results = graph.run(known, [*self.result, *kept])
            return results[: len(carry)], results[len(carry) :]

        inputs = [stacked[v] for v in early]
        end, values = lax.scan(step, list(start), inputs, steps, self.reverse, self.unroll)
        return end, graph.run_block(fixed, {**stacked, **dict(zip(kept, values))}, wanted, steps)
