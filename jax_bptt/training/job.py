"""Driving the compiled loop, with pauses for validation, the callback and checkpoints."""

import contextlib
import math
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from jax_bptt.layers.contexts import Params
from jax_bptt.training import diagnosis
from jax_bptt.training.checkpoints import Checkpoint, before_ending
from jax_bptt.training.data.reader import Exhausted
from jax_bptt.training.loop import Loop, Pending
from jax_bptt.training.progress import Progress
from jax_bptt.training.run import Diverged, History, Interrupted, Run
from jax_bptt.training.validation import Validator

CHECKPOINT_SECONDS = 15.0
_DISPATCH_SECONDS = 0.5


class Plan(NamedTuple):
    """How long a run lasts, and what the user sees of it.

    Attributes:
        steps: the most steps. A loader's epochs may end it sooner.
        ending: why it ends, if it takes them all.
        expected: the steps for the progress bar, if they are known.
        patience: as in `fit`.
        callback: as in `fit`.
        shows_bar: `fit`'s `progress`.
        whole: gives weights the form in which the user gave them.
    """

    steps: int
    ending: str
    expected: int | None
    patience: int | None
    callback: Callable[[Run], Any] | None
    shows_bar: bool
    whole: Callable[[Params], Params]


class Job:
    """A run from `now` on."""

    def __init__(
        self,
        loop: Loop,
        validator: Validator | None,
        checkpoint: Checkpoint | None,
        now: Progress,
        plan: Plan,
    ) -> None:
        self.loop, self.feed, self.validator, self.checkpoint = (
            loop,
            loop.feed,
            validator,
            checkpoint,
        )
        self.now, self.plan, self._is_stuck, self._is_cleared = now, plan, False, False
        self._pending: tuple[Progress, Pending] | None = None

    def run(self) -> Run:
        try:
            on_signal = before_ending(lambda: self._keep(self._latest()))
            with on_signal if self.checkpoint else contextlib.nullcontext():
                run = self._train_and_keep()
        except KeyboardInterrupt:
            message = f"at step {self.now.step}; this exception's .run has the weights"
            raise Interrupted(message, self._as_run(self.now, "interrupted")) from None
        except Exception as error:
            vars(error)["run"] = self._as_run(self.now, "failed")
            error.add_note(f"At step {self.now.step}; this exception's .run has the weights.")
            raise
        if diagnosis.has_diverged(self.now, self.feed):
            raise self._diverged()
        for remark in diagnosis.remarks(self.now, run, self.feed):
            warnings.warn(remark, stacklevel=3)
        return run

    def _train_and_keep(self) -> Run:
        end, plan = None, self.plan
        try:
            options = {"total": plan.expected, "initial": self.now.step, "unit": "step"}
            with progress_bar(plan.shows_bar, **options) as bar:
                stopped = self._train(bar)
            self._require_gradient()
            end = self.now
            if self.validator and not end.is_scored:
                # It is not resumed from, so that the run can go on as a longer one would.
                end = self.validator.scored(end)
                self._is_called_off(end)
            return self._as_run(end, stopped)
        finally:
            self._keep(self.now, end)

    def _train(self, bar: tqdm) -> str:
        count, kept_at, every = 1, time.monotonic(), self.validator and self.validator.every
        while not (reason := self._pause()):
            if time.monotonic() - kept_at >= CHECKPOINT_SECONDS:
                self._keep(self.now)
                kept_at = time.monotonic()
            step, began = self.now.step, time.monotonic()
            try:
                self._advance(
                    min(count, self.plan.steps - step, every - step % every if every else count)
                )
            except Exhausted as end:
                if self.now.step == step:
                    return str(end)
            finally:
                self._show(bar)
            rate = (self.now.step - step) / max(time.monotonic() - began, 1e-6)
            count = math.ceil(rate * _DISPATCH_SECONDS) if jax.process_count() == 1 else 16
            if not self.validator and self._is_called_off(self.now):
                return "stopped by the callback"
        return reason

    def _pause(self) -> str | None:
        """Validate if that is due, and give the reason to stop if there is one."""
        plan, validator = self.plan, self.validator
        if validator and validator.is_due(self.now.step) and not self.now.is_scored:
            self.now = validator.scored(self.now)
            if self._is_called_off(self.now):
                return "stopped by the callback"
        now = self.now
        if validator and plan.patience and now.best and now.best.tries >= plan.patience:
            return f"no better validation {validator.monitor.name} in {plan.patience} tries"
        if self.feed.is_constant and (reason := self.loop.trainer.reason(now.state.train)):
            return reason
        if now.step >= plan.steps or now.is_failing:
            return plan.ending
        if now.step >= diagnosis.idle_steps(self.feed):
            self._require_gradient()
        return None

    def _advance(self, count: int) -> None:
        """Whatever ends it, `now` has the steps that were dispatched."""
        try:
            for pending in self.loop.advance(self.now.state, self.now.step, count):
                self._pending = self.now, pending
        finally:
            self.now, self._pending = self._latest(), None

    def _latest(self) -> Progress:
        before, pending = self._pending or (self.now, None)
        return before.after(*pending.wait()) if pending and pending.is_whole else before

    def _is_called_off(self, now: Progress) -> bool:
        callback = self.plan.callback
        return callback is not None and bool(callback(self._as_run(now, "")))

    def _show(self, bar: tqdm) -> None:
        now, validator = self.now, self.validator
        if bar.disable or not now.step:
            return
        shown = {"loss": float(now.records.rows[-1, 0])}
        if validator and now.best:
            shown[f"best {validator.monitor.name}"] = validator.monitor.sign * now.best.cost
        bar.set_postfix(shown, refresh=False)
        bar.update(now.step - bar.n)

    def _keep(self, now: Progress, end: Progress | None = None) -> None:
        """A run that cannot go on is not kept, so that its directory is free for a mended one."""
        if (
            self.checkpoint
            and now.step
            and not (self._is_stuck or diagnosis.has_diverged(now, self.feed))
        ):
            self.checkpoint.keep(now, (end or now).result[0])

    def _require_gradient(self) -> None:
        if self._is_cleared:
            return
        (losses, norms), state = self.now.records.rows.T, self.now.state
        self._is_cleared = bool(norms.any() or losses.any())
        if (
            losses.any()
            and not norms.any()
            and self.loop.trainer.needs_gradient(state.train.params)
        ):
            self._is_stuck = True
            raise ValueError(
                f"The model cannot learn: its gradient was zero everywhere in all {len(norms)} "
                f"steps. {diagnosis.why_no_gradient(self.loop, state)}"
            )

    def _diverged(self) -> Diverged:
        params, updates = diagnosis.before_divergence(self.now, self.loop, self.validator)
        run = self._as_run(self.now, "diverged")
        if self.checkpoint:
            self.checkpoint.amend(params)
        return Diverged(
            f"{diagnosis.why_diverged(self.now, self.feed)} This exception's .run.params holds "
            f"the weights of step {updates}.",
            run._replace(params=self.plan.whole(params), step=updates),
        )

    def _as_run(self, now: Progress, stopped: str) -> Run:
        """The history of a run that goes on is not copied, since that would take ever longer."""
        tables = (np.array(x.rows) if stopped else x.rows for x in (now.records, now.scores))
        (loss, grad_norm), (steps, validation_loss, *metrics) = (x.T for x in tables)
        named = dict(zip(self.validator.monitor.metrics if self.validator else (), metrics))
        history = History(loss, grad_norm, steps.astype(int), validation_loss, named)
        (params, step), whole = now.result, self.plan.whole
        return Run(whole(params), history, step, stopped, whole(now.last[0]))


def progress_bar(show: bool, **options: Any) -> tqdm:
    """A bar that shows in terminals and notebooks, and not in logs."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(disable=not (show and watched), dynamic_ncols=True, **options)
