"""One block of steps, with only the truly sequential work inside the loop."""

import functools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from jax import Array, lax
from jax.extend.core import Var

from jax_bptt.engine.graph import Atom, Graph, Values
from jax_bptt.engine.kernel import fits_one_kernel, in_one_kernel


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

        def step(carry: list[Array], now: list[Array]) -> tuple[list[Any], list[Any]]:
            known = {**fixed, **dict(zip(early, now)), **dict(zip(self.carry, carry))}
            results = graph.run(known, [*self.result, *kept])
            return results[: len(carry)], results[len(carry) :]

        inputs = [stacked[v] for v in early]
        loop = functools.partial(
            lax.scan, step, length=steps, reverse=self.reverse, unroll=self.unroll
        )
        if fits_one_kernel(graph.needs([*self.result, *kept], {*fixed, *early}), fixed):
            loop = functools.partial(in_one_kernel, loop)
        end, values = loop(list(start), inputs)
        return end, graph.run_block(fixed, {**stacked, **dict(zip(kept, values))}, wanted, steps)
