"""What a layer and a cell are."""

import abc
import dataclasses
import math
import operator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Params = Any
State = Any


class Layer(abc.ABC):
    """Settings only: hashable, with no arrays. The weights are a separate pytree."""

    def init(self, key: Array, input_size: int) -> Params:
        """Initial weights for inputs of `input_size` features."""
        return {}

    @abc.abstractmethod
    def output_size(self, params: Params, input_size: int) -> int:
        """The number of output features."""

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))


@dataclasses.dataclass(frozen=True, eq=False)
class Cell(Layer):
    """A recurrent layer. Subclass it and write `step`, for one step of one sequence.

    The engine adds the batch, the loop over time and every derivative. By default
    the state is a vector of `size` zeros and is also the output, and the weights
    are those of `affine` for `gates` gates.

    Examples:
        >>> class Minimal(jb.Cell):
        ...     gates = 2
        ...
        ...     def step(self, params, state, inputs):
        ...         keep, new = jnp.split(jb.cells.affine(params, state, inputs), 2)
        ...         keep = jax.nn.sigmoid(keep)
        ...         return keep * state + (1 - keep) * jnp.tanh(new)
        >>> jb.testing.check_cell(Minimal(4))
    """

    size: int
    gates: ClassVar[int] = 1

    def __post_init__(self) -> None:
        require_count(self, "size")

    @abc.abstractmethod
    def step(self, params: Params, state: State, inputs: Array) -> State:
        """x(k), from x(k-1) and the vector u(k)."""

    def init(self, key: Array, input_size: int) -> Params:
        """`W`, orthogonal for each gate; `U`, with unit gain; and `b`, zero."""
        key_w, key_u = jax.random.split(key)
        rows = self.gates * self.size
        squares = jax.random.normal(key_w, (self.gates, self.size, self.size))
        return {
            "W": jax.vmap(_orthogonal)(squares).reshape(rows, self.size),
            "U": unit_gain(key_u, rows, input_size),
            "b": jnp.zeros(rows),
        }

    def initial_state(self, params: Params) -> State:
        """x(0), a pytree of arrays. A reset returns to it."""
        return jnp.zeros(self.size)

    def output(self, params: Params, state: State, inputs: Array) -> Array:
        """The vector that the next layer sees, from x(k) and u(k): the state's first leaf."""
        return jax.tree.leaves(state)[0]

    def add_noise(self, params: Params, state: State, key: Array) -> State:
        """x(k) with noise. It runs after `step`, and only in a call that has a key."""
        return state

    def output_size(self, params: Params, input_size: int) -> int:
        def output(params: Params) -> Array:
            return self.output(params, self.initial_state(params), jnp.zeros(input_size, dtype))

        dtype = float_dtype(params)
        shape = jax.eval_shape(output, params).shape
        if len(shape) != 1:
            raise ValueError(f"{self} must output a vector, but its output has shape {shape}.")
        return shape[0]


def affine(params: Params, state: Array, inputs: Array) -> Array:
    """W x + U u + b, as one product. `b` may be absent."""
    z = jnp.concatenate([state, inputs]) @ jnp.concatenate([params["W"], params["U"]], 1).T
    return z + params["b"] if "b" in params else z


def unit_gain(key: Array, rows: int, columns: int) -> Array:
    """A random matrix that keeps the size of uncorrelated inputs, for any number of them."""
    bound = math.sqrt(3 / max(columns, 1))
    return jax.random.uniform(key, (rows, columns), minval=-bound, maxval=bound)


def float_dtype(tree: Any) -> Any:
    """The real dtype of these weights, which is that of the network's results."""
    dtypes = [jnp.result_type(x) for x in jax.tree.leaves(tree)]
    floats = [jnp.finfo(dtype).dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    return max(floats, key=lambda dtype: dtype.itemsize, default=jnp.result_type(float))


def working_dtype(tree: Any) -> Any:
    """The dtype that a network with these weights computes in: float32 or better."""
    return max(jnp.dtype("float32"), float_dtype(tree), key=lambda dtype: dtype.itemsize)


def cast_floats(tree: Any, dtype: Any) -> Any:
    """The tree as arrays, with the floating ones in `dtype` and the complex ones as precise."""

    def cast(x: Any) -> Array:
        x = jnp.asarray(x)
        if jnp.iscomplexobj(x):
            is_double = jax.dtypes.canonicalize_dtype(dtype).itemsize > 4
            return x.astype(jnp.complex128 if is_double else jnp.complex64)
        return x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return jax.tree.map(cast, tree)


def require_count(owner: object, name: str, least: int = 1) -> None:
    """Check that a setting is a whole number, and store it as a Python int."""
    value = getattr(owner, name)
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(
            f"{type(owner).__name__}: {name} must be a whole number of {least} or more, "
            f"but got {value!r}."
        )
    object.__setattr__(owner, name, operator.index(value))


def require_options(layer: Any) -> None:
    """Check `activation` and `bias`, where a second size lands if it is given as in torch."""
    activation, bias = getattr(layer, "activation", None), getattr(layer, "bias", True)
    if not (activation is None or callable(activation)) or not isinstance(bias, bool | np.bool_):
        raise ValueError(
            f"In {layer}, activation must be a function and bias True or False. "
            "A layer takes only its own size; that of its inputs goes to Network.init."
        )


@jax.custom_batching.sequential_vmap
def _orthogonal(square: Array) -> Array:
    """One matrix at a time: on a CPU, two batched factorisations at once can deadlock jaxlib."""
    Q, R = jnp.linalg.qr(square)
    return Q * jnp.sign(jnp.diagonal(R))[None]
