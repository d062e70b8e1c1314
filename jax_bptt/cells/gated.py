"""Elman, GRU and LSTM, with torch's equations and order of gates."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid

from jax_bptt.cells.base import Cell, Params, affine, require_options


class _Standard(Cell):
    def __post_init__(self) -> None:
        super().__post_init__()
        require_options(self)


@dataclasses.dataclass(frozen=True, eq=False)
class Elman(_Standard):
    """x(k) = f(W x(k-1) + U u(k) + b).

    With no inputs and `bias=False` it is the network of `classic`, with the same `W`.
    """

    activation: Callable[[Array], Array] = jnp.tanh
    bias: bool = True

    def init(self, key: Array, input_size: int) -> Params:
        return _with_bias(self.bias, super().init(key, input_size))

    def step(self, params: Params, state: Array, inputs: Array) -> Array:
        return self.activation(affine(params, state, inputs))


@dataclasses.dataclass(frozen=True, eq=False)
class GRU(_Standard):
    """The gated recurrent unit.

        r = sigmoid(W_r h + U_r u + b_r)
        z = sigmoid(W_z h + U_z u + b_z)
        n = tanh(r * (W_n h + b_hn) + U_n u + b_n)
        h' = z * h + (1 - z) * n

    `W`, `U` and `b` stack the gates r, z and n.
    """

    bias: bool = True
    gates = 3

    def init(self, key: Array, input_size: int) -> Params:
        params = super().init(key, input_size)
        return _with_bias(self.bias, {**params, "b_hn": jnp.zeros(self.size)})

    def step(self, params: Params, state: Array, inputs: Array) -> Array:
        # One product serves all that the state feeds, so U_n is left out of it.
        U_rz, U_n = jnp.split(params["U"], [2 * self.size])
        gates = {"W": params["W"], "U": jnp.concatenate([U_rz, jnp.zeros_like(U_n)])}
        drive = inputs @ U_n.T
        if self.bias:
            b_rz, b_n = jnp.split(params["b"], [2 * self.size])
            gates["b"], drive = jnp.concatenate([b_rz, params["b_hn"]]), drive + b_n
        r, z, recalled = jnp.split(affine(gates, state, inputs), 3)
        n = jnp.tanh(sigmoid(r) * recalled + drive)
        return n + sigmoid(z) * (state - n)


@dataclasses.dataclass(frozen=True, eq=False)
class LSTM(_Standard):
    """Long short-term memory. The state is (h, c), and the output is h.

        i, f, g, o = W h + U u + b
        c' = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h' = sigmoid(o) * tanh(c')

    The forget gate's bias starts at 1, so that it starts open.
    """

    bias: bool = True
    gates = 4

    def init(self, key: Array, input_size: int) -> Params:
        params = super().init(key, input_size)
        b = params["b"].at[self.size : 2 * self.size].set(1)
        return _with_bias(self.bias, {**params, "b": b})

    def initial_state(self, params: Params) -> tuple[Array, Array]:
        return jnp.zeros(self.size), jnp.zeros(self.size)

    def step(
        self, params: Params, state: tuple[Array, Array], inputs: Array
    ) -> tuple[Array, Array]:
        h, c = state
        i, f, g, o = jnp.split(affine(params, h, inputs), 4)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        return sigmoid(o) * jnp.tanh(c), c


def _with_bias(bias: bool, params: Params) -> Params:
    return params if bias else {"W": params["W"], "U": params["U"]}
