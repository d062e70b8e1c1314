"""Metrics of one step: `metric(output, target)`, for `fit` and `score`.

Any function of that form is a metric, and so is every loss. Like a loss, it is summed over
the outputs, multiplied by the batch's weights, and averaged over the steps that count.
A metric that returns true or false gives the share of its answers that are true. For such a
share, the weights only decide what counts.
"""

import jax.numpy as jnp
from jax import Array, lax

__all__ = ["absolute_error", "accuracy"]


def accuracy(output: Array, target: Array) -> Array:
    """Whether the logits predict the target.

    For an integer label, as in `cross_entropy`, the largest logit must be the label's. For a
    target per logit, as in `binary_cross_entropy`, each logit is an answer of its own, and
    must be positive just where its target is above one half. So `fit` and `score` refuse a
    batch of eight or more targets that are all one-hot: give those as integer labels.

    Examples:
        >>> print(jb.metrics.accuracy(jnp.array([0.2, 1.5, -1.0]), 1))
        True
        >>> print(jb.metrics.accuracy(jnp.array([0.2, 1.5, -1.0]), jnp.array([0, 1, 0])))
        [False  True  True]
    """
    output, target = jnp.asarray(output), jnp.asarray(target).astype(jnp.float32)
    if target.shape not in (output.shape, output.shape[:-1]):
        raise ValueError(
            f"accuracy takes one label, or one target for each logit, but the logits have shape "
            f"{output.shape} and the target {target.shape}."
        )
    if target.shape == output.shape or output.shape[-1] == 1:
        logit = output.reshape(target.shape)
        return jnp.where(target > 0.5, logit > 0, logit <= 0)
    # This is argmax, in operations that the native kernel has. A NaN predicts no label.
    labels = lax.broadcasted_iota(jnp.float32, output.shape, output.ndim - 1)
    return jnp.where(output == output.max(-1, keepdims=True), labels, jnp.inf).min(-1) == target


def absolute_error(output: Array, target: Array) -> Array:
    """|output - target|, for each output. With several outputs, the score is their sum."""
    output, target = jnp.asarray(output), jnp.asarray(target)
    if output.shape != target.shape:
        raise ValueError(
            f"absolute_error takes a target of the output's shape {output.shape}, but it has "
            f"shape {target.shape}."
        )
    return jnp.abs(output - target.astype(output.dtype))
