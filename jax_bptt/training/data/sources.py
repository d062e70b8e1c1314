"""Telling the kinds of data apart, and choosing the feed for each."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jax_bptt.layers.contexts import State
from jax_bptt.network.batch import Batch
from jax_bptt.network.sharding import Devices
from jax_bptt.training.data import feeds, loaded
from jax_bptt.training.data.checker import Checker, NetworkChecker, for_rows
from jax_bptt.training.data.finite import require_targets
from jax_bptt.training.data.mapped import Windows, is_mapped
from jax_bptt.training.data.order import Order
from jax_bptt.training.data.padding import timed
from jax_bptt.training.data.reader import Calls, Reader

MOST_MAPPED_BYTES = 2**32


def is_loader(data: Any, is_for_network: bool) -> bool:
    """Whether it gives batches. Otherwise it is the data set itself."""
    if isinstance(data, Batch | Mapping | str | bytes) or hasattr(data, "__array__"):
        return False
    if isinstance(data, tuple):
        return type(data) is tuple and all(
            isinstance(x, tuple if is_for_network else Batch) for x in data
        )
    if isinstance(data, list) and is_for_network and len(data) == 2:
        return all(isinstance(x, tuple | list) for x in data)
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def opened(
    data: Any,
    arrays: Callable[[Any], Any],
    is_for_network: bool,
    key: Array,
    epochs: int | None,
    digests: bool,
) -> Any:
    """A jitted function, a `Reader`, or else a whole data set as arrays."""
    if inspect.isgeneratorfunction(data):
        raise ValueError(
            "data is a generator function. For one pass, call it and give epochs=1. For more, give "
            "an object whose __iter__ calls it."
        )
    if callable(data) and epochs is not None:
        raise ValueError("A function makes fresh batches, so it has no epochs. Give steps=.")
    if isinstance(data, jax.stages.Wrapped):
        return data
    if callable(data):
        return Calls(data, key, arrays, digests)
    if is_loader(data, is_for_network):
        return Reader(data, arrays, "data", epochs, digests, trains=True)
    return whole(data, arrays, is_for_network, "data")


def whole(data: Any, arrays: Callable[[Any], Any], is_for_network: bool, name: str) -> Any:
    if is_for_network and not isinstance(data, tuple | list):
        raise ValueError(
            f"{name} must be a Batch(inputs, targets), a pair of those, or a loader that gives "
            f"either, but got {type(data).__name__}."
        )
    return arrays(data)


def first_batch(source: Any, arrays: Callable[[Any], Any], key: Array) -> Any:
    if isinstance(source, jax.stages.Wrapped):
        return arrays(source(jax.random.fold_in(key, 0)))
    return source.read(0) if isinstance(source, Reader) else source


def feed_of(
    source: Any,
    checker: Checker,
    key: Array,
    mesh: Devices,
    rows: int | None,
    stream: int | None,
    pauses: bool,
) -> feeds.Feed:
    """The feed for what `opened` gave. `rows` is the batch size."""
    if isinstance(source, Reader | jax.stages.Wrapped):
        if rows or stream:
            raise ValueError(
                "batch_size and stream divide a Batch; a loader or a function makes its own."
            )
        if isinstance(source, Reader):
            return loaded.FromReader(checker, source, pauses)
        return feeds.Generated(checker, source, key, mesh)
    if rows and stream:
        raise ValueError("A stream takes all rows at every step, so it has no batch_size.")
    total = checker.shape(source)[0]
    if (rows or stream) and is_mapped(source):
        data = source, state_of_rows(checker, source, "data")
        if stream and isinstance(checker, NetworkChecker):
            return loaded.MappedStream(checker, data, stream)
        overlap = any(isinstance(x, Windows) and x.overlap for x in jax.tree.leaves(source))
        return loaded.MappedRows(checker, data, Order(total, rows, key, overlap))
    data = _checked_whole(checker, source)
    if stream and isinstance(checker, NetworkChecker):
        return feeds.Stream(feeds.StreamPlan(checker, data[0], stream), data, mesh)
    if rows and not isinstance(checker, NetworkChecker):  # A network's own checks cover this.
        state_of_rows(checker, source, "data")
    return feeds.Shuffled(checker, data, Order(total, rows, key), mesh)


def _checked_whole(checker: Checker, batch: Any) -> tuple[Any, State]:
    size = sum(x.nbytes for x in jax.tree.leaves(batch) if is_mapped(x))
    if size > MOST_MAPPED_BYTES:
        raise ValueError(
            f"Every step would take all {size / 2**30:.0f} GiB of data. Give batch_size= or "
            "stream=, so that they are read a part at a time."
        )
    if not checker.shape(batch)[0]:
        raise ValueError("data is empty: it has no rows.")
    data = checker.checked(batch, checker.state, "data")
    if isinstance(checker, NetworkChecker):
        require_targets(data[0], "data", checker.has_time)
    return data


def state_of_rows(checker: Checker, batch: Any, name: str) -> State:
    """The state for each row of a data set, whose arrays must all have its rows and steps."""
    rows, steps = checker.shape(batch)
    state = jax.tree.map(np.asarray, for_rows(checker.state, rows))
    if not rows:
        raise ValueError(f"{name} is empty: it has no rows.")
    fields = timed(checker.has_time) if isinstance(checker, NetworkChecker) else ()
    for owner, tree in (name, batch), ("state", state):
        for path, x in jax.tree.leaves_with_path(tree):
            has_steps = owner == name and fields and path[0].name in fields
            start = (rows, steps) if has_steps else (rows,)
            if x.shape[: len(start)] != start:
                raise ValueError(
                    f"The shape of {owner}{jax.tree_util.keystr(path)} must start with {start}, as "
                    f"those of the other arrays of {name} do, but is {x.shape}."
                )
    return state
