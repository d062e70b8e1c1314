"""From what a user gives as a batch to checked arrays: for a network, and for a function."""

import contextlib
import math
import statistics
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_bptt.engine.precision import working_dtype
from jax_bptt.layers.contexts import Params, State, shape_of
from jax_bptt.layers.protocol import Kind, each_input, takes_tokens
from jax_bptt.network import scoring, shapes
from jax_bptt.network.batch import Batch, as_array, as_batch, is_concrete
from jax_bptt.network.inputs import as_sequences, checked_shapes, checked_values
from jax_bptt.network.model import Network
from jax_bptt.training.data.finite import require_finite
from jax_bptt.training.data.mapped import Windows
from jax_bptt.training.data.padding import Padding

_MANY_SHAPES = 20

# After so many products of a weight and a step, about half a minute's work for a CPU, less
# padding is worth more compilations.
_LONG_RUN = 5e11


class Pair(NamedTuple):
    """How an objective gets a pair. It unpacks as a pair, and can be read as a `Batch`."""

    inputs: Any
    targets: Any

    lengths = resets = weights = None


def network_arrays(model: Network, batch: Any) -> Batch:
    """A `Batch` or a pair as arrays, without the inputs that the network does not select."""

    def sequences(name: str, kind: Kind, x: Any) -> Any:
        if isinstance(x, Windows) and x.ndim == 2 and takes_tokens(kind):
            return x.with_feature_axis()
        return x if isinstance(x, Windows) and x.ndim == 3 else as_sequences(name, kind, x)

    inputs, *rest = as_batch(batch)
    inputs = each_input(sequences, shapes.kind_of(model), inputs, "inputs")
    return Batch(inputs, *map(_array, Batch._fields[1:], rest))


def function_arrays(batch: Any) -> Any:
    """Any pytree of array-likes as one of arrays."""

    def array(path: Any, x: Any) -> Any:
        if isinstance(x, jax.Array) or getattr(getattr(x, "dtype", None), "kind", "") == "c":
            return x
        return _array(f"batch{jax.tree_util.keystr(path)}", x)

    def is_numbers(x: Any) -> bool:
        return type(x) is list and len(x) > 0 and (np.isscalar(x[0]) or is_numbers(x[0]))

    batch = Pair(*batch) if type(batch) in (tuple, list) and len(batch) == 2 else batch
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    return jax.tree.map_with_path(array, batch, is_leaf=is_numbers)


def _array(name: str, x: Any) -> Any:
    return x if isinstance(x, Windows) else as_array(name, x)


