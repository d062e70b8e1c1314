"""Many training steps in one dispatch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jax_bptt.engine.precision import float_dtype
from jax_bptt.layers.contexts import Params
from jax_bptt.network.sharding import replicate
from jax_bptt.training.feeds import Feed
from jax_bptt.training.optimizers import select
from jax_bptt.training.trainer import Info, Trainer, TrainState

MOST_STEPS = 4096
MOST_FAILURES = 10


class Trend(NamedTuple):
    """Two sets of weights from before the loss began to rise, to go on from after a divergence.

    The recent ones are better if the data have got harder, and the best ones if the run has
    wandered far off before it failed.

    Attributes:
        mean: a running mean of the loss over about ten steps.
        least: the least that mean has been.
        recent: the last weights whose loss was no more than `mean`, with their step.
        best: the same for `least`.
    """

    mean: Array
    least: Array
    recent: tuple[Params, Array]
    best: tuple[Params, Array]

    def after(self, train: TrainState, info: Info) -> "Trend":
        loss, counts = info.loss.astype(self.mean.dtype), info.finite & (info.grad_norm > 0)
        mean = jnp.where(jnp.isinf(self.mean), loss, 0.9 * self.mean + 0.1 * loss)
        mean, now = jnp.where(counts, mean, self.mean), (train.learned, train.step)
        recent = _replaced(counts & (loss <= self.mean), now, self.recent)
        best = _replaced(counts & (loss <= self.least), now, self.best)
        return Trend(mean, jnp.minimum(self.least, mean), recent, best)


class LoopState(NamedTuple):
    """All that the compiled loop carries.

    Attributes:
        train: the trainer's state.
        memory: the feed's.
        good: the last weights that gave a finite loss and update.
        failures: the steps in a row that did not.
        skipped: all the steps that did not.
        trend: where the loss is heading.
    """

    train: TrainState
    memory: Any
    good: Params
    failures: Array
    skipped: Array
    trend: Trend


class Flight(NamedTuple):
    """Dispatches that may still be running: the state after them, and what each records."""

    state: LoopState
    results: tuple[tuple[Any, Any], ...]

    @property
    def is_whole(self) -> bool:
        """The next dispatch uses up the state."""
        return not any(x.is_deleted() for x in jax.tree.leaves(self.state))

    def landed(self) -> tuple[LoopState, np.ndarray]:
        """Wait for the state, and for the loss and gradient norm of each step as a row."""
        rows = [np.asarray(records)[: int(done)] for done, records in self.results]
        return self.state, np.concatenate(rows)


class Loop:
    """Its length is an argument, so it compiles once and pauses leave no trace in the result."""

    def __init__(self, trainer: Trainer, feed: Feed) -> None:
        self.trainer, self.feed = trainer, feed
        self._compiled = jax.jit(functools.partial(_run, trainer, feed), donate_argnums=0)

    def start(self, params: Params, key: Array) -> LoopState:
        zero = jnp.zeros((), jnp.int32)
        train = self.trainer.start(params, key, self.feed.rows, self.feed.example())
        unknown = jnp.full((), jnp.inf, jnp.float32)
        trend = Trend(unknown, unknown, (train.params, zero), (train.params, zero))
        state = LoopState(train, self.feed.memory, train.params, zero, zero, trend)
        return replicate(self.trainer.objective.mesh, state)

    def advance(self, state: LoopState, step: int, count: int) -> Iterator[Flight]:
        """Dispatch up to `count` steps from `step`, in one piece or in several."""
        flight = Flight(_copied(state), ())

        def is_busy() -> bool:
            """Whether a dispatch waits behind another. All processes must give the same answer."""
            if jax.process_count() > 1:
                return True
            return len(flight.results) > 1 and not flight.results[-2][0].is_ready()

        for arrays, steps in self.feed.pieces(step, min(count, MOST_STEPS), is_busy):
            state, *result = self._compiled(flight.state, arrays, np.int32(steps))
            yield (flight := Flight(state, (*flight.results, tuple(result))))

    def loss_until(self, last: int) -> Callable[[Params], float]:
        """The loss of any weights, summed over the batches of ten steps that have been taken."""
        steps = range(max(last - 9, 0), last + 1)

        @jax.jit
        def evaluate(params: Params, arrays: Any, step: Array) -> Array:
            def loss(*given: Any) -> Array:
                return self.trainer.objective.evaluate(params, *given).totals.mean()

            return self.feed.feed(loss, arrays, step, self.feed.memory)

        return lambda w: sum(float(evaluate(w, self.feed.again(k), np.int32(k))) for k in steps)


@jax.jit
def _copied(state: LoopState) -> LoopState:
    """The loop works in place, and others may hold the arrays that it starts from."""
    return jax.tree.map(jnp.copy, state)


def _replaced(condition: Array, new: Any, old: Any) -> Any:
    """`select` for weights. On a CPU a loop of at most one round spares reading the old ones."""

    def by_loop(condition: Array, new: Any, old: Any) -> Any:
        new = optax.tree.cast_like(new, old)
        return lax.while_loop(
            lambda x: x[0], lambda _: (jnp.asarray(False), new), (condition, old)
        )[1]

    return lax.platform_dependent(condition, new, old, cpu=by_loop, default=select)


def _run(
    trainer: Trainer, feed: Feed, state: LoopState, arrays: Any, count: Array
) -> tuple[LoopState, Array, Array]:
    def goes_on(carry: Any) -> Array:
        state, done, *_ = carry
        stopped = trainer.has_stopped(state.train) & feed.is_constant
        return (done < count) & (state.failures < MOST_FAILURES) & ~stopped

    def step(carry: Any) -> Any:
        (train, memory, good, failures, skipped, trend), done, records = carry
        update = functools.partial(trainer.update, train)
        new, info = feed.feed(update, arrays, train.step, memory)
        carried = None if memory is None else info.state
        memory = select(info.finite, carried, memory)
        good = _replaced(info.finite, train.learned, good)
        failed = (~info.finite).astype(jnp.int32)
        counts = (failures + 1) * failed, skipped + failed
        state = LoopState(new, memory, good, *counts, trend.after(train, info))
        record = jnp.stack([x.astype(records.dtype) for x in (info.loss, info.grad_norm)])
        return state, done + 1, lax.dynamic_update_index_in_dim(records, record, done, 0)

    wide = float_dtype(state.good).itemsize > 4
    records = jnp.zeros((MOST_STEPS, 2), jnp.float64 if wide else jnp.float32)
    return lax.while_loop(goes_on, step, (state, jnp.zeros_like(count), records))
