"""`generate`: a network that is fed its own outputs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_bptt.engine.method import Method
from jax_bptt.engine.precision import cast_floats, float_dtype, widened
from jax_bptt.engine.scan import scan
from jax_bptt.layers.contexts import Params, State, Step, as_real
from jax_bptt.layers.protocol import takes_tokens
from jax_bptt.layers.settings import checked_count
from jax_bptt.network import shapes
from jax_bptt.network.batch import Batch, is_concrete
from jax_bptt.network.compiling import Compiled, meaning_of_model
from jax_bptt.network.forward import as_system
from jax_bptt.network.inputs import checked_inputs
from jax_bptt.network.model import Network


def generate(
    model: Network,
    params: Params,
    prompt: Any,
    steps: int,
    key: Array | None = None,
    temperature: float = 1.0,
    *,
    state: State = None,
    lengths: Any = None,
) -> Array:
    """Run the prompt, then feed each output back as the next input. Return only the new steps.

    The first new step is the output at the prompt's last step. Dropout and noise are off.

    Args:
        model: a causal network. It either takes tokens and gives their logits, or gives as many
            features as it takes. With further inputs, use `Feedback` and `model.apply`.
        params: its weights.
        prompt: (batch, time) tokens, or (batch, time, features). Each row needs a step or more.
        steps: how many to add.
        key: with it, tokens are sampled. Without it, each is the likeliest. It is not used for
            features.
        temperature: divides the logits before sampling. Zero gives the likeliest token.
        state: the state to start the prompt from.
        lengths: (batch,), for prompts of unequal length.

    Returns:
        (batch, steps) tokens, or (batch, steps, features).

    Examples:
        >>> halving = jb.Network(jb.Dense(1, bias=False)), ({"W": jnp.full((1, 1), 0.5)},)
        >>> print(jb.generate(*halving, [[[8.0]]], steps=3).ravel())
        [4. 2. 1.]
    """
    _require_closed_loop(model)
    batch, state = checked_inputs(model, params, Batch(prompt, None, lengths), state)
    kind, (_, given, size) = shapes.kind_of(model), batch.inputs.shape
    outputs = shapes.shapes_of(model, size).sizes[-1]
    if takes_tokens(kind) and (size != 1 or outputs > kind):
        raise ValueError(
            f"generate needs one token per step, and a logit for no more than the {kind} tokens, "
            f"but the network takes {size} per step and gives {outputs} logits."
        )
    if not takes_tokens(kind) and outputs != size:
        raise ValueError(
            f"The network takes {size} features and gives {outputs}, so its outputs cannot be fed "
            "back. With further inputs, use jb.Feedback, and give NaN for the steps to forecast."
        )
    steps = checked_count("steps", steps, least=0)
    if not given or (lengths is not None and is_concrete(lengths) and not np.all(batch.lengths)):
        raise ValueError("Each row of the prompt needs at least one step to go on from.")
    if is_concrete(temperature) and not temperature >= 0:
        raise ValueError(f"temperature must be zero or more, but got {temperature}.")
    meaning = *meaning_of_model(model, params, batch.inputs), steps
    new = _generate((model, steps), meaning, params, batch, state, key, temperature)
    if takes_tokens(kind) and is_concrete(new) and (np.asarray(new) < 0).any():
        raise FloatingPointError("The logits ran into NaN or infinity, so they choose no token.")
    return new


def _require_closed_loop(model: Network) -> None:
    if not isinstance(model, Network):
        raise ValueError(f"model must be a Network(...), but got {model!r}.")
    if model.ends_time or not model.is_causal:
        raise ValueError(
            "generate needs each step's output before the next step, so the network cannot look "
            "at the future, as Bidirectional does, or end the time axis, as Last does."
        )
    if isinstance(shapes.kind_of(model), dict):
        raise ValueError(
            "generate cannot tell which of several inputs the outputs stand for. "
            "Use jb.Feedback, and give NaN for the steps to forecast."
        )


@Compiled
def _generate(
    settings: tuple[Network, int],
    params: Params,
    batch: Batch,
    state: State,
    key: Any,
    temperature: Any,
) -> Array:
    (model, steps), wide = settings, widened(params)
    rows, given, _ = batch.inputs.shape
    dtype, is_tokens = float_dtype(wide), takes_tokens(shapes.kind_of(model))

    # The prompt runs up to its last step, which is then the first input of the loop.
    lengths = jnp.full(rows, given) if batch.lengths is None else batch.lengths.clip(1, given)
    last = jnp.take_along_axis(batch.inputs, lengths[:, None, None] - 1, 1)[:, 0]
    earlier = Batch(batch.inputs[:, :-1], None, None if batch.lengths is None else lengths - 1)
    prompt = as_system(model, wide, earlier, state, None, Method(), read=lambda *_: None)
    start = Method().run(prompt).state, last.astype("int32" if is_tokens else dtype)

    def one_row(state: State, inputs: Array, draw: Any) -> tuple[State, Array]:
        outputs, state = Step(dtype).call(model, wide, state, inputs)
        outputs, state = as_real(outputs, dtype), cast_floats(state, dtype)
        return state, _token(outputs, draw, temperature)[None] if is_tokens else outputs

    def step(carry: tuple[State, Array], draws: Any) -> tuple[Any, Array]:
        state, inputs = jax.vmap(one_row)(*carry, draws)
        return (state, inputs), inputs

    draws = None if key is None or not is_tokens else jax.random.uniform(key, (steps, rows), dtype)
    new = scan(step, start, draws, steps)[1].swapaxes(0, 1)
    return new[..., 0] if is_tokens else new.astype(float_dtype(params))


def _token(logits: Array, draw: Array | None, temperature: Any) -> Array:
    """The inverse of the cumulative distribution takes one draw for any vocabulary.

    Logits that are not numbers give -1, which is no token.
    """
    if draw is None:
        token = jnp.argmax(logits)
        return jnp.where(jnp.isfinite(logits[token]), token, -1).astype("int32")
    scale = jnp.maximum(jnp.asarray(temperature, logits.dtype), 1e-30)
    sums = jnp.cumsum(jnp.exp((logits - logits.max()) / scale))
    token = jnp.argmax(sums > draw * sums[-1])
    return jnp.where(jnp.isfinite(sums[-1]), token, -1).astype("int32")