@contextlib.contextmanager
def located(position: str) -> Iterator[None]:
    """Say where in the data a `ValueError` arose."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{position}: {error}" if position else str(error)) from None


class NetworkChecker:
    """The checks of one source's batches. Whatever they have in common is looked at once.

    Args:
        model: the network.
        params: weights like those that it will run with.
        state: the state that rows start from. One row serves all rows.
        readers: the losses and metrics that will read the targets, by their names in errors.
    """

    def __init__(
        self, model: Network, params: Params, state: State, readers: Mapping[str, scoring.Loss]
    ) -> None:
        self.model, self.params, self.state = model, params, state
        self.has_time = not model.ends_time
        self._checks = {name: scoring.target_check(f) for name, f in readers.items()}
        self._padding, self._first = Padding(self.has_time), None
        self._largest = float(jnp.finfo(working_dtype(params)).max)
        self._weights = optax.tree.size(params)

    def arrays(self, batch: Any) -> Batch:
        return network_arrays(self.model, batch)

    def shape(self, batch: Batch) -> tuple[int, int]:
        return shape_of(batch.inputs)

    def checked(self, batch: Batch, state: State, name: str = "batch") -> tuple[Batch, State]:
        """The batch and its state. All that counts is finite."""
        own = checked_values(self.model, batch)
        self._require_like_first(own.inputs, batch.targets)
        if state is not None:
            state = for_rows(state, shape_of(own.inputs)[0])
            state = checked_shapes(self.model, self.params, own.inputs, state)
        if not self._checks:
            return own, state
        shape = shapes.output_shape(self.model, own.inputs)
        for reader, check in self._checks.items():
            with located(reader):
                check(shape, batch.targets, batch.weights, own.lengths)
        batch = Batch(own.inputs, batch.targets, own.lengths, own.resets, batch.weights)
        if is_concrete(*jax.tree.leaves(batch)):
            require_finite(self.model, self._largest, batch, name, self.has_time)
        return batch, state

    def are_valid(self, stacked: Batch) -> bool:
        """Whether batches of a shape that has been checked, one behind another, pass too."""
        try:
            self.checked(
                jax.tree.map(lambda x: x.reshape(len(x) * x.shape[1], *x.shape[2:]), stacked), None
            )
        except ValueError:
            return False
        return True

    def padded(self, batch: Batch, state: State, is_last: bool, step: int = 0) -> tuple[Any, State]:
        """A checked batch in one of a few shapes."""
        work = step * self._weights * self._first_size
        return self._padding(batch, state, is_last, work > _LONG_RUN)

    def _require_like_first(self, inputs: Any, targets: Any) -> None:
        size = shapes.size_of(inputs)
        each = None if targets is None else targets.shape[1 + self.has_time :]
        if self._first is None:
            checked_shapes(self.model, self.params, inputs, None)
            self._first, self._first_size = (size, each), math.prod(shape_of(inputs))
        if size != self._first[0]:
            raise ValueError(
                f"The inputs have {size} features, but those of the first batch had "
                f"{self._first[0]}. Only the rows and the steps may change from batch to batch."
            )
        if targets is not None and each != self._first[1]:
            raise ValueError(
                f"The targets have shape {targets.shape}, but each target of the first batch had "
                f"shape {self._first[1]}. Only the rows and the steps may change."
            )


class FunctionChecker:
    """The same for an objective. Its batches are never padded, as it may read all they hold."""

    state = None

    def __init__(self) -> None:
        self._first, self._shapes = None, set()

    def arrays(self, batch: Any) -> Any:
        return function_arrays(batch)

    def shape(self, batch: Any) -> tuple[int, int]:
        return rows_of(batch), 1

    def checked(self, batch: Any, state: None, name: str = "batch") -> tuple[Any, None]:
        axes = jax.tree.map(jnp.ndim, batch)
        if self._first is None:
            self._first = (axes,)
        if (axes,) != self._first:
            raise ValueError(
                f"The batch has arrays with {axes} axes, but the first had {self._first[0]}."
            )
        return batch, None

    def are_valid(self, stacked: Any) -> bool:
        return True

    def padded(self, batch: Any, state: None, is_last: bool, step: int = 0) -> tuple[Any, None]:
        if (shape := tuple(x.shape for x in jax.tree.leaves(batch))) not in self._shapes:
            self._shapes.add(shape)
            if len(self._shapes) == _MANY_SHAPES:
                warnings.warn(
                    f"The objective has been compiled for {_MANY_SHAPES} shapes of batch. fit "
                    "cannot pad them for it, so let the loader pad them to a few lengths.",
                    stacklevel=1,
                )
        return batch, None


Checker = NetworkChecker | FunctionChecker


def rows_of(batch: Any) -> int:
    """The length that most arrays of an objective's batch have. More axes break a tie."""
    arrays = sorted((x for x in jax.tree.leaves(batch) if x.ndim), key=lambda x: -x.ndim)
    return statistics.mode([len(x) for x in arrays] or [1])


def for_rows(state: State, rows: int) -> State:
    """A state with one row serves all rows."""

    def repeated(x: Any) -> Any:
        if np.shape(x)[:1] != (1,):
            return x
        return np.broadcast_to(x, (rows, *np.shape(x)[1:])) if is_concrete(x) else x.repeat(rows, 0)

    return jax.tree.map(repeated, state)
