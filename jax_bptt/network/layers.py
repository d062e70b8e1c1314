"""The layers that are not cells."""

import abc
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jax_bptt.cells.base import Cell, Layer, Params, require_count, require_options, unit_gain


class Stateless(Layer):
    """A layer that maps each step's features on their own."""

    @abc.abstractmethod
    def apply(self, params: Params, inputs: Array, key: Array | None) -> Array:
        """One step of one sequence."""


@dataclasses.dataclass(frozen=True, eq=False)
class Dense(Stateless):
    """y = activation(W u + b) at each step; linear without an activation."""

    size: int
    activation: Callable[[Array], Array] | None = None
    bias: bool = True

    def __post_init__(self) -> None:
        require_count(self, "size")
        require_options(self)

    def init(self, key: Array, input_size: int) -> Params:
        W = unit_gain(key, self.size, input_size)
        return {"W": W, "b": jnp.zeros(self.size)} if self.bias else {"W": W}

    def output_size(self, params: Params, input_size: int) -> int:
        return self.size

    def apply(self, params: Params, inputs: Array, key: Array | None) -> Array:
        z = inputs @ params["W"].T
        z = z + params["b"] if self.bias else z
        return z if self.activation is None else self.activation(z)


@dataclasses.dataclass(frozen=True, eq=False)
class Embed(Stateless):
    """A learned vector of `size` for each of `count` tokens. It comes first in a network.

    The inputs are integers of shape (batch, time), for an `input_size` of 1, or
    (batch, time, n), whose n vectors are joined end to end.
    """

    count: int
    size: int

    def __post_init__(self) -> None:
        require_count(self, "count")
        require_count(self, "size")

    def init(self, key: Array, input_size: int) -> Params:
        return {"table": jax.random.normal(key, (self.count, self.size))}

    def output_size(self, params: Params, input_size: int) -> int:
        return self.size * input_size

    def apply(self, params: Params, inputs: Array, key: Array | None) -> Array:
        # A traced token cannot be refused. Out of range, it gives NaN and not another's vector.
        rows = jnp.asarray(params["table"]).at[inputs]
        return rows.get(mode="fill", wrap_negative_indices=False).ravel()


@dataclasses.dataclass(frozen=True, eq=False)
class Dropout(Stateless):
    """In a call with a key, zero each feature with probability `rate` and scale up the rest."""

    rate: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", float(self.rate))
        if not 0 <= self.rate < 1:
            raise ValueError(f"Dropout needs 0 <= rate < 1, but got {self.rate}.")

    def output_size(self, params: Params, input_size: int) -> int:
        return input_size

    def apply(self, params: Params, inputs: Array, key: Array | None) -> Array:
        if key is None or not self.rate:
            return inputs
        keep = jax.random.uniform(key, inputs.shape, jnp.float32) >= self.rate
        return jnp.where(keep, inputs / (1 - self.rate), 0)


@dataclasses.dataclass(frozen=True, eq=False)
class Last(Layer):
    """Keep each sequence's last step. From here on, arrays are (batch, features).

    Straight after `Bidirectional` (or with `Dropout` between), it keeps the last
    step of each direction, so that both halves have seen the whole sequence. With
    `resets`, both have seen the row's last episode, and nothing before it.
    """

    def output_size(self, params: Params, input_size: int) -> int:
        return input_size


@dataclasses.dataclass(frozen=True, eq=False)
class Bidirectional(Layer):
    """Two copies of a cell, one run forward and one backward, with their outputs joined.

    Its weights and its state are pairs (forward, backward). The backward copy
    starts at each sequence's own end, and starts afresh at the end of each episode.
    """

    cell: Cell

    def __post_init__(self) -> None:
        if not isinstance(self.cell, Cell):
            raise ValueError(f"Bidirectional takes a cell, such as GRU(8), but got {self.cell!r}.")

    def init(self, key: Array, input_size: int) -> Params:
        return tuple(self.cell.init(k, input_size) for k in jax.random.split(key))

    def output_size(self, params: Params, input_size: int) -> int:
        return 2 * self.cell.output_size(params[0], input_size)
