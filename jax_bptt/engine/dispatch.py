"""Which way a traced step is run: by the kernel if it can be, and by scans otherwise."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun, unmapped_aval

from jax_bptt.engine.compiled.division import stays_in_step
from jax_bptt.engine.compiled.segments import solve_by_kernel
from jax_bptt.engine.kernel import machine
from jax_bptt.engine.kernel.machine import Machine
from jax_bptt.engine.kernel.nodes import Unsupported
from jax_bptt.engine.linear import partial_jvp
from jax_bptt.engine.lowering import Flags, Lowerings, pruned
from jax_bptt.engine.plan import Options, do_without
from jax_bptt.engine.recurrence import Arrays
from jax_bptt.engine.reference import plain_scan
from jax_bptt.engine.scans import solve_by_scans
from jax_bptt.engine.tracing import prepare


def run_traced(jaxpr: Jaxpr, closure: Arrays, x0: Arrays, u: Arrays, options: Options) -> Arrays:
    """The leaves of x(K), then those of y(1..K)."""
    traced, operands = _Traced(jaxpr, len(closure), len(x0), options), [*closure, *x0, *u]
    if options.kernel is not False:
        try:
            return _Loop(traced, operands)(*operands)
        except Unsupported as obstacle:
            do_without(options.kernel, obstacle)
    return traced.by_scans(*operands)


class _Traced(NamedTuple):
    """A loop whose operands are what its step closes over, the first state and the inputs."""

    jaxpr: Jaxpr
    closed: int
    carried: int
    options: Options

    def groups(self, operands: Sequence[Any]) -> tuple[list[Any], ...]:
        edges = 0, self.closed, self.closed + self.carried, None
        return tuple(list(operands[start:stop]) for start, stop in itertools.pairwise(edges))

    def step(self, closure: Arrays, *now: Any) -> Any:
        return jaxpr_as_fun(ClosedJaxpr(self.jaxpr, closure))(*now)

    def plainly(self, *operands: Any) -> Arrays:
        closure, x0, u = self.groups(operands)
        options = self.options._replace(checkpoint=False)
        return plain_scan(functools.partial(self.step, closure), x0, u, options)

    def by_scans(self, *operands: Any) -> Arrays:
        return self._solve(solve_by_scans, None, operands)

    def by_kernel(self, host: Machine, for_gradient: bool, *operands: Any) -> Arrays:
        solve = functools.partial(solve_by_kernel, host, for_gradient)
        return self._solve(solve, stays_in_step, operands)

    def _solve(self, solve: Callable[..., Arrays], stays: Any, operands: Sequence[Array]) -> Arrays:
        (closure, x0, u), jaxpr = self.groups(operands), self.jaxpr
        unchanged = {i: x for i, x in enumerate(x0) if jaxpr.outvars[i] is jaxpr.invars[i]}
        step = prepare(jaxpr, closure, len(x0), unchanged, stays=stays)
        changing = [x for i, x in enumerate(x0) if i not in unchanged]
        results = list(solve(step, changing, u, self.options))
        for i, x in unchanged.items():
            results.insert(i, x)
        return results


class _Loop(Lowerings):
    """The whole loop. It stays one operation until it is lowered, differentiated or mapped.

    Making one raises `Unsupported` if the kernel cannot run its forward pass.
    """

    can_be_split = True

    def __init__(self, traced: _Traced, operands: Sequence[Any]) -> None:
        self._traced, self._host = traced, machine.host()
        forward = functools.partial(traced.by_kernel, self._host, False)
        jax.make_jaxpr(forward)(*operands)
        types = jax.make_jaxpr(traced.plainly)(*operands).out_avals
        super().__init__(functools.partial(pruned, forward), traced.by_scans, traced.plainly, types)

    def jvp(self, operands: Sequence[Any], active: dict[int, Any]) -> Any:
        return partial_jvp(
            functools.partial(self._traced.by_kernel, self._host, True), operands, active
        )

    def mapped(self, operands: Sequence[Any], batched: Flags) -> Arrays:
        """The mapped axis becomes the rows of one call if it can, and a call each otherwise."""
        jaxpr, _, n, options = self._traced
        size = next(len(x) for x, maps in zip(operands, batched) if maps)
        closure, x0, u = self._traced.groups(operands)
        closure_maps, x0_maps, u_maps = self._traced.groups(batched)
        x0 = [x if m else jnp.broadcast_to(x, (size, *x.shape)) for x, m in zip(x0, x0_maps)]
        u = [jnp.moveaxis(x, options.axis + m, 0) for x, m in zip(u, u_maps)]

        maps = [*[True] * n, *u_maps]
        now = [unmapped_aval(size, 0, v.aval) if m else v.aval for v, m in zip(jaxpr.invars, maps)]
        axes = jax.tree.map(lambda m: 0 if m else None, (closure_maps, *maps))
        each = functools.partial(jax.vmap(self._traced.step, axes, axis_size=size), closure)
        step = jax.make_jaxpr(each)(*now)
        joined = [*step.consts, *x0, *u]
        try:
            loop = _Loop(_Traced(step.jaxpr, len(step.consts), n, options._replace(axis=0)), joined)
        except Unsupported:
            return super().mapped(operands, batched)
        results = loop(*joined)
        outputs = (
            y if options.total else jnp.moveaxis(y, 0, 1 + options.axis) for y in results[n:]
        )
        return [*results[:n], *outputs]
