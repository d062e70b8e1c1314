"""Feeds whose batches come from the host: a loader, a plain function or a memory-mapped file.

A dispatch can cost half a millisecond, so batches of one shape are stacked, and the loop takes
many in one call. JAX dispatches without waiting, so the host reads on while those train.
"""

import abc
import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jax_bptt.layers.contexts import State
from jax_bptt.training.data.checker import Checker, NetworkChecker, located
from jax_bptt.training.data.feeds import Feed, Piece, StreamPlan, Update
from jax_bptt.training.data.mapped import take
from jax_bptt.training.data.order import Order
from jax_bptt.training.data.padding import padded, time_slice
from jax_bptt.training.data.reader import FIRST_STEPS, Calls, Reader
from jax_bptt.training.data.stacks import Flat, Stack, Stacks

_LEAST_SECONDS, _MOST_SECONDS = 0.003, 2.0


class _Held(NamedTuple):
    """The batches of some steps, which lie in a stack from `slot` on and wait for a dispatch."""

    stack: Stack
    slot: int
    steps: range
    is_checked: bool

    def with_next(self, is_checked: bool) -> "_Held":
        steps = range(self.steps.start, self.steps.stop + 1)
        return _Held(self.stack, self.slot, steps, self.is_checked and is_checked)


class _Clock:
    """When to dispatch. Several processes must dispatch alike, so they ignore the time."""

    def __init__(self) -> None:
        self._now = time.monotonic if jax.process_count() == 1 else float
        self._began = self._sent = self._reading = 0.0

    def start(self) -> None:
        self._began = self._sent = self._now()

    def has_sent(self) -> None:
        self._sent = self._now()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        began = self._now()
        yield
        self._reading = self._now() - began

    @property
    def is_due(self) -> bool:
        """Whether a dispatch should not wait for another batch."""
        return self._now() + self._reading - self._sent > _LEAST_SECONDS

    @property
    def is_late(self) -> bool:
        """Whether a loader has slowed down so much that the run should pause sooner."""
        return self._now() - self._began > _MOST_SECONDS


class Loaded(Feed):
    """What these feeds share.

    The first batch of each shape is checked alone. If it needed no padding, later ones like it
    are checked together, just before their dispatch.

    Attributes:
        is_eager: whether each batch is dispatched before the next is read.
    """

    is_eager = False

    def __init__(self, checker: Checker) -> None:
        self._checker, self._stacks, self._known = checker, Stacks(), dict[Any, Any]()
        self._clock = _Clock()
        self._latest = self._checked(0, *self._read(0))
        self._example = self._latest[0]
        self.rows, steps = checker.shape(self._example)
        self.size = self.rows * steps

    @abc.abstractmethod
    def _read(self, step: int) -> tuple[Any, State]:
        """The batch of this step, and its state."""

    @abc.abstractmethod
    def _checked(self, step: int, batch: Any, state: State) -> tuple[Any, State]:
        """The same, checked and padded. An error tells where they came from."""

    def _goes_on(self, step: int, is_last: bool) -> bool:
        """Begin on this step's batch, and tell whether it may follow the others without a pause."""
        return True

    def pieces(self, step: int, count: int, is_busy: Callable[[], bool]) -> Iterator[Piece]:
        for held in self._groups(range(step, step + count), is_busy):
            arrays = held.stack.arrays, np.int32(held.slot - held.steps.start)
            valid, error = self._count_valid(held)
            if valid:
                self._latest = held.stack.at(held.slot + valid - 1)
                yield Piece(arrays, valid)
            if error:
                raise error

    def _groups(self, steps: range, is_busy: Callable[[], bool]) -> Iterator[_Held]:
        """A batch waits for others of its shape while the device has work, or has just had some."""
        clock, waiting = self._clock, list[_Held]()
        clock.start()
        try:
            for step in steps:
                stack, is_checked = self._stacked(step)
                if waiting and waiting[0].stack is not stack:
                    yield waiting.pop()
                empty = _Held(stack, stack.count - 1, range(step, step), True)
                waiting[:] = [(waiting[0] if waiting else empty).with_next(is_checked)]
                is_last = step == steps[-1] or clock.is_late
                is_full = is_last or self.is_eager or stack.count == stack.capacity
                if is_full or (clock.is_due and not is_busy()):
                    yield waiting.pop()
                    clock.has_sent()
                with clock.reading():
                    goes_on = self._goes_on(step + 1, is_last)
                if is_last or not goes_on:
                    break
        except (Exception, KeyboardInterrupt):
            yield from waiting
            raise
        yield from waiting

    def _stacked(self, step: int) -> tuple[Stack, bool]:
        """The stack that now ends with this step's batch, and whether that has been checked."""
        given = Flat.of(batch := self._read(step))
        if (kind := self._known.get(given.kind)) and given.fits_in_32_bits():
            return self._stacks.add(Flat(given.leaves, kind)), False
        checked = Flat.of(self._checked(step, *batch))
        if given.stacks_as(checked):
            self._known[given.kind] = checked.kind
        return self._stacks.add(checked), True

    def _count_valid(self, held: _Held) -> tuple[int, ValueError | None]:
        """The number of batches before the first that has bad values, and its error."""
        stack, slot, steps, is_checked = held
        if is_checked or self._checker.are_valid(stack.at(slice(slot, slot + len(steps)))[0]):
            return len(steps), None
        for i, step in enumerate(steps):
            try:
                self._checked(step, *stack.at(slot + i))
            except ValueError as error:
                return i, error
        return len(steps), None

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


