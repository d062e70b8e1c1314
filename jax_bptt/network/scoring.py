"""Which targets count, and what they cost."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_bptt.engine.graph import walk
from jax_bptt.losses import binary_cross_entropy, cross_entropy, squared_error
from jax_bptt.metrics import accuracy
from jax_bptt.network import batch as checks
from jax_bptt.network.compiling import is_built_in, user_code
from jax_bptt.network.snapshots import cached_by_snapshot

_BINARY = "binary_cross_entropy"
Loss = Callable[[Array, Array], Array]


class _Loss(NamedTuple):
    """Whether a loss gives one value per step, and the cross entropies that it calls."""

    is_scalar: bool
    calls: frozenset[str]


def score(loss: Loss, output: Array, live: Any, target: Array, weight: Any) -> tuple[Array, Array]:
    """One step's weighted loss, and 1 if the step counts."""
    return _weighted(output.dtype, *_read(loss, output, live, target, weight))


def measure(
    metric: Loss, output: Array, live: Any, target: Array, weight: Any
) -> tuple[Array, Array]:
    """The same for a metric. If that is true or false, they count the true answers and all."""
    value, weight, counts = _read(metric, output, live, target, weight)
    if value.dtype != bool:
        return _weighted(output.dtype, value, weight, counts)
    return (value & counts).astype(output.dtype).sum(), counts.sum(dtype=jnp.int32)


def _read(
    loss: Loss, output: Array, live: Any, target: Array, weight: Any
) -> tuple[Array, Any, Array]:
    target = _cast_targets(loss, target, output.dtype)
    whole = _study(loss, len(output), target.shape, target.dtype).is_scalar
    target, weight, counts = clean(output.dtype, live, target, weight, whole)
    return jnp.asarray(loss(output, target)), weight, counts


def _weighted(dtype: Any, value: Array, weight: Any, counts: Array) -> tuple[Array, Array]:
    value = jnp.where(counts, value if weight is None else weight * value, 0)
    return value.astype(dtype).sum(), counts.any().astype(jnp.int32)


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


def target_check(loss: Loss) -> Callable[..., tuple[Any, Any]]:
    """A function `(output_shape, targets, weights, lengths)` that gives the checked middle two.

    It raises a `ValueError` that says what is wrong. However many batches it checks, it looks at
    the loss only once.
    """
    if not callable(loss):
        raise ValueError(f"loss must be a function, such as losses.squared_error, not {loss!r}.")
    return functools.partial(_checked_targets, loss, {})


def _checked_targets(
    loss: Loss,
    studied: dict[Any, _Loss],
    output_shape: tuple[int, ...],
    targets: Any,
    weights: Any,
    lengths: Any,
) -> tuple[Any, Any]:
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
    if (kind := (size, each, targets.dtype)) not in studied:
        studied[kind] = _study(loss, *kind)
    whole, calls = studied[kind]
    if loss is accuracy:
        calls = frozenset({_BINARY if each or size == 1 else "cross_entropy"})
    if weights is not None:
        allowed = [steps] if whole or not each else [steps, targets.shape]
        meaning = "as the loss gives one value per step" if whole else "per step or per output"
        checks.expect_shape("weights", weights, *allowed, meaning=meaning)
    if checks.is_concrete(targets, weights, lengths):
        _check_values(loss, _Loss(whole, calls), output_shape, targets, weights, lengths)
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
    loss: Loss, kind: _Loss, output_shape: tuple[int, ...], targets: Any, weights: Any, lengths: Any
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
    ranges = {"cross_entropy": f"be labels in 0..{size - 1}", _BINARY: "lie between 0 and 1"}
    for name in sorted(kind.calls):
        wrong = (d < 0) | (d > 1 if name == _BINARY else (d >= size) | (d != np.floor(d)))
        wrong &= counts & ~missing
        if wrong.any() and not is_built_in(loss):
            wrong = _gives_nan(loss, output_shape, np.where(missing, 1, d), wrong)
        checks.refuse("targets", d, wrong, ranges[name])
    if loss is accuracy and d.shape == output_shape and size > 1:
        ones = (d == 1).sum(-1)[counts.any(-1)]
        if len(ones) >= 8 and (ones == 1).all():
            raise ValueError(
                "The targets are one-hot, but accuracy would take each logit as an answer of its "
                "own. Give integer labels, or use lambda y, d: y.argmax() == d.argmax()."
            )
    if kind.is_scalar:
        entries = tuple(range(len(output_shape) - 1, d.ndim))
        partly = missing & ~missing.all(entries, keepdims=True)
        expected = "be whole or wholly missing at a step, unless the loss gives a value per output"
        checks.refuse("targets", d, partly & counts, expected)


def _gives_nan(loss: Loss, output_shape: tuple[int, ...], d: np.ndarray, suspect: Any) -> Any:
    """The suspects that a loss does not shift or mask before it calls a cross entropy."""
    axes = len(output_shape) - 1
    values, first = np.unique(d[suspect], return_index=True)
    extremes = [0, -1, (values != np.floor(values)).argmax()]
    places, wrong = np.argwhere(suspect)[first[extremes]], np.zeros_like(suspect)
    with jax.ensure_compile_time_eval():
        output = jnp.zeros(output_shape[-1])
        for place in map(tuple, places):
            value = _one_step(loss, output, jnp.asarray(d[place[:axes]]))
            wrong[place] = checks.is_concrete(value) and np.isnan(value).any()
    return wrong


def meaning_of_loss(loss: Loss, output: Any, target: Any) -> Any:
    """For one step's output and target of these types."""
    return loss if is_built_in(loss) else user_code(loss, _one_step, output, target)


def _one_step(loss: Loss, output: Array, target: Array) -> Array:
    return jnp.asarray(loss(output, _cast_targets(loss, target, output.dtype)))


@cached_by_snapshot
def _study(loss: Loss, size: int, target_shape: tuple[int, ...], dtype: Any) -> _Loss:
    output = jax.ShapeDtypeStruct((size,), jnp.result_type(float))
    target = jax.ShapeDtypeStruct(target_shape, jax.dtypes.canonicalize_dtype(dtype))
    traced = jax.make_jaxpr(functools.partial(_one_step, loss))(output, target)
    if (shape := traced.out_avals[0].shape) not in ((), target_shape):
        raise ValueError(
            f"The loss must return a scalar or one value per entry of the target, but for an "
            f"output of shape {(size,)} and a target of shape {target_shape} it returned {shape}. "
            "If one target serves several outputs, as in a quantile loss, return their sum. "
            "Otherwise the targets merely broadcast, and have the wrong shape."
        )
    scopes = (str(eqn.source_info.name_stack) for eqn in walk(traced.jaxpr.eqns))
    names = {name for scope in scopes for name in re.findall(r"\w+", scope)}
    return _Loss(shape == (), frozenset(names & {"cross_entropy", _BINARY}))
