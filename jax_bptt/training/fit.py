"""A whole training job."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax
from jax import Array

from jax_bptt.engine.fingerprint import digest_of_arrays
from jax_bptt.engine.method import Method
from jax_bptt.files.archive import PathLike
from jax_bptt.layers.contexts import Params, State
from jax_bptt.layers.settings import checked_count
from jax_bptt.network.model import Network
from jax_bptt.network.objective import Penalty
from jax_bptt.network.scoring import Loss
from jax_bptt.network.sharding import Devices
from jax_bptt.training.checkpoints import Checkpoint, owning
from jax_bptt.training.data import sources
from jax_bptt.training.data.feeds import Feed
from jax_bptt.training.data.parts import Parts
from jax_bptt.training.data.reader import Reader
from jax_bptt.training.function import Function
from jax_bptt.training.identity import Identity, data_settings
from jax_bptt.training.inference import checked_metrics
from jax_bptt.training.job import Job, Plan
from jax_bptt.training.loop import Loop
from jax_bptt.training.progress import Progress
from jax_bptt.training.run import Run
from jax_bptt.training.tasks import task_of
from jax_bptt.training.trainer import Trainer, key_or_default
from jax_bptt.training.validation import Monitor, Validator

_USUAL_STEPS = 1000


def fit(
    model: Network | Function,
    data: Any,
    optimizer: optax.GradientTransformation | Trainer,
    steps: int | None = None,
    key: Array | None = None,
    loss: Loss | None = None,
    batch_size: int | None = None,
    validation: Any = None,
    directory: PathLike | None = None,
    *,
    epochs: int | None = None,
    params: Params = None,
    state: State = None,
    method: Method | None = None,
    penalty: Penalty | None = None,
    mesh: Devices = None,
    stream: int | None = None,
    validate_every: int | None = None,
    patience: int | None = None,
    metrics: Mapping[str, Callable[..., Array]] | None = None,
    monitor: str | None = None,
    maximize: bool | None = None,
    callback: Callable[[Run], Any] | None = None,
    progress: bool = True,
) -> Run:
    """Train a network, or any model that an objective describes, many steps per dispatch.

    Args:
        model: a `Network`, or an objective `(params, batch, key) -> loss`. An objective needs
            `params`, and has no `loss`, `state`, `method`, `penalty` or `stream`.
        data: a `Batch` or a pair `(inputs, targets)`, a loader that gives either, or a function
            of a key that makes a fresh one. Wrap a JAX function in `jax.jit`, and it runs inside
            the compiled loop. An objective's batches may be any pytree of arrays.
        optimizer: an optax optimizer, or a trainer, which brings its own `loss`,
            `method`, `penalty` and `mesh`.
        steps: the number of updates. It is 1,000 if neither it nor `epochs` is given.
        key: seeds the weights, the batches, dropout and noise; `jax.random.key(0)` if not given.
        loss: as in `value_and_grad`; `squared_error` if not given.
        batch_size: the rows of a `Batch` to take per step, shuffled. All, if not given.
        validation: a `Batch`, a pair or a loader. The weights that do best on it are returned.
        directory: checkpoint there every 15 seconds, on Ctrl-C and on SIGTERM. The same call
            resumes. On a CPU it ends bit for bit where an unbroken run ends.
        epochs: the number of passes through the data. With `steps`, the first limit ends the run.
        params: the weights to start from, in place of fresh ones.
        state: the state x(0) to start each row from, in place of the cells' own. It has one
            row that serves all, or one for each row of the data and of the validation batch.
        method: as in `value_and_grad`.
        penalty: as in `value_and_grad`. The validation loss leaves it out.
        mesh: as in `value_and_grad`.
        stream: go through the rows of a `Batch` in order, this many time steps per
            update, with the state carried.
        validate_every: the steps between validations. With a loader or `epochs`, there is by
            default one after each pass. Otherwise they take about a tenth of the time, and are
            at least 10 steps apart.
        patience: stop after this many validations without a new best.
        metrics: functions by name, as in `score`, to measure at each validation. For an
            objective, each is a function `(params, batch, key)` that returns a batch's mean.
        monitor: the name of the metric that decides which weights are best, in place of the loss.
        maximize: whether more of that metric is better. By default it is only for
            `metrics.accuracy`, and for a metric named "accuracy".
        callback: it is called with the `Run` so far after each validation, or about twice a
            second if there are none. A true result stops the run.
        progress: show a progress bar, in a terminal or a notebook.

    Raises:
        Diverged: after ten steps in a row that are not finite, or if the run ends in such steps.
        ValueError: for bad arguments, and if the gradient is zero everywhere from the start.
        Interrupted: on Ctrl-C. Like any other exception during training, it has the `run` so far.

    Examples:
        >>> inputs = jax.random.normal(jax.random.key(0), (64, 20, 1))
        >>> data = jb.Batch(inputs, 0.1 * inputs.cumsum(1))
        >>> model = jb.Network(jb.GRU(16), jb.Dense(1))
        >>> run = jb.fit(model, data, optax.adam(1e-2), epochs=50, batch_size=16)
        >>> bool(run.history.loss[-1] < 0.01)
        True
    """
    _check_counts(steps=steps, epochs=epochs, batch_size=batch_size, stream=stream)
    _check_counts(validate_every=validate_every, patience=patience)
    _check_watchers(
        validation,
        callback,
        validate_every=validate_every,
        patience=patience,
        metrics=metrics or None,
        monitor=monitor,
    )
    watched = Monitor(checked_metrics(metrics or {}), monitor, maximize)
    key = key_or_default(key)
    weights_key, data_key, noise_key = jax.random.split(key, 3)
    options = {"loss": loss, "method": method, "penalty": penalty, "state": state, "stream": stream}
    task = task_of(model, optimizer, params, mesh=mesh, **options)
    source = sources.opened(
        data, task.arrays, task.is_network, data_key, epochs, directory is not None
    )
    task.prepare(sources.first_batch(source, task.arrays, data_key), weights_key)
    pauses, mesh = validation is not None or callback is not None, task.trainer.objective.mesh
    feed = sources.feed_of(source, task.checker({}), data_key, mesh, batch_size, stream, pauses)
    loop, validator = Loop(task.trainer, feed), None
    start = Progress.start(loop.start(task.params, noise_key), len(watched.metrics))
    if validation is not None:
        parts = Parts(task.checker(watched.metrics), validation, "validation")
        every = validate_every or task.trainer.steps_per_validation
        validator = Validator(
            task.trainer.objective, parts, watched, feed, every, epochs is not None
        )
    plan = Plan(*_limits(steps, epochs, source, feed), patience, callback, progress, task.whole)
    if directory is None:
        return Job(loop, validator, None, start, plan).run()

    settings = {
        **data_settings("data set", source, data, task.digest),
        **data_settings(
            "validation set", validator and validator.parts.source, validation, task.digest
        ),
        "key": digest_of_arrays(jax.random.key_data(key)),
        "batch_size or stream": [n and int(n) for n in (batch_size, stream)],
        "state": digest_of_arrays(state),
    }
    with owning(directory):
        checkpoint = Checkpoint(directory, task.header, Identity(loop, validator, start, settings))
        start = checkpoint.resume(start, watched, plan.steps)
        return Job(loop, validator, checkpoint, start, plan).run()


def _check_counts(**counts: Any) -> None:
    for name, n in counts.items():
        if n is not None:
            checked_count(name, n, least=0 if name == "steps" else 1)


def _check_watchers(validation: Any, callback: Any, **options: Any) -> None:
    for name, value in options.items():
        if value is not None and validation is None:
            raise ValueError(f"{name} needs a validation set.")
    if callback is not None and not callable(callback):
        raise ValueError(f"callback must be one function of the run, but got {callback!r}.")


def _limits(
    steps: int | None, epochs: int | None, source: Any, feed: Feed
) -> tuple[int, str, int | None]:
    """The first three fields of a `Plan`. A loader counts its own passes."""
    if epochs is None:
        steps = _USUAL_STEPS if steps is None else steps
        return steps, f"took all {steps} steps", steps
    is_loader = isinstance(source, Reader)
    by_epochs = epochs * (source.length if is_loader else feed.per_pass)
    if not is_loader and (steps is None or by_epochs <= steps):
        return by_epochs, f"took all {epochs} epochs", by_epochs
    expected = min(filter(None, (steps, by_epochs)), default=None)
    return sys.maxsize if steps is None else steps, f"took all {steps} steps", expected
