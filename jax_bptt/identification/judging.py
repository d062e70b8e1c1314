"""Judging a model by what `simulate` will do with it, on samples that it was not fitted to."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_bptt.identification.evidence import rms
from jax_bptt.identification.linear import Linear
from jax_bptt.identification.members import WARMUP, Members, Simulator, default_warmup
from jax_bptt.identification.recordings import Segment, Taps, joined
from jax_bptt.layers.contexts import Params

FOLDS = 4
DOUBTFUL = 3.0
"""A model that drifts or does not settle must be so many times as good as one that does."""


class Trial(NamedTuple):
    """A model and its replay.

    Attributes:
        members: the model.
        base: the linear model that it is, or that it started from. They share their taps.
        residuals: (samples, outputs), simulated less measured; NaN in each segment's warm-up.
        fold: the one that it was not fitted to, if any.
        risk: 1, `DOUBTFUL`, or infinite if it runs away.
    """

    members: Members
    base: Linear
    residuals: np.ndarray
    fold: int | None = None
    risk: float = 1.0


def warmup_of(samples: int, taps: Taps) -> int:
    """The default warm-up, unless that would leave too little to score."""
    return default_warmup(taps) if samples >= 2 * default_warmup(taps) else samples // 4


def folds_of(parts: Sequence[Segment], guide: Linear, moves: int) -> np.ndarray:
    """Each sample's fold, or -1 if it is never held out.

    The folds are long blocks, so that a model must simulate through them. With few moves there are
    more blocks. Each has a like share of the time and of the movement of `guide`'s outputs, so that
    no fold takes the only transient.
    """
    outputs = [states @ guide.C.T for states in guide.states(parts)]
    movement = np.concatenate([abs(np.diff(y, axis=0, prepend=y[:1])).sum(1) for y in outputs])
    scored = np.concatenate([np.arange(len(p.u)) >= warmup_of(len(p.u), guide.taps) for p in parts])
    scored &= np.concatenate([~np.isnan(part.y).all(1) for part in parts])
    shares = (scored * (movement + np.mean(movement[scored]) + 1e-30)).cumsum()
    blocks = FOLDS * (1 if moves >= 200 else 2 if moves >= 50 else 4)
    return np.where(scored, (0.999999 * blocks * shares / shares[-1]).astype(int) % FOLDS, -1)


def without(parts: Sequence[Segment], hidden: np.ndarray) -> list[Segment]:
    """The segments, with the outputs of the `hidden` samples missing."""
    flags = np.split(hidden, np.cumsum([len(part.u) for part in parts]))
    return [p._replace(y=np.where(own[:, None], np.nan, p.y)) for p, own in zip(parts, flags)]


def replay(parts: Sequence[Segment], members: Members, taps: Taps) -> np.ndarray:
    """The residuals when each segment is simulated from its own warm-up; huge if it diverges."""
    simulator, found = Simulator(members, taps), []
    for u, y, _ in parts:
        warmup = warmup_of(len(u), taps)
        outputs = np.nan_to_num(simulator.from_start(u, y[:warmup])[0], nan=1e6).clip(-1e6, 1e6)
        found.append(np.where(np.arange(len(u))[:, None] < warmup, np.nan, outputs - y))
    return np.concatenate(found)


def out_of_fold(trials: Sequence[Trial], folds: np.ndarray) -> np.ndarray:
    """At each sample, the residual of the median of the models that were not fitted to it."""
    found = np.full_like(trials[0].residuals, np.nan)
    for fold in {trial.fold for trial in trials}:
        rows = folds == fold
        found[rows] = np.median([t.residuals[rows] for t in trials if t.fold == fold], 0)
    return found


def as_member(params: Params, states: np.ndarray, residuals: Any, integrates: bool) -> Members:
    """An ensemble of one, from its states and each output's residuals in training."""
    speeds = np.sqrt(np.mean(np.diff(np.nan_to_num(states).clip(-1e3, 1e3), axis=0) ** 2, 0))
    noise = np.array([_within_warmups(column) for column in residuals])
    cell, dense = ({k: np.asarray(x, float)[None] for k, x in own.items()} for own in params)
    pull = np.array([1e-2 if integrates else 2e-4])
    return Members((cell, dense), speeds.clip(1e-6, 1e3)[None], noise[None], pull, np.ones(1))


