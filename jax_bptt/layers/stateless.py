"""The layers that map each step on its own."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_bptt.layers.contexts import Params, State, Step
from jax_bptt.layers.protocol import Kind, Layer, Size
from jax_bptt.layers.settings import require_count, require_options


class Stateless(Layer):
    """A layer that maps each step's features on their own. Subclass it and write `apply`.

    Write `init` too if it has weights. The size of its output is found by tracing.

    Examples:
        >>> class Swish(jb.Stateless):
        ...     def init(self, key, input_size):
        ...         return {"slope": jnp.ones(input_size)}
        ...
        ...     def apply(self, params, inputs, key):
        ...         return inputs * jax.nn.sigmoid(params["slope"] * inputs)
        >>> jb.Network(jb.GRU(4), Swish()).init(jax.random.key(0), 2)[1]["slope"].shape
        (4,)
    """

    @abc.abstractmethod
    def apply(self, params: Params, inputs: Any, key: Array | None) -> Array:
        """One step of one sequence. `key` is `None` except in training and in calls with a key."""

    def advance(self, params: Params, state: State, inputs: Any, context: Step) -> Any:
        return self.apply(params, inputs, context.key), None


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
    """A learned vector of `size` for each of `count` tokens. It comes first, or after `Select`.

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

    def input_kind(self, output_kind: Kind) -> Kind:
        super().input_kind(output_kind)
        return self.count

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

    def input_kind(self, output_kind: Kind) -> Kind:
        super().input_kind(output_kind)
        return output_kind

    def apply(self, params: Params, inputs: Array, key: Array | None) -> Array:
        if key is None or not self.rate:
            return inputs
        keep = jax.random.uniform(key, inputs.shape, jnp.float32) >= self.rate
        # A NaN stays, as it may mark a missing input for `Feedback`.
        return jnp.where(keep | jnp.isnan(inputs), inputs / (1 - self.rate), 0)


@dataclasses.dataclass(frozen=True, eq=False)
class LayerNorm(Stateless):
    """y = gain * (u - mean(u)) / sqrt(var(u) + epsilon) + bias, over the features of each step."""

    _: dataclasses.KW_ONLY
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", float(self.epsilon))
        if not self.epsilon > 0:
            raise ValueError(f"LayerNorm needs epsilon > 0, but got {self.epsilon}.")

    def init(self, key: Array, input_size: int) -> Params:
        return {"gain": jnp.ones(input_size), "bias": jnp.zeros(input_size)}

    def output_size(self, params: Params, input_size: int) -> int:
        return input_size

    def apply(self, params: Params, inputs: Array, key: Array | None) -> Array:
        centred = inputs - inputs.mean()
        scale = jax.lax.rsqrt(jnp.mean(centred**2) + self.epsilon)
        return params["gain"] * (centred * scale) + params["bias"]


@dataclasses.dataclass(frozen=True, eq=False)
class Select(Stateless):
    """The entry `name` of a dict of inputs. `Network.init` then takes a dict of sizes.

    Examples:
        >>> shop = jb.Network(jb.Select("shop"), jb.Embed(50, 8))
        >>> model = jb.Network(jb.Concat(shop, jb.Select("price")), jb.GRU(4))
        >>> params = model.init(jax.random.key(0), {"shop": 1, "price": 3})
        >>> inputs = {"shop": np.zeros((2, 5), int), "price": np.ones((2, 5, 3))}
        >>> model.apply(params, inputs)[0].shape
        (2, 5, 4)
    """

    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise ValueError(f"Select takes the name of an input as a string, not {self.name!r}.")

    def output_size(self, params: Params, input_size: Size) -> Size:
        return input_size[self.name]

    def input_kind(self, output_kind: Kind) -> Kind:
        return {self.name: output_kind}

    def apply(self, params: Params, inputs: Any, key: Array | None) -> Array:
        return inputs[self.name]


def unit_gain(key: Array, rows: int, columns: int) -> Array:
    """A random matrix that keeps the size of uncorrelated inputs, for any number of them."""
    bound = math.sqrt(3 / max(columns, 1))
    return jax.random.uniform(key, (rows, columns), minval=-bound, maxval=bound)
