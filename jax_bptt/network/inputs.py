"""The checks of a network's inputs and state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_bptt.layers.chain import Chain
from jax_bptt.layers.contexts import Params, State
from jax_bptt.layers.protocol import Kind, each_input, takes_tokens
from jax_bptt.network import batch as checks
from jax_bptt.network import shapes
from jax_bptt.network.batch import Batch

ABOUT_TOKENS = " For Embed, the size is the number of tokens in one step, which is usually 1."


def input_arrays(model: Chain, inputs: Any) -> Any:
    """The inputs that the network takes, as arrays (batch, time, features) that agree."""
    arrays = each_input(_as_sequences, shapes.kind_of(model), inputs, "inputs")
    if isinstance(arrays, dict) and len({x.shape[:2] for x in jax.tree.leaves(arrays)}) > 1:
        raise ValueError(
            "All inputs must have the same batch and time, but they have the shapes "
            f"{jax.tree.map(jnp.shape, arrays)}."
        )
    return arrays


def checked_inputs(model: Chain, params: Params, batch: Batch, state: State) -> tuple[Batch, State]:
    """The batch and the state as arrays, or a `ValueError`. Targets and weights are left out."""
    inputs, kind = input_arrays(model, batch.inputs), shapes.kind_of(model)
    size, shape = shapes.size_of(inputs), jax.tree.leaves(inputs)[0].shape[:2]
    expected = shapes.shapes_of(model, size)
    if not shapes.has_shapes(params, expected.params):
        own = shapes.input_size_of(model, params, size)
        raise ValueError(
            f"These params are for inputs with {own} features, "
            f"but inputs has shape {jax.tree.map(jnp.shape, inputs)}, which is "
            "(batch, time, features)."
            + ABOUT_TOKENS
            * any(map(takes_tokens, jax.tree.leaves(kind)))
        )
    lengths, resets = checks.checked_timing(shape, batch.lengths, batch.resets)
    each_input(functools.partial(_check_tokens, lengths), kind, inputs, "inputs")
    if state is not None:
        state = _checked_state(expected.state, state, shape[0])
    return Batch(inputs, None, lengths, resets), state


def _as_sequences(name: str, kind: Kind, x: Any) -> Any:
    if takes_tokens(kind) and isinstance(x, np.ma.MaskedArray):
        x = np.where(x.mask, np.int8(-1), x.data)  # No token, except as padding.
    checks.require_one_array(x)
    x = checks.as_array(name, x)
    if takes_tokens(kind) and np.ndim(x) == 2:
        x = x[..., None]
    if np.ndim(x) != 3:
        raise ValueError(
            f"{name} must have shape (batch, time, features), but has shape "
            f"{np.shape(x)}. {name}[None] adds a batch; {name}[..., None] a feature."
        )
    return x


def _check_tokens(lengths: Any, name: str, count: Kind, tokens: Any) -> None:
    if not takes_tokens(count):
        return
    if not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(f"Embed takes integer inputs, but {name} has dtype {tokens.dtype}.")
    if checks.is_concrete(tokens, lengths):
        x = np.asarray(tokens)
        wrong = ((x < 0) | (x >= count)) & checks.live_steps(lengths, x.shape)
        checks.refuse(name, x, wrong, f"be tokens in 0..{count - 1}")


def _checked_state(like: State, state: State, rows: int) -> State:
    if not shapes.has_shapes(state, like, (rows,)):
        raise ValueError(
            f"state must have the shapes {jax.tree.map(lambda x: (rows, *x.shape), like)}, one "
            "entry per recurrent layer with the batch first, but has "
            f"{jax.tree.map(jnp.shape, state)}."
        )
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(state))
