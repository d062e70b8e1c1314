"""Arrays that need not fit in memory: memory-mapped files, and windows that are cut on demand."""

import contextlib
import math
import mmap
from typing import Any

import jax
import numpy as np

LARGE_BYTES, _RESIDENT_BYTES = 2**25, 2**27


class Windows(np.lib.mixins.NDArrayOperatorsMixin):
    """A read-only array (windows, steps, ...) that reads from the recording when it is indexed.

    Steps past the recording's end are zero, and so are the first `skipped` of each window.
    `overlap` tells whether a target counts in several windows.
    """

    def __init__(
        self, recording: np.ndarray, starts: range, steps: int, overlap: bool, skipped: int = 0
    ) -> None:
        self.recording, self._starts, self._skipped = recording, starts, skipped
        self.shape, self.dtype = (len(starts), steps, *recording.shape[1:]), recording.dtype
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes, self.overlap = self.size * self.dtype.itemsize, overlap

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"Windows(shape={self.shape}, dtype={self.dtype})"

    def __getitem__(self, index: Any) -> np.ndarray:
        rows, *rest = index if isinstance(index, tuple) and index else (index,)
        if isinstance(rows, slice):
            starts = self._starts[rows]
            windows = self._cut(np.arange(starts.start, starts.stop, starts.step))
            return windows[:, *rest] if rest else windows
        rows = np.asarray(rows)
        rows = np.flatnonzero(rows) if (rows.dtype, rows.shape) == (bool, self.shape[:1]) else rows
        if rows.dtype.kind not in "iu":
            return self[:][index]
        windows = self._cut(np.array([self._starts[row] for row in rows.flat], np.int64))
        is_plain = rows.ndim == 1 and not rest
        return windows if is_plain else windows[np.arange(rows.size).reshape(rows.shape), *rest]

    def _cut(self, starts: np.ndarray) -> np.ndarray:
        recording, steps = self.recording, self.shape[1]
        whole = np.moveaxis(np.lib.stride_tricks.sliding_window_view(recording, steps, 0), -1, 1)
        windows = whole[np.minimum(starts, len(whole) - 1)]
        for row in np.flatnonzero(starts >= len(whole)):
            last = recording[starts[row] :]
            windows[row, : len(last)], windows[row, len(last) :] = last, 0
        windows[:, : self._skipped] = 0
        return windows

    def with_feature_axis(self) -> "Windows":
        return Windows(self.recording[:, None], self._starts, self.shape[1], self.overlap)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, Windows) for x in options.get("out", ())):
            raise ValueError(
                "These windows are read-only. Change the recording, or np.array(them)."
            )
        given = (x[:] if isinstance(x, Windows) else x for x in inputs)
        return getattr(ufunc, method)(*given, **options)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getattr__(self, name: str) -> Any:
        """Other members of an array, such as `mean`, are those of all the windows."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self[:], name)


def is_mapped(tree: Any) -> bool:
    """Whether any of its arrays should be read a part at a time."""
    return any(isinstance(x, Windows) or _file_of(x) is not None for x in jax.tree.leaves(tree))


def take(x: Any, index: Any) -> np.ndarray:
    """A copy of a part of an array.

    A large file's pages would count as the process's memory until the system needs them, so they
    are handed back. That would lose the changes to a map that is copied on write.
    """
    part = x[index] if isinstance(x, Windows) else np.asarray(x)[index]
    part, file = np.require(part, requirements="O"), _file_of(x)
    if file is not None and file.mode != "c" and file.nbytes > _RESIDENT_BYTES:
        with contextlib.suppress(AttributeError, OSError):  # Not every system can.
            file.base.madvise(mmap.MADV_DONTNEED)
    return part


def sample(x: Any) -> tuple[np.ndarray, np.ndarray]:
    """The shape of an array, and a few hundred evenly spaced steps of it."""
    shape, x = np.array(x.shape), x.recording if isinstance(x, Windows) else x
    if not x.ndim or not x.size:
        return shape, np.asarray(x)
    flat = np.linspace(0, math.prod(x.shape[:2]) - 1, 256).astype(np.int64)
    return shape, take(x, np.unravel_index(flat, x.shape[:2]))


def _file_of(x: Any) -> Any:
    """The `np.memmap` that it is a view of, if there is one."""
    x = x.recording if isinstance(x, Windows) else x
    while x is not None and not (isinstance(x, np.memmap) and isinstance(x.base, mmap.mmap)):
        x = getattr(x, "base", None)
    return x
