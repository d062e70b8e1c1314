"""Bringing batches of many shapes to a few, since each shape is compiled."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_bptt.layers.contexts import State, shape_of
from jax_bptt.network.batch import Batch, checked_timing
from jax_bptt.training.data.mapped import take

_LEAST_ROWS, _LEAST_STEPS = 8, 16


class Padding:
    """It adds steps past the rows' lengths, and rows of length zero. Neither changes a result.

    Batches with the shape of the first stay as they are. Others grow to that shape if it is
    near, and otherwise to a power of two.
    """

    def __init__(self, has_time: bool) -> None:
        self._has_time = has_time
        self._first: tuple[int, int, bool] | None = None

    def __call__(
        self, batch: Batch, state: State, is_last: bool = False, is_fine: bool = False
    ) -> tuple[Batch, State]:
        """The checked batch and its state, padded.

        Args:
            batch: the batch.
            state: the state that its rows start from, or `None`.
            is_last: whether it ends a pass. It then gets the usual rows, however few it has.
            is_fine: whether to use three more lengths between the powers of two.
        """
        rows, steps = shape_of(batch.inputs)
        self._first = self._first or (rows, steps, batch.lengths is not None)
        usual_rows, usual_steps, is_ragged = self._first
        if (rows, steps) == (usual_rows, usual_steps):
            return batch, state
        most_rows = max(_power_above(rows), _LEAST_ROWS, usual_rows * is_last)
        most_steps = max(_power_above(steps), _LEAST_STEPS)
        if is_fine:
            most_steps = steps + -steps % (most_steps // 8)
        rows = usual_rows if rows <= usual_rows <= most_rows else _power_above(rows)
        # To give lengths to a shape that has had none would compile it a second time.
        is_near = steps == usual_steps or (is_ragged and steps < usual_steps <= most_steps)
        steps = usual_steps if is_near else most_steps
        return padded(batch, rows, steps, self._has_time), jax.tree.map(_grower(rows), state)


def padded(batch: Batch, rows: int, steps: int, has_time: bool) -> Batch:
    """The batch with so many rows and steps. `has_time` tells whether its targets have steps."""
    if batch.lengths is None:
        batch = batch._replace(lengths=np.full(*shape_of(batch.inputs), np.int32))
    return jax.tree.map(_grower(rows), over_time(_grower(rows, steps), batch, has_time))


def over_time(function: Callable[[Any], Any], batch: Batch, has_time: bool) -> Batch:
    """The batch with `function` applied to each array that has a time axis."""
    return batch._replace(**{x: jax.tree.map(function, getattr(batch, x)) for x in timed(has_time)})


def timed(has_time: bool) -> tuple[str, ...]:
    """The fields of a `Batch` that have a time axis."""
    return ("inputs", "resets", "targets", "weights")[: 4 if has_time else 2]


def time_slice(batch: Batch, rows: slice, steps: slice) -> Batch:
    """A copy of these rows and steps, for a batch whose targets have a time axis."""
    part = over_time(lambda x: take(x, (rows, steps)), batch, True)
    if batch.lengths is None:
        return part
    shape = shape_of(part.inputs)[0], shape_of(batch.inputs)[1]
    lengths = np.asarray(checked_timing(shape, batch.lengths[rows], None)[0]) - steps.start
    return part._replace(lengths=lengths.clip(0, shape_of(part.inputs)[1]))


def _grower(*sizes: int) -> Callable[[Any], Any]:
    """A function that adds zeros to the first axes of an array."""

    def grown(x: Any) -> Any:
        if x.shape[: len(sizes)] == sizes:
            return x
        larger = np.zeros(sizes + x.shape[len(sizes) :], x.dtype)
        larger[tuple(map(slice, x.shape))] = x
        return larger

    return grown


def _power_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
