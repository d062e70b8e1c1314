"""Long short-term memory, with torch's equations and order of gates."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid

from jax_bptt.layers.cells.cell import StandardCell, affine
from jax_bptt.layers.contexts import Params


@dataclasses.dataclass(frozen=True, eq=False)
class LSTM(StandardCell):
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
        return self._with_bias({**params, "b": b})

    def initial_state(self, params: Params) -> tuple[Array, Array]:
        return jnp.zeros(self.size), jnp.zeros(self.size)

    def step(
        self, params: Params, state: tuple[Array, Array], inputs: Array
    ) -> tuple[Array, Array]:
        h, c = state
        i, f, g, o = jnp.split(affine(params, h, inputs), 4)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        return sigmoid(o) * jnp.tanh(c), c
