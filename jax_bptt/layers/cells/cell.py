"""`Cell`: a recurrent layer from the equation of one step."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jax_bptt.engine.precision import cast_floats
from jax_bptt.layers.contexts import Params, State, Step, require_same_shapes
from jax_bptt.layers.protocol import Layer, Size
from jax_bptt.layers.settings import require_count, require_options
from jax_bptt.layers.stateless import unit_gain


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

    def init_state(self, params: Params, input_size: Size) -> State:
        return self.initial_state(params)

    def advance(self, params: Params, state: State, inputs: Array, context: Step) -> Any:
        new = self.step(params, state, inputs)
        require_same_shapes(
            state, new, f"{type(self).__name__}.step must return only the new state"
        )
        new = new if context.key is None else self.add_noise(params, new, context.key)
        new = cast_floats(new, context.dtype)
        return self.output(params, context.perturbed(new), inputs), new


class StandardCell(Cell):
    """A cell that torch has too. Its bias is optional."""

    bias: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        require_options(self)

    def _with_bias(self, params: Params) -> Params:
        return params if self.bias else {"W": params["W"], "U": params["U"]}


def affine(params: Params, state: Array, inputs: Array) -> Array:
    """W x + U u + b, as one product. `b` may be absent."""
    z = jnp.concatenate([state, inputs]) @ jnp.concatenate([params["W"], params["U"]], 1).T
    return z + params["b"] if "b" in params else z


@jax.custom_batching.sequential_vmap
def _orthogonal(square: Array) -> Array:
    """One matrix at a time: on a CPU, two batched factorisations at once can deadlock jaxlib."""
    Q, R = jnp.linalg.qr(square)
    return Q * jnp.sign(jnp.diagonal(R))[None]
