"""Many training steps in one dispatch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_bptt.engine.precision import float_dtype
from jax_bptt.layers.contexts import Params
from jax_bptt.network.sharding import replicate
from jax_bptt.training.data.feeds import Feed
from jax_bptt.training.data.stacks import MOST_PENDING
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

    def after(self, now: tuple[Any, Array], info: Info) -> "Trend":
        """`now` has the weights that the step saw, and its number."""
        loss, counts = info.loss.astype(self.mean.dtype), info.finite & (info.grad_norm > 0)
        mean = jnp.where(jnp.isinf(self.mean), loss, 0.9 * self.mean + 0.1 * loss)
        mean = jnp.where(counts, mean, self.mean)
        recent = select(counts & (loss <= self.mean), now, self.recent)
        best = select(counts & (loss <= self.least), now, self.best)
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


class _Carry(NamedTuple):
    """A `LoopState` that has slots of `copies` in place of its three sets of earlier weights.

    A step then copies the weights once, to a free slot, however many of the three they become.
    `slot` is that of the present weights.
    """

    state: LoopState
    copies: Params
    slot: Array


class Pending(NamedTuple):
    """Dispatches that may still be running: the carry after them, and what each records."""

    carry: _Carry
    results: tuple[tuple[Any, Any], ...]

    @property
    def is_whole(self) -> bool:
        """The next dispatch uses up the carry."""
        return not any(x.is_deleted() for x in jax.tree.leaves(self.carry))

    def wait(self) -> tuple[LoopState, np.ndarray]:
        """Wait for the state, and for the loss and gradient norm of each step as a row."""
        state = _as_state(self.carry)
        return state, np.concatenate([np.asarray(x)[: int(done)] for done, x in self.results])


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

    def advance(self, state: LoopState, step: int, count: int) -> Iterator[Pending]:
        """Dispatch up to `count` steps from `step`, in one piece or in several."""
        pending = Pending(_as_carry(state), ())

        def is_busy() -> bool:
            """Whether a dispatch waits behind another."""
            return len(pending.results) > 1 and not pending.results[-2][0].is_ready()

        for arrays, steps in self.feed.pieces(step, min(count, MOST_STEPS), is_busy):
            carry, *result = self._compiled(pending.carry, arrays, np.int32(steps))
            yield (pending := Pending(carry, (*pending.results, tuple(result))))
            if len(pending.results) > MOST_PENDING:
                pending.results[-MOST_PENDING - 1][0].block_until_ready()

    def loss_until(self, last: int) -> Callable[[Params], float]:
        """The loss of any weights, summed over the batches of ten steps that have been taken."""
        steps = range(max(last - 9, 0), last + 1)

        @jax.jit
        def evaluate(params: Params, arrays: Any, step: Array) -> Array:
            def loss(*given: Any) -> Array:
                return self.trainer.objective.evaluate(params, *given).totals.mean()

            return self.feed.feed(loss, arrays, step, self.feed.memory)

        return lambda w: sum(float(evaluate(w, self.feed.again(k), np.int32(k))) for k in steps)


def _earlier(state: LoopState) -> list[Any]:
    return [state.good, state.trend.recent[0], state.trend.best[0]]


def _with_earlier(state: LoopState, good: Any, recent: Any, best: Any) -> LoopState:
    trend = state.trend
    trend = trend._replace(recent=(recent, trend.recent[1]), best=(best, trend.best[1]))
    return jax.tree.map(jnp.copy, state._replace(good=good, trend=trend))


@jax.jit
def _as_carry(state: LoopState) -> _Carry:
    """The loop works in place, so this and `_as_state` share no array with their argument."""
    copies = jax.tree.map(lambda *x: jnp.stack(x), state.train.learned, *_earlier(state))
    present, *slots = jnp.arange(4, dtype=jnp.int32)
    return _Carry(_with_earlier(state, *slots), copies, present)


@jax.jit
def _as_state(carry: _Carry) -> LoopState:
    def weights(slot: Array) -> Params:
        return jax.tree.map(lambda x: x[slot], carry.copies)

    return _with_earlier(carry.state, *map(weights, _earlier(carry.state)))


def _run(
    trainer: Trainer, feed: Feed, carry: _Carry, arrays: Any, count: Array
) -> tuple[_Carry, Array, Array]:
    def goes_on(so_far: Any) -> Array:
        (state, *_), done, _ = so_far
        stopped = trainer.has_stopped(state.train) & feed.is_constant
        return (done < count) & (state.failures < MOST_FAILURES) & ~stopped

    def step(so_far: Any) -> Any:
        ((train, memory, good, failures, skipped, trend), copies, slot), done, records = so_far
        new, info = feed.feed(functools.partial(trainer.update, train), arrays, train.step, memory)
        carried = None if memory is None else info.state
        memory, good = select(info.finite, (carried, slot), (memory, good))
        failed = (~info.finite).astype(jnp.int32)
        counts = (failures + 1) * failed, skipped + failed
        state = LoopState(new, memory, good, *counts, trend.after((slot, train.step), info))

        slots = jnp.arange(4, dtype=jnp.int32)
        free = lax.argmin((slots[:, None] == jnp.stack(_earlier(state))[None]).any(1), 0, jnp.int32)
        copies = jax.tree.map(lambda x, w: _put(x, w, free), copies, new.learned)
        record = jnp.stack([x.astype(records.dtype) for x in (info.loss, info.grad_norm)])
        return _Carry(state, copies, free), done + 1, _put(records, record, done)

    wide = float_dtype(carry.copies).itemsize > 4
    records = jnp.zeros((MOST_STEPS, 2), jnp.float64 if wide else jnp.float32)
    return lax.while_loop(goes_on, step, (carry, jnp.zeros_like(count), records))


def _put(table: Array, row: Array, index: Array) -> Array:
    return lax.dynamic_update_index_in_dim(table, row, index, 0)
