"""One block of steps, with only the truly sequential work inside the loop."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array
from jax.extend.core import Var

from jax_bptt.engine.blocks import Series, repeat
from jax_bptt.engine.graph import PRODUCTS, Graph, Values, variables
from jax_bptt.engine.products import in_bfloat16, to_bfloat16

_COSTLY = PRODUCTS | {"random_bits", "random_fold_in", "random_split", "random_seed"}


class Sweep:
    """A loop over a graph, in which `result` of one step is `carry` of the next.

    It has three stages. Costly work that does not wait for the carry is done before
    the loop, for all steps at once. The loop does what the next carry needs.
    Everything else is done after it, again for all steps at once.

    Args:
        graph: the step.
        fixed: the values that are the same at every step.
        given: the variables whose values at every step will be given.
        carry: the variables that a step is handed.
        result: what it hands on.
        wanted: what to give for every step.

    Attributes:
        kept: what the loop records, for the last stage.
    """

    def __init__(
        self,
        graph: Graph,
        fixed: Values,
        given: Sequence[Var],
        carry: Sequence[Var],
        result: Sequence[Var],
        wanted: Sequence[Var],
    ) -> None:
        self._graph, self._fixed = graph, fixed
        self._carry, self._result, self._wanted = carry, result, wanted
        known, chained = {*fixed, *given}, graph.reached(carry)
        eqns = graph.needs(result, known)
        costly = {v for e in eqns if e.primitive.name in _COSTLY for v in e.outvars} - chained
        self._early = [v for v in graph.reads(result, known | costly) if v not in fixed]
        in_loop = {*carry, *(v for e in eqns for v in e.outvars if v in chained)} - known
        self.kept = [v for v in graph.reads(wanted, {*known, *costly, *in_loop}) if v in in_loop]

        # A weight that only bfloat16 products read is rounded once, and not at every step.
        exact = variables(a for e in graph.eqns if not in_bfloat16(e) for a in e.invars)
        rounded = {v for e in eqns if in_bfloat16(e) for v in variables(e.invars)} - {*exact}
        self._weights = {v: to_bfloat16(w) if v in rounded else w for v, w in fixed.items()}

    def run(
        self,
        start: Sequence[Array],
        given: Mapping[Var, Series],
        records: Mapping[Var, Series],
        steps: int,
        reverse: bool,
        unroll: int,
    ) -> tuple[list[Array], dict[Var, Array], list[Array]]:
        """The last carry, the arrays of `records` filled in, and `wanted` at every step.

        `records` has a place for all that is `kept`, and may have one for what is `wanted`.
        """
        graph, fixed = self._graph, self._fixed
        ahead = [v for v in self._early if v not in given]
        stacked = {v: series.block(steps) for v, series in given.items()}
        stacked.update(zip(ahead, graph.run_block(fixed, stacked, ahead, steps)))
        inputs = {v: given[v] if v in given else Series(stacked[v]) for v in self._early}
        places = [records[v] for v in self.kept]

        def step(k: Array, carried: tuple[list[Array], list[Array]]) -> tuple[list[Any], list[Any]]:
            carry, arrays = carried
            known = {v: series.at(k) for v, series in inputs.items()}
            known.update({**self._weights, **dict(zip(self._carry, carry))})
            results = graph.run(known, [*self._result, *self.kept])
            now = zip(places, arrays, results[len(carry) :])
            arrays = [place._replace(array=a).with_block(x[None], k) for place, a, x in now]
            return results[: len(carry)], arrays

        first = list(start), [place.array for place in places]
        end, arrays = repeat(range(steps), step, first, reverse, unroll)
        filled = dict(zip(self.kept, arrays))
        stacked.update({v: records[v]._replace(array=a).block(steps) for v, a in filled.items()})
        values = graph.run_block(fixed, stacked, self._wanted, steps)
        late = {v: x for v, x in zip(self._wanted, values) if v in records and v not in filled}
        return end, filled | {v: records[v].with_block(x) for v, x in late.items()}, values
