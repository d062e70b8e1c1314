"""The plain recurrent cell."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jax_bptt.layers.cells.cell import StandardCell, affine
from jax_bptt.layers.contexts import Params


@dataclasses.dataclass(frozen=True, eq=False)
class Elman(StandardCell):
    """x(k) = f(W x(k-1) + U u(k) + b).

    With no inputs and `bias=False` it is the network of `classic`, with the same `W`.
    """

    activation: Callable[[Array], Array] = jnp.tanh
    bias: bool = True

    def init(self, key: Array, input_size: int) -> Params:
        return self._with_bias(super().init(key, input_size))

    def step(self, params: Params, state: Array, inputs: Array) -> Array:
        return self.activation(affine(params, state, inputs))