class FromReader(Loaded):
    """A loader's batches, or those of a function that is not jitted.

    Args:
        checker: their checks.
        reader: their source.
        pauses: whether something may happen at the end of each pass.
    """

    def __init__(self, checker: Checker, reader: Reader, pauses: bool) -> None:
        self.reader, self._pauses, self.is_eager = reader, pauses, isinstance(reader, Calls)
        self.per_pass = min(reader.length, self.per_pass) or self.per_pass
        super().__init__(checker)
        # A run with a checkpoint reads these early, and one without must draw the same numbers.
        for step in range(1, FIRST_STEPS + 1):
            reader.look_ahead(step, BaseException)

    def ends_pass(self, step: int) -> bool:
        return self.reader.ends_pass(step)

    def _read(self, step: int) -> tuple[Any, State]:
        return self.reader.read(step), self._checker.state

    def _checked(self, step: int, batch: Any, state: State) -> tuple[Any, State]:
        with located(f"In {self.reader.position(step)}"):
            batch, state = self._checker.checked(batch, state)
        return self._checker.padded(batch, state, self.reader.is_last(step), step)

    def _goes_on(self, step: int, is_last: bool) -> bool:
        self.reader.look_ahead(step)
        if is_last:
            self.reader.protect(step)
        return not (self._pauses and self.ends_pass(step))


class MappedRows(Loaded):
    """The batches that `Shuffled` would give, read from the arrays as they are needed."""

    def __init__(self, checker: Checker, data: tuple[Any, State], order: Order) -> None:
        self._order, self.per_pass = order, order.per_pass
        self._rows = functools.lru_cache(1)(functools.partial(_shuffled_rows, data, order))
        super().__init__(checker)

    def _read(self, step: int) -> tuple[Any, State]:
        return self._rows(step)

    def _checked(self, step: int, batch: Any, state: State) -> tuple[Any, State]:
        try:
            return self._checker.checked(batch, state)
        except ValueError:
            for i, row in enumerate(self._order.rows(step, 1)[0]):
                with located(f"In row {row} of data, taken as a batch of its own"):
                    self._checker.checked(
                        *jax.tree.map(lambda x, i=i: x[i : i + 1], (batch, state))
                    )
            raise

    def _goes_on(self, step: int, is_last: bool) -> bool:
        self._rows(step)
        return True


def _shuffled_rows(data: Any, order: Order, step: int) -> Any:
    rows = order.rows(step, 1)[0]
    return jax.tree.map(lambda x: take(x, rows), data)


class MappedStream(Loaded):
    """The batches that `Stream` would give, read in the same way."""

    def __init__(self, checker: NetworkChecker, data: tuple[Any, State], chunk: int) -> None:
        self._plan = StreamPlan(checker, data[0], chunk)
        self._data = data[0]._replace(lengths=self._plan.lengths), data[1]
        self.per_pass, self.memory = self._plan.per_pass, self._plan.memory
        super().__init__(checker)

    def remarks(self, steps: int) -> list[str]:
        return self._plan.remarks(steps)

    def _read(self, step: int) -> tuple[Any, State]:
        (batch, state), first = self._data, step % self.per_pass * self._plan.chunk
        part = time_slice(batch, slice(None), slice(first, first + self._plan.chunk))
        return self._plan.with_resets(part, first == 0 and state is None), state

    def _checked(self, step: int, batch: Any, state: State) -> tuple[Any, State]:
        chunk = self._plan.chunk
        with located(f"In data, counting from time step {step % self.per_pass * chunk}"):
            batch, state = self._checker.checked(batch, state)
        return padded(batch, len(self._plan.lengths), chunk, True), state

    def feed(self, update: Update, arrays: Any, step: Array, memory: Any) -> Any:
        def carried(batch: Any, state: State) -> Any:
            return update(batch, self._plan.state(step, state, memory))

        return super().feed(carried, arrays, step, memory)
