"""XLA's part after the kernel, where only sums over time are wanted, as of a loss.

It runs a block of steps at a time, so a wide read-out never holds all its logits. The results
are scalars, so each block can give its gradient at once, and nothing is saved or computed again.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Var

from jax_bptt.engine import plan
from jax_bptt.engine.blocks import Blocks, Series, zeros
from jax_bptt.engine.graph import Graph, Values, aval, is_continuous, size_in_bytes
from jax_bptt.engine.recurrence import Arrays


def totals(
    graph: Graph, fixed: Values, stacked: Values, wanted: Sequence[Var], steps: int
) -> Arrays:
    """The sums over time of what is wanted. `stacked` has time as its first axis."""
    given = {**fixed, **stacked}
    read = graph.reads(wanted, given)
    varying = graph.reached(stacked)
    computed = [v for eqn in graph.needs(wanted, given) for v in eqn.outvars if v in varying]
    widest = max([0, *(size_in_bytes([v]) for v in computed)])
    weights = size_in_bytes(v for v in read if v in fixed)
    blocks = Blocks(steps, plan.steps_to_sum(steps, widest, weights))

    def of_block(count: int, values: Values) -> Arrays:
        w, u = ({v: x for v, x in values.items() if (v in fixed) == side} for side in (True, False))
        return [y.sum(0, y.dtype) for y in graph.run_block(w, u, wanted, count)]

    if blocks.size >= steps or any(aval(v).shape for v in wanted):
        return of_block(steps, given)

    def with_gradients(wrt: list[Var], *operands: Array) -> tuple[Arrays, dict[int, Arrays]]:
        """The sums, and for each that is a float its gradient by these variables."""
        known = dict(zip(read, operands))

        def block(count: int, first: Any, carry: Any) -> Any:
            now = {v: x if v in fixed else Series(x, first).block(count) for v, x in known.items()}

            def added(v: Var, so_far: Array, share: Array) -> Array:
                return so_far + share if v in fixed else Series(so_far, first).with_block(share)

            def of_these(*values: Array) -> Arrays:
                return of_block(count, now | dict(zip(wrt, values)))

            (sums, pull_back), gradients = jax.vjp(of_these, *map(now.get, wrt)), {}
            for i, so_far in carry[1].items():
                shares = pull_back([_seed(y, i == j) for j, y in enumerate(sums)])
                gradients[i] = [*map(added, wrt, so_far, shares)]
            return [*map(jnp.add, carry[0], sums)], gradients

        floats = [i for i, v in enumerate(wanted) if is_continuous(v) and wrt]
        gradients = {i: [jnp.zeros_like(known[v]) for v in wrt] for i in floats}
        return blocks.fold(block, ([*map(zeros, wanted)], gradients))

    def jvp(operands: Arrays, tangents: Any) -> tuple[Arrays, Any]:
        active = {v: t for v, t in zip(read, tangents) if not isinstance(t, SymbolicZero)}
        sums, gradients = with_gradients([*active], *operands)
        changes = [_seed(y, False) for y in sums]
        for i, gradient in gradients.items():
            terms = ((g * t).real.sum() for g, t in zip(gradient, active.values()))
            changes[i] = sum(term.astype(sums[i].dtype) for term in terms)
        return sums, changes

    summed = jax.custom_jvp(lambda *operands: with_gradients([], *operands)[0])
    summed.defjvp(jvp, symbolic_zeros=True)
    return summed(*(given[v] for v in read))


def _seed(like: Array, value: bool) -> Any:
    is_float = jnp.issubdtype(like.dtype, jnp.floating)
    return jnp.full_like(like, value) if is_float else np.zeros((), jax.dtypes.float0)
