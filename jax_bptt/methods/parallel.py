"""`Parallel`: a system by associative scans, or else step by step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_bptt.engine import coupling, parallel
from jax_bptt.engine.flat import from_vector, is_inexact, to_vector
from jax_bptt.engine.graph import Graph
from jax_bptt.engine.layout import inlined
from jax_bptt.engine.method import Method, summed
from jax_bptt.engine.precision import full_precision
from jax_bptt.engine.system import System

MAX_JACOBIAN_ENTRIES = 2**28

_Solve = Callable[[parallel.Advance, Array], Array]
"""x(1..K), from F and x(0)."""


@dataclasses.dataclass(frozen=True)
class Parallel(Method):
    """All steps at once, by associative scans. It is meant for long, narrow sequences on
    accelerators, and is slower than `BPTT` on a CPU.

    It solves for one recurrent layer after another. One whose traced step is diagonal and linear
    in its state, as that of `LRU` or `MinGRU`, takes a single scan.

    Any other takes Newton's method, with a scan for each iteration. That holds an n by n Jacobian
    for each step and row, where n is the size of the layer's state, and refuses more than 2^28
    entries. Where it does not converge, as in a chaotic network, the batch runs sequentially
    instead. So does a state that has integers, in which convergence cannot be told. For the same
    reason the products are in full precision on any device.

    The result is the sequential one to rounding.

    Examples:
        >>> model = jb.Network(jb.GRU(4))
        >>> params, inputs = model.init(jax.random.key(0), 1), jnp.ones((1, 100, 1))
        >>> at_once = model.apply(params, inputs, method=jb.Parallel())[0]
        >>> bool(jnp.allclose(at_once, model.apply(params, inputs)[0], atol=1e-5))
        True
    """

    def scan(self, system: System, start: Any, total: bool) -> tuple[Any, Any]:
        sequential = functools.partial(super().scan, system, start, total)
        if not (all(system.shape) and all(map(is_inexact, jax.tree.leaves(start)))):
            return sequential()

        def row_at_once(row: Any, x0: Any, series: Any, found: list[Array]) -> Any:
            solutions = iter(found)
            return _all_steps(system, row, x0, series, lambda *_: next(solutions))

        def at_once() -> tuple[Any, Any]:
            carry, results = system.each_row(row_at_once, start, system.series, found)
            return carry, summed(results) if total else results

        found, converged = _by_newton(system, start)
        return lax.cond(jnp.stack(converged).all(), at_once, sequential) if found else at_once()


def _by_newton(system: System, start: Any) -> tuple[list[Array], list[Array]]:
    """The states of each group that is not diagonal, with no derivative, and if they converged."""
    (batch, steps), own = system.shape, ("params", "rows", "series")
    system = system._replace(**{name: lax.stop_gradient(getattr(system, name)) for name in own})

    def for_row(row: Any, x0: Any, series: Any) -> tuple[list[Array], list[Array]]:
        found, converged = [], []

        def newton(advance: parallel.Advance, x0: Array) -> Array:
            if batch * steps * len(x0) ** 2 > MAX_JACOBIAN_ENTRIES:
                raise ValueError(
                    f"Parallel would hold {batch} x {steps} Jacobians of {len(x0)} by {len(x0)}, "
                    f"past its limit of {MAX_JACOBIAN_ENTRIES:,} entries. Use BPTT."
                )
            x, is_done, _ = parallel.newton(advance, x0, steps)
            found.append(x)
            converged.append(is_done)
            return x

        _all_steps(system, row, x0, series, newton)
        return found, converged

    return lax.stop_gradient(system.each_row(for_row, lax.stop_gradient(start), system.series))


@full_precision()
def _all_steps(system: System, row: Any, x0: Any, series: Any, nonlinear: _Solve) -> Any:
    """One row's last carry and the results of its steps, with their derivatives."""
    inputs, first = (system.times, series), jax.tree.leaves(x0)
    traced, shapes = jax.make_jaxpr(
        lambda x, now: system.step(system.params, row, x, *now), return_shape=True
    )(x0, jax.tree.map(lambda u: u[0], inputs))
    step, n = inlined(traced), len(first)
    graph, state, results = Graph(step.jaxpr.eqns), step.jaxpr.invars[:n], step.jaxpr.outvars
    fixed, varying = dict(zip(step.jaxpr.constvars, step.consts)), graph.reached(step.jaxpr.invars)
    known = dict(zip(step.jaxpr.invars[n:], jax.tree.leaves(inputs)))

    def each_step(given: dict[Any, Array], wanted: list[Any]) -> list[Array]:
        return jax.vmap(lambda now: graph.run(fixed | dict(zip(given, now)), wanted))(
            [*given.values()]
        )

    def solve(leaves: list[int], is_diagonal: bool) -> list[Array]:
        """A group's last state. Its earlier ones become known, for the groups after it."""
        own, like, goals = ([x[i] for i in leaves] for x in (state, first, results))
        if not any(x.size for x in like):
            known.update(
                (v, jnp.broadcast_to(x, (len(inputs[0]), *x.shape))) for v, x in zip(own, like)
            )
            return like
        ahead = varying - graph.reached(own)
        ready = [v for eqn in graph.needs(goals, known) for v in eqn.outvars if v in ahead]
        known.update(zip(ready, each_step(known, ready)))
        given, units = dict(known), like[0].size if is_diagonal else 0

        def pack(values: list[Array]) -> Array:
            return to_vector(values).reshape(-1, units).T if units else to_vector(values)

        def unpack(x: Array) -> list[Array]:
            return from_vector(x.T.ravel(), like)

        def advance(x: Array) -> Array:
            return jax.vmap(pack)(each_step(given | dict(zip(own, jax.vmap(unpack)(x))), goals))

        start = pack(like)
        x = (
            parallel.linear(advance, start, len(inputs[0]))
            if is_diagonal
            else nonlinear(advance, start)
        )
        x = parallel.differentiable(advance, start, x)
        known.update(zip(own, jax.vmap(unpack)(parallel.previous(start, x))))
        return unpack(x[-1])

    last = {}
    for group in coupling.groups(graph, state, results[:n]):
        last.update(zip(group.leaves, solve(*group)))
    values = [*(last[i] for i in range(n)), *each_step(known, results[n:])]
    return jax.tree.unflatten(jax.tree.structure(shapes), values)
