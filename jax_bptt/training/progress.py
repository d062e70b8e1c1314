"""Where a run stands."""

import math
from typing import NamedTuple

import numpy as np

from jax_bptt.layers.contexts import Params
from jax_bptt.training.loop import MOST_FAILURES, LoopState

Rows = tuple[np.ndarray, ...]
"""A table in a few parts, so that adding to it does not copy all of it."""


class Best(NamedTuple):
    """The weights with the least validation loss, and the validations since."""

    params: Params
    step: int
    loss: float
    tries: int


class Progress(NamedTuple):
    """It is replaced whole and never changed, so Ctrl-C or a signal finds it consistent.

    Attributes:
        step: the steps taken.
        state: the compiled loop's state.
        records: each step's loss and gradient norm.
        scores: the step and the loss of each validation.
        best: the best of those, if there are any.
    """

    step: int
    state: LoopState
    records: Rows = (np.zeros((0, 2), np.float32),)
    scores: Rows = (np.zeros((0, 2)),)
    best: Best | None = None

    @property
    def is_scored(self) -> bool:
        return self.best is not None and self.scores[-1][-1, 0] == self.step

    @property
    def is_failing(self) -> bool:
        return int(self.state.failures) >= MOST_FAILURES

    @property
    def last(self) -> tuple[Params, int]:
        """The last weights that have not failed, and the number of updates that led to them."""
        if failures := int(self.state.failures):
            return self.state.good, max(self.step - failures - 1, 0)
        return self.state.train.learned, self.step

    @property
    def result(self) -> tuple[Params, int]:
        """The same, for the weights to give the user."""
        return self.last if self.best is None else self.best[:2]

    def after(self, state: LoopState, records: np.ndarray) -> "Progress":
        step = self.step + len(records)
        return self._replace(step=step, state=state, records=_with_rows(self.records, records))

    def scored(self, loss: float) -> "Progress":
        best = Best(self.state.train.learned, self.step, math.inf if math.isnan(loss) else loss, 0)
        if self.best is not None and not best.loss < self.best.loss:
            best = self.best._replace(tries=self.best.tries + 1)
        scores = _with_rows(self.scores, np.array([[self.step, loss]]))
        return self._replace(scores=scores, best=best)


def best_of(scores: np.ndarray, params: Params) -> Best | None:
    """Given all the scores, and the weights that had the least."""
    if not len(scores):
        return None
    losses = np.where(np.isnan(scores[:, 1]), np.inf, scores[:, 1])
    i = int(losses.argmin())
    return Best(params, int(scores[i, 0]), float(losses[i]), len(scores) - 1 - i)


def _with_rows(table: Rows, rows: np.ndarray) -> Rows:
    parts = [*table, rows]
    # Joining like sizes keeps the parts few, and the copying near linear.
    while len(parts) > 1 and len(parts[-2]) <= len(parts[-1]):
        parts[-2:] = [np.concatenate(parts[-2:])]
    return tuple(parts)
