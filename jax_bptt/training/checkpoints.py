"""Keeping a run in a directory that it alone owns."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from jax_bptt.engine.flat import is_key
from jax_bptt.files import archive
from jax_bptt.files.archive import FileError, PathLike
from jax_bptt.layers.contexts import Params
from jax_bptt.training.identity import Identity
from jax_bptt.training.progress import Progress, best_of
from jax_bptt.training.validation import Monitor

_NAME = "checkpoint.npz"
_OPTIONAL = "run/trend/", "run/train/remainder/"
_ENDING = "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"  # As job schedulers send them.


class Checkpoint:
    """One run's file. It holds the result so far as a saved model does.

    Args:
        directory: where it is.
        model: the network's `model_header`. Its `layers` are `None` for an objective.
        identity: the run's.
    """

    def __init__(self, directory: PathLike, model: dict[str, Any], identity: Identity) -> None:
        self._file, self._model, self._identity = Path(directory) / _NAME, model, identity
        self._writer = uuid.uuid4().hex
        self._writers: list[str | None] = [self._writer]
        self._kept: tuple[Progress, dict[str, Any]] | None = None

    def resume(self, start: Progress, monitor: Monitor, most_steps: int) -> Progress:
        """The saved progress, or `start` if there is none. Another run's is refused."""
        if not self._file.exists():
            return start
        header, arrays = archive.read(self._file, "checkpoint")
        with archive.explaining_damage(self._file):
            layers, known = header["layers"], Identity.parsed(header)
        self._refuse(
            self._identity.difference(known) if layers == self._model["layers"] else "model", layers
        )
        progress = self._restored(start, monitor, arrays)
        if progress.step > most_steps:
            raise ValueError(
                f"{self._file.parent} holds a run of {progress.step} steps, more than {most_steps}."
            )
        self._refuse(self._identity.catch_up(known, progress), layers)
        self._writers.append(header.get("writer"))
        for leftover in self._file.parent.glob(f".{_NAME}.*.partial") if _writes() else ():
            leftover.unlink(missing_ok=True)
        self._kept = progress, self._identity.header(progress.step)
        return progress

    def _refuse(self, difference: str | None, layers: Any) -> None:
        if difference:
            advice = f" jb.load({str(self._file)!r}) gives that run's weights." if layers else ""
            raise FileError(
                f"{self._file.parent} holds a run with a different {difference}. Use another "
                f"directory.{advice}"
            )

    def _restored(self, start: Progress, monitor: Monitor, arrays: dict[str, Any]) -> Progress:
        fresh = _named("run", start.state)
        arrays = {name: x for name, x in fresh.items() if name.startswith(_OPTIONAL)} | arrays

        def restored(prefix: str, like: Any) -> Any:
            found = archive.restore(prefix, jax.tree.map(_as_numbers, like), arrays)
            return jax.tree.map(_put_like, found, like)

        with archive.explaining_damage(self._file):
            state, best = restored("run", start.state), restored("best", start.state.train.params)
            records = start.records.with_rows(arrays["records"].reshape(-1, 2))
            scores = start.scores.with_rows(arrays["scores"].reshape(-1, 2 + len(monitor.metrics)))
        if not scores.length:
            return Progress(state, records, scores)
        steps, costs = scores.rows[:, 0], monitor.cost(scores.rows[:, 1:])
        return Progress(state, records, scores, best_of(steps, costs, best))

    def keep(self, progress: Progress, result: Params) -> None:
        """Write it. A failure ends nothing: the old file stays whole, and the run goes on."""
        self._kept = progress, self._identity.header(progress.step)
        self.amend(result)

    def amend(self, result: Params) -> None:
        """Write the progress that was last kept, if any was, with this as its result."""
        if not (self._kept and _writes()):
            return
        progress, identity = self._kept
        self._require_own()
        best = progress.best.params if progress.best else progress.state.train.params
        arrays = _named("params", result) | _named("run", progress.state) | _named("best", best)
        arrays |= {"records": progress.records.rows, "scores": progress.scores.rows}
        header = {**self._model, **identity, "writer": self._writer}
        for is_last_try in (False, True):
            try:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                return archive.write(self._file, "checkpoint", header, arrays)
            except OSError as error:
                if is_last_try:
                    message = f"Step {progress.step} could not be written to {self._file}: {error}"
                    warnings.warn(message, stacklevel=1)

    def _require_own(self) -> None:
        """A lock does not reach other machines, so each file also names the call that wrote it."""
        try:
            writer = archive.read_header(self._file, "checkpoint").get("writer")
        except (OSError, FileError):
            return
        if writer not in self._writers:
            raise FileError(f"Another run has written {self._file}. Use another directory.")


@contextlib.contextmanager
def owning(directory: PathLike) -> Iterator[None]:
    """Make the directory and lock it. The lock ends with the process, however that ends."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    archive.require_writable(Path(directory) / _NAME)
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32" and _writes():
            import fcntl

            stack.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
            with contextlib.suppress(OSError):  # Some file systems have no locks.
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise FileError(f"Another run is using the directory {directory}.") from None
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork would hold it on.
        yield


@contextlib.contextmanager
def before_ending(action: Callable[[], None]) -> Iterator[None]:
    """On a signal that ends a job, act first. The signal then does what it would have done."""
    numbers = [getattr(signal, name) for name in _ENDING if hasattr(signal, name)]
    before = {n: signal.getsignal(n) for n in numbers}
    before = {n: old for n, old in before.items() if callable(old) or _has_default_action(n)}
    if threading.current_thread() is not threading.main_thread():
        before = {}
    process = os.getpid()

    def handle(number: int, frame: Any) -> None:
        try:
            if os.getpid() == process:  # A loader's workers inherit this handler.
                with jax.ensure_compile_time_eval():
                    action()
        finally:
            if callable(old := before[number]):
                old(number, frame)
            else:
                signal.signal(number, old)
                signal.raise_signal(number)

    for number in before:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def _has_default_action(number: int) -> bool:
    """`signal.getsignal` does not see handlers that C code has set, and could not restore them."""
    handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return handler(number) is None


def _writes() -> bool:
    return jax.process_index() == 0


def _named(prefix: str, tree: Any) -> dict[str, Any]:
    return archive.named_leaves(prefix, jax.tree.map(_as_numbers, tree))


def _as_numbers(x: jax.Array) -> jax.Array:
    return jax.random.key_data(x) if is_key(x) else x


def _put_like(x: Any, old: jax.Array) -> jax.Array:
    x = jax.device_put(
        x if is_key(old) else x.astype(old.dtype), old.sharding if old.committed else None
    )
    return jax.random.wrap_key_data(x, impl=jax.random.key_impl(old)) if is_key(old) else x
