"""From lists of sequences, or one long recording, to a `Batch`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_bptt.network.batch import Batch, as_array
from jax_bptt.training.data.mapped import LARGE_BYTES, Windows, is_mapped


def pad(inputs: Sequence[Any], targets: Sequence[Any] | None = None) -> Batch:
    """Sequences of unequal length as one batch with `lengths`, padded with zeros.

    Args:
        inputs: arrays of shape (time, features), or (time,) for tokens, or dicts of them.
        targets: for each sequence, either an array as long as it, or one target for
            the whole of it (for a network with `Last`).

    Examples:
        >>> batch = jb.pad([np.ones((2, 3)), np.ones((5, 3))], [0, 1])
        >>> batch.inputs.shape, batch.targets.shape, batch.lengths.tolist()
        ((2, 5, 3), (2,), [2, 5])
    """
    if isinstance(inputs := _by_name(inputs), Mapping):
        return _joined({name: pad(x, targets) for name, x in inputs.items()})
    u = [np.asarray(as_array(f"inputs[{i}]", x)) for i, x in enumerate(inputs)]
    if not u or not all(x.ndim for x in u):
        raise ValueError(
            "pad takes a list of one or more sequences, each an array with time first."
        )
    lengths = np.array([len(x) for x in u], np.int32)
    if targets is None:
        return Batch(_stack("inputs", u), None, lengths)
    d = [np.asarray(as_array(f"targets[{i}]", x)) for i, x in enumerate(targets)]
    if len(d) != len(u):
        raise ValueError(f"There are {len(u)} input sequences, but {len(d)} targets.")
    unlike = [i for i, x in enumerate(d) if x.shape[:1] != u[i].shape[:1]]
    if unlike and len({x.shape for x in d}) > 1:
        i = unlike[0]
        raise ValueError(f"inputs[{i}] has {len(u[i])} steps, but targets[{i}] is {d[i].shape}.")
    return Batch(_stack("inputs", u), np.stack(d) if unlike else _stack("targets", d), lengths)


def windows(
    inputs: Any, targets: Any, length: int, warmup: int = 0, stride: int | None = None
) -> Batch:
    """One long recording as windows of `warmup + length` steps.

    A window's first `warmup` steps only settle the state, and have the weight zero. By default,
    every target after the recording's first `warmup` counts exactly once. The last window is
    the first that reaches the end, and is shorter if need be.

    Windows of more than 32 MiB are not copied if the recording is memory-mapped, or if `stride`
    is less than `length`. The batch then has read-only arrays that cut each window on demand.

    Args:
        inputs: (time, features), or (time,) for tokens, or a dict of them.
        targets: (time, ...).
        length: the steps that count in each window.
        warmup: the steps before them.
        stride: the steps from the start of one window to that of the next; `length` by default.

    Examples:
        >>> batch = jb.windows(np.zeros((10, 1)), np.arange(10), length=3, warmup=2)
        >>> batch.targets[1].tolist(), batch.weights[1].tolist(), batch.lengths.tolist()
        ([3, 4, 5, 6, 7], [0.0, 0.0, 1.0, 1.0, 1.0], [5, 5, 4])
        >>> jb.windows(np.zeros((5, 1)), np.arange(5), length=3, stride=1).targets.tolist()
        [[0, 1, 2], [1, 2, 3], [2, 3, 4]]
    """
    named = inputs if isinstance(inputs, Mapping) else {"": inputs}
    u = {name: np.asarray(as_array("inputs", x)) for name, x in named.items()}
    d, stride = np.asarray(as_array("targets", targets)), length if stride is None else stride
    for x in u.values():
        if x.ndim not in (1, 2) or d.shape[:1] != x.shape[:1]:
            raise ValueError(
                "windows takes one recording, with inputs (time, features) and targets "
                f"(time, ...), but they have shapes {x.shape} and {d.shape}."
            )
    is_whole = all(isinstance(n, int | np.integer) for n in (length, warmup, stride))
    if not is_whole or min(length, stride) < 1 or not 0 <= warmup < len(d):
        raise ValueError(
            "windows needs whole numbers with length >= 1, stride >= 1 and 0 <= warmup < "
            f"{len(d)}, the recording's length, but got length={length}, stride={stride} and "
            f"warmup={warmup}."
        )
    steps = min(warmup + length, len(d))
    starts = range(0, min(len(d) - steps + stride, len(d) - warmup), stride)
    lengths = np.broadcast_to(np.int32(steps), len(starts))
    if len(d) - starts[-1] < steps:
        lengths = np.append(lengths[:-1], np.int32(len(d) - starts[-1]))
    cut = functools.partial(Windows, starts=starts, steps=steps, overlap=stride < length)
    weights = cut(np.broadcast_to(np.float32(1), len(d)), skipped=warmup)
    own = {name: cut(x) for name, x in u.items()} if named is inputs else cut(u[""])
    batch = Batch(own, cut(d), lengths, None, weights)
    is_large = sum(x.nbytes for x in jax.tree.leaves(batch)) > LARGE_BYTES
    if is_large and (stride < length or is_mapped((u, d))):
        return batch
    return jax.tree.map(lambda x: np.require(x[:], requirements="W"), batch)


def _by_name(inputs: Any) -> Any:
    """Dicts of arrays as one dict of lists. Anything else stays as it is."""
    rows = inputs if isinstance(inputs, Mapping) else list(inputs)
    if isinstance(rows, Mapping) or not any(isinstance(x, Mapping) for x in rows):
        return rows
    for i, x in enumerate(rows):
        if not isinstance(x, Mapping) or x.keys() != rows[0].keys():
            raise ValueError(f"inputs[{i}] must be a dict with the same entries as the others.")
    return {name: [x[name] for x in rows] for name in rows[0]}


def _joined(batches: dict[str, Batch]) -> Batch:
    """One batch with a dict of inputs, from a batch for each of them."""
    if len({x.lengths.tobytes() for x in batches.values()}) != 1:
        raise ValueError(f"The inputs {list(batches)} must have the same sequences and lengths.")
    return next(iter(batches.values()))._replace(inputs={k: x.inputs for k, x in batches.items()})


def _stack(name: str, sequences: list[np.ndarray]) -> np.ndarray:
    filled = [x for x in sequences if len(x)] or sequences
    each, dtype = filled[0].shape[1:], np.result_type(*{x.dtype for x in filled})
    padded = np.zeros((len(sequences), max(map(len, filled)), *each), dtype)
    for i, x in enumerate(sequences):
        if len(x) and x.shape[1:] != each:
            raise ValueError(f"{name}[{i}] has shape {x.shape}, but others have {each} per step.")
        padded[i, : len(x)] = x.reshape(len(x), *each)
    return padded
