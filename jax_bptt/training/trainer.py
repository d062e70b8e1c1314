"""One training step: the adjoint's gradient, then an optax update."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jax_bptt.engine.method import Method
from jax_bptt.engine.precision import float_dtype, widened
from jax_bptt.layers.contexts import Params, State
from jax_bptt.losses import squared_error
from jax_bptt.methods.bptt import BPTT
from jax_bptt.network.batch import Batch
from jax_bptt.network.compiling import Compiled
from jax_bptt.network.model import Network
from jax_bptt.network.objective import Objective, Penalty
from jax_bptt.network.scoring import Loss
from jax_bptt.network.sharding import Devices, replicate
from jax_bptt.training.function import FunctionObjective
from jax_bptt.training.optimizers import (
    Optimizer,
    no_remainder,
    weights_for_use,
    with_exact_weights,
)


class TrainState(NamedTuple):
    """All that changes in training. The draws of a step come from `key` and `step`.

    With 16-bit weights, `remainder` holds the part of them that is too fine for that dtype.
    """

    params: Params
    opt_state: Any
    key: Array
    step: Array
    remainder: Params = None

    @property
    def learned(self) -> Params:
        """The weights to use. They are `params`, except under a schedule-free optimizer."""
        return weights_for_use(self.params, self.opt_state)


class Info(NamedTuple):
    """What a step saw, before its update.

    Attributes:
        loss: the loss, with the penalty if there is one.
        grad_norm: the gradient's Euclidean norm.
        finite: false if the loss or the update was not finite. It was then left out.
        state: the network's last state, if the step was given a first one.
    """

    loss: Array
    grad_norm: Array
    finite: Array
    state: State = None


class Trainer(abc.ABC):
    """An init/step pair."""

    steps_per_validation: int | None = None

    def __init__(self, objective: Objective | FunctionObjective) -> None:
        self.objective: Any = objective
        self._compiled = Compiled(lambda _, *arrays: self._step(*arrays))

    def init(self, params: Params, key: Array | None = None) -> TrainState:
        """The state before the first step. `key` seeds dropout and noise, as in `fit`."""
        params, key = jax.tree.map(jnp.asarray, params), key_or_default(key)
        opt_state, step = self._init_optimizer(widened(params)), jnp.zeros((), jnp.int32)
        state = TrainState(params, opt_state, key, step, no_remainder(params))
        return replicate(self.objective.mesh, strongly_typed(state))

    def step(
        self, train_state: TrainState, batch: Batch, state: State = None
    ) -> tuple[TrainState, Info]:
        """Check the batch and take one jitted step, with the network starting from `state`."""
        batch, state = self.objective.checked(train_state.params, batch, state)
        meaning = self.objective.meaning(train_state.params, batch)
        return self._compiled(None, meaning, train_state, batch, state)

    def start(self, params: Params, key: Array, rows: int, example: Any) -> TrainState:
        """`init`, for `fit`, whose batches have so many rows, and are otherwise like this one."""
        return self.init(params, key)

    def update(
        self, train_state: TrainState, batch: Batch, state: State
    ) -> tuple[TrainState, Info]:
        """`step` as a pure function, for a batch that has been checked."""
        new, info = with_exact_weights(lambda exact: self._update(exact, batch, state), train_state)
        last = info.state and self.objective.model.rounded(info.state, float_dtype(new.params))
        return new, info._replace(state=last)

    def needs_gradient(self, params: Params) -> bool:
        """Whether it is only for want of a gradient that it would learn nothing."""
        return True

    def has_stopped(self, train_state: TrainState) -> Array:
        """Whether further steps are of no use."""
        return jnp.asarray(False)

    def reason(self, train_state: TrainState) -> str | None:
        """Why it has stopped, if it has."""
        return None

    def _step(self, train_state: Any, batch: Batch, state: State) -> Any:
        """What `step` compiles."""
        return self.update(train_state, batch, state)

    @abc.abstractmethod
    def _update(
        self, train_state: TrainState, batch: Batch, state: State
    ) -> tuple[TrainState, Info]:
        """`update`, for weights in float32 or better."""

    @abc.abstractmethod
    def digests(self, params: Params) -> tuple[str, str]:
        """They differ if the optimizer does. The first holds on one kind of device only."""

    @abc.abstractmethod
    def _init_optimizer(self, params: Params) -> Any: ...


class GradientTrainer(Trainer):
    """A trainer that hands gradients to an optax optimizer."""

    def __init__(self, objective: Objective | FunctionObjective, optimizer: Optimizer) -> None:
        super().__init__(objective)
        self._optimizer = optimizer

    def digests(self, params: Params) -> tuple[str, str]:
        return self._optimizer.digests(params)

    def needs_gradient(self, params: Params) -> bool:
        return self._optimizer.needs_gradient(widened(params))

    def _init_optimizer(self, params: Params) -> Any:
        return self._optimizer.init(params)

    def _update(
        self, train_state: TrainState, batch: Batch, state: State
    ) -> tuple[TrainState, Info]:
        params, opt_state, key, step, _ = train_state
        draws = jax.random.fold_in(key, step)
        totals, last, grads = self.objective.differentiate(params, batch, state, draws)
        loss, anything_counts = totals.mean(), totals.count + totals.live > 0

        def value_fn(params: Params) -> Array:
            return self.objective.evaluate(params, batch, state, draws).totals.mean()

        params, opt_state, grad_norm, finite = self._optimizer.step(
            params, opt_state, grads, loss, anything_counts, value_fn=value_fn
        )
        return TrainState(params, opt_state, key, step + 1), Info(loss, grad_norm, finite, last)


def key_or_default(key: Array | None) -> Array:
    if isinstance(key, int):
        raise ValueError(f"key must be a JAX key, such as jax.random.key({key}), not a number.")
    return jax.random.key(0) if key is None else key


def strongly_typed(tree: Any) -> Any:
    """Weak types would change in the first step, and so compile it twice."""
    return jax.tree.map(lambda x: jnp.asarray(x, jax.typeof(x).dtype), tree)


def trainer(
    model: Network,
    optimizer: optax.GradientTransformation,
    loss: Loss = squared_error,
    method: Method = BPTT(),
    *,
    penalty: Penalty | None = None,
    mesh: Devices = None,
) -> Trainer:
    """A trainer for an optax optimizer. The other arguments are those of `value_and_grad`.

    The optimizer is given the batch's loss as `value`, and `grad` and `value_fn`, so line
    searches work. An update that is not finite never reaches the weights; `info.finite`
    tells. Nor does a batch in which nothing counts move them.

    Examples:
        >>> model = jb.Network(jb.GRU(8), jb.Dense(1))
        >>> batch = jb.Batch(jnp.ones((4, 10, 2)), jnp.ones((4, 10, 1)))
        >>> trainer = jb.trainer(model, optax.adam(1e-2))
        >>> train_state = trainer.init(model.init(jax.random.key(0), 2), jax.random.key(1))
        >>> for _ in range(100):
        ...     train_state, info = trainer.step(train_state, batch)
        >>> bool(info.loss < 0.01)
        True
    """
    objective = Objective(model, loss, method, penalty, mesh)
    return GradientTrainer(objective, Optimizer(optimizer))
