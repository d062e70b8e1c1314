"""Fitting one nonlinear candidate to the segments, by simulation error."""

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax_bptt.identification.descent import Prior, descend, simulate
from jax_bptt.identification.evidence import rms
from jax_bptt.identification.judging import DOUBTFUL, as_member, shuffled
from jax_bptt.identification.linear import Linear
from jax_bptt.identification.members import Members
from jax_bptt.identification.recordings import Segment
from jax_bptt.layers.contexts import Params

MOST_STARTS = 128
"""The longest segments get an initial state of their own. Any others share one."""
_PROBE_STEPS = 2**14


class Candidate(NamedTuple):
    """A model in training.

    Attributes:
        params: the weights of a `StateSpace` with its `starts`, and of a `Dense`.
        speeds: how much each state changes in a step. It sets the natural size of its weights.
        integrators: which states are integrators, on which no change of a state depends.
        fold: the one that it is not fitted to.
        decay: the weight decay that it was fitted with.
        error: the root mean square error on that fold.
        risk: 1 if it stays near the recorded range in a long simulation; `DOUBTFUL` if it drifts
            though the machine does not integrate; infinite if it runs away.
    """

    params: Params
    speeds: np.ndarray
    integrators: np.ndarray
    fold: int
    decay: float = 0.0
    error: float = math.inf
    risk: float = math.inf

    @property
    def cost(self) -> float:
        return self.error * self.risk if self.risk < math.inf else math.inf


