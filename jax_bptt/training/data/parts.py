"""A data set or a loader as checked batches that fit in memory, for passes without training."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_bptt.layers.contexts import Params, State
from jax_bptt.layers.settings import checked_count
from jax_bptt.network import shapes
from jax_bptt.network.sharding import Devices, replicate
from jax_bptt.training.data import sources
from jax_bptt.training.data.checker import Checker, NetworkChecker, located
from jax_bptt.training.data.mapped import is_mapped, take
from jax_bptt.training.data.padding import time_slice
from jax_bptt.training.data.reader import Reader

_NUMBERS, _LEAST_WIDTH, _LEAST_ROWS, _LEAST_STEPS = 2**22, 32, 16, 1024


class Part(NamedTuple):
    """A padded batch with its first state. `where` has its rows and its steps in the whole."""

    batch: Any
    state: State
    where: tuple[slice, slice]


class Parts:
    """Arrays are divided by rows. Very long rows are also divided in time, if the network allows.

    Attributes:
        shape: the rows and the steps of all the data, or `None` for a loader.
        source: the data as arrays, or the loader's `Reader`.
    """

    def __init__(self, checker: Checker, data: Any, name: str, rows: int | None = None) -> None:
        self._checker, self.name, self._kept = checker, name, None
        if rows is not None:
            checked_count("batch_size", rows)
        is_network = isinstance(checker, NetworkChecker)
        if sources.is_loader(data, is_network):
            if rows is not None:
                raise ValueError("batch_size divides arrays; a loader makes its own batches.")
            self.source, self.shape = Reader(data, checker.arrays, name), None
            self._is_cut = False
        else:
            self.source = sources.whole(data, checker.arrays, is_network, name)
            self.shape = checker.shape(self.source)
            self._size = _part_size(checker, self.source, rows)
            self._is_cut = self._size[1] < self.shape[1]

    def keep(self, mesh: Devices) -> None:
        """Check the data once and hold them on the device, unless they may be too large."""
        if self.shape is not None and not is_mapped(self.source):
            self._kept = [Part._make((*replicate(mesh, x[:2]), x.where)) for x in self._parts()]

    def results(
        self, function: Callable[[Any, State], tuple[Any, State]], params: Params
    ) -> Iterator[tuple[Part, np.ndarray]]:
        """What `function(batch, state) -> (result, state)` gives for each part.

        A result is fetched only once the next part is under way.
        """
        state, previous, checker = None, [], self._checker
        for part in self._kept or self._parts():
            state = state if part.where[1].start else part.state
            if state is None and self._is_cut and isinstance(checker, NetworkChecker):
                rows, size = checker.shape(part.batch)[0], shapes.size_of(part.batch.inputs)
                state = checker.model.initial_state(params, rows, size)
            found, state = function(part.batch, state)
            yield from ((x, np.asarray(y)) for x, y in previous)
            previous = [(part, found)]
        yield from ((x, np.asarray(y)) for x, y in previous)

    def _parts(self) -> Iterable[Part]:
        return self._read(self.source) if self.shape is None else self._divided(*self.shape)

    def _read(self, reader: Reader) -> Iterator[Part]:
        first, checker = 0, self._checker
        for step in reader.one_pass():
            with located(f"In {reader.position(step)}"):
                batch, state = checker.checked(reader.read(step), checker.state)
            rows, steps = checker.shape(batch)
            where = slice(first, first := first + rows), slice(0, steps)
            yield Part(*checker.padded(batch, state, reader.is_last(step)), where)

    def _divided(self, total: int, steps: int) -> Iterator[Part]:
        checker, (rows, chunk) = self._checker, self._size
        if rows >= total and not self._is_cut:
            batch = jax.tree.map(lambda x: take(x, slice(None)) if is_mapped(x) else x, self.source)
            whole = slice(0, total), slice(0, steps)
            yield Part(*checker.checked(batch, checker.state, self.name), whole)
            return
        data: Any = self.source
        first_state = sources.state_of_rows(checker, data, self.name)
        for row, k in itertools.product(
            range(0, total, rows), range(0, max(steps, 1), max(chunk, 1))
        ):
            where = slice(row, min(row + rows, total)), slice(k, min(k + chunk, steps))
            state = jax.tree.map(lambda x, rows=where[0]: x[rows], first_state)
            if self._is_cut:
                batch = time_slice(data, *where)
            else:
                batch = jax.tree.map(lambda x, rows=where[0]: take(x, rows), data)
            with located(f"In {self.name}, counting from row {row}" + f" and step {k}" * bool(k)):
                batch, state = checker.checked(batch, state)
            yield Part(*checker.padded(batch, state, False), where)


def _part_size(checker: Checker, data: Any, rows: int | None) -> tuple[int, int]:
    """The rows and the steps for which no layer's input has many more than `_NUMBERS`."""
    (total, steps), leaves = checker.shape(data), jax.tree.leaves(data)
    widths, is_causal = [x.size // max(total * steps, 1) for x in leaves], False
    if isinstance(checker, NetworkChecker):
        sizes = shapes.shapes_of(checker.model, shapes.size_of(data.inputs)).sizes
        widths += jax.tree.leaves(sizes[:-1])
        is_causal = checker.model.is_causal and checker.has_time
    budget = _NUMBERS // max([_LEAST_WIDTH, *widths])
    most = rows or max(budget // max(steps, 1), _LEAST_ROWS if is_causal else 1)
    most = min(most, max(total, 1))
    return most, min(max(budget // most, _LEAST_STEPS), steps) if is_causal else steps
