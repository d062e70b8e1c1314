"""A recurrence by `lax.scan`, forward and in reverse. This is the definition, and runs anywhere."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var

from jax_bptt.engine import plan
from jax_bptt.engine.adjoint import backward
from jax_bptt.engine.derivative import Passes, Solver, solve
from jax_bptt.engine.forward import Planned
from jax_bptt.engine.plan import Options
from jax_bptt.engine.recurrence import Arrays
from jax_bptt.engine.tracing import Step


def solve_by_scans(step: Step, x0: Arrays, u: Arrays, options: Options) -> Arrays:
    """The leaves of x(K), then those of y(1..K)."""
    chosen = plan.choose(step, len(x0), options)
    planned = Planned.of(step, len(x0), options._replace(checkpoint=chosen.checkpoint), chosen)
    return solve(_Scans(planned), list(step.fixed.values()), x0, u)


class _Scans(Solver):
    """The scans have time first in their outputs, whatever the caller has."""

    def __init__(self, planned: Planned) -> None:
        super().__init__(planned)
        self._planned, self._axis = planned, 0 if planned.options.total else planned.options.axis

    def run(self, w: Arrays, x0: Arrays, u: Arrays) -> Arrays:
        return self._forward(w, x0, u, False)[0]

    def passes(self, wrt: Sequence[Var]) -> Passes:
        def gradient(
            w: Arrays, x0: Arrays, u: Arrays, saved: Any, seeds: dict[int, Array]
        ) -> Arrays:
            seeds = {i: self._swap_time(s) if i >= len(x0) else s for i, s in seeds.items()}
            return backward(self._planned, w, u, saved, wrt, seeds)

        return Passes(lambda w, x0, u: self._forward(w, x0, u, True), gradient)

    def _forward(self, w: Arrays, x0: Arrays, u: Arrays, saving: bool) -> tuple[Arrays, Any]:
        x, y, saved = self._planned.forward(w, x0, u, saving)
        return [*x, *map(self._swap_time, y)], saved

    def _swap_time(self, series: Array) -> Array:
        return jnp.swapaxes(series, 0, self._axis) if self._axis else series
