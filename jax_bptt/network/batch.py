"""A batch of sequences, and the checks of its arrays."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer


class _Fields(NamedTuple):
    inputs: Any
    targets: Any
    lengths: Any = None
    resets: Any = None
    weights: Any = None


class Batch(_Fields):
    """Sequences with their targets. It is a pytree.

    Attributes:
        inputs: (batch, time, features), or a dict of such arrays for a network with `Select`.
            There may be no features.
        targets: (batch, time, outputs), or (batch, time) for labels; if the network ends
            the time axis, as `Last` does, without that axis. A NaN is a missing target.
        lengths: (batch,) integers. Later steps are padding, whatever they hold.
        resets: (batch, time) booleans. Where true, the state returns to the
            cell's initial state before that step.
        weights: per step, or per step and output. They multiply the loss once. A step
            whose weight is zero does not count, just as one without a target.
    """

    __slots__ = ()

    def __len__(self) -> int:
        raise TypeError("A Batch is a tuple of five fields. For its rows, use len(batch.inputs).")

    def __bool__(self) -> bool:
        return True

    @classmethod
    def _make(cls, iterable: Iterable[Any]) -> Self:  # pyright: ignore[reportIncompatibleMethodOverride]
        """`_replace` calls it, and the original asks for the length."""
        return cls(*iterable)


def as_batch(batch: Any) -> Batch:
    """A `Batch`, or a pair of inputs and targets as one."""
    if isinstance(batch, Batch):
        return batch
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return Batch(*batch)
    size = f" of {len(batch)} entries" if isinstance(batch, tuple | list | dict) else ""
    raise ValueError(
        f"Expected a Batch or a pair (inputs, targets), but got {type(batch).__name__}{size}. "
        "Lengths, resets and weights go into a Batch, and several inputs into a dict."
    )


def as_array(name: str, x: Any) -> Any:
    """`x` as an array of numbers, with NaN where it is masked.

    A concrete one stays concrete, so that it can be checked.
    """
    if x is None or (type(x) is np.ndarray and x.dtype.kind in "fiub"):
        return x
    if isinstance(x, Batch):
        raise ValueError(f"{name} must be an array, such as batch.inputs, but is a whole Batch.")
    try:
        array = _as_plain_array(x)
    except ValueError as error:
        raise ValueError(f"{name} has rows of unequal length. Use jb.pad for those.") from error
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, np.bool_)):
        raise ValueError(f"{name} must be an array of real numbers, but has dtype {array.dtype}.")
    return array


def require_one_array(inputs: Sequence[Any]) -> None:
    """Rows have at most two axes. Parts that have the batch and time are several inputs."""
    parts = [getattr(x, "shape", ()) for x in inputs]
    is_several = len({shape[:2] for shape in parts}) == 1 and any(len(shape) > 2 for shape in parts)
    if is_several:
        raise ValueError(
            f"inputs must be one array, but is a {type(inputs).__name__} of several. Join them "
            "along their last axis, as in np.concatenate([first, second], -1), or give a dict "
            "and pick its entries with jb.Select."
        )


def _as_plain_array(x: Any) -> Any:
    if isinstance(x, jax.Array):
        return x
    parts = jax.tree.leaves(x) if isinstance(x, list | tuple) else [x]
    if any(map(is_traced, parts)):
        return jnp.asarray(x)
    if any(isinstance(part, np.ma.MaskedArray) and np.ma.is_masked(part) for part in parts):
        masked = np.ma.asarray(x)
        return np.where(masked.mask, np.nan, masked.data)
    return np.asarray(x)


def is_traced(x: Any) -> bool:
    return isinstance(x, Tracer)


def is_concrete(*arrays: Any) -> bool:
    """Whether this process can read all their values now."""
    return not any(is_traced(x) or not getattr(x, "is_fully_addressable", True) for x in arrays)


def expect_shape(
    name: str, x: Any, *allowed: tuple[int, ...], meaning: str, advice: str = ""
) -> None:
    if x.shape not in allowed:
        options = " or ".join(map(str, allowed))
        raise ValueError(
            f"{name} must have shape {options}, {meaning}, but has shape {x.shape}.{advice}"
        )


def refuse(name: str, x: Any, wrong: np.ndarray, expected: str) -> None:
    """Raise an error that gives the first wrong value and its position, if there is one."""
    if wrong.any():
        at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        position = ", ".join(map(str, at))
        raise ValueError(f"{name} must {expected}, but {name}[{position}] is {np.asarray(x)[at]}.")


def live_steps(lengths: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Which entries of an array (batch, time, ...) are not padding."""
    if lengths is None:
        return np.broadcast_to(True, shape)
    live = np.arange(shape[1]) < np.asarray(lengths)[:, None]
    return np.broadcast_to(live.reshape(shape[:2] + (1,) * (len(shape) - 2)), shape)


def checked_timing(shape: tuple[int, ...], lengths: Any, resets: Any) -> tuple[Any, Any]:
    """`lengths` as integers and `resets` as booleans, for inputs of the given shape."""
    batch, steps = shape[:2]
    if (lengths := as_array("lengths", lengths)) is not None:
        expect_shape("lengths", lengths, (batch,), meaning="one for each row")
        if lengths.size and not jnp.issubdtype(lengths.dtype, jnp.integer):
            raise ValueError(f"lengths must be integers, but has dtype {lengths.dtype}.")
        if is_concrete(lengths):
            n = np.asarray(lengths)
            refuse("lengths", n, (n < 0) | (n > steps), f"lie in 0..{steps}, the number of steps")
        lengths = lengths.astype(np.int32)
    if (resets := as_array("resets", resets)) is not None:
        expect_shape("resets", resets, (batch, steps), meaning="which is (batch, time)")
        if resets.dtype != bool and is_concrete(resets, lengths):
            wrong = ~np.isin(resets, (0, 1)) & live_steps(lengths, resets.shape)
            refuse("resets", resets, wrong, "be true or false")
        resets = resets.astype(bool)
    return lengths, resets
