"""Learning from an endless stream, with an update at every sample."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jax_bptt.cells.base import Params, State
from jax_bptt.engine.flat import as_gradient, from_vector, to_vector
from jax_bptt.engine.precision import widened
from jax_bptt.losses import squared_error
from jax_bptt.network import rtrl, scoring
from jax_bptt.network.batch import Batch
from jax_bptt.network.compiling import Compiled
from jax_bptt.network.layers import Last
from jax_bptt.network.model import Network
from jax_bptt.network.objective import Examples, Objective
from jax_bptt.network.stack import Readout, Sequences
from jax_bptt.network.system import System
from jax_bptt.network.unroll import row_keys, unroll
from jax_bptt.training.optimizers import (
    Optimizer,
    all_finite,
    no_remainder,
    select,
    with_exact_weights,
)
from jax_bptt.training.trainer import key_or_default, strongly_typed


class OnlineState(NamedTuple):
    """All that an online trainer carries. `sensitivities` is dx/dw, (batch, state, weights).

    `remainder` is as in a trainer's state.
    """

    params: Params
    opt_state: Any
    key: Array
    state: State
    sensitivities: Array
    remainder: Params = None


class OnlineInfo(NamedTuple):
    """For each sample: the outputs and the loss before its update, and whether it was finite."""

    outputs: Array
    loss: Array
    finite: Array


class OnlineTrainer:
    """An init/step pair. See `online_trainer`."""

    def __init__(self, objective: Objective, optimizer: Optimizer) -> None:
        self._objective, self._optimizer = objective, optimizer
        self._compiled = Compiled(lambda _, *arrays: self._learn(*arrays))

    def init(self, params: Params, key: Array | None = None, batch_size: int = 1) -> OnlineState:
        """The state at the start of `batch_size` streams, which share the weights."""
        given = jax.tree.map(jnp.asarray, params)
        model, params = self._objective.model, widened(given)
        state = model.initial_state(params, batch_size)
        rtrl.require_room(params, len(to_vector(state)))

        def first(w: Array) -> Array:
            return to_vector(model.initial_state(from_vector(w, params), 1))

        S = jax.jacrev(first)(to_vector(params))
        S = jnp.broadcast_to(S, (batch_size, *S.shape))
        opt_state = self._optimizer.init(params)
        key, remainder = key_or_default(key), no_remainder(given)
        return strongly_typed(OnlineState(given, opt_state, key, state, S, remainder))

    def step(self, online_state: OnlineState, batch: Batch) -> tuple[OnlineState, OnlineInfo]:
        """Learn from the streams' next samples, one or many, in order."""
        examples = self._objective.checked(online_state.params, batch, online_state.state)
        meaning = self._objective.meaning(online_state.params, examples)
        return self._compiled(None, meaning, online_state, examples)

    def _learn(self, start: OnlineState, examples: Examples) -> tuple[OnlineState, OnlineInfo]:
        return with_exact_weights(lambda exact: self._each_sample(exact, examples), start)

    def _each_sample(self, start: OnlineState, examples: Examples) -> Any:
        data, targets, weights = examples
        steps = jnp.arange(data.inputs.shape[1], dtype=jnp.int32)
        lengths = jnp.full(len(data.inputs), len(steps)) if data.lengths is None else data.lengths
        series = data.inputs, data.resets, targets, weights

        def sample(old: OnlineState, k: Array) -> tuple[OnlineState, OnlineInfo]:
            inputs, resets, *given = jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, k, 1, 1), series
            )
            live = k < lengths
            key, draws = jax.random.split(old.key)
            now = Sequences(
                inputs, live.astype(jnp.int32), resets, row_keys(draws, len(live)), old.state
            )
            new, info = self._update(old._replace(key=key), self._system(old.params, now, given))
            # A sample that is padding, or that is not finite, leaves its row as it was.
            sound = live & jax.vmap(all_finite)((new.state, new.sensitivities))
            rows = (new.state, new.sensitivities), (old.state, old.sensitivities)
            state, S = jax.vmap(select)(sound, *rows)
            return new._replace(state=state, sensitivities=S), info

        end, info = lax.scan(sample, start, steps)
        return end, info._replace(outputs=jnp.swapaxes(info.outputs, 0, 1))

    def _system(self, params: Params, data: Sequences, given: Any) -> System:
        objective = self._objective

        def result(params: Params, output: Any, states: Any, live: Any, given: Any) -> Any:
            loss, count = scoring.score(objective.loss, output, live, given)
            return loss, count.astype(loss.dtype), lax.stop_gradient(output).astype(loss.dtype)

        readout = Readout(result, lambda *_: None, given, holds_state=False)
        return unroll(objective.model.layers, params, data, objective.method, readout)

    def _update(self, old: OnlineState, system: System) -> tuple[OnlineState, OnlineInfo]:
        params = old.params
        x = system.each_row(functools.partial(system.start, params))
        series = jax.tree.map(lambda a: jnp.swapaxes(a, 0, 1), system.series)
        x, S, (y,), (J,) = rtrl.as_dynamics(system, params, to_vector).advance(
            to_vector(params), system.rows, x, old.sensitivities, system.times, series
        )
        count = y[:, 1].sum()
        loss, gradient = (total.sum(0) / jnp.maximum(count, 1) for total in (y[:, 0], J[:, 0]))
        params, opt_state, _, finite = self._optimizer.step(
            params, old.opt_state, as_gradient(gradient, params), loss, count > 0
        )
        state = OnlineState(params, opt_state, old.key, system.state(x), S, old.remainder)
        return state, OnlineInfo(y[:, 2:], loss, finite)


def online_trainer(
    model: Network, optimizer: optax.GradientTransformation, loss: scoring.Loss = squared_error
) -> OnlineTrainer:
    """Real-time recurrent learning that updates the weights after every sample.

    Nothing is stored, so the stream may be endless, and how it is cut into batches
    makes no difference. The sensitivities stem from slightly older weights, so the
    learning rate must be small. A sample with no target moves the state but not the
    weights. The limits are those of `RTRL`, for all rows together.

    Examples:
        >>> model = jb.Network(jb.GRU(3), jb.Dense(1))
        >>> learner = jb.online_trainer(model, optax.adam(1e-2))
        >>> state = learner.init(model.init(jax.random.key(0), 1))
        >>> ones = jnp.ones((1, 200, 1))
        >>> state, info = learner.step(state, jb.Batch(ones, ones))
        >>> bool(info.loss[-1] < 1e-4)
        True
    """
    objective = Objective(model, loss, rtrl.RTRL())
    if Last() in model.layers:
        raise ValueError("An endless stream has no last step, so the network cannot have Last().")
    return OnlineTrainer(objective, Optimizer(optimizer))
