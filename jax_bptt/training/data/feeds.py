"""Where the compiled loop gets each step's batch, and the feeds whose data are on the device."""

import abc
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_bptt.layers.contexts import State, shape_of
from jax_bptt.network.batch import Batch
from jax_bptt.network.shapes import size_of
from jax_bptt.network.sharding import Devices, replicate
from jax_bptt.training.data.checker import Checker, NetworkChecker, located
from jax_bptt.training.data.order import Order
from jax_bptt.training.data.padding import over_time, padded
from jax_bptt.training.optimizers import select

Update = Callable[[Any, State], Any]


class Piece(NamedTuple):
    """The data for one dispatch of the loop, and the number of steps that they serve."""

    arrays: Any
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]


class Feed(abc.ABC):
    """A source of batches inside the compiled loop.

    Attributes:
        rows: the rows of one batch.
        size: the rows times the steps of one batch.
        memory: what a feed hands from step to step, and a checkpoint keeps.
        is_constant: whether every step gets the same batch.
        per_pass: the steps after which it has given all its data, or a fair sample.
    """

    rows: int
    size: int
    memory: Any = None
    is_constant = False
    per_pass = 1000

    def pieces(self, step: int, count: int, is_busy: Callable[[], bool]) -> Iterator[Piece]:
        """The data for at most `count` steps from `step` on."""
        yield Piece(self.again(step), count)

    @abc.abstractmethod
    def again(self, step: int) -> Any:
        """The arrays for one step, which may have been taken."""

    @abc.abstractmethod
    def feed(self, update: Update, arrays: Any, step: Array, memory: Any) -> Any:
        """`update(batch, state)` for this step."""

    @abc.abstractmethod
    def example(self) -> Any:
        """A batch with the features and the targets that all of its batches have."""

    def ends_pass(self, step: int) -> bool:
        """Whether a loader's pass is complete after so many steps."""
        return False

    def remarks(self, steps: int) -> list[str]:
        """What the user should know of a run of so many steps."""
        return []

    def recheck(self, step: int) -> None:
        """Raise a `ValueError` if this step's batch is to blame for a loss of NaN."""
        return


