"""`RTRL`: the gradient from sensitivities that are carried forward."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jax_bptt.cells.base import Layer, Params
from jax_bptt.engine.flat import as_gradient, from_vector, to_vector
from jax_bptt.engine.sensitivities import Dynamics
from jax_bptt.network.layers import Bidirectional
from jax_bptt.network.methods import Method
from jax_bptt.network.system import System

MAX_SENSITIVITIES = 2**26


@dataclasses.dataclass(frozen=True)
class RTRL(Method):
    """Real-time recurrent learning: BPTT's gradient in memory that does not grow with the length.

    It carries dx/dw, which is the size of the state times the number of weights, and
    refuses more than 2^26 such entries. A step costs that times the size of the state
    again, so it suits small networks. It cannot run `Bidirectional`.

    It serves `value_and_grad` and the trainers, which know the loss as they go.
    `jax.grad` of `apply` learns it only afterwards, and so uses the adjoint.

    Examples:
        >>> model = jb.Network(jb.GRU(3), jb.Dense(1))
        >>> params = model.init(jax.random.key(0), 1)
        >>> batch = jb.Batch(jnp.ones((2, 9, 1)), jnp.ones((2, 9, 1)))
        >>> forward = jb.value_and_grad(model, params, batch, method=jb.RTRL())[1]
        >>> backward = jb.value_and_grad(model, params, batch)[1]
        >>> bool(jnp.allclose(forward[0]["W"], backward[0]["W"], atol=1e-5))
        True
    """


def require_causal(layers: Sequence[Layer]) -> None:
    if any(isinstance(layer, Bidirectional) for layer in layers):
        raise ValueError(
            "RTRL runs forward in time only, but a Bidirectional layer needs the future. Use BPTT."
        )


def require_room(params: Params, state: int) -> None:
    """Refuse to carry the sensitivities of so many state values, if they would not fit."""
    weights = jax.eval_shape(to_vector, params).size
    if state * weights > MAX_SENSITIVITIES:
        raise ValueError(
            f"RTRL would carry the derivative of {state:,} state values by {weights:,} "
            f"weights, past its limit of {MAX_SENSITIVITIES:,} entries. "
            "Use BPTT, with checkpoint=True or truncate for long sequences."
        )


def as_dynamics(system: System, params: Params, vector: Callable[[Any], Array]) -> Dynamics:
    """The system with its weights as one vector, and `vector(result)` for each result."""

    def step(w: Array, row: Any, x: Any, k: Array, now: Any) -> tuple[Any, Array]:
        x, result = system.step(from_vector(w, params), row, x, k, now)
        return x, vector(result).astype(w.dtype)

    return Dynamics(
        lambda w, row: system.start(from_vector(w, params), row),
        step,
        lambda w, row, x: vector(system.finish(from_vector(w, params), row, x)).astype(w.dtype),
    )


def gradient(system: System, params: Params, share: Callable[[Any], Array]) -> Params:
    """The gradient of the sum of `share(result)` over all the system's results."""
    start = system.each_row(lambda row: to_vector(system.start(params, row)))
    require_room(params, start.shape[1])
    dynamics = as_dynamics(system, params, lambda result: share(result)[None])
    total = dynamics.total(
        lambda _, J: J.sum((0, 1)), to_vector(params), system.rows, system.series
    )
    return as_gradient(total, params)
