"""When a run is validated, and which of its validations is the best."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_bptt.layers.contexts import Params
from jax_bptt.metrics import accuracy
from jax_bptt.network.objective import Objective
from jax_bptt.training.data.feeds import Feed
from jax_bptt.training.data.loaded import FromReader
from jax_bptt.training.data.parts import Parts
from jax_bptt.training.data.reader import Calls, Reader
from jax_bptt.training.function import takes_three
from jax_bptt.training.inference import Scorer
from jax_bptt.training.progress import Progress

_UNKNOWN_PASS, _UNKNOWN_BATCHES = 1000, 30


class Monitor:
    """The score that decides which weights are best.

    Attributes:
        metrics: the metrics by name. A validation gives the loss, and then these.
        name: that of the one that decides, or "loss".
        sign: -1 if more of it is better, and otherwise 1.
    """

    def __init__(self, metrics: Mapping[str, Any], name: str | None, maximize: bool | None) -> None:
        self.metrics, self.name = metrics, "loss" if name is None else name
        if self.name not in (names := ["loss", *metrics]):
            raise ValueError(f"monitor must be one of {names}, but got {name!r}.")
        if maximize and name not in metrics:
            raise ValueError("maximize needs the name of one of the metrics as monitor=.")
        self._column = names.index(self.name, 1) if name in metrics else 0
        is_accuracy = metrics.get(self.name) is accuracy or self.name == "accuracy"
        self.sign = -1 if (is_accuracy if maximize is None else maximize) else 1

    def cost(self, scores: np.ndarray) -> np.ndarray:
        """For one or many validations, a number that is least for the best."""
        value = self.sign * scores[..., self._column]
        return np.where(np.isnan(value), np.inf, value)


class Validator:
    """The validation loss and metrics, without dropout, noise or penalty.

    Attributes:
        every: the steps between validations, or `None` if they only follow a loader's passes.
    """

    def __init__(
        self,
        objective: Any,
        parts: Parts,
        monitor: Monitor,
        feed: Feed,
        every: int | None,
        has_epochs: bool,
    ) -> None:
        if isinstance(objective, Objective):
            objective = dataclasses.replace(objective, penalty=None)
        elif names := [name for name, f in monitor.metrics.items() if not takes_three(f)]:
            raise ValueError(
                f"fit cannot see the outputs of an objective, so the metric {names[0]!r} must be "
                "a function (params, batch, key) too, which returns its mean over the batch."
            )
        parts.keep(objective.mesh)
        self.parts, self.monitor = parts, monitor
        self.scores = Scorer(objective, [objective.loss, *monitor.metrics.values()], parts)
        self._feed, reader = feed, feed.reader if isinstance(feed, FromReader) else None
        self._follows_passes = not (every or reader is None or isinstance(reader, Calls))
        if reader and self._follows_passes:
            self.every = None if reader.length else _UNKNOWN_PASS
        else:
            self.every = int(every or (feed.per_pass if has_epochs else _tenth(parts, feed)))

    def is_due(self, step: int) -> bool:
        on_time = step % self.every == 0 if self.every else step == 0
        return on_time or (self._follows_passes and self._feed.ends_pass(step))

    def scored(self, now: Progress) -> Progress:
        scores = self.scores(now.state.train.learned)
        return now.scored(scores, float(self.monitor.cost(scores)))

    def cost(self, params: Params) -> float:
        return float(self.monitor.cost(self.scores(params)))

    def read_through(self) -> None:
        """Bring a loader to where a validation would. It may count, or draw random numbers."""
        if isinstance(self.parts.source, Reader):
            for _ in self.parts.source.loader:
                pass


def _tenth(parts: Parts, feed: Feed) -> int:
    """A forward pass takes about a third of a training step's time."""
    if parts.shape is None:
        return max(10, 3 * (parts.source.length or _UNKNOWN_BATCHES))
    return max(10, math.ceil(3 * math.prod(parts.shape) / max(feed.size, 1)))
