"""Least squares in a few unknowns, such as one state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def least_squares(residuals: Callable[[Array], Array], x: Array, most: int) -> tuple[Array, Array]:
    """A local minimum of the sum of squared residuals, and that sum, by damped Gauss-Newton."""
    identity = jnp.eye(len(x), dtype=x.dtype)

    def cost(x: Array) -> Array:
        return jnp.nan_to_num(jnp.sum(residuals(x) ** 2), nan=jnp.inf, posinf=jnp.inf)

    def attempt(carry: Any) -> Any:
        x, least, damping, tries = carry
        J = jax.jacfwd(residuals)(x)
        new = x - jnp.linalg.solve(J.T @ J + damping * identity, residuals(x) @ J)
        new_cost = cost(new)
        better = new_cost < least
        damping = jnp.where(better, damping / 5, damping * 10 + 1e-12)
        return jnp.where(better, new, x), jnp.minimum(new_cost, least), damping, tries + 1

    start = x, cost(x), jnp.ones((), x.dtype), 0
    return lax.while_loop(lambda c: (c[3] < most) & (c[2] < 1e9), attempt, start)[:2]