class Shuffled(Feed):
    """The rows of checked data, in an `Order`."""

    def __init__(
        self, checker: Checker, data: tuple[Any, State], order: Order, mesh: Devices
    ) -> None:
        batch, steps = data[0], checker.shape(data[0])[1]
        self._data, self._order = replicate(mesh, data), order
        self.rows, self.per_pass, self.size = order.size, order.per_pass, order.size * steps
        self.is_constant, self._cuts = order.per_pass == 1, []
        if isinstance(checker, NetworkChecker) and batch.lengths is not None:
            self._cuts, self._has_time = _cuts(batch.lengths, steps, self.rows), checker.has_time

    def pieces(self, step: int, count: int, is_busy: Callable[[], bool]) -> Iterator[Piece]:
        yield self._piece(step, count)

    def again(self, step: int) -> Any:
        return self._piece(step, 1).arrays

    def example(self) -> Any:
        return self._data[0]

    def _piece(self, step: int, count: int) -> Piece:
        if self.is_constant:
            return Piece((self._data, None, None), count)
        # The table of each step's rows has one shape, so that the loop compiles once.
        table = np.zeros((max(2**16 // self.rows, 1), self.rows), np.int32)
        count = min(count, len(table))
        table[:count] = self._order.rows(step, count)
        return Piece((self._data, table, np.int32(step)), count)

    def feed(self, update: Update, arrays: Any, step: Array, memory: Any) -> Any:
        data, table, first = arrays
        if table is not None:
            rows = lax.dynamic_index_in_dim(table, step - first, keepdims=False)
            data = jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), data)
        batch, state = data

        def update_first(steps: int) -> Any:
            return update(over_time(lambda x: x[:, :steps], batch, self._has_time), state)

        if len(self._cuts) <= 1:
            return update_first(*self._cuts) if self._cuts else update(batch, state)
        branch = (batch.lengths.max() > np.array(self._cuts, np.int32)).sum()
        return lax.switch(branch, [functools.partial(update_first, n) for n in self._cuts])


def _cuts(lengths: Any, steps: int, rows: int) -> list[int]:
    """At most three lengths to cut batches to. Each compiles, so each must save a third."""
    lengths = np.sort(np.asarray(lengths))

    def expected_steps(cuts: list[int]) -> float:
        fits = (np.searchsorted(lengths, cuts, "right") / len(lengths)) ** rows
        return float(np.diff(fits, prepend=0) @ cuts)

    cuts = [max(int(lengths[-1]), min(steps, 1))]
    options = np.unique(np.quantile(lengths, 1 - 0.7 ** np.arange(40), method="higher").clip(1))
    for _ in range(2):
        best = min((sorted({*cuts, int(n)}) for n in options), key=expected_steps)
        cuts = best if expected_steps(best) < expected_steps(cuts) * 2 / 3 else cuts
    return cuts


class StreamPlan:
    """All rows in order, so many steps at a time, with the state carried. Then again."""

    def __init__(self, checker: NetworkChecker, batch: Batch, chunk: int) -> None:
        model, (rows, steps) = checker.model, shape_of(batch.inputs)
        for layer in model.layers:
            if layer.ends_time or not layer.is_causal:
                raise ValueError(f"{layer} needs whole sequences, so it cannot train on a stream.")
        self.lengths = np.full(rows, steps, np.int32) if batch.lengths is None else batch.lengths
        self.chunk, self._steps = min(chunk, steps), min(max(int(self.lengths.max()), 1), steps)
        self.per_pass = -(-self._steps // self.chunk)
        self.memory = model.initial_state(checker.params, rows, size_of(batch.inputs))

    def with_resets(self, batch: Batch, starts_afresh: bool) -> Batch:
        """A reset starts a pass from the layers' own state, and gives that its gradient."""
        given = batch.resets
        resets = np.zeros(shape_of(batch.inputs), bool) if given is None else np.array(given)
        if starts_afresh:
            resets[:, 0] = True
        return batch._replace(resets=resets)

    def state(self, step: Array, given: State, memory: State) -> State:
        return memory if given is None else select(step % self.per_pass == 0, given, memory)

    def remarks(self, steps: int) -> list[str]:
        unseen = (
            f"With stream={self.chunk}, {steps} steps have reached only the first "
            f"{steps * self.chunk} of the rows' {self._steps} time steps. One pass takes "
            f"{self.per_pass} steps."
        )
        return [unseen] if 0 < steps < self.per_pass else []


class Stream(Feed):
    """Checked data, by a `StreamPlan`."""

    def __init__(self, plan: StreamPlan, data: tuple[Batch, State], mesh: Devices) -> None:
        batch, state = data
        rows, steps = shape_of(batch.inputs)
        batch = padded(batch, rows, max(steps, plan.per_pass * plan.chunk), has_time=True)
        self._arrays = replicate(mesh, (plan.with_resets(batch, state is None), state))
        self._plan, self.per_pass, self.memory = plan, plan.per_pass, plan.memory
        self.rows, self.size = rows, rows * plan.chunk

    def again(self, step: int) -> Any:
        return self._arrays

    def example(self) -> Batch:
        return self._arrays[0]

    def remarks(self, steps: int) -> list[str]:
        return self._plan.remarks(steps)

    def feed(self, update: Update, arrays: Any, step: Array, memory: Any) -> Any:
        (batch, state), chunk = arrays, self._plan.chunk
        first = step % self.per_pass * chunk
        part = over_time(lambda x: lax.dynamic_slice_in_dim(x, first, chunk, 1), batch, True)
        lengths = jnp.clip(batch.lengths - first, 0, chunk)
        return update(part._replace(lengths=lengths), self._plan.state(step, state, memory))


class Generated(Feed):
    """A fresh batch from a jitted function of a key, which runs inside the loop."""

    def __init__(self, checker: Checker, function: Any, key: Array, mesh: Devices) -> None:
        self._checker, self.function, self.key, self._mesh = checker, function, key, mesh
        self._example = self._checked(0)
        self.rows, steps = checker.shape(self._example)
        self.size = self.rows * steps

    def again(self, step: int) -> Any:
        return replicate(self._mesh, self.key)

    def feed(self, update: Update, arrays: Any, step: Array, memory: Any) -> Any:
        return update(*self._made(arrays, step))

    def example(self) -> Any:
        return self._example

    def recheck(self, step: int) -> None:
        self._checked(step)

    def _made(self, key: Array, step: Any) -> tuple[Any, State]:
        batch = self._checker.arrays(self.function(jax.random.fold_in(key, step)))
        return self._checker.checked(batch, self._checker.state)

    def _checked(self, step: int) -> Any:
        with located(f"In the batch made for step {step}"):
            return self._made(self.key, step)[0]
