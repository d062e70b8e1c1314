"""The ways to run a network and to get its gradient."""

import contextlib
import dataclasses
import functools
from typing import Any, NamedTuple

import jax

from jax_bptt.cells.base import Params, require_count
from jax_bptt.engine.plan import Choice
from jax_bptt.engine.scan import check_choices, scan_along
from jax_bptt.network.sharding import varying_as
from jax_bptt.network.system import System


class Results(NamedTuple):
    """A system's last state, the results of its steps, and the result of its `finish`."""

    state: Any
    each_step: Any
    at_end: Any


class Method:
    """How to solve with dg/dx."""

    truncate: int | None = None

    def run(self, system: System, params: Params, total: bool = False) -> Results:
        """Results with leaves (batch, time, ...), or with `total` the sum of each."""
        start = system.each_row(functools.partial(system.start, params))
        start = varying_as((params, system.series), start)
        carry, results = self._scan(system, params, start, total)
        at_end = system.each_row(functools.partial(system.finish, params), carry)
        return Results(system.state(carry), results, at_end)

    def _scan(self, system: System, params: Params, start: Any, total: bool) -> tuple[Any, Any]:
        return _adjoint_scan(system, params, start, total, "auto", "auto")


@dataclasses.dataclass(frozen=True)
class BPTT(Method):
    """Backpropagation through time: the adjoint, by a reverse scan.

    Attributes:
        checkpoint: `True` gives the exact gradient in memory of order sqrt(steps),
            for a second forward pass. `"auto"` does so once the states get large.
        truncate: carry the state on, but cut the gradient every so many steps.
        bfloat16: round the operands of matrix products to bfloat16. The state, the
            weights and every sum stay in float32. On a CPU, a step that is left to
            `lax.scan` keeps its float32 products.
        kernel: whether to compile the loop over time to native code. `"auto"` does so where
            it can and where that is faster. `False` never does. `True` does, or raises a
            `ValueError` that names the obstacle.
    """

    checkpoint: Choice = "auto"
    truncate: int | None = None
    bfloat16: bool = False
    kernel: Choice = "auto"

    def __post_init__(self) -> None:
        check_choices(checkpoint=self.checkpoint, kernel=self.kernel)
        if self.truncate is not None:
            require_count(self, "truncate")

    def _scan(self, system: System, params: Params, start: Any, total: bool) -> tuple[Any, Any]:
        rounding = jax.default_matmul_precision("BF16_BF16_F32")
        with rounding if self.bfloat16 else contextlib.nullcontext():
            return _adjoint_scan(system, params, start, total, self.checkpoint, self.kernel)


def summed(results: Any) -> Any:
    return jax.tree.map(lambda y: y.sum(dtype=y.dtype), results)


def _adjoint_scan(
    system: System, params: Params, start: Any, total: bool, checkpoint: Choice, kernel: Choice
) -> tuple[Any, Any]:
    def step(carry: Any, now: Any) -> tuple[Any, Any]:
        (k,), series = now
        carry, results = system.each_row(
            lambda row, x, u: system.step(params, row, x, k, u), carry, series
        )
        return carry, summed(results) if total else results

    inputs = system.times[None], system.series
    return scan_along(1, step, start, inputs, checkpoint=checkpoint, kernel=kernel, total=total)
