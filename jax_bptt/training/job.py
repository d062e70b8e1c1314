"""Driving the compiled loop: validation, checkpoints, progress, and how a run ends."""

import contextlib
import dataclasses
import math
import sys
import time
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from jax_bptt.layers.contexts import Params, State, shape_of
from jax_bptt.network.batch import Batch
from jax_bptt.network.sharding import replicate
from jax_bptt.training import feeds
from jax_bptt.training.checkpoints import Checkpoint, before_ending
from jax_bptt.training.diagnosis import why_no_gradient
from jax_bptt.training.loop import Loop
from jax_bptt.training.progress import Progress
from jax_bptt.training.trainer import Trainer

CHECKPOINT_SECONDS = 15.0
_DISPATCH_SECONDS = 0.25
_IDLE_STEPS = 10


class History(NamedTuple):
    """NumPy arrays: the loss and gradient norm of every step, and every validation."""

    loss: np.ndarray
    grad_norm: np.ndarray
    validation_step: np.ndarray
    validation_loss: np.ndarray


class Run(NamedTuple):
    """What `fit` returns.

    Attributes:
        params: the weights that did best on validation, or else the last ones. After a
            divergence they are from before the loss began to rise.
        history: the losses and gradient norms.
        step: the number of updates that led to `params`.
        stopped: why training ended.
        last_params: the last weights, however they did on validation.
    """

    params: Params
    history: History
    step: int
    stopped: str
    last_params: Params


class Diverged(FloatingPointError):
    """Training ran into NaN or infinity. `run` holds the weights from before, and the history."""

    def __init__(self, message: str, run: Run | None = None) -> None:
        super().__init__(message)
        self.run = run


class Interrupted(KeyboardInterrupt):
    """Ctrl-C. What there is so far is `run` from `fit`, or `plant` from `identify`."""

    def __init__(self, message: str, run: Run | None = None, plant: Any = None) -> None:
        super().__init__(message)
        self.run, self.plant = run, plant


class Judge:
    """The validation loss, without dropout, noise or penalty."""

    def __init__(
        self, chosen: Trainer, batch: Batch, state: State, feed: feeds.Feed, every: int | None
    ) -> None:
        objective = dataclasses.replace(chosen.objective, penalty=None)
        size = math.prod(shape_of(batch.inputs))
        # A forward pass takes about a third of a training step's time.
        usual = max(10, math.ceil(3 * size / max(feed.size, 1)))
        self.every = int(every or chosen.steps_per_validation or usual)
        self._given = replicate(objective.mesh, (batch, state))
        self._loss = jax.jit(lambda params, x: objective.evaluate(params, *x).totals.mean())

    def loss(self, params: Params) -> float:
        return float(self._loss(params, self._given))

    def scored(self, now: Progress) -> Progress:
        return now if now.is_scored else now.scored(self.loss(now.state.train.learned))


