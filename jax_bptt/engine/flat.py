"""A carry as one vector, for the methods that need its Jacobian as a matrix."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def is_float(x: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jnp.floating)


def to_vector(tree: Any) -> Array:
    """The floating leaves, end to end."""
    parts = [jnp.ravel(x) for x in jax.tree.leaves(tree) if is_float(x)]
    return jnp.concatenate(parts) if parts else jnp.zeros(0)


def from_vector(vector: Array, like: Any) -> Any:
    """`like`, with its floating leaves taken from the vector."""
    leaves, structure = jax.tree.flatten(like)
    start = 0
    for i, leaf in enumerate(leaves):
        if is_float(leaf):
            stop = start + math.prod(jnp.shape(leaf))
            leaves[i] = vector[start:stop].reshape(jnp.shape(leaf)).astype(jnp.result_type(leaf))
            start = stop
    return jax.tree.unflatten(structure, leaves)


def small_product(a: Array, b: Array) -> Array:
    """a @ b over the last two axes. Many tiny products are far quicker as one elementwise sum."""
    inner = a.shape[-1]
    if not 0 < inner <= 12:
        return a @ b
    return sum(
        (a[..., j, None] * b[..., j, None, :] for j in range(1, inner)), a[..., :1] * b[..., :1, :]
    )
