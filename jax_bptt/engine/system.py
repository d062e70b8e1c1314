"""A batch of sequences as one step function: what every method works on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class System(NamedTuple):
    """The functions see one row of the batch.

    Attributes:
        start: `(params, row) -> carry`.
        step: `(params, row, carry, k, now) -> (carry, result)`, where `now` is
            the row's `series` at step k.
        finish: `(params, row, carry) -> result`, after the last step.
        state: `carry -> state`, the part of the carry that a caller hands on.
        params: the weights.
        rows: what is fixed for each row; leaves (batch, ...).
        series: what changes with time; leaves (batch, time, ...).
    """

    start: Callable[[Any, Any], Any]
    step: Callable[[Any, Any, Any, Array, Any], tuple[Any, Any]]
    finish: Callable[[Any, Any, Any], Any]
    state: Callable[[Any], Any]
    params: Any
    rows: Any
    series: Any

    @property
    def shape(self) -> tuple[int, int]:
        """(batch, time)."""
        batch, steps, *_ = jax.tree.leaves(self.series)[0].shape
        return batch, steps

    @property
    def times(self) -> Array:
        return jnp.arange(self.shape[1], dtype=jnp.int32)

    def each_row(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(row, *arguments)` for every row. The arguments have the batch first."""
        return jax.vmap(function, axis_size=self.shape[0])(self.rows, *arguments)
