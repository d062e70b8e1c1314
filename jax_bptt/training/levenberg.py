"""Levenberg-Marquardt: Gauss-Newton steps, damped until they lower the loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_factor, cho_solve

from jax_bptt.engine.fingerprint import digest_of_arrays
from jax_bptt.engine.flat import from_vector, to_vector
from jax_bptt.engine.precision import devices_for_float64, full_precision
from jax_bptt.layers.contexts import Params, State, shape_of
from jax_bptt.methods.bptt import BPTT
from jax_bptt.methods.curvature import normal_equations
from jax_bptt.network.batch import Batch
from jax_bptt.network.forward import row_keys
from jax_bptt.network.model import Network
from jax_bptt.network.objective import Objective
from jax_bptt.training.optimizers import all_finite
from jax_bptt.training.trainer import Info, Trainer, TrainState

MAX_WEIGHTS = 4000
_TRIALS, _PATIENCE = 16, 3
_REASONS = (
    None,
    "converged: the loss has stopped falling",
    "converged: no step lowers the loss at this precision",
)


class Damping(NamedTuple):
    """The optimizer's state.

    Attributes:
        strength: the multiple of `metric` that is added to the curvature's diagonal.
        metric: one over the square of each weight's natural size.
        decay: each weight's decay.
        slow_steps: the steps in a row that hardly lowered the loss.
        reason: why it has stopped, as an index; 0 if it has not.
    """

    strength: Array
    metric: Array
    decay: Array
    slow_steps: Array
    reason: Array


class LevenbergMarquardt(Trainer):
    """See `levenberg_marquardt`."""

    steps_per_validation = 1

    def __init__(self, model: Network, weight_decay: Any, tolerance: float) -> None:
        super().__init__(Objective(model, method=BPTT(), mesh=devices_for_float64()))
        self._weight_decay, self._tolerance = weight_decay, tolerance

    def reason(self, train_state: TrainState) -> str | None:
        return _REASONS[int(train_state.opt_state.reason)]

    def has_stopped(self, train_state: TrainState) -> Array:
        return train_state.opt_state.reason > 0

    def digests(self, params: Params) -> tuple[str, str]:
        digest = digest_of_arrays(
            str([self._tolerance, self._init_optimizer(params).decay.tolist()])
        )
        return digest, digest

    def _init_optimizer(self, params: Params) -> Damping:
        w = to_vector(params)
        if len(w) > MAX_WEIGHTS:
            raise ValueError(
                f"Levenberg-Marquardt solves a system as large as the number of weights, and "
                f"{len(w):,} is past its limit of {MAX_WEIGHTS:,}. "
                "Use jb.trainer with optax.adam or optax.lbfgs."
            )
        decay = jax.tree.broadcast(self._weight_decay, params)
        decay = to_vector(jax.tree.map(_for_each_part, decay, params))
        zero = jnp.zeros((), jnp.int32)
        return Damping(jnp.asarray(1e-2, w.dtype), jnp.ones_like(w), decay, zero, zero)

    @full_precision()
    def _update(
        self, train_state: TrainState, batch: Batch, state: State
    ) -> tuple[TrainState, Info]:
        params, (strength, metric, decay, slow_steps, _), key, step, _ = train_state
        draws = jax.random.fold_in(key, step)
        w = to_vector(params)

        def evaluate(w: Array) -> tuple[Array, Any]:
            found = self.objective.evaluate(from_vector(w, params), batch, state, draws)
            return found.totals.mean() + jnp.sum(decay * w**2) / 2, found

        loss, found = evaluate(w)
        keys = row_keys(draws, shape_of(batch.inputs)[0])
        JtJ, Jtr = normal_equations(self.objective.model, params, batch, state, keys)
        with jax.enable_x64(True):
            count = jnp.maximum(found.totals.count, 1).astype(jnp.float64)
            curvature, gradient = JtJ / count, Jtr / count + (decay * w).astype(jnp.float64)
            grad_norm = jnp.linalg.norm(gradient).astype(w.dtype)
            finite = all_finite((loss, grad_norm, curvature))

        def trial(carry: Any) -> Any:
            strength, _, _, tries = carry
            with jax.enable_x64(True):
                damped = curvature + jnp.diag((decay + strength * metric).astype(jnp.float64))
                new = w - cho_solve(cho_factor(damped), gradient).astype(w.dtype)
            new_loss = evaluate(new)[0]
            return jnp.where(new_loss < loss, strength / 3, strength * 4), new, new_loss, tries + 1

        new_strength, new, new_loss, _ = lax.while_loop(
            lambda c: finite & ~(c[2] < loss) & (c[3] < _TRIALS), trial, (strength, w, loss, 0)
        )
        better = new_loss < loss
        slow = loss - new_loss <= self._tolerance * loss
        slow_steps = jnp.where(slow & finite, slow_steps + 1, 0)
        reason = jnp.where(finite & ~better, 2, jnp.where(slow_steps >= _PATIENCE, 1, 0))
        reason = jnp.where(found.totals.count > 0, reason, 0).astype(jnp.int32)
        strength = jnp.where(better, jnp.maximum(new_strength, 1e-20), strength)
        params = from_vector(jnp.where(better, new, w), params)
        after = TrainState(
            params, Damping(strength, metric, decay, slow_steps, reason), key, step + 1
        )
        return after, Info(loss, grad_norm, finite, found.state)


def _for_each_part(decay: Any, w: Array) -> Array:
    return jnp.full_like(w, decay * (1 + 1j) if jnp.iscomplexobj(w) else decay)


def levenberg_marquardt(
    model: Network, weight_decay: Any = 0.0, tolerance: float = 1e-6
) -> LevenbergMarquardt:
    """A trainer that uses the Gauss-Newton curvature, for small networks under squared error.

    Each step solves (J^T J / n + decay + damping) dw = -gradient in float64, whatever JAX's
    setting is, and raises the damping until the loss falls. Give it all the data at every
    step. Its memory does not grow with the data, except that with `Bidirectional` it holds
    J for one row. It refuses more than 4,000 weights. Beside a TPU, which has no float64, it
    runs on the host's CPU.

    `trainer.reason(train_state)` says why it has converged, or is `None`. Given all the
    data at each step, `fit` stops then, and gives that as `run.stopped`.

    Args:
        model: the network.
        weight_decay: adds weight_decay * w^2 / 2 to the loss, for each weight. It is a
            number, or a pytree of them that is a prefix of the weights.
        tolerance: it has converged when three steps in a row lower the loss by no more
            than this share.

    Examples:
        >>> inputs = jax.random.normal(jax.random.key(0), (1, 200, 1))
        >>> data = jb.Batch(inputs, jnp.tanh(inputs) / 2)
        >>> model = jb.Network(jb.Elman(1), jb.Dense(1))
        >>> run = jb.fit(model, data, jb.levenberg_marquardt(model), steps=100)
        >>> bool(run.history.loss[-1] < 1e-10), run.stopped[:9]
        (True, 'converged')
    """
    if not all(np.all(np.asarray(x) >= 0) for x in jax.tree.leaves((weight_decay, tolerance))):
        raise ValueError(
            f"weight_decay and tolerance must not be negative: {weight_decay}, {tolerance}."
        )
    return LevenbergMarquardt(model, weight_decay, tolerance)
