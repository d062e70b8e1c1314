"""Why a gradient is zero everywhere."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jax_bptt.layers.contexts import State
from jax_bptt.network.batch import Batch
from jax_bptt.training.loop import Loop, LoopState


def why_no_gradient(loop: Loop, state: LoopState) -> str:
    """The likely cause, from one batch."""
    objective, feed = loop.trainer.objective, loop.feed
    plain = dataclasses.replace(objective, loss=lambda y, _: jnp.sin(y + 1).sum(), penalty=None)

    def look(batch: Batch, first: State) -> Any:
        grads = plain.differentiate(state.train.params, batch, first, None).grads
        return optax.tree.norm(grads) > 0, jnp.stack(
            [x.any() for x in jax.tree.leaves(batch.inputs)]
        ).any()

    has_gradient, has_inputs = jax.jit(
        lambda arrays: feed.feed(look, arrays, jnp.int32(0), state.memory)
    )(feed.again(0))
    if has_gradient:
        return (
            "The outputs depend on the weights, but the loss has no slope. It may round them, "
            "compare them or take their argmax."
        )
    if not has_inputs and objective.model.has_state:
        return (
            "With no inputs and no bias, x(0) = 0 is a fixed point for any weights, and the state "
            "never leaves it. Give fit another x(0) as state=, or learn one with jb.LearnedState."
        )
    return (
        "No small change of the weights changes the outputs. Look for inputs or weights that are "
        "all zero, units that are all dead or saturated, and activations that have no slope."
    )
