"""The gated recurrent unit, with torch's equations and order of gates."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid

from jax_bptt.layers.cells.cell import StandardCell, affine
from jax_bptt.layers.contexts import Params


@dataclasses.dataclass(frozen=True, eq=False)
class GRU(StandardCell):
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
        return self._with_bias({**params, "b_hn": jnp.zeros(self.size)})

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
