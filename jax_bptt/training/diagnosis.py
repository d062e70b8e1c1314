"""What has gone wrong in a run: a divergence, or a gradient that is zero everywhere."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_bptt.layers.contexts import Params, State
from jax_bptt.network.batch import Batch
from jax_bptt.network.objective import Objective
from jax_bptt.training.data.feeds import Feed
from jax_bptt.training.loop import Loop, LoopState
from jax_bptt.training.progress import Progress
from jax_bptt.training.run import Run
from jax_bptt.training.validation import Validator


def has_diverged(now: Progress, feed: Feed) -> bool:
    """One failure at the end may be one bad batch, if the batches differ and all was well."""
    if (failures := int(now.state.failures)) != 1:
        return failures > 1
    usual = max(abs(now.records.rows[0, 0]), abs(float(now.state.trend.least)))
    return now.step == 1 or feed.is_constant or float(now.state.trend.mean) > 1e3 * usual


def before_divergence(now: Progress, loop: Loop, validator: Validator | None) -> tuple[Params, int]:
    """The best of the weights that have been kept, with their step."""
    trend, best = now.state.trend, [] if now.best is None else [now.best[:2]]
    cost = validator.cost if validator else loop.loss_until(int(trend.recent[1]))
    kept = [*best, trend.best, trend.recent]
    params, step = kept[np.nan_to_num([cost(w) for w, _ in kept], nan=np.inf).argmin()]
    return params, int(step)


def why_diverged(now: Progress, feed: Feed) -> str:
    step = now.step - int(now.state.failures)
    advice = (
        "Try a smaller learning rate, optax.clip_by_global_norm, or scaling the inputs "
        "and targets to about 1."
    )
    try:
        feed.recheck(step)
    except ValueError as error:
        advice = str(error)
    return f"Training diverged at step {step}: the loss or the update was not finite. {advice}"


def idle_steps(feed: Feed) -> int:
    """So many steps without a gradient cannot be put down to their batches."""
    return max(feed.per_pass, 10)


def remarks(now: Progress, run: Run, feed: Feed) -> list[str]:
    """What the user should know of a run that has ended without an error."""
    found, (losses, norms, *_) = [], run.history
    if skipped := int(now.state.skipped):
        found.append(f"fit left out {skipped} updates that were not finite.")
    if now.best and run.step == 0 < now.step:
        found.append(
            "No validation beat the first, so run.params are the weights it started from. "
            "The trained ones are run.last_params."
        )
    since = int(np.flatnonzero(norms).max(initial=-1)) + 1
    if 0 < since <= len(norms) - idle_steps(feed) and losses[since:].all():
        found.append(
            f"The gradient has been zero everywhere since step {since}, though the loss is "
            "not. Too large an update may have killed or saturated all units."
        )
    return [*found, *feed.remarks(now.step)]


def why_no_gradient(loop: Loop, state: LoopState) -> str:
    """The likely cause, from one batch."""
    objective, feed = loop.trainer.objective, loop.feed
    if not isinstance(objective, Objective):
        return (
            "The objective must compute its loss from its params argument, and not from weights "
            "that it closes over. Nor may it round, compare or take an argmax on the way."
        )
    plain = dataclasses.replace(objective, loss=lambda y, _: jnp.sin(y + 1).sum(), penalty=None)

    def look(batch: Batch, first: State) -> Any:
        grads = plain.differentiate(state.train.params, batch, first, None).grads
        has_inputs = jnp.stack([x.any() for x in jax.tree.leaves(batch.inputs)]).any()
        return optax.tree.norm(grads) > 0, has_inputs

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
