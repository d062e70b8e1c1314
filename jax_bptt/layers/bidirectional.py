"""A layer run forward and backward in time."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_bptt.layers.chain import Chain, require_layer
from jax_bptt.layers.contexts import Params, Sequences, State, pick, shape_of
from jax_bptt.layers.protocol import Kind, Layer, Part, Size


@dataclasses.dataclass(frozen=True, eq=False)
class Bidirectional(Layer):
    """Two copies of a layer, one run forward and one backward, with their outputs joined.

    Its weights and its state are pairs (forward, backward). The backward copy
    starts at each sequence's own end, and starts afresh at the end of each episode.

    Attributes:
        cell: a cell, or any other layer that keeps the time axis.
    """

    cell: Layer

    def __post_init__(self) -> None:
        require_layer(self, self.cell)
        if self.cell.ends_time:
            raise ValueError(
                f"Bidirectional joins its directions step by step, but {self.cell} ends the time "
                "axis. Put that part after it."
            )

    @property
    def is_causal(self) -> bool:
        return False

    @property
    def has_state(self) -> bool:
        return self.cell.has_state

    def init(self, key: Array, input_size: Size) -> Params:
        return tuple(self.cell.init(k, input_size) for k in jax.random.split(key))

    def init_state(self, params: Params, input_size: Size) -> State:
        return tuple(self.cell.init_state(side, input_size) for side in params)

    def parts(self, params: Params, input_size: Size) -> list[Part]:
        return [Part(self.cell, side, input_size) for side in params]

    def output_size(self, params: Params, input_size: Size) -> Size:
        return 2 * self.cell.output_size(params[0], input_size)

    def input_kind(self, output_kind: Kind) -> Kind:
        return self.cell.input_kind(super().input_kind(output_kind))

    def advance(self, params: Params, state: State, inputs: Any, context: Sequences) -> Any:
        steps = shape_of(inputs)[1]
        k = jnp.arange(steps, dtype=jnp.int32)[None]
        lengths = steps if context.lengths is None else jnp.minimum(context.lengths, steps)[:, None]

        def flip(x: Array) -> Array:
            if context.lengths is None:
                return jnp.flip(x, 1)
            return _take(x, jnp.where(k < lengths, lengths - 1 - k, k))

        def run(side: int, inputs: Any, context: Sequences) -> Any:
            own = slice(side, side + self.has_state)
            one_way = context.part(side, own)
            return one_way.call(Chain(self.cell), (params[side],), pick(state, own), inputs)

        flipped, resets, perturbation = jax.tree.map(
            flip, (inputs, context.resets, context.perturbation)
        )
        if resets is not None:
            # An episode that starts at step k ends at step k - 1, where the backward copy starts.
            resets = jnp.roll(resets, 1, 1) & (k > 0)
        ahead, state_ahead = run(0, inputs, context)
        backward = context._replace(resets=resets, perturbation=perturbation)
        back, state_back = run(1, flipped, backward)
        back = flip(back)
        if context.all_states:
            state_back = jax.tree.map(flip, state_back)
        if context.output_kind == "ends" and steps:
            # Every step gets the backward half that has seen the whole last episode.
            starts = (
                0 * k if context.resets is None else jnp.where(context.resets & (k < lengths), k, 0)
            )
            back = jnp.broadcast_to(_take(back, starts.max(1, keepdims=True)), back.shape)
        return jnp.concatenate([ahead, back], -1), state_ahead + state_back


def _take(x: Array, times: Array) -> Array:
    """x[b, times[b, k]]."""
    return jax.vmap(lambda row, k: row[k])(x, jnp.broadcast_to(times, (len(x), times.shape[1])))
