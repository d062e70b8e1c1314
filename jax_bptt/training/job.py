"""Driving the compiled loop: validation, checkpoints, progress, and how a run ends."""

import dataclasses
import math
import sys
import time
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from jax_bptt.cells.base import Params
from jax_bptt.network.batch import Batch
from jax_bptt.network.sharding import replicate
from jax_bptt.training import feeds
from jax_bptt.training.loop import MOST_FAILURES, Loop
from jax_bptt.training.progress import Directory, Progress
from jax_bptt.training.trainer import Trainer

CHECKPOINT_SECONDS = 15.0
_DISPATCH_SECONDS = 0.25


class History(NamedTuple):
    """NumPy arrays: the loss and gradient norm of every step, and every validation."""

    loss: np.ndarray
    grad_norm: np.ndarray
    validation_step: np.ndarray
    validation_loss: np.ndarray


class Run(NamedTuple):
    """What `fit` returns.

    Attributes:
        params: the weights that did best on validation, or else the last ones.
        history: the losses and gradient norms.
        step: the number of updates that led to `params`.
        stopped: why training ended.
    """

    params: Params
    history: History
    step: int
    stopped: str


class Diverged(FloatingPointError):
    """Training ran into NaN or infinity. `run` holds the last good weights and the history."""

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
        self, chosen: Trainer, params: Params, batch: Batch, feed: feeds.Feed, every: int | None
    ) -> None:
        objective = dataclasses.replace(chosen.objective, penalty=None)
        examples = feeds.checked_for_training(objective, params, batch, "validation")
        size = math.prod(examples.sequences.inputs.shape[:2])
        # A forward pass takes about a third of a training step's time.
        usual = max(10, math.ceil(3 * size / max(feed.size, 1)))
        self.every = int(every or chosen.steps_per_validation or usual)
        self._examples = replicate(objective.mesh, examples)
        self._loss = jax.jit(lambda params, x: objective.evaluate(params, x).totals.mean())

    def scored(self, progress: Progress) -> Progress:
        if progress.scores and progress.scores[-1][0] == progress.step:
            return progress
        return progress.scored(float(self._loss(progress.state.train.learned, self._examples)))


@dataclasses.dataclass
class Job:
    loop: Loop
    feed: feeds.Feed
    judge: Judge | None
    store: Directory | None
    now: Progress

    def run(self, steps: int, patience: int | None, show: bool) -> Run:
        try:
            run = self._train_and_keep(steps, patience, show)
        except KeyboardInterrupt:
            message = f"at step {self.now.step}; this exception's .run has the weights"
            raise Interrupted(message, _result(self.now, "interrupted")) from None
        except Exception as error:
            vars(error)["run"] = _result(self.now, "failed")
            error.add_note(f"At step {self.now.step}; this exception's .run has the weights.")
            raise
        # One failure at the end may be one bad batch, if the batches differ.
        if int(self.now.state.failures) > (self.now.step > 1 and not self.feed.is_constant):
            raise self._diverged()
        if skipped := int(self.now.state.skipped):
            warnings.warn(f"fit left out {skipped} updates that were not finite.", stacklevel=3)
        if self.judge and run.step == 0 < self.now.step:
            message = "No validation beat the first, so fit returns the weights it started from."
            warnings.warn(message, stacklevel=3)
        return run

    def _train_and_keep(self, steps: int, patience: int | None, show: bool) -> Run:
        end = None
        try:
            with progress_bar(show, total=steps, initial=self.now.step, unit="step") as bar:
                stopped = self._train(steps, patience, bar)
            # This last validation is not resumed from, so the run can go on as a longer one would.
            end = self.judge.scored(self.now) if self.judge else self.now
            return _result(end, stopped)
        finally:
            # A run that was failing is not kept, so the last sound checkpoint stays.
            if self.store and (self.now.step and int(self.now.state.failures) < MOST_FAILURES):
                self.store.keep(self.now, (end or self.now).result[0])

    def _train(self, steps: int, patience: int | None, bar: tqdm) -> str:
        count, kept_at = 1, time.monotonic()
        while True:
            if self.judge and self.now.step % self.judge.every == 0:
                self.now = self.judge.scored(self.now)
            if patience and len(self.now.scores) - 1 - self.now.best_index >= patience:
                return f"no better validation loss in {patience} tries"
            if self.feed.is_constant and (reason := self.loop.trainer.reason(self.now.state.train)):
                return reason
            if self.now.step >= steps or int(self.now.state.failures) >= MOST_FAILURES:
                return f"took all {steps} steps"
            if self.store and time.monotonic() - kept_at >= CHECKPOINT_SECONDS:
                self.store.keep(self.now, self.now.result[0])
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
            best = {"best": self.now.scores[self.now.best_index][1]} if self.now.scores else {}
            bar.set_postfix({"loss": float(records[-1, 0]), **best}, refresh=False)
            bar.update(len(records))

    def _diverged(self) -> Diverged:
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
            "This exception's .run.params holds the last good weights.",
            _result(self.now, "diverged"),
        )


def progress_bar(show: bool, **options: Any) -> tqdm:
    """A bar for a person to watch. It stays out of logs."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(disable=not (show and watched), dynamic_ncols=True, **options)


def _result(progress: Progress, stopped: str) -> Run:
    scores = np.reshape(progress.scores, (-1, 2))
    loss, grad_norm = np.concatenate(progress.records).T
    history = History(loss, grad_norm, scores[:, 0].astype(int), scores[:, 1])
    params, step = progress.result
    return Run(params, history, step, stopped)
