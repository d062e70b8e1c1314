"""The recurrence's derivative rule: the two solves with dg/dx, as JAX sees them."""

import functools
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.interpreters import ad

from jax_bptt.engine.adjoint import backward
from jax_bptt.engine.graph import aval, is_continuous, variables
from jax_bptt.engine.linear import linear_map
from jax_bptt.engine.recurrence import Recurrence


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def solve(recurrence: Recurrence, w: list[Array], x0: list[Array], u: list[Array]) -> list[Array]:
    """The leaves of x(K), then those of y(1..K)."""
    x, y, _ = recurrence.forward(w, x0, u)
    return [*x, *y]


@functools.partial(solve.defjvp, symbolic_zeros=True)
def _solve_jvp(recurrence: Recurrence, primals: Any, tangents: Any) -> Any:
    arguments = [*recurrence.weights, *recurrence.state, *recurrence.inputs]
    given = dict(zip(arguments, jax.tree.leaves(tangents)))
    moving = [v for v, t in given.items() if is_continuous(v) and not isinstance(t, SymbolicZero)]
    results = [*recurrence.next_state, *recurrence.outputs]
    smooth = [i for i, a in enumerate(results) if is_continuous(a)]
    x, y, saved = recurrence.forward(*primals, saving=True)
    point, tree = jax.tree.flatten((primals, saved))

    def sensitivities(point: list[Array], directions: list[Array]) -> list[Array]:
        """Solve from the right, forward in time."""
        values = dict(zip(arguments, point))

        def forward(*moved: Array) -> list[Array]:
            at = {**values, **dict(zip(moving, moved))}
            groups = recurrence.weights, recurrence.state, recurrence.inputs
            x, y, _ = recurrence.forward(*([at[v] for v in group] for group in groups))
            return [[*x, *y][i] for i in smooth]

        return jax.jvp(forward, [values[v] for v in moving], directions)[1]

    def adjoint(point: list[Array], cotangents: list[Any]) -> list[Array]:
        """Solve from the left, backward in time."""
        (w, _, u), saved = jax.tree.unflatten(tree, point)
        state = [v for v in recurrence.state if is_continuous(v)]
        dx = [ad.zeros_like_aval(aval(v)) if c is None else c for v, c in zip(state, cotangents)]
        seeds = zip(smooth[len(state) :], cotangents[len(state) :])
        dy = {i - len(recurrence.state): c for i, c in seeds if c is not None}
        by_weights = [v for v in recurrence.weights if v in moving]
        by_inputs = [v for v in recurrence.inputs if v in moving]
        dw, dx0, du = backward(recurrence, (w, u, saved), by_weights, by_inputs, dx, dy)
        gradient = dict(zip([*by_weights, *state, *by_inputs], [*dw, *dx0, *du]))
        return [gradient[v] for v in moving]

    values = [*x, *y]
    types = [jax.typeof(values[i]).to_tangent_aval() for i in smooth]
    changes = linear_map(sensitivities, adjoint, point, [given[v] for v in moving], types)
    change = dict(zip(smooth, changes))
    return values, [
        change[i] if i in change else zero_from_primal(value, symbolic_zeros=True)
        for i, value in enumerate(values)
    ]
