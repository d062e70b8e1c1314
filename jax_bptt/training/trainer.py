"""One training step: the adjoint's gradient, then an optax update."""

import abc
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jax_bptt.cells.base import Params, State, cast_floats
from jax_bptt.losses import squared_error
from jax_bptt.network.batch import Batch
from jax_bptt.network.methods import BPTT, Method
from jax_bptt.network.model import Network
from jax_bptt.network.objective import Examples, Objective, Penalty
from jax_bptt.network.scoring import Loss
from jax_bptt.network.sharding import Devices, replicate


class TrainState(NamedTuple):
    """All that changes in training. The draws of a step come from `key` and `step`."""

    params: Params
    opt_state: Any
    key: Array | None
    step: Array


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

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.compiled_update = jax.jit(self.update)

    def init(self, params: Params, key: Array | None = None) -> TrainState:
        """The state before the first step. Without a key there is no dropout or noise."""
        params = jax.tree.map(jnp.asarray, params)
        state = TrainState(params, self._init_optimizer(params), key, jnp.zeros((), jnp.int32))
        return replicate(self.objective.mesh, strongly_typed(state))

    def step(
        self, train_state: TrainState, batch: Batch, state: State = None
    ) -> tuple[TrainState, Info]:
        """Check the batch and take one jitted step, with the network starting from `state`."""
        examples = self.objective.checked(train_state.params, batch, state)
        return self.compiled_update(train_state, examples)

    def has_stopped(self, train_state: TrainState) -> Array:
        """Whether further steps are of no use."""
        return jnp.asarray(False)

    def reason(self, train_state: TrainState) -> str | None:
        """Why it has stopped, if it has."""
        return None

    @abc.abstractmethod
    def update(self, train_state: TrainState, examples: Examples) -> tuple[TrainState, Info]:
        """`step` as a pure function, for a batch that has been checked."""

    @abc.abstractmethod
    def _init_optimizer(self, params: Params) -> Any: ...


class _GradientTrainer(Trainer):
    def __init__(self, objective: Objective, optimizer: optax.GradientTransformation) -> None:
        super().__init__(objective)
        self._optimizer = optax.with_extra_args_support(optimizer)

    def _init_optimizer(self, params: Params) -> Any:
        return self._optimizer.init(params)

    def update(self, train_state: TrainState, examples: Examples) -> tuple[TrainState, Info]:
        params, opt_state, key, step = train_state
        draws = None if key is None else jax.random.fold_in(key, step)
        totals, state, grads = self.objective.differentiate(params, examples, draws)
        loss = totals.mean()

        def value_fn(params: Params) -> Array:
            return self.objective.evaluate(params, examples, draws).totals.mean()

        updates, new_opt_state = self._optimizer.update(
            grads, opt_state, params, value=loss, grad=grads, value_fn=value_fn
        )
        new_params = optax.apply_updates(params, updates)
        grad_norm = optax.tree.norm(cast_floats(grads, loss.dtype))
        finite = all_finite((loss, grad_norm, new_params))
        params, opt_state = select(finite, (new_params, new_opt_state), (params, opt_state))
        return TrainState(params, opt_state, key, step + 1), Info(loss, grad_norm, finite, state)


def strongly_typed(tree: Any) -> Any:
    """Weak types would change in the first step, and so compile it twice."""
    return jax.tree.map(lambda x: jnp.asarray(x, jax.typeof(x).dtype), tree)


def checked_optimizer(optimizer: Any) -> optax.GradientTransformation:
    if isinstance(optimizer, optax.MultiSteps):
        return optimizer.gradient_transformation()
    if not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(f"optimizer must be one such as optax.adam(1e-3), not {optimizer!r}.")
    return optimizer


def all_finite(tree: Any) -> Array:
    return functools.reduce(jnp.logical_and, (jnp.isfinite(x).all() for x in jax.tree.leaves(tree)))


def select(condition: Array, yes: Any, no: Any) -> Any:
    """One pytree or the other, in the dtypes of `no`."""
    return jax.tree.map(lambda a, b: jnp.where(condition, jnp.asarray(a, b.dtype), b), yes, no)


def trainer(
    model: Network,
    optimizer: optax.GradientTransformation,
    loss: Loss = squared_error,
    method: Method = BPTT(),
    *,
    penalty: Penalty | None = None,
    mesh: Devices = None,
) -> Trainer:
    """A trainer for any optax optimizer. The other arguments are those of `value_and_grad`.

    An update that is not finite never reaches the weights; `info.finite` tells.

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
    return _GradientTrainer(objective, checked_optimizer(optimizer))
