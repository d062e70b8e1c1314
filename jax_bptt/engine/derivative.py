"""The recurrence's derivative rule: the two solves with dg/dx, as JAX sees them.

The gradient comes from the adjoint. Forward mode, and derivatives of the gradient,
come from `plain_scan`: the fast passes index whole-sequence arrays at every step,
and their own reverse derivative would take quadratic time.
"""

import abc
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Var

from jax_bptt.engine.graph import is_continuous
from jax_bptt.engine.linear import linear_map, partial_jvp
from jax_bptt.engine.recurrence import Arrays, Recurrence
from jax_bptt.engine.reference import plain_scan


class Passes(NamedTuple):
    """The two passes of a gradient.

    Attributes:
        forward: `(w, x0, u) -> (results, saved)`.
        backward: `(w, x0, u, saved, seeds) -> gradient`. The seeds are dE/dx(K) and
            dE/dy(1..K) where they are not zero, by position among the results.
    """

    forward: Callable[[Arrays, Arrays, Arrays], tuple[Arrays, Any]]
    backward: Callable[[Arrays, Arrays, Arrays, Any, dict[int, Array]], Arrays]


class Solver(abc.ABC):
    """One way to run a recurrence. Its results are the leaves of x(K), then those of y(1..K)."""

    def __init__(self, recurrence: Recurrence) -> None:
        self.recurrence = recurrence

    @abc.abstractmethod
    def run(self, w: Arrays, x0: Arrays, u: Arrays) -> Arrays:
        """The results, with nothing saved."""

    @abc.abstractmethod
    def passes(self, wrt: Sequence[Var]) -> Passes:
        """The passes of the gradient by these weights, leaves of the state and inputs."""

    def run_plainly(self, w: Arrays, x0: Arrays, u: Arrays) -> Arrays:
        """The results, in a form that JAX can differentiate by itself."""
        step = functools.partial(self.recurrence.step, *w)
        return plain_scan(step, x0, u, self.recurrence.options)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def solve(solver: Solver, w: Arrays, x0: Arrays, u: Arrays) -> Arrays:
    """`solver.run`, with its derivatives."""
    return solver.run(w, x0, u)


@functools.partial(solve.defjvp, symbolic_zeros=True)
def _solve_jvp(solver: Solver, primals: Any, tangents: Any) -> Any:
    recurrence = solver.recurrence
    names = recurrence.arguments
    arguments, directions = jax.tree.leaves(primals), jax.tree.leaves(tangents)
    active = [i for i, t in enumerate(directions) if is_continuous(names[i]) and _is_nonzero(t)]
    wrt = [names[i] for i in active]
    dependent, passes = recurrence.depending_on(wrt), solver.passes(wrt)
    differentiable = [i for i, v in enumerate(recurrence.results) if v in dependent]
    groups, n = jax.tree.structure(primals), len(names)

    def plain_results(*arguments: Any) -> Arrays:
        return solver.run_plainly(*jax.tree.unflatten(groups, arguments))

    def plain(*arguments: Any) -> Arrays:
        values = plain_results(*arguments)
        return [values[i] for i in differentiable]

    def sensitivities(point: Arrays, directions: Arrays) -> Arrays:
        """Solve from the right, forward in time."""
        return partial_jvp(plain, point[:n], dict(zip(active, directions)))[1]

    def adjoint(point: Arrays, cotangents: list[Any]) -> Arrays:
        """Solve from the left, backward in time."""
        (w, x0, u), saved = jax.tree.unflatten(tree, lax.stop_gradient(point))
        seeds = {i: c for i, c in zip(differentiable, cotangents) if c is not None}
        gradient = passes.backward(w, x0, u, saved, lax.stop_gradient(seeds))
        has_seed = [i in seeds for i in differentiable]

        def plain_gradient(*given: Any) -> Arrays:
            def seeded(*varied: Any) -> Arrays:
                new = dict(zip(active, varied))
                values = plain(*(new.get(i, x) for i, x in enumerate(given[:n])))
                return list(itertools.compress(values, has_seed))

            return list(jax.vjp(seeded, *(given[i] for i in active))[1](list(given[n:])))

        return _with_derivative_of(plain_gradient, [*point[:n], *seeds.values()], gradient)

    results, saved = _forward_saving(passes.forward, *primals)
    point, tree = jax.tree.flatten((primals, saved))
    # A result that this derivative does not move may yet be moved by an outer one.
    values = _with_derivative_of(plain_results, arguments, results)
    types = [jax.typeof(values[i]).to_tangent_aval() for i in differentiable]
    changes = linear_map(sensitivities, adjoint, point, [directions[i] for i in active], types)
    given, zeros = dict(zip(differentiable, changes)), zero_from_primal(values, symbolic_zeros=True)
    return values, [given.get(i, zero) for i, zero in enumerate(zeros)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _forward_saving(forward: Callable[..., Any], w: Arrays, x0: Arrays, u: Arrays) -> Any:
    """It has no derivative. Behind a rule, `jax.grad` does not take its loops apart either."""
    return forward(w, x0, u)


@functools.partial(_forward_saving.defjvp, symbolic_zeros=True)
def _forward_saving_jvp(forward: Callable[..., Any], primals: Any, _: Any) -> Any:
    results = _forward_saving(forward, *primals)
    return results, zero_from_primal(results, symbolic_zeros=True)


def _is_nonzero(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivative_of(
    function: Callable[..., Arrays], arguments: Arrays, results: Arrays
) -> Arrays:
    """`results`, with the derivatives of `function(*arguments)`, which they equal."""
    return results


@functools.partial(_with_derivative_of.defjvp, symbolic_zeros=True)
def _with_derivative_of_jvp(function: Callable[..., Arrays], primals: Any, tangents: Any) -> Any:
    """The values stay `results`. Under `vmap`, the function's may have their batch elsewhere."""
    active = {i: t for i, t in enumerate(tangents[0]) if _is_nonzero(t)}
    return _with_derivative_of(function, *primals), partial_jvp(function, primals[0], active)[1]
