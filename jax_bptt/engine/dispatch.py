"""Which way a traced step is run: by the kernel if it can be, and by scans otherwise."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun, unmapped_aval

from jax_bptt.engine.compiled.division import stays_in_step
from jax_bptt.engine.compiled.stretches import solve_by_kernel
from jax_bptt.engine.graph import aval
from jax_bptt.engine.kernel import machine
from jax_bptt.engine.kernel.nodes import Obstacle
from jax_bptt.engine.linear import jvp_by
from jax_bptt.engine.lowering import Lowerings
from jax_bptt.engine.plan import Choice, Options
from jax_bptt.engine.recurrence import Arrays
from jax_bptt.engine.scans import solve_by_scans
from jax_bptt.engine.tracing import prepare


def run_traced(jaxpr: Jaxpr, closure: Arrays, x0: Arrays, u: Arrays, options: Options) -> Arrays:
    """The leaves of x(K), then those of y(1..K)."""
    loop, operands = _Loop(jaxpr, len(closure), len(x0), options), [*closure, *x0, *u]
    if options.kernel is not False:
        try:
            return loop.checked(operands)(*operands)
        except Obstacle as obstacle:
            do_without(options.kernel, obstacle)
    return loop.by_scans(*operands)


def do_without(kernel: Choice, obstacle: Obstacle) -> None:
    """Go on without the kernel, unless the caller insists on it."""
    if kernel is True:
        raise ValueError(
            f'kernel=True, but this loop cannot be compiled: {obstacle}. With kernel="auto" '
            "it runs as a scan."
        ) from None


class _Loop(Lowerings):
    """The whole loop. It stays one operation until it is lowered, differentiated or mapped.

    Its operands are what the step closes over, the first state and the inputs.
    """

    def __init__(self, jaxpr: Jaxpr, closed: int, carried: int, options: Options) -> None:
        super().__init__(functools.partial(self._by_kernel, False), self.by_scans, ())
        self._jaxpr, self._closed, self._carried, self._options = jaxpr, closed, carried, options

    def checked(self, operands: Sequence[Any]) -> "_Loop":
        """This loop, or an `Obstacle` if the kernel cannot run its forward pass."""
        self._machine = machine.host()
        self.types = tuple(jax.make_jaxpr(self.native)(*operands).out_avals)
        return self

    def by_scans(self, *operands: Any) -> Arrays:
        return self._solve(solve_by_scans, None, operands)

    def jvp(self, operands: Sequence[Any], moving: dict[int, Any]) -> Any:
        try:
            return jvp_by(functools.partial(self._by_kernel, True), operands, moving)
        except Obstacle as obstacle:
            do_without(self._options.kernel, Obstacle(f"in its derivative, {obstacle}"))
        return jvp_by(self.by_scans, operands, moving)

    def mapped(self, operands: Sequence[Any], batched: Sequence[bool]) -> Arrays:
        """The mapped axis becomes the rows of one call if it can, and a call each otherwise."""
        size = next(len(x) for x, maps in zip(operands, batched) if maps)
        (closure, x0, u), (closure_maps, x0_maps, u_maps) = map(self._groups, (operands, batched))
        axis, n = self._options.axis, self._carried
        x0 = [x if m else jnp.broadcast_to(x, (size, *x.shape)) for x, m in zip(x0, x0_maps)]
        u = [jnp.moveaxis(x, axis + m, 0) for x, m in zip(u, u_maps)]

        def step(closure: Arrays, *now: Any) -> Any:
            return jaxpr_as_fun(ClosedJaxpr(self._jaxpr, closure))(*now)

        maps = [*[True] * n, *u_maps]
        axes = jax.tree.map(lambda m: 0 if m else None, (list(closure_maps), *maps))
        now = [
            unmapped_aval(size, 0, v.aval) if m else aval(v)
            for v, m in zip(self._jaxpr.invars, maps)
        ]
        each = functools.partial(jax.vmap(step, axes, axis_size=size), list(closure))
        traced, options = jax.make_jaxpr(each)(*now), self._options._replace(axis=0)
        joined = [*traced.consts, *x0, *u]
        try:
            results = _Loop(traced.jaxpr, len(traced.consts), n, options).checked(joined)(*joined)
        except Obstacle:
            return super().mapped(operands, batched)
        return [
            *results[:n],
            *(y if options.total else jnp.moveaxis(y, 0, 1 + axis) for y in results[n:]),
        ]

    def _by_kernel(self, for_gradient: bool, *operands: Any) -> Arrays:
        solve = functools.partial(solve_by_kernel, self._machine, for_gradient)
        return self._solve(solve, stays_in_step, operands)

    def _solve(self, solve: Callable[..., Arrays], stays: Any, operands: Sequence[Array]) -> Arrays:
        (closure, x0, u), jaxpr = self._groups(operands), self._jaxpr
        unchanged = {i: x for i, x in enumerate(x0) if jaxpr.outvars[i] is jaxpr.invars[i]}
        step = prepare(jaxpr, closure, len(x0), unchanged, stays=stays)
        moving = [x for i, x in enumerate(x0) if i not in unchanged]
        results = list(solve(step, moving, list(u), self._options))
        for i, x in unchanged.items():
            results.insert(i, x)
        return results

    def _groups(self, operands: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        first_input = self._closed + self._carried
        return (
            operands[: self._closed],
            operands[self._closed : first_input],
            operands[first_input:],
        )
