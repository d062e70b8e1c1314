"""Where a run stands, and keeping that in a directory."""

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

    @property
    def result(self) -> tuple[Params, int]:
        """The weights to give the user, and the number of updates that led to them."""
        if self.scores:
            return self.best, self.scores[self.best_index][0]
        if failures := int(self.state.failures):
            return self.state.good, max(self.step - failures - 1, 0)
        return self.state.train.learned, self.step

    def after(self, state: LoopState, records: np.ndarray) -> "Progress":
        parts = [*self.records, records]
        # Joining like sizes keeps the parts few, and the copying near linear.
        while len(parts) > 1 and len(parts[-2]) <= len(parts[-1]):
            parts[-2:] = [np.concatenate(parts[-2:])]
        return self._replace(step=self.step + len(records), state=state, records=tuple(parts))

    def scored(self, loss: float) -> "Progress":
        new = self._replace(scores=(*self.scores, (self.step, loss)))
        improved = new.best_index == len(self.scores)
        return new._replace(best=self.state.train.learned) if improved else new


def _or_infinity(x: float) -> float:
    return math.inf if math.isnan(x) else x


class Directory:
    """One run's checkpoint. It holds the result so far as a saved model does.

    Args:
        path: the directory, made if need be.
        model: the network's `model_header`.
        identity: JSON values by the words that an error uses for them. A run is resumed
            only if all that it has too are equal.
        opening: numbers from the first steps, which must agree as well.
    """

    def __init__(
        self, path: PathLike, model: dict[str, Any], identity: dict[str, Any], opening: list[float]
    ) -> None:
        self._file = Path(path) / "checkpoint.npz"
        self._header = {**model, "identity": identity, "opening": opening}
        self._file.parent.mkdir(parents=True, exist_ok=True)
        archive.require_writable(self._file)

    def resume(self, start: Progress) -> Progress:
        """The saved progress, or `start` if there is none. Another run's is refused."""
        if not self._file.exists():
            return start
        header, arrays = archive.read(self._file, "checkpoint")

        def restored(prefix: str, like: Any) -> Any:
            found = archive.restore(prefix, jax.tree.map(_as_numbers, like), arrays)
            return jax.tree.map(_put_like, found, like)

        with archive.explaining_damage(self._file):
            self._require_same_run(header)
            state, best = restored("run", start.state), restored("best", start.best)
            scores = tuple((int(step), float(loss)) for step, loss in arrays["scores"])
            records = arrays["records"]
        for leftover in self._file.parent.glob(f".{self._file.name}.*.partial"):
            leftover.unlink(missing_ok=True)
        return Progress(len(records), state, (records,), scores, best)

    def keep(self, progress: Progress, result: Params) -> None:
        if jax.process_index() == 0:
            trees, arrays = {"params": result, "run": progress.state, "best": progress.best}, {}
            for prefix, tree in trees.items():
                arrays |= archive.named_leaves(prefix, jax.tree.map(_as_numbers, tree))
            arrays["records"] = np.concatenate(progress.records)
            arrays["scores"] = np.reshape(progress.scores, (-1, 2))
            archive.write(self._file, "checkpoint", self._header, arrays)

    def _require_same_run(self, header: dict[str, Any]) -> None:
        ours, theirs = ({"model": h["layers"], **h["identity"]} for h in (self._header, header))
        unlike = [name for name in ours if ours[name] != theirs.get(name, ours[name])]
        if not np.allclose(header["opening"], self._header["opening"], 1e-4, 0, equal_nan=True):
            unlike.append("optimizer, loss, data or model (its first steps differ)")
        if unlike:
            raise FileError(
                f"{self._file.parent} holds a run with a different {unlike[0]}. Use another "
                f"directory. jb.load({str(self._file)!r}) gives that run's weights."
            )


def _is_key(x: jax.Array) -> bool:
    return jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key)


def _as_numbers(x: jax.Array) -> jax.Array:
    return jax.random.key_data(x) if _is_key(x) else x


def _put_like(x: Any, old: jax.Array) -> jax.Array:
    x = jax.device_put(x, old.sharding if old.committed else None)
    return jax.random.wrap_key_data(x, impl=jax.random.key_impl(old)) if _is_key(old) else x