def linear_member(linear: Linear, parts: Sequence[Segment], residuals: Any) -> Members:
    states = np.concatenate(linear.states(parts))
    A, B, c, C, d, _ = linear.scaled(states)
    cell = {"A": A, "B": B, "c": c, "W": A[:0], "U": B[:0], "b": c[:0], "V": A[:, :0]}
    states = (states - states.mean(0)) / states.std(0).clip(1e-3)
    return as_member((cell, {"W": C, "b": d}), states, residuals, linear.slowest == math.inf)


def signals(parts: Sequence[Segment], model: Linear) -> np.ndarray:
    """What a nonlinearity could depend on: the model's inputs, and its states at unit size."""
    states = np.concatenate(model.states(parts))
    inputs = np.concatenate([model.taps.of(part.u) for part in parts])
    return np.hstack([inputs, (states - states.mean(0)) / (states.std(0) + 1e-9)])


def settles(members: Members, guide: Linear, parts: Sequence[Segment]) -> bool:
    """Whether it comes to rest at levels all over the inputs' range, after small and large steps.

    It must end where `rest` puts it, and near the recorded outputs or those of the linear `guide`.
    """
    if guide.slowest == math.inf:
        return True
    u, y = joined(parts)
    shares = np.array([0.5, 0.75, 1, 0, 0.25, 1, 0.5, 0])
    random = np.random.default_rng(0)
    shares = np.column_stack([shares, *(random.permutation(shares) for _ in u.T[1:])])
    levels = u.min(0) + shares * np.ptp(u, axis=0)
    steady = np.array([guide.states([Segment(x[None], y[:1])])[0][0] for x in levels])
    known = np.vstack([y, steady @ guide.C.T + guide.d])
    least, most = np.nanmin(known, 0), np.nanmax(known, 0)
    simulator = Simulator(members, guide.taps)
    hold = int(np.clip(20 * guide.slowest + len(u), 500, 30_000))
    states, tolerance = simulator.at_rest(levels[-1]), 0.05 * (most - least) + 1e-6
    for level in levels:
        held = np.tile(level[guide.taps.inputs], (hold, 1))
        outputs, states = simulator.run(states, held)
        rest = simulator.run(simulator.at_rest(level), held[:2])[0][0]
        is_near = abs(rest - (most + least) / 2) <= most - least + tolerance
        if not (is_near & (abs(outputs[-hold // 4 :] - rest) <= tolerance)).all():
            return False
    return True


def disagreement(model: Trial, parts: Sequence[Segment]) -> np.ndarray:
    """For each output, the members' standard deviation on an input that none was fitted to.

    That input is the recorded one in pieces, shuffled and turned upside down within its range.
    """
    u = joined(parts)[0]
    probe = shuffled(u.max(0) + u.min(0) - u, len(u) // 20, int(np.clip(4 * len(u), 2**13, 2**16)))
    alone = (jax.tree.map(lambda x: x[None], member) for member in model.members.each())
    unmeasured = parts[0].y[:0]
    outputs = [Simulator(own, model.base.taps).from_start(probe, unmeasured)[0] for own in alone]
    return np.sqrt(np.nan_to_num(outputs, nan=1e3).clip(-1e3, 1e3).var(0).mean(0))


def shuffled(x: np.ndarray, size: int, length: int) -> np.ndarray:
    """So many samples, in random pieces of `x` of this size."""
    size = max(size, 1)
    firsts = np.random.default_rng(0).integers(len(x) - size + 1, size=length // size + 1)
    return x[(firsts[:, None] + np.arange(size)).ravel()[:length]]


def _within_warmups(residuals: np.ndarray) -> float:
    """An error that hardly changes during a warm-up is no noise to it: the state takes it up."""
    known = residuals[~np.isnan(residuals)].clip(-1e4, 1e4)
    windows = np.array_split(known, max(len(residuals) // WARMUP, 1))
    centred = [window - window.mean() for window in windows if len(window) > 3]
    return float(np.clip(rms(np.concatenate(centred) if centred else known), 1e-4, 1e4))
