"""Where `fit` gets each step's examples. All depend on the key and the step number alone."""

import abc
import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_bptt.cells.base import Params, State, working_dtype
from jax_bptt.engine.fingerprint import digest_of_arrays
from jax_bptt.network import batch as checks
from jax_bptt.network.batch import Batch
from jax_bptt.network.layers import Bidirectional, Last
from jax_bptt.network.objective import Examples, Objective
from jax_bptt.network.scoring import counted
from jax_bptt.network.sharding import replicate
from jax_bptt.training.optimizers import select

Update = Callable[[Examples], Any]

FIRST_STEPS = 3
"""A run is known by these steps: a resumed one repeats them, and must get the same."""


def checked_for_training(
    objective: Objective, params: Params, batch: Batch, name: str, state: State
) -> Examples:
    """`Objective.checked`, and also: all that counts is finite, and something counts."""
    examples = _checked(objective, params, batch, state)
    data, targets, weights = examples
    if not checks.is_concrete(*jax.tree.leaves(examples)):
        return examples
    largest = jnp.finfo(working_dtype(params)).max
    u, d = np.asarray(data.inputs), np.asarray(targets)
    wrong = ~(np.abs(u) <= largest) & checks.live_steps(data.lengths, u.shape)
    checks.refuse(f"{name}.inputs", u, wrong, "be finite at every step that is not padding")
    counts = counted(d, weights, data.lengths, Last() not in objective.model.layers) & (d == d)
    checks.refuse(f"{name}.targets", d, counts & (np.abs(d) > largest), "be finite, or NaN")
    if name != "batch" and not counts.any():
        raise ValueError(f"No target in {name} counts: all are padding, NaN or weighted zero.")
    return examples


def _checked(objective: Objective, params: Params, batch: Batch, state: State) -> Examples:
    """A state with one row serves all rows."""
    examples = objective.checked(params, batch)
    if state is None:
        return examples
    rows = len(examples.sequences.inputs)

    def spread(x: Any) -> Any:
        return jnp.repeat(x, rows, 0) if jnp.shape(x)[:1] == (1,) else x

    return objective.checked(params, batch, jax.tree.map(spread, state))


class Feed(abc.ABC):
    """A source of examples inside the compiled loop.

    Attributes:
        size: the rows times the steps of one batch.
        memory: what a feed hands from step to step, and a checkpoint keeps.
        is_constant: whether every step gets the same examples.
        per_pass: the steps after which it has given all its data, or a fair sample.
    """

    size: int
    memory: Any = None
    is_constant = False
    per_pass = 1000

    @abc.abstractmethod
    def arrays(self, step: int, count: int) -> tuple[Any, int]:
        """The data for the loop, and how many of the next `count` steps they serve."""

    @abc.abstractmethod
    def feed(self, update: Update, arrays: Any, step: Array, memory: Any) -> Any:
        """`update(examples)` for this step."""

    @abc.abstractmethod
    def example(self) -> Examples:
        """Examples with the features and the targets that all of its examples have."""

    def again(self, step: int) -> Any:
        """The data for a step that has been taken."""
        return self.arrays(step, 1)[0]

    def remarks(self, steps: int) -> list[str]:
        """What the user should know of a run of so many steps."""
        return []

    def recheck(self, step: int) -> None:
        """Raise a `ValueError` if this step's examples are to blame for a loss of NaN."""
        return


