"""The whole trajectory at once, by Newton's method on g(k) = F(x(k-1)) - x(k) = 0.

Each Newton step solves with the bidiagonal dg/dx by an associative scan, in depth
log K. The transpose of that solve gives the adjoint.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_bptt.engine.flat import small_product

MOST_ITERATIONS = 32
_SWEEPS = 8

Advance = Callable[[Array], Array]
"""From x(0..K-1) to F of each, both (K, n). Or both are (K, units, n), where the
units do not interact: the Jacobian is then one n by n block for each."""


def previous(x0: Array, x: Array) -> Array:
    return jnp.concatenate([x0[None], x[:-1]])


def newton(advance: Advance, x0: Array, steps: int) -> tuple[Array, Array, Array]:
    """x(1..K), whether it can be trusted, and the iterations taken.

    A small residual is not enough, because in a chaotic network it grows along the
    way. The Newton step includes that growth, so it is the step that must be small.
    """
    tolerance = 100 * jnp.finfo(x0.dtype).eps

    def g(x: Array) -> Array:
        return advance(previous(x0, x)) - x

    def iterate(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, _, count = carry
        residual, dg_dx = jax.linearize(g, x)
        change = _solve(dg_dx, -residual)
        done = (abs(change) <= tolerance * abs(x).max(0, keepdims=True)).all()
        # Where the linearisation has blown up, a plain step does better.
        sound = abs(change) <= 1e3 * (abs(x).max() + abs(residual).max())
        return x + jnp.where(sound, change, residual), done & jnp.isfinite(x).all(), count + 1

    # A few plain sweeps start it near the trajectory of a network that forgets.
    guess = lax.fori_loop(0, _SWEEPS, lambda _, x: x + g(x), jnp.broadcast_to(x0, (steps, len(x0))))
    start = guess, jnp.asarray(False), jnp.zeros((), jnp.int32)
    return lax.while_loop(lambda c: ~c[1] & (c[2] < MOST_ITERATIONS), iterate, start)


def linear(advance: Advance, x0: Array, steps: int) -> Array:
    """x(1..K), where F is linear in x. One Newton step from zero is then exact."""
    zero = jnp.zeros((steps, *x0.shape), x0.dtype)
    residual, dg_dx = jax.linearize(lambda x: advance(previous(x0, x)) - x, zero)
    return lax.stop_gradient(_solve(dg_dx, -residual))


def differentiable(advance: Advance, x0: Array, x: Array) -> Array:
    """The solution `x`, with the derivatives that g = 0 implies."""
    return lax.custom_root(lambda x: advance(previous(x0, x)) - x, x, lambda _, x: x, _solve)


def _solve(dg_dx: Callable[[Array], Array], b: Array) -> Array:
    """v with dg/dx v = b, that is v(k) = J(k) v(k-1) - b(k)."""
    identity = jnp.eye(b.shape[-1], dtype=b.dtype)

    def column(unit: Array) -> Array:
        everywhere = jnp.broadcast_to(unit, b.shape)
        return dg_dx(everywhere) + everywhere

    def compose(early: Any, late: Any) -> tuple[Array, Array]:
        return small_product(late[0], early[0]), small_product(late[0], early[1]) + late[1]

    J = jax.vmap(column, out_axes=-1)(identity)
    return lax.associative_scan(compose, (J, -b[..., None]))[1][..., 0]
