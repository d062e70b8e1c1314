"""The layers that end the time axis. At each step they give their result for the steps so far."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_bptt.layers.contexts import Params, State, Step
from jax_bptt.layers.protocol import Kind, Layer
from jax_bptt.layers.stateless import unit_gain


class _Pooling(Layer):
    @property
    def ends_time(self) -> bool:
        return True

    def output_size(self, params: Params, input_size: int) -> int:
        return input_size


@dataclasses.dataclass(frozen=True, eq=False)
class Last(_Pooling):
    """Keep each sequence's last step. From here on, arrays are (batch, features).

    Straight after `Bidirectional` (or with `Dropout` between), it keeps the last
    step of each direction, so that both halves have seen the whole sequence. With
    `resets`, both have seen the row's last episode, and nothing before it.
    """

    def input_kind(self, output_kind: Kind) -> Kind:
        super().input_kind(output_kind)
        return "ends"

    def advance(self, params: Params, state: State, inputs: Array, context: Step) -> Any:
        return inputs, None


@dataclasses.dataclass(frozen=True, eq=False)
class Mean(_Pooling):
    """The mean over each sequence's steps, without its padding. It ends the time axis.

    Its state is the mean so far and the number of steps in it. So a sequence may come in pieces,
    and after a reset only the new episode counts.

    Examples:
        >>> print(jb.Network(jb.Mean()).apply(({},), [[[1.0], [2.0], [9.0]]], lengths=[2])[0])
        [[1.5]]
    """

    def init_state(self, params: Params, input_size: int) -> State:
        return jnp.zeros(input_size), jnp.zeros(1)

    def advance(self, params: Params, state: State, inputs: Array, context: Step) -> Any:
        mean, count = state[0], state[1] + 1
        new = mean + (inputs - mean) / count, count
        return context.perturbed(new)[0], new


@dataclasses.dataclass(frozen=True, eq=False)
class Attention(_Pooling):
    """The mean over each sequence's steps, weighted by softmax(query · u(k)) over those steps.

    It is like `Mean` in all else. Its state is the mean so far, the sum of its weights, and the
    highest score, to which the weights are relative so that they cannot overflow.

    Examples:
        >>> params = ({"query": jnp.log(jnp.array([3.0]))},)
        >>> mean = jb.Network(jb.Attention()).apply(params, [[[0.0], [1.0]]])[0]
        >>> round(mean.item(), 3)
        0.75
    """

    def init(self, key: Array, input_size: int) -> Params:
        return {"query": unit_gain(key, 1, input_size)[0]}

    def init_state(self, params: Params, input_size: int) -> State:
        return jnp.zeros(input_size), jnp.zeros(1), jnp.zeros(1)

    def advance(self, params: Params, state: State, inputs: Array, context: Step) -> Any:
        (mean, total, top), score = state, jnp.sum(params["query"] * inputs, keepdims=True)
        top = jnp.where(total > 0, top, score)
        new_top = jnp.maximum(top, score)
        weight = jnp.exp(score - new_top)
        total = total * jnp.exp(top - new_top) + weight
        new = mean + (inputs - mean) * (weight / total), total, new_top
        return context.perturbed(new)[0], new
