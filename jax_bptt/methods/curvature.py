"""The Gauss-Newton normal equations of a network under squared error."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_bptt.engine import sensitivities
from jax_bptt.engine.flat import from_vector, to_vector
from jax_bptt.engine.system import System
from jax_bptt.layers.contexts import Params, State
from jax_bptt.methods.bptt import BPTT
from jax_bptt.network import scoring
from jax_bptt.network.batch import Batch
from jax_bptt.network.forward import as_system
from jax_bptt.network.model import Network

_FORWARD_MODE = BPTT(kernel=False)  # Sensitivities come from a scan in any case.
MAX_ROW_ENTRIES = 2**27


def normal_equations(
    model: Network, params: Params, batch: Batch, state: State, keys: Any = None
) -> tuple[Array, Array]:
    """J^T J and J^T r in float64, where r are the weighted residuals and J = dr/dw.

    J is in the network's dtype and is not held whole: each block of it, from the
    forward sensitivities, is added in and dropped.
    """
    w = to_vector(params)
    if model.is_causal:
        system = sensitivities.with_vectors(_residuals(model, params, (batch, state, keys)))
        return sensitivities.total(system, _products)

    # Sensitivities cannot be carried both ways in time, so J is held for one row at a time.
    targets = math.prod(batch.targets.shape[1:])
    if targets * len(w) > MAX_ROW_ENTRIES:
        raise ValueError(
            f"With Bidirectional, one row's Jacobian is held whole, and {targets:,} targets by "
            f"{len(w):,} weights is past its limit of {MAX_ROW_ENTRIES:,} entries. "
            "Cut the rows with jb.windows, or use jb.trainer with optax.adam or optax.lbfgs."
        )

    def add_row(sums: Any, row: Any) -> tuple[Any, None]:
        def residuals(w: Array) -> Array:
            at = from_vector(w, params)
            system = _residuals(model, at, jax.tree.map(lambda x: x[None], row))
            return to_vector(_FORWARD_MODE.run(system)[1:])

        def column(i: Array) -> Array:
            return jax.jvp(residuals, (w,), (jnp.zeros_like(w).at[i].set(1),))[1]

        J = lax.map(column, jnp.arange(len(w)), batch_size=min(len(w), 64)).T
        return jax.tree.map(jnp.add, sums, _products(residuals(w), J)), None

    return lax.scan(add_row, _products(w[:0], jnp.zeros((0, len(w)))), (batch, state, keys))[0]


def _residuals(model: Network, params: Params, rows: tuple[Batch, State, Any]) -> System:
    def residual(output: Array, live: Any, target: Array, weight: Any) -> Array:
        target, weight, counts = scoring.clean(
            output.dtype, live, target.astype(output.dtype), weight
        )
        return jnp.where(counts, (output - target) * (1 if weight is None else jnp.sqrt(weight)), 0)

    return as_system(model, params, *rows, _FORWARD_MODE, read=residual, holds_state=False)


def _products(r: Array, J: Array) -> tuple[Array, Array]:
    with jax.enable_x64(True):
        J = J.reshape(r.size, J.shape[-1]).astype(jnp.float64)
        return J.T @ J, r.ravel().astype(jnp.float64) @ J