class Shuffled(Feed):
    """Every row once per pass, in a new order. A pass's last batch is filled from its first."""

    def __init__(self, objective: Objective, examples: Examples, rows: int, key: Array) -> None:
        data = examples.sequences
        self._all, steps = data.inputs.shape[:2]
        self._rows = min(rows, self._all)
        self.per_pass = -(-self._all // self._rows)
        self._examples = replicate(objective.mesh, examples)
        self._seed = np.asarray(jax.random.key_data(key)).tolist()
        self._has_time = Last() not in objective.model.layers
        self._cuts = [steps] if data.lengths is None else _cuts(data.lengths, steps, self._rows)
        self.size, self.is_constant = self._rows * steps, self.per_pass == 1

    def arrays(self, step: int, count: int) -> tuple[Any, int]:
        if self.is_constant:
            return (self._examples, None, None), count
        # The table of each step's rows has one shape, so that the loop compiles once.
        table = np.zeros((max(2**16 // self._rows, 1), self._rows), np.int32)
        count, (first, position) = min(count, len(table)), divmod(step, self.per_pass)
        passes = range(first, (step + count - 1) // self.per_pass + 1)
        table[:count] = np.concatenate(list(map(self._order, passes)))[position : position + count]
        return (self._examples, table, np.int32(step)), count

    def example(self) -> Examples:
        return self._examples

    def _order(self, number: int) -> np.ndarray:
        order = np.random.default_rng([*self._seed, number]).permutation(self._all)
        return np.resize(order, (self.per_pass, self._rows))

    def feed(self, update: Update, arrays: Any, step: Array, memory: Any) -> Any:
        examples, table, first = arrays
        if table is not None:
            rows = lax.dynamic_index_in_dim(table, step - first, keepdims=False)
            examples = jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), examples)

        def update_first(steps: int) -> Any:
            return update(_over_time(lambda x: x[:, :steps], examples, self._has_time))

        if len(self._cuts) == 1:
            return update_first(self._cuts[0])
        branch = (examples.sequences.lengths.max() > np.array(self._cuts, np.int32)).sum()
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
        self, objective: Objective, params: Params, examples: Examples, chunk: int
    ) -> None:
        for layer in objective.model.layers:
            if isinstance(layer, Bidirectional | Last):
                raise ValueError(f"{layer} needs whole sequences, so it cannot train on a stream.")
        data = examples.sequences
        rows, steps = data.inputs.shape[:2]
        lengths = np.full(rows, steps, np.int32) if data.lengths is None else data.lengths
        self._chunk = min(chunk, steps)
        self.per_pass = -(-int(lengths.max()) // self._chunk)
        resets = np.zeros((rows, steps), bool) if data.resets is None else np.array(data.resets)
        resets[:, 0] |= data.state is None
        self._steps = int(lengths.max())
        examples = examples._replace(sequences=data._replace(lengths=lengths, resets=resets))
        padded = _pad_time(examples, max(steps, self.per_pass * self._chunk), has_time=True)
        self._arrays = replicate(objective.mesh, padded)
        self.size, self.memory = rows * self._chunk, objective.model.initial_state(params, rows)

    def arrays(self, step: int, count: int) -> tuple[Any, int]:
        return self._arrays, count

    def example(self) -> Examples:
        return self._arrays

    def remarks(self, steps: int) -> list[str]:
        unseen = (
            f"With stream={self._chunk}, {steps} steps have reached only the first "
            f"{steps * self._chunk} of the rows' {self._steps} time steps. One pass takes "
            f"{self.per_pass} steps."
        )
        return [unseen] if 0 < steps < self.per_pass else []

    def feed(self, update: Update, arrays: Any, step: Array, memory: Any) -> Any:
        first = step % self.per_pass * self._chunk
        part = _over_time(
            lambda x: lax.dynamic_slice_in_dim(x, first, self._chunk, 1), arrays, True
        )
        lengths = jnp.clip(part.sequences.lengths - first, 0, self._chunk)
        if (given := part.sequences.state) is not None:
            memory = select(first == 0, given, memory)
        data = part.sequences._replace(lengths=lengths, state=memory)
        return update(part._replace(sequences=data))


class Exhausted(ValueError):
    """The iterator behind a data function has ended."""


class Maker:
    """A function of a key as a function of the step, called once per step and in order.

    `fit` looks at the first batches more than once, so copies of them are kept.
    """

    def __init__(self, function: Callable[[Array], Batch], key: Array, digests: bool) -> None:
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
            self._digests[step + 1] = digest_of_batch(batch, so_far)
            if step > FIRST_STEPS + 1:
                del self._digests[step - 1]
        return batch


def digest_of_batch(batch: Batch, *more: Any) -> str:
    return digest_of_arrays([*map(checks.as_array, batch._fields, batch), *more])


class Generated(Feed):
    """A fresh batch from a function of a key.

    A jitted function runs inside the loop. Any other is called before each step, because
    nothing can tell whether it reads a file, an iterator or a counter.
    """

    def __init__(self, objective: Objective, params: Params, maker: Maker, state: State) -> None:
        self._objective, self._params, self._maker, self._state = objective, params, maker, state
        first = self._latest = self._examples(0)
        self._steps = first.sequences.inputs.shape[1]
        self.size = len(first.sequences.inputs) * self._steps

    def arrays(self, step: int, count: int) -> tuple[Any, int]:
        if self._maker.is_jitted:
            return replicate(self._objective.mesh, self._maker.key), count
        examples = self._examples(step)
        steps = examples.sequences.inputs.shape[1]
        if steps != self._steps:
            # Powers of two keep the compilations few, however many lengths there are.
            has_time = Last() not in self._objective.model.layers
            examples = _pad_time(examples, 1 << (steps - 1).bit_length(), has_time)
        self._latest = examples
        return examples, 1

    def again(self, step: int) -> Any:
        """An iterator cannot go back, so its latest batch stands in."""
        return super().again(step) if self._maker.is_jitted else self._latest

    def feed(self, update: Update, arrays: Any, step: Array, memory: Any) -> Any:
        if not self._maker.is_jitted:
            return update(arrays)
        batch = self._maker.function(jax.random.fold_in(arrays, step))
        return update(_checked(self._objective, self._params, batch, self._state))

    def example(self) -> Examples:
        return self._examples(0)

    def recheck(self, step: int) -> None:
        if self._maker.is_jitted:
            self._examples(step)

    def _examples(self, step: int) -> Examples:
        batch = self._maker(step)
        try:
            return checked_for_training(self._objective, self._params, batch, "batch", self._state)
        except ValueError as error:
            raise ValueError(f"In the batch made for step {step}: {error}") from None


def _over_time(function: Callable[[Any], Any], examples: Any, has_time: bool) -> Any:
    """The examples with `function` applied to each array that has a time axis."""
    data, *given = examples
    inputs, resets = jax.tree.map(function, (data.inputs, data.resets))
    given = jax.tree.map(function, given) if has_time else given
    return Examples(data._replace(inputs=inputs, resets=resets), *given)


def _pad_time(examples: Examples, steps: int, has_time: bool) -> Examples:
    def pad(x: Any) -> np.ndarray:
        return np.pad(x, [(0, 0), (0, steps - x.shape[1]), *[(0, 0)] * (x.ndim - 2)])

    data = examples.sequences
    if data.lengths is None:
        data = data._replace(lengths=np.full(len(data.inputs), data.inputs.shape[1], np.int32))
    return _over_time(pad, examples._replace(sequences=data), has_time)
