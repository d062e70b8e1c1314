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
        return progress.scored(float(self._loss(progress.state.train.params, self._examples)))


@dataclasses.dataclass
class Job:
    loop: Loop
    feed: feeds.Feed
    judge: Judge | None
    store: Directory | None
    now: Progress

    def run(self, steps: int, patience: int | None, show: bool) -> Run:
        try:
            with progress_bar(show, total=steps, initial=self.now.step, unit="step") as bar:
                stopped = self._train(steps, patience, bar)
        except KeyboardInterrupt:
            message = f"at step {self.now.step}; this exception's .run has the weights"
            raise Interrupted(message, _result(self.now, "interrupted")) from None
        finally:
            # A run that was failing is not kept, so the last sound checkpoint stays.
            if self.store and (self.now.step and int(self.now.state.failures) < MOST_FAILURES):
                self.store.keep(self.now)
        if failures := int(self.now.state.failures):
            raise self._diverged(self.now.step - failures)
        if skipped := int(self.now.state.skipped):
            warnings.warn(f"fit left out {skipped} updates that were not finite.", stacklevel=3)
        # This last validation is not kept, so that the run can go on as a longer one would.
        return _result(self.judge.scored(self.now) if self.judge else self.now, stopped)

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
                self.store.keep(self.now)
                kept_at = time.monotonic()

            step, began = self.now.step, time.monotonic()
            pause = self.judge.every - step % self.judge.every if self.judge else steps
            state, records = self.loop.advance(
                self.now.state, step, min(count, pause, steps - step)
            )
            self.now = self.now.after(state, records)
            rate = len(records) / max(time.monotonic() - began, 1e-6)
            count = math.ceil(rate * _DISPATCH_SECONDS) if jax.process_count() == 1 else 16
            best = {"best": self.now.scores[self.now.best_index][1]} if self.now.scores else {}
            bar.set_postfix({"loss": float(records[-1, 0]), **best}, refresh=False)
            bar.update(len(records))

    def _diverged(self, step: int) -> Diverged:
        run = _result(self.now, "diverged")
        if not self.now.scores:
            run = run._replace(params=self.now.state.good, step=max(step - 1, 0))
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
            run,
        )


def progress_bar(show: bool, **options: Any) -> tqdm:
    """A bar for a person to watch. It stays out of logs."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(disable=not (show and watched), dynamic_ncols=True, **options)


def _result(progress: Progress, stopped: str) -> Run:
    scores = np.reshape(progress.scores, (-1, 2))
    loss, grad_norm = np.concatenate(progress.records).T
    history = History(loss, grad_norm, scores[:, 0].astype(int), scores[:, 1])
    if not progress.scores:
        return Run(progress.state.train.params, history, progress.step, stopped)
    return Run(progress.best, history, progress.scores[progress.best_index][0], stopped)
