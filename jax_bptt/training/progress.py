"""Where a run stands."""

from typing import NamedTuple

import numpy as np

from jax_bptt.layers.contexts import Params
from jax_bptt.training.loop import MOST_FAILURES, LoopState


class Table(NamedTuple):
    """The first rows of a larger array, so that adding rows seldom copies the others.

    A longer table shares that array, and writes only past these rows.
    """

    buffer: np.ndarray
    length: int = 0

    @property
    def rows(self) -> np.ndarray:
        view = self.buffer[: self.length]
        view.flags.writeable = False
        return view

    def with_rows(self, rows: np.ndarray) -> "Table":
        buffer, length = self.buffer, self.length + len(rows)
        if length > len(buffer):
            buffer = np.empty((2 * length, buffer.shape[1]), np.result_type(buffer, rows))
            buffer[: self.length] = self.rows
        buffer[self.length : length] = rows
        return Table(buffer, length)


class Best(NamedTuple):
    """The weights with the least `Monitor.cost`, and the validations since."""

    params: Params
    step: int
    cost: float
    tries: int


class Progress(NamedTuple):
    """It is replaced whole and never changed, so Ctrl-C or a signal finds it consistent.

    Attributes:
        state: the compiled loop's state.
        records: each step's loss and gradient norm.
        scores: the step, the loss and the metrics of each validation.
        best: the best of those, if there are any.
    """

    state: LoopState
    records: Table
    scores: Table
    best: Best | None = None

    @classmethod
    def start(cls, state: LoopState, metrics: int) -> "Progress":
        return cls(state, Table(np.zeros((0, 2), np.float32)), Table(np.zeros((0, 2 + metrics))))

    @property
    def step(self) -> int:
        """The steps taken."""
        return self.records.length

    @property
    def is_scored(self) -> bool:
        return self.best is not None and self.scores.rows[-1, 0] == self.step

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
        return self._replace(state=state, records=self.records.with_rows(records))

    def scored(self, scores: np.ndarray, cost: float) -> "Progress":
        best = Best(self.state.train.learned, self.step, cost, 0)
        if self.best is not None and not cost < self.best.cost:
            best = self.best._replace(tries=self.best.tries + 1)
        row = np.array([[self.step, *scores]])
        return self._replace(scores=self.scores.with_rows(row), best=best)


def best_of(steps: np.ndarray, costs: np.ndarray, params: Params) -> Best:
    """Given all the validations, and the weights that had the least cost."""
    i = int(costs.argmin())
    return Best(params, int(steps[i]), float(costs[i]), len(costs) - 1 - i)
