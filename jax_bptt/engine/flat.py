"""A carry as one real vector, for the methods that need its Jacobian as a matrix."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree


def is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jnp.inexact)


def to_vector(tree: Any) -> Array:
    """The floating leaves end to end. A complex one gives its real, then its imaginary part."""
    return ravel_pytree(_real_parts(tree))[0]


def from_vector(vector: Array, like: Any) -> Any:
    """`like`, with its floating and complex leaves taken from the vector."""
    flat, unravel = ravel_pytree(_real_parts(like))

    def joined(old: Any, parts: tuple[Array, ...]) -> Any:
        return lax.complex(*parts) if len(parts) == 2 else parts[0] if parts else old

    return jax.tree.map(joined, like, unravel(vector.astype(flat.dtype)))


def _real_parts(tree: Any) -> Any:
    def parts(x: Any) -> tuple[Any, ...]:
        return (x.real, x.imag) if jnp.iscomplexobj(x) else (x,) if is_inexact(x) else ()

    return jax.tree.map(parts, tree)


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
