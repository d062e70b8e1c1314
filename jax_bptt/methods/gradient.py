"""The loss of a network on a batch, its gradient, and its adjoint."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_bptt.engine.method import Method
from jax_bptt.engine.precision import cast_floats, working_dtype
from jax_bptt.layers.contexts import Params, State, shape_of
from jax_bptt.losses import squared_error
from jax_bptt.methods.bptt import BPTT
from jax_bptt.network import shapes
from jax_bptt.network.batch import Batch
from jax_bptt.network.compiling import Compiled
from jax_bptt.network.model import Network
from jax_bptt.network.objective import Objective, Penalty
from jax_bptt.network.scoring import Loss
from jax_bptt.network.sharding import Devices, reachable


def value_and_grad(
    model: Network,
    params: Params,
    batch: Batch,
    loss: Loss = squared_error,
    method: Method = BPTT(),
    *,
    state: State = None,
    key: Array | None = None,
    penalty: Penalty | None = None,
    mesh: Devices = None,
) -> tuple[Array, Params]:
    """The loss, summed over outputs and averaged over the steps that count, and its gradient.

    Args:
        model: the network.
        params: its weights.
        batch: the sequences and their targets.
        loss: a function of one step's output and target; see `losses`.
        method: how to get the gradient.
        state: the state to start from.
        key: turns on dropout and noise.
        penalty: `penalty(params, states)`, for one step of one sequence, with one entry
            of `states` per recurrent layer. Its mean over the steps is added to the loss.
        mesh: a `jax.sharding.Mesh` or a list of devices, to split the batch over.

    Examples:
        >>> model = jb.Network(jb.Elman(1, activation=lambda z: z, bias=False))
        >>> params = ({"W": jnp.zeros((1, 1)), "U": jnp.ones((1, 1))},)
        >>> batch = jb.Batch(inputs=[[[1.0], [2.0]]], targets=[[[1.0], [0.0]]])
        >>> value, grads = jb.value_and_grad(model, params, batch)
        >>> print(value, grads[0]["W"])
        1.0 [[1.]]
    """
    objective = Objective(model, loss, method, penalty, mesh)
    params = reachable(objective.mesh, params)
    return _call(_value_and_grad, objective, params, batch, state, key)


def _call(
    code: Compiled, objective: Objective, params: Params, batch: Batch, state: State, key: Any
) -> Any:
    batch, state = objective.checked(params, batch, state)
    return code(objective, objective.meaning(params, batch), params, batch, state, key)


@Compiled
def _value_and_grad(objective: Objective, *arguments: Any) -> tuple[Array, Params]:
    evaluation = objective.differentiate(*arguments)
    return evaluation.totals.mean(), evaluation.grads


def evaluate(
    model: Network,
    params: Params,
    batch: Batch,
    loss: Loss = squared_error,
    *,
    state: State = None,
    key: Array | None = None,
) -> Array:
    """The value of `value_and_grad` alone, from a forward pass that keeps no outputs."""
    return _call(_evaluate, Objective(model, loss), params, batch, state, key)


@Compiled
def _evaluate(objective: Objective, *arguments: Any) -> Array:
    return objective.evaluate(*arguments).totals.mean()


def adjoint(
    model: Network,
    params: Params,
    batch: Batch,
    loss: Loss = squared_error,
    method: Method = BPTT(),
    *,
    state: State = None,
    key: Array | None = None,
) -> tuple[State, ...]:
    """delta(k): minus the total derivative of the loss by the state after step k.

    There is one entry per recurrent layer, shaped like its state, with leaves
    (batch, time, ...), in float32 or better. The arguments are those of `value_and_grad`.

    Examples:
        >>> model = jb.Network(jb.Elman(1, activation=lambda z: z, bias=False), jb.Last())
        >>> params = ({"W": jnp.full((1, 1), 0.5), "U": jnp.zeros((1, 0))}, {})
        >>> batch = jb.Batch(jnp.zeros((1, 3, 0)), jnp.zeros((1, 1)))
        >>> print(jb.adjoint(model, params, batch, lambda y, _: y)[0].ravel())
        [-0.25 -0.5  -1.  ]
    """
    return _call(_adjoint, Objective(model, loss, method), params, batch, state, key)


@Compiled
def _adjoint(objective: Objective, params: Params, batch: Batch, state: State, key: Any) -> Any:
    def minus_loss(perturbation: State) -> Array:
        return -objective.evaluate(params, batch, state, key, perturbation).totals.mean()

    def zeros(x: Array) -> Array:
        dtype = x.dtype if jnp.iscomplexobj(x) else working_dtype(params)
        return jnp.zeros((*shape_of(batch.inputs), *x.shape), dtype)

    like = objective.model.init_state(params, shapes.size_of(batch.inputs))
    return jax.grad(minus_loss)(jax.tree.map(zeros, cast_floats(like, working_dtype(params))))
