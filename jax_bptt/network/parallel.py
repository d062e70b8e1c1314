"""`Parallel`: a system by Newton's method, or else step by step."""

import dataclasses
import functools
from typing import Any

import jax
from jax import Array, lax

from jax_bptt.cells.base import Params
from jax_bptt.engine import parallel
from jax_bptt.engine.flat import from_vector, is_inexact, to_vector
from jax_bptt.engine.precision import full_precision
from jax_bptt.network.methods import Method, summed
from jax_bptt.network.system import System

MAX_JACOBIAN_ENTRIES = 2**28


@dataclasses.dataclass(frozen=True)
class Parallel(Method):
    """All steps at once, by Newton's method and associative scans. It is meant for long,
    narrow sequences on accelerators, and is slower than `BPTT` on a CPU.

    The result is the sequential one to rounding. Where Newton's method does not
    converge, as in a chaotic network, the batch runs sequentially instead. So does
    a state that has integers, in which convergence cannot be told. For the same reason
    Newton's products are in full precision on any device.

    It holds an n by n Jacobian for each step and row, where n is the size of the
    whole state, and refuses more than 2^28 entries in all.

    Examples:
        >>> model = jb.Network(jb.GRU(4))
        >>> params, inputs = model.init(jax.random.key(0), 1), jnp.ones((1, 100, 1))
        >>> at_once = model.apply(params, inputs, method=jb.Parallel())[0]
        >>> bool(jnp.allclose(at_once, model.apply(params, inputs)[0], atol=1e-5))
        True
    """

    def _scan(self, system: System, params: Params, start: Any, total: bool) -> tuple[Any, Any]:
        (batch, steps), leaves = system.shape, jax.tree.leaves(start)
        sequential = functools.partial(super()._scan, system, params, start, total)
        if not (batch and steps and leaves and all(map(is_inexact, leaves))):
            return sequential()
        size = jax.eval_shape(to_vector, start).size // batch
        if batch * steps * size**2 > MAX_JACOBIAN_ENTRIES:
            raise ValueError(
                f"Parallel would hold {batch} x {steps} Jacobians of {size} by {size}, past its "
                f"limit of {MAX_JACOBIAN_ENTRIES:,} entries. Use BPTT."
            )

        def from_solution(row: Any, x0: Any, series: Any, x: Array) -> tuple[Any, Any]:
            steps = functools.partial(_all_steps, system, params, row, x0, series)
            x = parallel.differentiable(lambda x: steps(x)[0], to_vector(x0), x)
            results = steps(parallel.previous(to_vector(x0), x))[1]
            return from_vector(x[-1], x0), results

        @full_precision()
        def at_once() -> tuple[Any, Any]:
            carry, results = system.each_row(from_solution, start, system.series, x)
            return carry, summed(results) if total else results

        x, converged, _ = solve(system, params, start)
        return lax.cond(converged.all(), at_once, sequential)


@full_precision()
def solve(system: System, params: Params, start: Any) -> tuple[Array, Array, Array]:
    """`parallel.newton` for each row, with no derivative."""
    params, start, rows, series = lax.stop_gradient((params, start, system.rows, system.series))

    def for_row(row: Any, x0: Any, series: Any) -> tuple[Array, Array, Array]:
        def advance(x: Array) -> Array:
            return _all_steps(system, params, row, x0, series, x)[0]

        return parallel.newton(advance, to_vector(x0), system.shape[1])

    return lax.stop_gradient(system._replace(rows=rows).each_row(for_row, start, series))


def _all_steps(
    system: System, params: Params, row: Any, like: Any, series: Any, before: Array
) -> tuple[Array, Any]:
    """One row's steps, each from its own given state."""

    def step(x: Array, k: Array, now: Any) -> tuple[Array, Any]:
        carry, result = system.step(params, row, from_vector(x, like), k, now)
        return to_vector(carry), result

    return jax.vmap(step)(before, system.times, series)
