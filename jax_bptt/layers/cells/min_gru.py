"""The minimal GRU of Feng et al. 2024."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid

from jax_bptt.layers.cells.cell import Cell
from jax_bptt.layers.contexts import Params
from jax_bptt.layers.stateless import unit_gain


@dataclasses.dataclass(frozen=True, eq=False)
class MinGRU(Cell):
    """A GRU whose gate and candidate see only the input, so that it is linear in its state.

        z, n = U u + b
        h' = (1 - sigmoid(z)) * h + sigmoid(z) * n

    Examples:
        >>> params = ({"U": jnp.array([[0.0], [1.0]]), "b": jnp.zeros(2)},)
        >>> print(jb.Network(jb.MinGRU(1)).apply(params, jnp.ones((1, 3, 1)))[0].ravel())
        [0.5   0.75  0.875]
    """

    def init(self, key: Array, input_size: int) -> Params:
        return {"U": unit_gain(key, 2 * self.size, input_size), "b": jnp.zeros(2 * self.size)}

    def step(self, params: Params, state: Array, inputs: Array) -> Array:
        z, n = jnp.split(inputs @ params["U"].T + params["b"], 2)
        return state + sigmoid(z) * (n - state)
