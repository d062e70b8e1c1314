"""Where `fit` gets each step's batch. All depend on the key and the step number alone."""

import abc
import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_bptt.engine.fingerprint import digest_of_arrays
from jax_bptt.layers.contexts import Params, State, shape_of
from jax_bptt.layers.protocol import Kind, each_input
from jax_bptt.network import batch as checks
from jax_bptt.network.batch import Batch
from jax_bptt.network.inputs import input_arrays
from jax_bptt.network.objective import Objective, require_batch
from jax_bptt.network.shapes import size_of
from jax_bptt.network.sharding import replicate
from jax_bptt.training.finite import require_finite
from jax_bptt.training.optimizers import select

Update = Callable[[Batch, State], Any]

FIRST_STEPS = 3
"""A run is known by these steps: a resumed one repeats them, and must get the same."""


def checked_for_training(
    objective: Objective, params: Params, batch: Batch, name: str, state: State
) -> tuple[Batch, State]:
    """`Objective.checked`, and also: all that counts is finite, and something counts."""
    batch, state = _checked(objective, params, batch, state)
    if checks.is_concrete(*jax.tree.leaves(batch)):
        require_finite(objective.model, params, batch, name)
    return batch, state


def _checked(
    objective: Objective, params: Params, batch: Batch, state: State
) -> tuple[Batch, State]:
    """A state with one row serves all rows."""
    if state is not None:
        rows = shape_of(input_arrays(objective.model, require_batch(batch).inputs))[0]
        state = jax.tree.map(
            lambda x: jnp.repeat(x, rows, 0) if jnp.shape(x)[:1] == (1,) else x, state
        )
    return objective.checked(params, batch, state)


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

    @abc.abstractmethod
    def arrays(self, step: int, count: int) -> tuple[Any, int]:
        """The data for the loop, and how many of the next `count` steps they serve."""

    @abc.abstractmethod
    def feed(self, update: Update, arrays: Any, step: Array, memory: Any) -> Any:
        """`update(batch, state)` for this step."""

    @abc.abstractmethod
    def example(self) -> Batch:
        """A batch with the features and the targets that all of its batches have."""

    def again(self, step: int) -> Any:
        """The data for a step that has been taken."""
        return self.arrays(step, 1)[0]

    def remarks(self, steps: int) -> list[str]:
        """What the user should know of a run of so many steps."""
        return []

    def recheck(self, step: int) -> None:
        """Raise a `ValueError` if this step's batch is to blame for a loss of NaN."""
        return


