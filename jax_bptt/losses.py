"""Losses of one step: `loss(output, target)`.

Any function of that form is a loss. It returns a scalar, or one value per entry
of the target, which the library sums. Only the second kind can take weights per
output, or a target that is partly missing.
"""

import jax
import jax.numpy as jnp
import optax
from jax import Array

__all__ = ["binary_cross_entropy", "cross_entropy", "squared_error"]


def squared_error(output: Array, target: Array) -> Array:
    """(output - target)^2 / 2, for each output."""
    return jnp.asarray(optax.l2_loss(output, target))


@jax.named_scope("cross_entropy")
def cross_entropy(output: Array, target: Array) -> Array:
    """-log softmax(output)[target], for logits and one integer label.

    Labels may be floats, so that NaN can mark a missing one. A traced label cannot
    be refused; out of range, it makes the loss NaN.

    Examples:
        >>> print(jb.losses.cross_entropy(jnp.zeros(2), 1))
        0.6931472
    """
    label = jnp.asarray(target).astype(jnp.float32)
    hot = label[..., None] == jax.lax.broadcasted_iota(jnp.float32, output.shape, output.ndim - 1)
    shifted = output - jax.lax.stop_gradient(output.max(-1, keepdims=True))
    value = jnp.log(jnp.exp(shifted).sum(-1)) - jnp.where(hot, shifted, 0).sum(-1)
    is_label = label == jnp.floor(label).clip(0, output.shape[-1] - 1)
    return value * jnp.where(is_label, 1, jnp.nan)


@jax.named_scope("binary_cross_entropy")
def binary_cross_entropy(output: Array, target: Array) -> Array:
    """-t log sigmoid(y) - (1 - t) log sigmoid(-y), for each logit y and target t in [0, 1].

    A traced target cannot be refused; out of range, it makes the loss NaN.
    """
    value = jnp.asarray(optax.sigmoid_binary_cross_entropy(output, target))
    return value + jnp.where((jnp.asarray(target) < 0) | (jnp.asarray(target) > 1), jnp.nan, 0)
