"""A carry as one real vector, for the methods that need its Jacobian as a matrix."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jnp.inexact)


def to_vector(tree: Any) -> Array:
    """The floating leaves end to end. A complex one gives its real, then its imaginary part."""
    leaves = [jnp.ravel(x) for x in jax.tree.leaves(tree) if is_inexact(x)]
    parts = [part for x in leaves for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
    return jnp.concatenate(parts) if parts else jnp.zeros(0)


def from_vector(vector: Array, like: Any) -> Any:
    """`like`, with its floating and complex leaves taken from the vector."""
    start = 0

    def take(leaf: Any) -> Array:
        nonlocal start
        first, start = start, start + math.prod(jnp.shape(leaf))
        dtype = jnp.finfo(jnp.result_type(leaf)).dtype
        return vector[first:start].reshape(jnp.shape(leaf)).astype(dtype)

    def filled(leaf: Any) -> Any:
        if not is_inexact(leaf):
            return leaf
        return lax.complex(take(leaf), take(leaf)) if jnp.iscomplexobj(leaf) else take(leaf)

    return jax.tree.map(filled, like)


def as_gradient(vector: Array, like: Any) -> Any:
    """A gradient by `to_vector(like)` as `jax.grad` has it, which is dE/dx - i dE/dy for x + iy."""
    return jax.tree.map(jnp.conj, from_vector(vector, like))


def small_product(a: Array, b: Array) -> Array:
    """a @ b over the last two axes. Many tiny products are far quicker as one elementwise sum."""
    inner = a.shape[-1]
    if not 0 < inner <= 12:
        return a @ b
    return sum(
        (a[..., j, None] * b[..., j, None, :] for j in range(1, inner)), a[..., :1] * b[..., :1, :]
    )