class Shuffled(Feed):
    """Every row once per pass, in a new order. A pass's last batch is filled from its first."""

    def __init__(
        self, objective: Objective, batch: Batch, state: State, rows: int, key: Array
    ) -> None:
        self._all, steps = shape_of(batch.inputs)
        self.rows = min(rows, self._all)
        self.per_pass = -(-self._all // self.rows)
        self._data = replicate(objective.mesh, (batch, state))
        self._seed = np.asarray(jax.random.key_data(key)).tolist()
        self._has_time = not objective.model.ends_time
        self._cuts = [steps] if batch.lengths is None else _cuts(batch.lengths, steps, self.rows)
        self.size, self.is_constant = self.rows * steps, self.per_pass == 1

    def arrays(self, step: int, count: int) -> tuple[Any, int]:
        if self.is_constant:
            return (self._data, None, None), count
        # The table of each step's rows has one shape, so that the loop compiles once.
        table = np.zeros((max(2**16 // self.rows, 1), self.rows), np.int32)
        count, (first, position) = min(count, len(table)), divmod(step, self.per_pass)
        passes = range(first, (step + count - 1) // self.per_pass + 1)
        table[:count] = np.concatenate(list(map(self._order, passes)))[position : position + count]
        return (self._data, table, np.int32(step)), count

    def example(self) -> Batch:
        return self._data[0]

    def _order(self, number: int) -> np.ndarray:
        order = np.random.default_rng([*self._seed, number]).permutation(self._all)
        return np.resize(order, (self.per_pass, self.rows))

    def feed(self, update: Update, arrays: Any, step: Array, memory: Any) -> Any:
        data, table, first = arrays
        if table is not None:
            rows = lax.dynamic_index_in_dim(table, step - first, keepdims=False)
            data = jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), data)
        batch, state = data

        def update_first(steps: int) -> Any:
            return update(_over_time(lambda x: x[:, :steps], batch, self._has_time), state)

        if len(self._cuts) == 1:
            return update_first(self._cuts[0])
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


class Stream(Feed):
    """All rows in order, so many steps at a time, with the state carried. Then again."""

    def __init__(
        self, objective: Objective, params: Params, batch: Batch, state: State, chunk: int
    ) -> None:
        model, (rows, steps) = objective.model, shape_of(batch.inputs)
        for layer in model.layers:
            if layer.ends_time or not layer.is_causal:
                raise ValueError(f"{layer} needs whole sequences, so it cannot train on a stream.")
        lengths = np.full(rows, steps, np.int32) if batch.lengths is None else batch.lengths
        self._chunk, self._steps = min(chunk, steps), int(lengths.max())
        self.per_pass = -(-self._steps // self._chunk)
        resets = np.zeros((rows, steps), bool) if batch.resets is None else np.array(batch.resets)
        resets[:, 0] |= state is None
        batch = batch._replace(lengths=lengths, resets=resets)
        padded = _pad_time(batch, max(steps, self.per_pass * self._chunk), has_time=True)
        self._arrays = replicate(objective.mesh, (padded, state))
        self.rows, self.size = rows, rows * self._chunk
        self.memory = model.initial_state(params, rows, size_of(batch.inputs))

    def arrays(self, step: int, count: int) -> tuple[Any, int]:
        return self._arrays, count

    def example(self) -> Batch:
        return self._arrays[0]

    def remarks(self, steps: int) -> list[str]:
        unseen = (
            f"With stream={self._chunk}, {steps} steps have reached only the first "
            f"{steps * self._chunk} of the rows' {self._steps} time steps. One pass takes "
            f"{self.per_pass} steps."
        )
        return [unseen] if 0 < steps < self.per_pass else []

    def feed(self, update: Update, arrays: Any, step: Array, memory: Any) -> Any:
        first, (batch, state) = step % self.per_pass * self._chunk, arrays
        part = _over_time(lambda x: lax.dynamic_slice_in_dim(x, first, self._chunk, 1), batch, True)
        lengths = jnp.clip(batch.lengths - first, 0, self._chunk)
        state = memory if state is None else select(first == 0, state, memory)
        return update(part._replace(lengths=lengths), state)


class Exhausted(ValueError):
    """The iterator behind a data function has ended."""


class Maker:
    """A function of a key as a function of the step, called once per step and in order.

    `fit` looks at the first batches more than once, so copies of them are kept.
    """

    def __init__(
        self, function: Callable[[Array], Batch], key: Array, kind: Kind, digests: bool
    ) -> None:
        self._kind = kind
        self.function, self.key, self._first = function, key, dict[int, Batch]()
        self.is_jitted = isinstance(function, jax.stages.Wrapped)
        self._digests = {0: ""} if digests and not self.is_jitted else {}

    def __call__(self, step: int) -> Batch:
        if step >= FIRST_STEPS:
            return self._make(step)
        if step not in self._first:
            batch = self._make(step)
            self._first[step] = copy.deepcopy(batch) if isinstance(batch, Batch) else batch
        return self._first[step]

    def digest_of_first(self, count: int) -> str:
        """That of so many batches. A resumed run makes them again, as an iterator must."""
        for step in range(max(self._digests), count):
            self(step)
        return self._digests[count]

    def _make(self, step: int) -> Batch:
        try:
            batch = self.function(jax.random.fold_in(self.key, step))
        except StopIteration:
            raise Exhausted(f"the data ran out after {step} batches") from None
        if step in self._digests and isinstance(batch, Batch):
            so_far = np.frombuffer(self._digests[step].encode(), np.uint8)
            self._digests[step + 1] = digest_of_batch(self._kind, batch, so_far)
            if step > FIRST_STEPS + 1:
                del self._digests[step - 1]
        return batch


def digest_of_batch(kind: Kind, batch: Batch, *more: Any) -> str:
    """Of what a network with this kind of inputs reads."""
    inputs = each_input(lambda name, _, x: checks.as_array(name, x), kind, batch.inputs, "inputs")
    return digest_of_arrays([inputs, *map(checks.as_array, batch._fields[1:], batch[1:]), *more])


class Generated(Feed):
    """A fresh batch from a function of a key.

    A jitted function runs inside the loop. Any other is called before each step, because
    nothing can tell whether it reads a file, an iterator or a counter.
    """

    def __init__(self, objective: Objective, params: Params, maker: Maker, state: State) -> None:
        self._objective, self._params, self._maker, self._state = objective, params, maker, state
        self._latest = self._checked(0)
        self.rows, self._steps = shape_of(self._latest[0].inputs)
        self.size = self.rows * self._steps

    def arrays(self, step: int, count: int) -> tuple[Any, int]:
        if self._maker.is_jitted:
            return replicate(self._objective.mesh, self._maker.key), count
        batch, state = self._checked(step)
        if (steps := shape_of(batch.inputs)[1]) != self._steps:
            # Powers of two keep the compilations few, however many lengths there are.
            has_time = not self._objective.model.ends_time
            batch = _pad_time(batch, 1 << (steps - 1).bit_length(), has_time)
        self._latest = batch, state
        return self._latest, 1

    def again(self, step: int) -> Any:
        """An iterator cannot go back, so its latest batch stands in."""
        return super().again(step) if self._maker.is_jitted else self._latest

    def feed(self, update: Update, arrays: Any, step: Array, memory: Any) -> Any:
        if not self._maker.is_jitted:
            return update(*arrays)
        batch = self._maker.function(jax.random.fold_in(arrays, step))
        return update(*_checked(self._objective, self._params, batch, self._state))

    def example(self) -> Batch:
        return self._checked(0)[0]

    def recheck(self, step: int) -> None:
        if self._maker.is_jitted:
            self._checked(step)

    def _checked(self, step: int) -> tuple[Batch, State]:
        batch = self._maker(step)
        try:
            return checked_for_training(self._objective, self._params, batch, "batch", self._state)
        except ValueError as error:
            raise ValueError(f"In the batch made for step {step}: {error}") from None


def _over_time(function: Callable[[Any], Any], batch: Batch, has_time: bool) -> Batch:
    """The batch with `function` applied to each array that has a time axis."""
    names = ("inputs", "resets", "targets", "weights")[: 4 if has_time else 2]
    return batch._replace(**{x: jax.tree.map(function, getattr(batch, x)) for x in names})


def _pad_time(batch: Batch, steps: int, has_time: bool) -> Batch:
    def pad(x: Any) -> np.ndarray:
        return np.pad(x, [(0, 0), (0, steps - x.shape[1]), *[(0, 0)] * (x.ndim - 2)])

    if batch.lengths is None:
        batch = batch._replace(lengths=np.full(*shape_of(batch.inputs), np.int32))
    return _over_time(pad, batch, has_time)
