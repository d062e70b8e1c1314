"""The Gauss-Newton normal equations of a network under squared error."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_bptt.cells.base import Params
from jax_bptt.engine.flat import from_vector, to_vector
from jax_bptt.network import rtrl, scoring
from jax_bptt.network.layers import Bidirectional
from jax_bptt.network.methods import BPTT
from jax_bptt.network.model import Network
from jax_bptt.network.objective import Examples
from jax_bptt.network.stack import Readout
from jax_bptt.network.system import System

_FORWARD_MODE = BPTT(kernel=False)  # Sensitivities come from a scan in any case.
MAX_ROW_ENTRIES = 2**27


def normal_equations(model: Network, params: Params, examples: Examples) -> tuple[Array, Array]:
    """J^T J and J^T r in float64, where r are the weighted residuals and J = dr/dw.

    J is in the network's dtype and is not held whole: each block of it, from the
    forward sensitivities, is added in and dropped.
    """
    w = to_vector(params)
    if not any(isinstance(layer, Bidirectional) for layer in model.layers):
        system = _residuals(model, params, examples)
        dynamics = rtrl.as_dynamics(system, params, to_vector)
        return dynamics.total(_products, w, system.rows, system.series)

    # Sensitivities cannot be carried both ways in time, so J is held for one row at a time.
    targets = math.prod(examples.targets.shape[1:])
    if targets * len(w) > MAX_ROW_ENTRIES:
        raise ValueError(
            f"With Bidirectional, one row's Jacobian is held whole, and {targets:,} targets by "
            f"{len(w):,} weights is past its limit of {MAX_ROW_ENTRIES:,} entries. "
            "Cut the rows with jb.windows, or use jb.trainer with optax.adam or optax.lbfgs."
        )

    def add_row(sums: Any, row: Examples) -> tuple[Any, None]:
        def residuals(w: Array) -> Array:
            at = from_vector(w, params)
            system = _residuals(model, at, jax.tree.map(lambda x: x[None], row))
            return to_vector(_FORWARD_MODE.run(system, at)[1:])

        def column(i: Array) -> Array:
            return jax.jvp(residuals, (w,), (jnp.zeros_like(w).at[i].set(1),))[1]

        J = lax.map(column, jnp.arange(len(w)), batch_size=min(len(w), 64)).T
        return jax.tree.map(jnp.add, sums, _products(residuals(w), J)), None

    return lax.scan(add_row, _products(w[:0], jnp.zeros((0, len(w)))), examples)[0]


def _residuals(model: Network, params: Params, examples: Examples) -> System:
    def residual(output: Any, live: Any, given: Any) -> Any:
        if output is None:
            return None
        target, weight, counts = scoring.clean(
            output.dtype, live, given[0].astype(output.dtype), given[1]
        )
        return jnp.where(counts, (output - target) * (1 if weight is None else jnp.sqrt(weight)), 0)

    readout = Readout(lambda _, y, __, *rest: residual(y, *rest), residual, holds_state=False)
    return examples.system(model, params, _FORWARD_MODE, readout)


def _products(r: Array, J: Array) -> tuple[Array, Array]:
    with jax.enable_x64(True):
        J = J.reshape(r.size, J.shape[-1]).astype(jnp.float64)
        return J.T @ J, r.ravel().astype(jnp.float64) @ J
