"""What all ways to solve a system share. By default that is the adjoint scan."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_bptt.engine.layout import with_vectors_first
from jax_bptt.engine.plan import Choice
from jax_bptt.engine.scan import scan_along
from jax_bptt.engine.system import System


class Results(NamedTuple):
    """A system's last state, the results of its steps, and the result of its `finish`."""

    state: Any
    each_step: Any
    at_end: Any


@dataclasses.dataclass(frozen=True)
class Method:
    """How to solve with dg/dx."""

    @property
    def cut_every(self) -> int | None:
        """The number of steps after which the gradient is truncated."""
        return None

    def require(self, is_causal: bool) -> None:
        """Raise a `ValueError` if it has no gradient for such a network."""

    def run(self, system: System, total: bool = False) -> Results:
        """Results with leaves (batch, time, ...), or with `total` the sum of each."""
        start = system.each_row(functools.partial(system.start, system.params))
        start = _varying_as((system.params, system.series), start)
        carry, results = self.scan(system, start, total)
        at_end = system.each_row(functools.partial(system.finish, system.params), carry)
        return Results(system.state(carry), results, at_end)

    def scan(self, system: System, start: Any, total: bool) -> tuple[Any, Any]:
        """The last carry, and the results of the steps."""
        return adjoint_scan(system, start, total)

    def gradient(
        self,
        system_of: Callable[..., System],
        params: Any,
        whole_of: Callable[[Any], Any],
        share_of: Callable[[Any, Any], Array],
    ) -> tuple[Any, tuple[Any, Any]]:
        """The gradient of a mean over a system's results, then their `whole` and the last state.

        Args:
            system_of: the system for given weights. With `holds_state=False` its carry
                leaves out what only the last state needs.
            params: the weights.
            whole_of: the sums and counts of all results.
            share_of: `(results, whole)` to the share of those results in the mean.
        """

        def mean(params: Any) -> tuple[Array, Any]:
            state, *results = self.run(system_of(params), total=True)
            whole = whole_of(results)
            return share_of(results, whole), (whole, state)

        return jax.grad(mean, has_aux=True)(params)


def adjoint_scan(
    system: System, start: Any, total: bool, checkpoint: Choice = "auto", kernel: Choice = "auto"
) -> tuple[Any, Any]:
    def step(carry: Any, now: Any) -> tuple[Any, Any]:
        (k,), series = now

        def one_row(row: Any, x: Any, u: Any) -> Any:
            return system.step(system.params, row, x, k, u)

        carry, results = system.each_row(
            functools.partial(with_vectors_first, one_row), carry, series
        )
        return carry, summed(results) if total else results

    inputs = system.times[None], system.series
    return scan_along(1, step, start, inputs, checkpoint=checkpoint, kernel=kernel, total=total)


def summed(results: Any) -> Any:
    return jax.tree.map(lambda y: y.sum(dtype=y.dtype), results)


def _varying_as(others: Any, tree: Any) -> Any:
    """The tree, typed to vary between the devices of a `shard_map` as the others do."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    never = jnp.stack([jnp.ravel(x)[:0].any() for x in jax.tree.leaves(others)]).any()
    return jax.tree.map(lambda x: jnp.where(never, x, x), tree)