class Problem:
    """Scaled segments in one row.

    One that starts at rest gets a run-in: its first inputs and outputs, held for about as long as
    the machine takes to settle. So a free initial state cannot hide a model that would not rest.
    """

    def __init__(self, parts: Sequence[Segment], folds: np.ndarray, base: Linear) -> None:
        taps, slowest = base.taps, base.slowest
        self.parts, self.base, self._integrates = parts, base, slowest == math.inf
        rank = np.argsort(np.argsort([-len(part.u) for part in parts], kind="stable"))
        self._numbers = rank.clip(max=MOST_STARTS - 1)
        rows = []
        for part, number, own in zip(
            parts, self._numbers, np.split(folds, np.cumsum([len(p.u) for p in parts]))
        ):
            run_in = int(part.steady and not self._integrates) * int(
                min(3 * slowest, len(part.u) / 4)
            )
            # Outputs that depend on unknown inputs from before the segment do not count.
            known = part.steady | (np.arange(len(part.u)) >= taps.longest)
            level = np.ma.masked_invalid(part.y[:4]).mean(0).filled(np.nan)
            y = np.vstack([np.tile(level, (run_in, 1)), np.where(known[:, None], part.y, np.nan)])
            v = np.pad(taps.of(part.u), [(run_in, 0), (0, 0)], "edge")
            marks = np.where(np.arange(len(v)), -1, number)
            rows.append((np.column_stack([v, marks]), y, np.append([-1] * run_in, own)))
        v, self._y, self._folds = (np.concatenate(side) for side in zip(*rows))
        self._inputs, self._probe = v, _probe(v[:, :-1])

    def start(
        self, linear: Linear, hidden: int, fold: int, random: np.random.Generator
    ) -> Candidate:
        """A cell that starts as the linear model."""
        (size, inputs), states = linear.B.shape, linear.states(self.parts)
        integrators = abs(linear.A - np.eye(size)).max(0) < 1e-9
        drive = 0.7 * random.normal(size=(hidden, size + inputs)) / math.sqrt(size + inputs)
        W, U = np.split(drive, [size], 1)
        starts = np.zeros((self._numbers.max() + 1, size))
        starts[self._numbers] = [x[0] for x in states]
        cell = {"A": linear.A, "B": linear.B, "c": linear.c, "starts": starts}
        cell |= {"W": W * ~integrators, "U": U, "b": random.uniform(-1, 1, hidden)}
        cell["V"] = np.zeros((size, hidden))
        speeds = np.sqrt(np.mean(np.concatenate([np.diff(x, axis=0) for x in states]) ** 2, 0))
        speeds = np.where(speeds > 0, speeds.clip(1e-4, 1), 1)  # A new state may move freely.
        return Candidate((cell, {"W": linear.C, "b": linear.d}), speeds, integrators, fold)

    def adopted(self, other: Candidate) -> Candidate:
        """A candidate that was fitted to other segments."""
        cell, dense = other.params
        starts = np.zeros((self._numbers.max() + 1, len(cell["A"])))
        return other._replace(params=({**cell, "starts": starts}, dense))

    def member(self, candidate: Candidate) -> Members:
        cell, dense = candidate.params
        states, outputs = simulate(candidate.params, self._inputs)
        residuals = (outputs - self._y)[self._folds != candidate.fold]
        params = {name: x for name, x in cell.items() if name != "starts"}, dense
        return as_member(params, states, residuals.T, self._integrates)

    def refine(self, start: Candidate, decays: Sequence[float], stop: threading.Event) -> Candidate:
        """Some steps at each weight decay in turn; the best on its fold along the way."""
        held_out, prior = self._folds == start.fold, _prior(start)
        data = self._inputs, np.where(held_out[:, None], np.nan, self._y)
        params, best, idle, least = start.params, start._replace(risk=math.inf), 0, math.inf
        strength = 100 * decays[0]
        for stage, decay in enumerate(decays):
            own = prior._replace(decay=decay * prior.decay)
            params, strength = descend(params, data, own, strength, stop)
            residuals = simulate(params, self._inputs)[1] - self._y
            error, risk = rms(residuals[held_out]), self._risk(params)
            new = start._replace(params=params, decay=decay, error=error, risk=risk)
            best = new if new.cost <= best.cost else best
            # Under a strong decay the model stays linear, which is no reason to give up.
            idle = 0 if error < 0.97 * least or stage < 3 else idle + 1
            if idle == 2 or stop.is_set():
                break
            least = min(least, error)
        return best

    def refit(self, start: Candidate, stop: threading.Event) -> Candidate:
        """Some more steps at its weight decay, with its fold included."""
        prior = _prior(start)
        prior = prior._replace(decay=start.decay * prior.decay)
        params = descend(start.params, (self._inputs, self._y), prior, 1e-4, stop)[0]
        return start._replace(params=params, risk=self._risk(params))

    def _risk(self, params: Params) -> float:
        """A recording is too short to show a slow or a rare instability; the probe is not."""
        size = abs(simulate(params, self._probe)[1]).max() / max(np.nanmax(abs(self._y)), 1)
        if self._integrates:
            return 1 if size < _PROBE_STEPS else math.inf
        return 1 if size <= 5 else DOUBTFUL if size <= 100 else math.inf


def _probe(v: np.ndarray) -> np.ndarray:
    """A long input, of pieces of the recorded one in random order, that grows by a tenth."""
    pieces = shuffled(v, min(len(v) // 4, 2000), _PROBE_STEPS)
    pieces = pieces * np.linspace(1, 1.1, _PROBE_STEPS)[:, None]
    return np.pad(pieces, [(0, 0), (0, 1)], constant_values=-1)


def _prior(candidate: Candidate) -> Prior:
    """The nonlinear weights decay, and an integrator stays one.

    A weight that moves a state is naturally as large as that state's change in a step,
    so the fit does not depend on how finely the plant was sampled.
    """
    found = []
    for (layer, name), x in jax.tree.leaves_with_path(candidate.params):
        name = name.key if layer.idx == 0 else "output"
        metric = (
            np.ones(x.shape).T / (candidate.speeds**2 if name in ("A", "B", "c", "V") else 1)
        ).T
        free = np.broadcast_to(~candidate.integrators if name in ("A", "W") else True, x.shape)
        decay = metric * (name in ("V", "W", "U", "b"))
        found.append([a.ravel() for a in (metric, decay, free)])
    return Prior(*map(np.concatenate, zip(*found)))
