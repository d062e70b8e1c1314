"""`RTRL`: the gradient from sensitivities that are carried forward."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jax_bptt.engine import sensitivities
from jax_bptt.engine.flat import as_gradient, to_vector
from jax_bptt.engine.method import Method
from jax_bptt.engine.system import System
from jax_bptt.layers.contexts import Params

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

    def require(self, is_causal: bool) -> None:
        if not is_causal:
            raise ValueError(
                "RTRL runs forward in time only, but this network needs the future, as one with "
                "Bidirectional does. Use BPTT."
            )

    def gradient(
        self,
        system_of: Callable[..., System],
        params: Params,
        whole_of: Callable[[Any], Any],
        share_of: Callable[[Any, Any], Array],
    ) -> tuple[Params, tuple[Any, Any]]:
        system = system_of(params, holds_state=False)
        start = system.each_row(lambda row: to_vector(system.start(params, row)))
        require_memory(params, start.shape[1])
        # A first pass counts the steps, so that each can be weighted as it comes.
        state, *results = self.run(system_of(params), total=True)
        whole = whole_of(results)
        shares = sensitivities.with_vectors(system, lambda result: share_of(result, whole)[None])
        total = sensitivities.total(shares, lambda _, J: J.sum((0, 1)))
        return as_gradient(total, params), (whole, state)


def require_memory(params: Params, state: int) -> None:
    """Refuse to carry the sensitivities of so many state values, if they would not fit."""
    weights = jax.eval_shape(to_vector, params).size
    if state * weights > MAX_SENSITIVITIES:
        raise ValueError(
            f"RTRL would carry the derivative of {state:,} state values by {weights:,} "
            f"weights, past its limit of {MAX_SENSITIVITIES:,} entries. "
            "Use BPTT, with checkpoint=True or truncate for long sequences."
        )
