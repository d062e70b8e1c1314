"""The checks of a network's inputs and state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_bptt.layers.chain import Chain
from jax_bptt.layers.contexts import Params, State, shape_of
from jax_bptt.layers.protocol import Kind, each_input, takes_tokens
from jax_bptt.network import batch as checks
from jax_bptt.network import shapes
from jax_bptt.network.batch import Batch

ABOUT_TOKENS = " For Embed, the size is the number of tokens in one step, which is usually 1."


def input_arrays(model: Chain, inputs: Any) -> Any:
    """The inputs that the network takes, as arrays (batch, time, features) that agree."""
    arrays = each_input(as_sequences, shapes.kind_of(model), inputs, "inputs")
    if isinstance(arrays, dict) and len({x.shape[:2] for x in jax.tree.leaves(arrays)}) > 1:
        raise ValueError(
            "All inputs must have the same batch and time, but they have the shapes "
            f"{jax.tree.map(jnp.shape, arrays)}."
        )
    return arrays


def checked_inputs(model: Chain, params: Params, batch: Batch, state: State) -> tuple[Batch, State]:
    """The batch and the state as arrays, or a `ValueError`. Targets and weights are left out."""
    batch = checked_values(model, batch)
    return batch, checked_shapes(model, params, batch.inputs, state)


def checked_values(model: Chain, batch: Batch) -> Batch:
    """The part of `checked_inputs` that each call needs."""
    inputs = input_arrays(model, batch.inputs)
    lengths, resets = checks.checked_timing(shape_of(inputs), batch.lengths, batch.resets)
    each_input(functools.partial(_check_tokens, lengths), shapes.kind_of(model), inputs, "inputs")
    return Batch(inputs, None, lengths, resets)


def checked_shapes(model: Chain, params: Params, inputs: Any, state: State) -> State:
    """The part that is needed only when code is compiled. It gives the state."""
    size = shapes.size_of(inputs)
    expected = shapes.shapes_of(model, size)
    if not shapes.has_shapes(params, expected.params):
        if not isinstance(size, dict) and (own := shapes.possible_sizes(model, params)):
            advice = ABOUT_TOKENS if takes_tokens(shapes.kind_of(model)) else ""
            raise ValueError(
                f"These params are for inputs with {own[0]} features, but inputs has shape "
                f"{inputs.shape}, which is (batch, time, features).{advice}"
            )
        shapes.input_size_of(model, params, size)  # It names the weight that does not fit.
    return None if state is None else _checked_state(expected.state, state, shape_of(inputs)[0])


def as_sequences(name: str, kind: Kind, x: Any) -> Any:
    if takes_tokens(kind) and isinstance(x, np.ma.MaskedArray):
        x = np.where(x.mask, np.int8(-1), x.data)  # No token, except as padding.
    if isinstance(x, tuple | list):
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
