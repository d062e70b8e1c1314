"""A whole network as a `System`. Only `Bidirectional` needs more than one pass over time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_bptt.cells.base import Cell, Layer, Params, State, float_dtype
from jax_bptt.network.layers import Bidirectional, Dropout, Last
from jax_bptt.network.methods import Method
from jax_bptt.network.stack import Readout, Sequences, Stack
from jax_bptt.network.system import System

Pass = tuple[Array, tuple[State, ...], tuple[State, ...]]
"""Outputs, then the last state and the states over time of each recurrent layer."""

_EVERYTHING = Readout(lambda params, y, states, live, now: (y, states), lambda y, live, row: y)


def unroll(
    layers: Sequence[Layer], params: Params, data: Sequences, method: Method, readout: Readout
) -> System:
    """Run the layers up to the last `Bidirectional`, and return the rest as a system.

    The system's states, and those that the readout sees, are the whole network's.
    """
    dtype, first, final, history = float_dtype(params), 0, (), ()

    def stack(stop: int) -> Stack:
        part = slice(first, stop)
        return Stack(tuple(layers[part]), lambda params: params[part], dtype, method.truncate)

    for i, layer in enumerate(layers):
        if not isinstance(layer, Bidirectional):
            continue
        if first < i:
            own = _share(data, layers, first, i)
            outputs, *states = _run(stack(i), params, own, method)
            data, final, history = _after(data, outputs), final + states[0], history + states[1]
        one_way = Stack((layer.cell,), lambda params: (params,), dtype, method.truncate)
        outputs, *states = _both_ways(
            lambda params, data, stack=one_way: _run(stack, params, data, method),
            params[i],
            _share(data, layers, i, i + 1),
            _feeds_last(layers[i + 1 :]),
        )
        data, final, history = _after(data, outputs), final + states[0], history + states[1]
        first = i + 1

    def each_step(params: Params, y: Any, states: Any, live: Any, now: Any) -> Any:
        return readout.each_step(params, y, now[0] + states, live, now[1])

    whole = readout._replace(each_step=each_step, series=(history, readout.series))
    system = stack(len(layers)).system(_share(data, layers, first, len(layers)), whole)
    return system._replace(state=lambda carry: final + system.state(carry))


def is_recurrent(layer: Layer) -> bool:
    return isinstance(layer, Cell | Bidirectional)


def row_keys(key: Array | None, batch: int) -> Array | None:
    """A key for each row, which does not depend on how many rows there are."""
    if key is None:
        return None
    seed = key
    if jax.random.key_impl(key) != "threefry2x32":
        # What other kinds draw changes under `vmap`, and so with the method and the mesh.
        seed = jax.random.wrap_key_data(jax.random.bits(key, (2,), "uint32"), impl="threefry2x32")
    return jax.vmap(jax.random.fold_in, (None, 0))(seed, jnp.arange(batch, dtype=jnp.uint32))


def _fold(keys: Array | None, number: int) -> Array | None:
    return None if keys is None else jax.vmap(lambda key: jax.random.fold_in(key, number))(keys)


def _after(data: Sequences, outputs: Array) -> Sequences:
    return data._replace(inputs=outputs)


def _share(data: Sequences, layers: Sequence[Layer], first: int, stop: int) -> Sequences:
    """The keys, states and nudges of `layers[first:stop]`."""
    part = slice(*(sum(map(is_recurrent, layers[:end])) for end in (first, stop)))
    state, nudges = (None if x is None else tuple(x[part]) for x in (data.state, data.nudges))
    return data._replace(keys=_fold(data.keys, first), state=state, nudges=nudges)


def _run(stack: Stack, params: Params, data: Sequences, method: Method) -> Pass:
    final, (outputs, history), _ = method.run(stack.system(data, _EVERYTHING), params)
    return outputs, final, history


def _feeds_last(later: Sequence[Layer]) -> bool:
    return isinstance(next((x for x in later if not isinstance(x, Dropout)), None), Last)


def _both_ways(
    run: Callable[[Params, Sequences], Pass], params: Params, data: Sequences, summary: bool
) -> Pass:
    """With `summary`, every step gets the backward half that has seen the whole last episode."""
    steps = data.inputs.shape[1]
    k = jnp.arange(steps, dtype=jnp.int32)[None]
    lengths = steps if data.lengths is None else jnp.minimum(data.lengths, steps)[:, None]

    def flip(x: Array) -> Array:
        if data.lengths is None:
            return jnp.flip(x, 1)
        return _take(x, jnp.where(k < lengths, lengths - 1 - k, k))

    def direction(side: int) -> Sequences:
        state, nudges = (None if x is None else (x[0][side],) for x in (data.state, data.nudges))
        return data._replace(keys=_fold(data.keys, side), state=state, nudges=nudges)

    backward = direction(1)
    inputs, resets, nudges = jax.tree.map(flip, (data.inputs, data.resets, backward.nudges))
    if resets is not None:
        # An episode that starts at step k ends at step k - 1, where the backward copy starts.
        resets = jnp.roll(resets, 1, 1) & (k > 0)
    backward = backward._replace(inputs=inputs, resets=resets, nudges=nudges)
    ahead, (final_ahead,), (history_ahead,) = run(params[0], direction(0))
    back, (final_back,), (history_back,) = run(params[1], backward)
    back, history_back = jax.tree.map(flip, (back, history_back))
    if summary and steps:
        starts = 0 * k if data.resets is None else jnp.where(data.resets & (k < lengths), k, 0)
        back = jnp.broadcast_to(_take(back, starts.max(1, keepdims=True)), back.shape)
    outputs = jnp.concatenate([ahead, back], -1)
    return outputs, ((final_ahead, final_back),), ((history_ahead, history_back),)


def _take(x: Array, times: Array) -> Array:
    """x[b, times[b, k]]."""
    return jax.vmap(lambda row, k: row[k])(x, jnp.broadcast_to(times, (len(x), times.shape[1])))
