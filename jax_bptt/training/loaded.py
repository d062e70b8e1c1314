"""Feeds whose batches come from the host: a loader, a plain function or a memory-mapped file.

A dispatch can cost half a millisecond, so batches of one shape are stacked, and the loop takes
many in one call. JAX dispatches without waiting, so the host reads on while those train.
"""

import abc
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jax_bptt.layers.contexts import State
from jax_bptt.training.feeds import Feed, Order, Piece, StreamPlan, Update
from jax_bptt.training.intake import Intake, NetworkIntake, located
from jax_bptt.training.mapped import take
from jax_bptt.training.padding import padded, time_slice
from jax_bptt.training.reader import FIRST_STEPS, Calls, Reader

_STACK_BYTES, _MOST_STACKED, _OPEN_STACKS = 2**22, 64, 32
_MOST_SECONDS = 1.0


class _Stack:
    """Room for several batches of one shape. A batch that has been added is never changed."""

    def __init__(self, leaves: list[Any], structure: Any) -> None:
        size = max(sum(x.nbytes for x in leaves), 1)
        self.room, self.count = int(np.clip(_STACK_BYTES // size, 1, _MOST_STACKED)), 0
        self._leaves = [_aligned((self.room, *x.shape), x.dtype) for x in leaves]
        self.arrays = structure.unflatten(self._leaves)

    def add(self, leaves: list[Any]) -> None:
        with np.errstate(over="ignore"):  # Padding may hold any number.
            for stacked, x in zip(self._leaves, leaves):
                stacked[self.count] = x
        self.count += 1


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """JAX reads such an array on a CPU without a copy."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


class Loaded(Feed):
    """What these feeds share."""

    is_eager = False

    def __init__(self, intake: Intake) -> None:
        self._intake, self._stacks = intake, dict[Any, _Stack]()
        self._latest = self._batch(0)
        self._example = self._latest[0]
        self.rows, steps = intake.shape(self._example)
        self.size = self.rows * steps

    @abc.abstractmethod
    def _batch(self, step: int) -> tuple[Any, State]:
        """The checked batch of this step, and its state."""

    def _goes_on(self, step: int) -> bool:
        """Begin on this step's batch, and tell whether it may join the steps before it."""
        return True

    def pieces(self, step: int, count: int, is_busy: Callable[[], bool]) -> Iterator[Piece]:
        """Batches wait for others of their shape only while the device has work enough."""
        began, held, stack = time.monotonic(), None, None
        try:
            for k in range(step, step + count):
                self._latest = self._batch(k)
                before, stack = stack, self._stacked(self._latest)
                if held and stack is not before:
                    yield held
                    held = None
                offset = np.int32(stack.count - 1 - k)
                held = Piece((stack.arrays, offset), held.count + 1 if held else 1)
                is_full = stack.count == stack.room or k + 1 == step + count
                if self.is_eager or is_full or not is_busy():
                    yield held
                    held = None
                is_late = time.monotonic() - began > _MOST_SECONDS and jax.process_count() == 1
                if not self._goes_on(k + 1) or is_late:
                    break
        except (Exception, KeyboardInterrupt):
            yield from filter(None, [held])
            raise
        yield from filter(None, [held])

    def feed(self, update: Update, arrays: Any, step: Array, memory: Any) -> Any:
        stacked, offset = arrays
        return update(
            *jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, step + offset, 0, False), stacked)
        )

    def again(self, step: int) -> Any:
        """A loader cannot go back, so its latest batch stands in."""
        return jax.tree.map(lambda x: x[None], self._latest), np.int32(-step)

    def example(self) -> Any:
        return self._example

    def _stacked(self, batch: Any) -> _Stack:
        """The stack that now ends with this batch."""
        leaves, structure = jax.tree.flatten(batch)
        kind = structure, *((x.shape, x.dtype) for x in leaves)
        stack = self._stacks.pop(kind, None) or _Stack(leaves, structure)
        stack.add(leaves)
        if len(self._stacks) == _OPEN_STACKS:
            self._stacks.clear()
        if stack.count < stack.room:
            self._stacks[kind] = stack
        return stack


class FromReader(Loaded):
    """A loader's batches, or those of a function that is not jitted.

    Args:
        intake: their checks.
        reader: their source.
        pauses: whether something may happen at the end of each pass.
    """

    def __init__(self, intake: Intake, reader: Reader, pauses: bool) -> None:
        self.reader, self._pauses, self.is_eager = reader, pauses, isinstance(reader, Calls)
        self.per_pass = min(reader.length, self.per_pass) or self.per_pass
        super().__init__(intake)
        # A run with a checkpoint reads these early, and one without must draw the same numbers.
        for step in range(1, FIRST_STEPS + 1):
            reader.look_ahead(step, BaseException)

    def ends_pass(self, step: int) -> bool:
        return self.reader.ends_pass(step)

    def _batch(self, step: int) -> tuple[Any, State]:
        batch, reader = self.reader.read(step), self.reader
        with located(f"In {reader.position(step)}"):
            batch, state = self._intake.checked(batch, self._intake.state)
        return self._intake.padded(batch, state, reader.place(step).batches == reader.length, step)

    def _goes_on(self, step: int) -> bool:
        self.reader.look_ahead(step)
        return not (self._pauses and self.ends_pass(step))


class MappedRows(Loaded):
    """The batches that `Shuffled` would give, read from the arrays as they are needed."""

    def __init__(self, intake: Intake, data: tuple[Any, State], order: Order) -> None:
        self._order, self.per_pass = order, order.per_pass
        self._read = functools.lru_cache(1)(functools.partial(_shuffled_rows, data, order))
        super().__init__(intake)

    def _batch(self, step: int) -> tuple[Any, State]:
        batch = self._read(step)
        try:
            return self._intake.checked(*batch)
        except ValueError:
            for i, row in enumerate(self._order.rows(step, 1)[0]):
                with located(f"In row {row} of data, taken as a batch of its own"):
                    self._intake.checked(*jax.tree.map(lambda x, i=i: x[i : i + 1], batch))
            raise

    def _goes_on(self, step: int) -> bool:
        self._read(step)
        return True


def _shuffled_rows(data: Any, order: Order, step: int) -> Any:
    rows = order.rows(step, 1)[0]
    return jax.tree.map(lambda x: take(x, rows), data)


class MappedStream(Loaded):
    """The batches that `Stream` would give, read in the same way."""

    def __init__(self, intake: NetworkIntake, data: tuple[Any, State], chunk: int) -> None:
        self._data, self._plan = data, StreamPlan(intake, data[0], chunk)
        self.per_pass, self.memory = self._plan.per_pass, self._plan.memory
        super().__init__(intake)

    def remarks(self, steps: int) -> list[str]:
        return self._plan.remarks(steps)

    def _batch(self, step: int) -> tuple[Any, State]:
        (batch, state), chunk = self._data, self._plan.chunk
        first = step % self.per_pass * chunk
        with located(f"In the steps of data from {first} on"):
            batch, state = self._intake.checked(
                time_slice(batch, slice(None), slice(first, first + chunk)), state
            )
        batch = padded(batch, len(self._plan.lengths), chunk, True)
        return self._plan.with_resets(batch, first == 0 and state is None), state

    def feed(self, update: Update, arrays: Any, step: Array, memory: Any) -> Any:
        def carried(batch: Any, state: State) -> Any:
            return update(batch, self._plan.state(step, state, memory))

        return super().feed(carried, arrays, step, memory)
