"""Learning from an endless stream, with an update at every sample."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jax_bptt.engine import sensitivities
from jax_bptt.engine.flat import as_gradient, from_vector, to_vector
from jax_bptt.engine.precision import widened
from jax_bptt.layers.contexts import Params, State, shape_of
from jax_bptt.layers.protocol import Size
from jax_bptt.losses import squared_error
from jax_bptt.methods import rtrl
from jax_bptt.network import scoring, shapes
from jax_bptt.network.batch import Batch
from jax_bptt.network.forward import as_system, row_keys
from jax_bptt.network.model import Network
from jax_bptt.network.objective import Objective
from jax_bptt.training.optimizers import (
    Optimizer,
    all_finite,
    select,
    weights_for_use,
    with_exact_weights,
)
from jax_bptt.training.trainer import GradientTrainer, Info, strongly_typed


class OnlineState(NamedTuple):
    """All that an online trainer carries. `sensitivities` is dx/dw, (batch, state, weights).

    The other fields are as in any trainer's state. `step` counts the steps of `fit`.
    """

    params: Params
    opt_state: Any
    key: Array
    state: State
    sensitivities: Array
    remainder: Params = None
    step: Any = 0

    @property
    def learned(self) -> Params:
        """The weights to use. They are `params`, except under a schedule-free optimizer."""
        return weights_for_use(self.params, self.opt_state)


class OnlineInfo(NamedTuple):
    """For each sample: the outputs and the loss before its update, and whether it was finite."""

    outputs: Array
    loss: Array
    finite: Array


class OnlineTrainer(GradientTrainer):
    """A trainer whose `step` gives an `OnlineState` and an `OnlineInfo`. See `online_trainer`."""

    def init(
        self, params: Params, key: Array | None = None, batch_size: int = 1, input_size: Size = None
    ) -> Any:
        """The state at the start of `batch_size` streams, which share the weights.

        `input_size` is as in `Network.initial_state`.
        """
        train = super().init(params, key)
        state, S = self._first(widened(train.params), batch_size, input_size)
        return strongly_typed(OnlineState(**train._asdict(), state=state, sensitivities=S))

    def start(self, params: Params, key: Array, rows: int, example: Batch) -> Any:
        return self.init(params, key, rows, shapes.size_of(example.inputs))

    def step(self, online_state: Any, batch: Batch, state: State = None) -> tuple[Any, Any]:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Learn from the streams' next samples, one or many, in order.

        The streams go on from where they were, or else start afresh from `state`.
        """
        return super().step(online_state, batch, online_state.state if state is None else state)

    def _step(self, train_state: Any, batch: Batch, state: State) -> Any:
        return with_exact_weights(lambda exact: self._learn(exact, batch, state)[:2], train_state)

    def _update(self, train_state: Any, batch: Batch, state: State) -> Any:
        """One step of `fit`. Without a state, the rows are sequences of their own."""
        new, each, (norms, counts) = self._learn(train_state, batch, state)
        loss, grad_norm = (jnp.sum(x * counts) / counts.sum().clip(1) for x in (each.loss, norms))
        info = Info(loss, grad_norm, each.finite.all(), None if state is None else new.state)
        if len(new.sensitivities) != len(train_state.sensitivities):
            new = new._replace(state=train_state.state, sensitivities=train_state.sensitivities)
        return new._replace(step=new.step + 1), info

    def _first(self, params: Params, rows: int, size: Size) -> tuple[State, Array]:
        """x(0) and dx(0)/dw."""
        model = self.objective.model
        state = model.initial_state(params, rows, size)
        rtrl.require_memory(params, len(to_vector(state)))

        def first(w: Array) -> Array:
            return to_vector(model.initial_state(from_vector(w, params), 1, size))

        S = jax.jacrev(first)(to_vector(params))
        return state, jnp.broadcast_to(S, (rows, *S.shape))

    def _learn(
        self, old: OnlineState, batch: Batch, state: State
    ) -> tuple[OnlineState, OnlineInfo, Any]:
        """The third result has each sample's gradient norm, and how many of its rows count."""
        rows, steps = shape_of(batch.inputs)
        own, S = self._first(old.params, rows, shapes.size_of(batch.inputs))
        if state is not None:
            own, S = optax.tree.cast_like(state, own), jnp.zeros_like(S)
        if state is not None and rows == len(old.sensitivities):
            # The sensitivities hold for the rows that go on from the state that they belong to.
            both = state, optax.tree.cast_like(old.state, state)
            given, carried = jax.vmap(lambda pair: [*map(to_vector, pair)], axis_size=rows)(both)
            goes_on = (given == carried).all(1)
            own, S = jax.vmap(select)(goes_on, (old.state, old.sensitivities), (own, S))
        lengths = jnp.full(rows, steps, "int32") if batch.lengths is None else batch.lengths

        def sample(old: OnlineState, k: Array) -> tuple[OnlineState, Any]:
            now = jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, k, 1, 1), batch._replace(lengths=None)
            )
            live = k < lengths
            new, info = self._one_sample(old, now._replace(lengths=live.astype(jnp.int32)))
            # A sample that is padding, or that is not finite, leaves its row as it was.
            valid = live & jax.vmap(all_finite)((new.state, new.sensitivities))
            both = (new.state, new.sensitivities), (old.state, old.sensitivities)
            state, S = jax.vmap(select)(valid, *both)
            return new._replace(state=state, sensitivities=S), info

        start = old._replace(state=own, sensitivities=S)
        end, (info, more) = lax.scan(sample, start, jnp.arange(steps, dtype=jnp.int32))
        return end, info._replace(outputs=jnp.swapaxes(info.outputs, 0, 1)), more

    def _one_sample(self, old: OnlineState, batch: Batch) -> tuple[OnlineState, Any]:
        def read(output: Array, *given: Any) -> Any:
            loss, count = scoring.score(objective.loss, output, *given)
            return loss, count.astype(loss.dtype), lax.stop_gradient(output).astype(loss.dtype)

        objective, (key, draws) = self.objective, jax.random.split(old.key)
        given = batch, old.state, row_keys(draws, len(batch.lengths)), objective.method
        system = as_system(objective.model, old.params, *given, read=read, holds_state=False)
        x = system.each_row(functools.partial(system.start, system.params))
        series = jax.tree.map(lambda a: jnp.swapaxes(a, 0, 1), system.series)
        x, S, (y,), (J,) = sensitivities.advance(
            sensitivities.with_vectors(system),
            system.rows,
            x,
            old.sensitivities,
            system.times,
            series,
        )
        count = y[:, 1].sum()
        loss, gradient = (total.sum(0) / jnp.maximum(count, 1) for total in (y[:, 0], J[:, 0]))
        params, opt_state, norm, finite = self._optimizer.step(
            old.params, old.opt_state, as_gradient(gradient, old.params), loss, count > 0
        )
        new = old._replace(
            params=params, opt_state=opt_state, key=key, state=system.state(x), sensitivities=S
        )
        return new, (OnlineInfo(y[:, 2:], loss, finite), (norm, count))


def online_trainer(
    model: Network, optimizer: optax.GradientTransformation, loss: scoring.Loss = squared_error
) -> OnlineTrainer:
    """Real-time recurrent learning that updates the weights after every sample.

    Nothing is stored, so the stream may be endless, and how it is cut into batches
    makes no difference. The sensitivities stem from slightly older weights, so the
    learning rate must be small. A sample with no target moves the state but not the
    weights. The limits are those of `RTRL`, for all rows together.

    `fit` takes it as it takes any trainer. A step is then one batch, with an update for each of its
    samples. With `stream=` the rows go on from batch to batch, and otherwise each starts afresh.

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
    if model.ends_time:
        raise ValueError(
            "An endless stream has no last step, so the network cannot end the time axis, "
            "as Last() does."
        )
    return OnlineTrainer(objective, Optimizer(optimizer))
