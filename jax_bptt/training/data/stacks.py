"""Stacking batches of one shape, so that the compiled loop can take many in one dispatch."""

import collections
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

MOST_PENDING = 2
"""The most dispatches that may be unfinished while batches are read."""

_MOST_BATCHES, _MOST_OPEN = 64, 32


class Flat(NamedTuple):
    """A batch's arrays, and what batches must share to be stacked."""

    leaves: list[Any]
    kind: tuple[Any, ...]

    @classmethod
    def of(cls, batch: Any) -> "Flat":
        leaves, structure = jax.tree.flatten(batch)
        return cls(leaves, (structure, *[(x.shape, x.dtype) for x in leaves]))

    def fits_in_32_bits(self) -> bool:
        """Whether its integers do. A stack may cut others short, and so hide a bad one."""
        wide = (x for x in self.leaves if x.dtype.kind in "iu" and x.dtype.itemsize > 4 and x.size)
        return all(int(x.min()) >= -(2**31) and int(x.max()) < 2**31 for x in wide)

    def stacks_as(self, other: "Flat") -> bool:
        """Whether the two differ only in the widths of their dtypes."""
        return self.kind[0] == other.kind[0] and all(
            (x.shape, x.dtype.kind) == (y.shape, y.dtype.kind)
            for x, y in zip(self.leaves, other.leaves)
        )


class Stack:
    """A buffer for several batches. A device may read the first while later ones are added."""

    def __init__(self, kind: tuple[Any, ...]) -> None:
        types = [(shape, jax.dtypes.canonicalize_dtype(dtype)) for shape, dtype in kind[1:]]
        size = max(sum(math.prod(shape) * dtype.itemsize for shape, dtype in types), 1)
        # An accelerator is sent the whole stack, even for one of its batches.
        most = 2**23 if jax.default_backend() == "cpu" else 2**20
        self.kind, self.capacity, self.count = kind, min(max(most // size, 1), _MOST_BATCHES), 0
        self._leaves = [_aligned((self.capacity, *shape), dtype) for shape, dtype in types]
        self.arrays = kind[0].unflatten(self._leaves)

    def add(self, leaves: list[Any]) -> None:
        with np.errstate(over="ignore"):  # Padding may hold any number.
            for stacked, x in zip(self._leaves, leaves):
                stacked[self.count] = x
        self.count += 1

    def at(self, index: int | slice) -> Any:
        return jax.tree.map(lambda x: x[index], self.arrays)


class Stacks:
    """One stack that is not yet full for each recent kind of batch.

    A full one must be dispatched at once. Its memory is used again when that dispatch has
    ended, because fresh pages cost several times as much as the copy into them.
    """

    def __init__(self) -> None:
        self._open, self._full = dict[Hashable, Stack](), collections.deque[Stack]()

    def add(self, batch: Flat) -> Stack:
        """The stack that now ends with this batch."""
        stack = self._open.pop(batch.kind, None) or self._empty(batch.kind)
        stack.add(batch.leaves)
        if len(self._open) == _MOST_OPEN:
            self._open.clear()
        if stack.count < stack.capacity:
            self._open[batch.kind] = stack
        else:
            self._full.append(stack)
        return stack

    def _empty(self, kind: tuple[Any, ...]) -> Stack:
        while len(self._full) > MOST_PENDING:
            if (stack := self._full.popleft()).kind == kind:
                stack.count = 0
                return stack
        return Stack(kind)


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """JAX reads such an array on a CPU without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
