"""Which targets count, and what they cost."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_bptt.losses import binary_cross_entropy, cross_entropy, squared_error
from jax_bptt.network import batch as checks

Loss = Callable[[Array, Array], Array]


def score(loss: Loss, output: Array, live: Any, given: tuple[Array, Any]) -> tuple[Array, Array]:
    """One step's weighted loss, and 1 if the step counts."""
    output = output.astype(sum_dtype(output.dtype))
    target = _cast_targets(loss, given[0], output.dtype)
    whole = _returns_scalar(loss, len(output), target.shape, target.dtype)
    target, weight, counts = clean(output.dtype, live, target, given[1], whole)
    value = jnp.asarray(loss(output, target))
    value = jnp.where(counts, value if weight is None else weight * value, 0)
    return value.astype(output.dtype).sum(), counts.any().astype(jnp.int32)


def sum_dtype(dtype: Any) -> Any:
    """Losses are computed in float32 or better."""
    return jnp.float64 if jnp.dtype(dtype).itemsize > 4 else jnp.float32


def clean(
    dtype: Any, live: Any, target: Array, weight: Array | None, whole: bool = False
) -> tuple[Array, Array | None, Array]:
    """The target and weight with harmless values where they do not count, and where they do.

    Masking after the arithmetic would still let NaN into the gradient.
    """
    counts = ~jnp.isnan(target)
    counts = counts.all() if whole else counts
    if live is not None:
        counts &= live
    if weight is not None:
        counts &= weight != 0
        weight = jnp.where(counts, weight.astype(dtype), 0)
    if jnp.issubdtype(target.dtype, jnp.floating):
        # 1 is safe to take the logarithm of, to divide by, and as a probability.
        return jnp.where(counts, target, 1), weight, counts
    return jnp.where(counts, target, jnp.zeros_like(target)), weight, counts


def _cast_targets(loss: Loss, targets: Array, dtype: Any) -> Array:
    """Targets in the network's dtype, unless they may be labels."""
    numeric = loss in (squared_error, binary_cross_entropy)
    floating = jnp.issubdtype(targets.dtype, jnp.floating) and loss is not cross_entropy
    return targets.astype(dtype) if numeric or floating else targets


def checked_targets(
    loss: Loss, output_shape: tuple[int, ...], targets: Any, weights: Any, lengths: Any
) -> tuple[Any, Any]:
    """Targets and weights as arrays, or a `ValueError` that says what is wrong."""
    if not callable(loss):
        raise ValueError(f"loss must be a function, such as losses.squared_error, not {loss!r}.")
    if targets is None:
        raise ValueError(f"The batch has no targets; the outputs have shape {output_shape}.")
    targets, weights = checks.as_array("targets", targets), checks.as_array("weights", weights)
    *steps, size = output_shape
    steps = tuple(steps)
    if loss in (squared_error, binary_cross_entropy):
        allowed, meaning = output_shape, "that of the outputs"
    elif loss is cross_entropy:
        allowed, meaning = steps, "one integer label for each output"
    else:
        allowed, meaning = steps + targets.shape[len(steps) :], "to start as the outputs do"
    advice = "" if targets.shape == allowed else _advice(loss, steps, targets)
    checks.expect_shape("targets", targets, allowed, meaning=meaning, advice=advice)
    each = targets.shape[len(steps) :]
    whole = _returns_scalar(loss, size, each, targets.dtype)
    if weights is not None:
        allowed = [steps] if whole or not each else [steps, targets.shape]
        meaning = "as the loss gives one value per step" if whole else "per step or per output"
        checks.expect_shape("weights", weights, *allowed, meaning=meaning)
    if checks.is_concrete(targets, weights, lengths):
        _check_values(loss, whole, output_shape, targets, weights, lengths)
    return targets, weights


def _advice(loss: Loss, steps: tuple[int, ...], targets: Any) -> str:
    """What targets of the wrong shape suggest has been forgotten."""
    advice, integers = "", jnp.issubdtype(targets.dtype, jnp.integer)
    if integers and targets.shape in (steps, steps[:1]) and loss is not cross_entropy:
        advice += " For labels, give loss=jb.losses.cross_entropy."
    if len(steps) == 2 and targets.ndim <= 2 and targets.shape != steps:
        advice += " For one target per row, add jb.Last()." * (targets.shape[:1] == steps[:1])
    return advice


def counted(targets: Any, weights: Any, lengths: Any, has_time: bool) -> np.ndarray:
    """Which entries of concrete targets are neither padding nor weighted zero."""
    if has_time:
        live = checks.live_steps(lengths, targets.shape)
    else:
        live = checks.live_steps(lengths, (len(targets), 1, *targets.shape[1:]))[:, 0]
    if weights is None:
        return live
    extra = (1,) * (targets.ndim - weights.ndim)
    return live & (np.asarray(weights) != 0).reshape(weights.shape + extra)


def _check_values(
    loss: Loss, whole: bool, output_shape: tuple[int, ...], targets: Any, weights: Any, lengths: Any
) -> None:
    has_time, size = len(output_shape) == 3, output_shape[-1]
    if weights is not None:
        w = np.asarray(weights)
        wrong = ~((w >= 0) & (w < np.inf)) & counted(w, None, lengths, has_time)
        checks.refuse("weights", w, wrong, "be finite and not negative")
    if loss is squared_error:
        return
    d, counts = np.asarray(targets), counted(targets, weights, lengths, has_time)
    missing = d != d
    if loss is cross_entropy:
        wrong = ((d < 0) | (d >= size) | (d != np.floor(d))) & ~missing
        checks.refuse("targets", d, wrong & counts, f"be labels in 0..{size - 1}")
    elif loss is binary_cross_entropy:
        checks.refuse("targets", d, ((d < 0) | (d > 1)) & counts, "lie between 0 and 1")
    elif whole:
        entries = tuple(range(len(output_shape) - 1, d.ndim))
        partly = missing & ~missing.all(entries, keepdims=True)
        expected = "be whole or wholly missing at a step, unless the loss gives a value per output"
        checks.refuse("targets", d, partly & counts, expected)


@functools.lru_cache(maxsize=64)
def _returns_scalar(loss: Loss, size: int, target_shape: tuple[int, ...], dtype: Any) -> bool:
    def value() -> Array:
        output = jnp.zeros(size)
        target = jnp.zeros(target_shape, jax.dtypes.canonicalize_dtype(dtype))
        return jnp.asarray(loss(output, _cast_targets(loss, target, output.dtype)))

    shape = jax.eval_shape(value).shape
    if shape not in ((), target_shape):
        raise ValueError(
            f"The loss must return a scalar or one value per entry of the target, but for an "
            f"output of shape {(size,)} and a target of shape {target_shape} it returned {shape}. "
            "Do the targets merely broadcast?"
        )
    return shape == ()