class Job:
    """A run from `now` on."""

    def __init__(
        self, loop: Loop, judge: Judge | None, checkpoint: Checkpoint | None, now: Progress
    ) -> None:
        self.loop, self.feed, self.judge, self.checkpoint = loop, loop.feed, judge, checkpoint
        self.now, self._is_stuck, self._is_cleared = now, False, False

    def run(self, steps: int, patience: int | None, show: bool) -> Run:
        try:
            with before_ending(self._keep) if self.checkpoint else contextlib.nullcontext():
                run = self._train_and_keep(steps, patience, show)
        except KeyboardInterrupt:
            message = f"at step {self.now.step}; this exception's .run has the weights"
            raise Interrupted(message, _as_run(self.now, "interrupted")) from None
        except Exception as error:
            vars(error)["run"] = _as_run(self.now, "failed")
            error.add_note(f"At step {self.now.step}; this exception's .run has the weights.")
            raise
        if self._has_diverged():
            raise self._diverged()
        for remark in self._remarks(run):
            warnings.warn(remark, stacklevel=3)
        return run

    def _train_and_keep(self, steps: int, patience: int | None, show: bool) -> Run:
        end = None
        try:
            with progress_bar(show, total=steps, initial=self.now.step, unit="step") as bar:
                stopped = self._train(steps, patience, bar)
            self._require_gradient()
            # This last validation is not resumed from, so the run can go on as a longer one would.
            end = self.judge.scored(self.now) if self.judge else self.now
            return _as_run(end, stopped)
        finally:
            self._keep(end)

    def _train(self, steps: int, patience: int | None, bar: tqdm) -> str:
        count, kept_at = 1, time.monotonic()
        while True:
            if self.judge and self.now.step % self.judge.every == 0:
                self.now = self.judge.scored(self.now)
            if patience and self.now.best and self.now.best.tries >= patience:
                return f"no better validation loss in {patience} tries"
            if self.feed.is_constant and (reason := self.loop.trainer.reason(self.now.state.train)):
                return reason
            if self.now.step >= steps or self.now.is_failing:
                return f"took all {steps} steps"
            if self.now.step >= max(self.feed.per_pass, _IDLE_STEPS):
                self._require_gradient()
            if time.monotonic() - kept_at >= CHECKPOINT_SECONDS:
                self._keep()
                kept_at = time.monotonic()

            step, began = self.now.step, time.monotonic()
            pause = self.judge.every - step % self.judge.every if self.judge else steps
            count = min(count, pause, steps - step)
            try:
                state, records = self.loop.advance(self.now.state, step, count)
            except feeds.Exhausted as end:
                return str(end)
            self.now = self.now.after(state, records)
            rate = len(records) / max(time.monotonic() - began, 1e-6)
            count = math.ceil(rate * _DISPATCH_SECONDS) if jax.process_count() == 1 else 16
            best = {"best": self.now.best.loss} if self.now.best else {}
            bar.set_postfix({"loss": float(records[-1, 0]), **best}, refresh=False)
            bar.update(len(records))

    def _keep(self, end: Progress | None = None) -> None:
        """A run that cannot go on is not kept, so that its directory is free for a mended one."""
        now = self.now
        if self.checkpoint and now.step and not (self._is_stuck or self._has_diverged()):
            self.checkpoint.keep(now, (end or now).result[0])

    def _require_gradient(self) -> None:
        if self._is_cleared:
            return
        (losses, norms), state = np.concatenate(self.now.records).T, self.now.state
        self._is_cleared = bool(norms.any() or losses.any())
        if (
            losses.any()
            and not norms.any()
            and self.loop.trainer.needs_gradient(state.train.params)
        ):
            self._is_stuck = True
            raise ValueError(
                f"The network cannot learn: its gradient was zero everywhere in all {len(norms)} "
                f"steps. {why_no_gradient(self.loop, state)}"
            )

    def _has_diverged(self) -> bool:
        """One failure at the end may be one bad batch, if the batches differ and all was well."""
        now = self.now
        if (failures := int(now.state.failures)) != 1:
            return failures > 1
        usual = max(abs(now.records[0][0, 0]), abs(float(now.state.trend.least)))
        return now.step == 1 or self.feed.is_constant or float(now.state.trend.mean) > 1e3 * usual

    def _diverged(self) -> Diverged:
        trend, judge = self.now.state.trend, self.judge
        best = [] if self.now.best is None else [self.now.best[:2]]
        loss = judge.loss if judge else self.loop.loss_until(int(trend.recent[1]))
        kept = [*best, trend.best, trend.recent]
        params, updates = kept[np.nan_to_num([loss(w) for w, _ in kept], nan=np.inf).argmin()]
        run = _as_run(self.now, "diverged")._replace(params=params, step=int(updates))
        if self.checkpoint:
            self.checkpoint.amend(run.params)
        step = self.now.step - int(self.now.state.failures)
        advice = (
            "Try a smaller learning rate, optax.clip_by_global_norm, or scaling the inputs "
            "and targets to about 1."
        )
        try:
            self.feed.recheck(step)
        except ValueError as error:
            advice = str(error)
        return Diverged(
            f"Training diverged at step {step}: the loss or the update was not finite. {advice} "
            f"This exception's .run.params holds the weights of step {run.step}.",
            run,
        )

    def _remarks(self, run: Run) -> list[str]:
        remarks, (losses, norms, *_) = [], run.history
        if skipped := int(self.now.state.skipped):
            remarks.append(f"fit left out {skipped} updates that were not finite.")
        if self.judge and run.step == 0 < self.now.step:
            remarks.append(
                "No validation beat the first, so run.params are the weights it started from. "
                "The trained ones are run.last_params."
            )
        since = int(np.flatnonzero(norms).max(initial=-1)) + 1
        if 0 < since <= len(norms) - max(self.feed.per_pass, _IDLE_STEPS) and losses[since:].all():
            remarks.append(
                f"The gradient has been zero everywhere since step {since}, though the loss is "
                "not. Too large an update may have killed or saturated all units."
            )
        return [*remarks, *self.feed.remarks(self.now.step)]


def _as_run(now: Progress, stopped: str) -> Run:
    (loss, grad_norm), (steps, scores) = (np.concatenate(x).T for x in (now.records, now.scores))
    params, step = now.result
    history = History(loss, grad_norm, steps.astype(int), scores)
    return Run(params, history, step, stopped, now.last[0])


def progress_bar(show: bool, **options: Any) -> tqdm:
    """A bar that shows in terminals and notebooks, and not in logs."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(disable=not (show and watched), dynamic_ncols=True, **options)
