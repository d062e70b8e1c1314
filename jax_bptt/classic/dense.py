"""The derivation's matrices written out, for small networks.

x stacks x(1..K) and is NK long. w stacks the rows of W and is N^2 long.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_bptt.classic import terms
from jax_bptt.classic.terms import Elementwise, Nodes

MAX_DENSE_ENTRIES = 2**24
"""The most entries that a dense matrix may have: 4096 by 4096, 128 MiB in float64."""


def dE_dx(states: ArrayLike, targets: ArrayLike, observed: Nodes) -> Array:
    """dE/dx = [e(1) .. e(K)], with shape (NK,)."""
    return terms.errors(states, targets, observed).ravel()


def dg_dx(W: ArrayLike, x0: ArrayLike, states: ArrayLike, f: Elementwise = jnp.tanh) -> Array:
    """dg/dx, with shape (NK, NK): -I on the block diagonal and D(k) W below it.

    Examples:
        >>> print(jb.classic.dg_dx([[0.5]], [8.0], [[4.0], [2.0]], f=lambda z: z))
        [[-1.   0. ]
         [ 0.5 -1. ]]
    """
    weights, start = terms.network(W, x0)
    x = terms.trajectory(states, start)
    _refuse_large("dg/dx", x.size, x.size)
    (K, N), k = x.shape, jnp.arange(len(x))
    blocks = terms.slopes(weights, x[:-1], f)[:, :, None] * weights[None]
    below = jnp.zeros((K, N, K, N), x.dtype).at[k[1:], :, k[:-1], :].set(blocks)
    return below.reshape(x.size, x.size) - jnp.eye(x.size, dtype=x.dtype)


def dg_dw(W: ArrayLike, x0: ArrayLike, states: ArrayLike, f: Elementwise = jnp.tanh) -> Array:
    """dg/dw, with shape (NK, N^2): block rows D(k-1) X(k-1), where X(k) = kron(I, x(k)^T)."""
    weights, start = terms.network(W, x0)
    x = terms.previous(start, terms.trajectory(states, start))
    _refuse_large("dg/dw", x.size, weights.size)
    D, identity = terms.slopes(weights, x, f), jnp.eye(len(weights), dtype=x.dtype)
    return jnp.einsum("ki,ij,kl->kijl", D, identity, x).reshape(x.size, weights.size)


def _refuse_large(name: str, rows: int, columns: int) -> None:
    if rows * columns > MAX_DENSE_ENTRIES:
        raise ValueError(
            f"{name} would be {rows:,} by {columns:,}, past the limit of {MAX_DENSE_ENTRIES:,} "
            "entries. Use fewer steps or nodes; `adjoint` and `gradient` work at any size."
        )
