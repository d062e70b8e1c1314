"""A whole training job."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from jax_bptt.engine.fingerprint import digest_of_arrays
from jax_bptt.engine.method import Method
from jax_bptt.files.archive import PathLike
from jax_bptt.files.saving import model_header
from jax_bptt.layers.contexts import Params, State
from jax_bptt.layers.protocol import Size
from jax_bptt.network.batch import Batch
from jax_bptt.network.inputs import input_arrays
from jax_bptt.network.model import Network
from jax_bptt.network.objective import Penalty
from jax_bptt.network.scoring import Loss
from jax_bptt.network.shapes import kind_of, size_of
from jax_bptt.network.sharding import Devices
from jax_bptt.training import feeds
from jax_bptt.training.checkpoints import Checkpoint, owning
from jax_bptt.training.identity import Identity
from jax_bptt.training.job import Job, Judge, Run
from jax_bptt.training.loop import Loop
from jax_bptt.training.progress import Progress
from jax_bptt.training.trainer import Trainer, key_or_default, trainer


def fit(
    model: Network,
    data: Batch | Callable[[Array], Batch],
    optimizer: optax.GradientTransformation | Trainer,
    steps: int = 1000,
    key: Array | None = None,
    loss: Loss | None = None,
    batch_size: int | None = None,
    validation: Batch | None = None,
    directory: PathLike | None = None,
    *,
    params: Params = None,
    state: State = None,
    method: Method | None = None,
    penalty: Penalty | None = None,
    mesh: Devices = None,
    stream: int | None = None,
    validate_every: int | None = None,
    patience: int | None = None,
    progress: bool = True,
) -> Run:
    """Train a network, many steps per dispatch.

    Args:
        model: the network.
        data: a `Batch`, or a function of a key that makes a fresh one. Wrap a JAX
            function in `jax.jit`, and it runs inside the compiled loop.
        optimizer: an optax optimizer, or a trainer, which brings its own `loss`,
            `method`, `penalty` and `mesh`.
        steps: the number of updates.
        key: seeds the weights, the batches, dropout and noise; `jax.random.key(0)` if not given.
        loss: as in `value_and_grad`; `squared_error` if not given.
        batch_size: the rows of a `Batch` to take per step, shuffled. All, if not given.
        validation: a `Batch`. The weights that do best on it are returned.
        directory: checkpoint there every 15 seconds, on Ctrl-C and on SIGTERM. The same call
            resumes. On a CPU it ends bit for bit where an unbroken run ends.
        params: the weights to start from, in place of fresh ones.
        state: the state x(0) to start each row from, in place of the cells' own. It has one
            row that serves all, or one for each row of the data and of the validation batch.
        method: as in `value_and_grad`.
        penalty: as in `value_and_grad`. The validation loss leaves it out.
        mesh: as in `value_and_grad`.
        stream: go through the rows of a `Batch` in order, this many time steps per
            update, with the state carried.
        validate_every: the steps between validations. By default they take about a
            tenth of the time, and are at least 10 steps apart.
        patience: stop after this many validations without a new best.
        progress: show a progress bar, in a terminal or a notebook.

    Raises:
        Diverged: after ten steps in a row that are not finite, or if the run ends in such steps.
        ValueError: for bad arguments, and if the gradient is zero everywhere from the start.
        Interrupted: on Ctrl-C. Like any other exception during training, it has the `run` so far.

    Examples:
        >>> inputs = jax.random.normal(jax.random.key(0), (64, 20, 1))
        >>> data = jb.Batch(inputs, 0.1 * inputs.cumsum(1))
        >>> model = jb.Network(jb.GRU(16), jb.Dense(1))
        >>> run = jb.fit(model, data, optax.adam(1e-2), steps=200, batch_size=16)
        >>> bool(run.history.loss[-1] < 0.01)
        True
    """
    counts = {"batch_size": batch_size, "stream": stream, "patience": patience}
    _check_counts(steps, validation, validate_every=validate_every, **counts)
    key = key_or_default(key)
    weights_key, data_key, noise_key = jax.random.split(key, 3)
    chosen = _trainer(model, optimizer, loss=loss, method=method, penalty=penalty, mesh=mesh)
    kind = kind_of(model)
    source = feeds.Maker(data, data_key, kind, directory is not None) if callable(data) else data
    features = _input_size(model, source)
    params = model.init(weights_key, features) if params is None else params
    loop = Loop(chosen, _feed(chosen, params, state, source, batch_size, stream, data_key))
    start, judge = Progress(0, loop.start(params, noise_key)), None
    if validation is not None:
        held = feeds.checked_for_training(chosen.objective, params, validation, "validation", state)
        judge = Judge(chosen, *held, loop.feed, validate_every)
    if directory is None:
        return Job(loop, judge, None, start).run(steps, patience, progress)

    settings = {
        "data set": feeds.digest_of_batch(kind, data) if isinstance(data, Batch) else None,
        "validation set": validation and feeds.digest_of_batch(kind, validation),
        "validate_every": judge and judge.every,
        "key": digest_of_arrays(jax.random.key_data(key)),
        "batch_size or stream": [n and int(n) for n in (batch_size, stream)],
        "state": digest_of_arrays(state),
    }
    with owning(directory):
        maker = source if isinstance(source, feeds.Maker) else None
        identity = Identity(loop, start, settings, maker)
        checkpoint = Checkpoint(directory, model_header(model, features), identity)
        start = checkpoint.resume(start)
        if start.step > steps:
            raise ValueError(f"{directory} holds a run of {start.step} steps, more than {steps}.")
        return Job(loop, judge, checkpoint, start).run(steps, patience, progress)


def _check_counts(steps: Any, validation: Batch | None, **optional: Any) -> None:
    for name, n in {"steps": steps, **{k: v for k, v in optional.items() if v is not None}}.items():
        least = 0 if name == "steps" else 1
        if isinstance(n, bool) or not isinstance(n, int | np.integer) or n < least:
            raise ValueError(f"{name} must be a whole number of {least} or more, but got {n!r}.")
        if name in ("patience", "validate_every") and validation is None:
            raise ValueError(f"{name} needs a validation batch.")


def _trainer(model: Network, optimizer: Any, **options: Any) -> Trainer:
    given = {name: value for name, value in options.items() if value is not None}
    if not isinstance(optimizer, Trainer):
        return trainer(model, optimizer, **given)
    if optimizer.objective != dataclasses.replace(optimizer.objective, model=model, **given):
        names = " or ".join(["model", *given])
        raise ValueError(f"The trainer was made with another {names}. Give them to it, not to fit.")
    return optimizer


def _input_size(model: Network, source: Any) -> Size:
    batch = source(0) if isinstance(source, feeds.Maker) else source
    if not isinstance(batch, Batch):
        raise ValueError(
            "data must be a Batch(inputs, targets), or a function of a key that returns one, "
            f"but got {type(batch).__name__}. {_advice(batch)}"
        )
    return size_of(input_arrays(model, batch.inputs))


def _advice(data: Any) -> str:
    if isinstance(data, Iterator):
        return "For an iterator of them, give lambda key: next(it)."
    if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], tuple | list):
        return "For a pair of arrays, give jb.Batch(*pair)."
    if isinstance(data, Iterable) and not hasattr(data, "shape"):
        return (
            "For a loader of pairs, such as a DataLoader, go through it with "
            "pairs = (pair for _ in range(epochs) for pair in loader), and give "
            "lambda key: jb.Batch(*next(pairs))."
        )
    return ""


def _feed(
    chosen: Trainer,
    params: Params,
    state: State,
    data: Any,
    rows: int | None,
    stream: int | None,
    key: Array,
) -> feeds.Feed:
    if not isinstance(data, Batch):
        if rows or stream:
            raise ValueError("batch_size and stream divide a Batch; a function makes its own.")
        return feeds.Generated(chosen.objective, params, data, state)
    if rows and stream:
        raise ValueError("A stream takes all rows at every step, so it has no batch_size.")
    batch, state = feeds.checked_for_training(chosen.objective, params, data, "data", state)
    if stream:
        return feeds.Stream(chosen.objective, params, batch, state, stream)
    return feeds.Shuffled(chosen.objective, batch, state, rows or sys.maxsize, key)
