"""Where a run stands, and keeping that in a directory."""

import hashlib
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_bptt.cells.base import Params
from jax_bptt.training import archive
from jax_bptt.training.archive import FileError, PathLike
from jax_bptt.training.loop import LoopState


class Progress(NamedTuple):
    """It is replaced whole and never changed, so Ctrl-C finds it consistent.

    Attributes:
        step: the steps taken.
        state: the compiled loop's state.
        records: arrays whose rows are each step's loss and gradient norm.
        scores: the step and the loss of each validation.
        best: the weights that had the least of those losses.
    """

    step: int
    state: LoopState
    records: tuple[np.ndarray, ...]
    scores: tuple[tuple[int, float], ...]
    best: Params

    @property
    def best_index(self) -> int:
        return min(range(len(self.scores)), key=lambda i: _or_infinity(self.scores[i][1]))

    def after(self, state: LoopState, records: np.ndarray) -> "Progress":
        parts = [*self.records, records]
        # Joining like sizes keeps the parts few, and the copying near linear.
        while len(parts) > 1 and len(parts[-2]) <= len(parts[-1]):
            parts[-2:] = [np.concatenate(parts[-2:])]
        return self._replace(step=self.step + len(records), state=state, records=tuple(parts))

    def scored(self, loss: float) -> "Progress":
        new = self._replace(scores=(*self.scores, (self.step, loss)))
        improved = new.best_index == len(self.scores)
        return new._replace(best=self.state.train.params) if improved else new


def _or_infinity(x: float) -> float:
    return math.inf if math.isnan(x) else x


def digest(tree: Any) -> str:
    """A hash of the arrays of a pytree."""
    result = hashlib.sha256()
    for x in map(np.ascontiguousarray, jax.tree.leaves(tree, is_leaf=lambda x: x is None)):
        result.update(f"{x.dtype.name}{x.shape}".encode())
        result.update(b"" if x.dtype == object else x.reshape(-1).view(np.uint8).data)
    return result.hexdigest()


class Directory:
    """One run's checkpoint.

    Args:
        path: the directory, made if need be.
        identity: JSON values that must be equal for a run to be resumed, by the words
            that an error uses for them.
        opening: numbers from the first steps, which must agree too.
    """

    def __init__(self, path: PathLike, identity: dict[str, Any], opening: list[float]) -> None:
        self._file = Path(path) / "checkpoint.npz"
        self._header = {"identity": identity, "opening": opening}
        self._file.parent.mkdir(parents=True, exist_ok=True)

    def resume(self, start: Progress) -> Progress:
        """The saved progress, or `start` if there is none. Another run's is refused."""
        if not self._file.exists():
            return start
        header, arrays = archive.read(self._file, "checkpoint")
        with archive.explaining_damage(self._file):
            self._require_same_run(header)
            like = _trees(start)
            found = archive.restore("run", jax.tree.map(_as_numbers, like), arrays)
            trees = jax.tree.map(_put_like, found, like)
            scores = tuple((int(step), float(loss)) for step, loss in arrays["scores"])
            state, records = trees["state"], (arrays["records"],)
        for leftover in self._file.parent.glob(f".{self._file.name}.*.partial"):
            leftover.unlink(missing_ok=True)
        return Progress(len(records[0]), state, records, scores, trees["best"])

    def keep(self, progress: Progress) -> None:
        if jax.process_index() == 0:
            arrays = archive.named_leaves("run", jax.tree.map(_as_numbers, _trees(progress)))
            arrays["records"] = np.concatenate(progress.records)
            arrays["scores"] = np.reshape(progress.scores, (-1, 2))
            archive.write(self._file, "checkpoint", self._header, arrays)

    def _require_same_run(self, header: dict[str, Any]) -> None:
        ours, theirs = self._header["identity"], header["identity"]
        unlike = [name for name in ours if ours[name] != theirs[name]]
        same = np.allclose(header["opening"], self._header["opening"], 1e-4, 0, equal_nan=True)
        if unlike or not same:
            what = (
                unlike[0] if unlike else "optimizer, loss, data or model (its first steps differ)"
            )
            raise FileError(
                f"{self._file.parent} holds a run with a different {what}. "
                "Use another directory, or delete this one to start again."
            )


def _trees(progress: Progress) -> dict[str, Any]:
    return {"state": progress.state, "best": progress.best}


def _is_key(x: jax.Array) -> bool:
    return jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key)


def _as_numbers(x: jax.Array) -> jax.Array:
    return jax.random.key_data(x) if _is_key(x) else x


def _put_like(x: Any, old: jax.Array) -> jax.Array:
    x = jax.device_put(x, old.sharding if old.committed else None)
    return jax.random.wrap_key_data(x, impl=jax.random.key_impl(old)) if _is_key(old) else x
