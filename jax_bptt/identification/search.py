"""Nonlinear models of growing size, for as long as they gain on samples that were held out."""

import concurrent.futures
import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from jax_bptt.identification import judging
from jax_bptt.identification.evidence import has_structure, rms
from jax_bptt.identification.judging import DOUBTFUL, FOLDS, Trial
from jax_bptt.identification.linear import Linear
from jax_bptt.identification.linear_search import LinearChoice
from jax_bptt.identification.members import Members
from jax_bptt.identification.problem import MOST_STARTS, Candidate, Problem
from jax_bptt.identification.recordings import Segment, sampled

_DECAYS = 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8  # Times the linear model's squared error.
_SAMPLES = 2**14  # Sizes are compared on about so many, or on 40 time constants if that is more.
_SHORT = 5000  # Shorter recordings leave more to chance, so each size is fitted for every fold.


class _Fit(NamedTuple):
    candidate: Candidate
    trial: Trial
    cost: float


class Search:
    """`best` always gives the best so far, so that it can be interrupted."""

    def __init__(
        self, parts: Sequence[Segment], linear: LinearChoice, moves: int, seed: int, bar: tqdm
    ) -> None:
        self._linear, self._random, self._bar = linear, np.random.default_rng(seed), bar
        self._stop = threading.Event()
        self._fits: list[_Fit] = []
        self._final: list[_Fit] = []
        self._whole = [part._replace(steady=part.steady and linear.rests) for part in parts]
        self._parts = sampled(
            self._whole, int(np.clip(40 * linear.trial.base.slowest, _SAMPLES, 2**16))
        )
        self._folds = judging.folds_of(self._parts, linear.trial.base, moves)
        self._samples = len(self._folds)
        self._tried = False
        self._budget = 35 * max(self._samples / 2000, 1) ** 0.7

    def run(self, quick: bool) -> bool:
        """More states, then more hidden units, then more starts, until only noise is left.

        It returns false if even the smallest model would have taken too long.
        """
        outputs, least = self._parts[0].y.shape[1], len(self._linear.bases[0].A)
        folds = range(FOLDS) if self._samples <= _SHORT else (1, 3)
        # A linear model that explains little, as of a rectifier, says nothing about the order.
        least += 2 * (rms(self._linear.trial.residuals) > 0.7)
        size, hidden = least, 4 + 4 * outputs
        if quick:
            self._try(least + outputs, hidden, folds, self._linear.bases[:1])
        else:
            self._try(least, hidden, folds)
            for larger in range(least + outputs, least + outputs + 4):
                if self._try(larger, hidden, folds):
                    size = larger
                elif larger > least + outputs:
                    break
                if not self._is_promising():
                    break
            if self._is_promising():
                hidden *= 2 if self._try(size, 2 * hidden, folds) else 1
                self._try(size, hidden, range(FOLDS) if len(folds) == FOLDS else (0, 2), again=True)
                for other in range(least, least + 3):
                    if len(folds) == FOLDS and self._depends_on_the_start():
                        self._try(other, 4 + 4 * outputs, folds)
        return self._tried

    def finish(self) -> None:
        """Give the best models the samples that they have not seen.

        In a short recording those are their folds. In a very long one, the search had only a part.
        """
        if not self._fits:
            return
        if self._samples <= _SHORT:
            refitted = list[_Fit]()
            self._each(self._refitted, _members(self._best_group()), refitted)
            self._final = refitted
        elif self._samples < len(self._linear.folds):
            chosen = self._best_group(most=2)
            self._parts, self._folds, self._fits = self._whole, self._linear.folds, []
            self._each(self._continued, chosen, self._fits)

    def best(self) -> tuple[Trial, np.ndarray] | None:
        """The ensemble, replayed on all the samples, and its members' held-out residuals."""
        if not self._fits:
            return None
        group = self._best_group()
        trials, base = [fit.trial for fit in group], group[0].trial.base
        if len(self._folds) < len(self._linear.folds):
            trials = [
                t._replace(residuals=judging.replay(self._whole, t.members, base.taps))
                for t in trials
            ]
        kept = [fit.trial for fit in self._final or _members(group)]
        members = Members.joined([trial.members for trial in kept])
        residuals = judging.replay(self._whole, members, base.taps)
        model = Trial(members, base, residuals, risk=_risk(kept))
        return model, judging.out_of_fold(trials, self._linear.folds)

    def _refitted(self, fit: _Fit, _: Any) -> _Fit:
        """With its fold included, if then it replays better and is no more doubtful."""
        problem = Problem(self._parts, self._folds, fit.trial.base)
        new = self._judged(problem, problem.refit(fit.candidate, self._stop))
        gains = (
            rms(new.trial.residuals) < rms(fit.trial.residuals) and new.trial.risk <= fit.trial.risk
        )
        return new if gains else fit

    def _continued(self, fit: _Fit, _: Any) -> _Fit:
        problem, decay = Problem(self._parts, self._folds, fit.trial.base), fit.candidate.decay
        start = problem.adopted(fit.candidate)
        return self._judged(problem, problem.refine(start, [0.3 * decay, 0.03 * decay], self._stop))

    def _best_group(self, most: int = 3) -> list[_Fit]:
        """Members may differ in size, but they must share their taps. Earlier taps are simpler."""
        best: list[_Fit] = []
        for taps in dict.fromkeys(fit.trial.base.taps.key for fit in self._fits):
            alike = [fit for fit in self._fits if fit.trial.base.taps.key == taps]
            group = _ensemble(alike, self._folds, most)
            if not best or _cost(group, self._folds) < 0.98 * _cost(best, self._folds):
                best = group
        return best

    def _held_out(self) -> np.ndarray:
        return judging.out_of_fold([fit.trial for fit in self._best_group()], self._folds)

    def _depends_on_the_start(self) -> bool:
        """Whether the best do far worse on their folds than elsewhere. More starts may help."""
        fitted = [rms(f.trial.residuals[self._folds != f.trial.fold]) for f in self._best_group()]
        return rms(self._held_out()) > 1.3 * np.median(fitted)

    def _is_promising(self) -> bool:
        """Whether the best so far beats the linear model."""
        return bool(self._fits) and rms(self._held_out()) < 0.97 * rms(self._linear.held_out)

    def _try(
        self,
        size: int,
        hidden: int,
        folds: Sequence[int],
        bases: Sequence[Linear] = (),
        again: bool = False,
    ) -> bool:
        """Fit this size without each fold in turn, if that may help, and say whether it gained."""
        bases = bases or self._linear.bases
        base = [bases[0], *(b for b in bases if len(b.A) <= size)][-1]
        # A linear fit cannot see a small immediate effect under its own large error.
        base = base.with_direct_taps() if size > len(base.A) and base.B.shape[1] <= 2 else base
        inputs = len(base.taps.inputs)
        # With many columns, a small first model is better than none.
        while not self._fits and self._seconds(size, hidden, inputs, len(folds)) > self._budget:
            if len(folds) == 2 and hidden <= 4:
                break
            folds, hidden = (1, 3), hidden if len(folds) > 2 else 2 * hidden // 3
        seconds = self._seconds(size, hidden, inputs, len(folds))
        if seconds > self._budget or not (again or self._leaves_structure()):
            return False
        self._tried = True
        self._budget -= seconds
        problem, outputs = Problem(self._parts, self._folds, base), len(base.C)

        def fit(fold: int, random: np.random.Generator) -> _Fit:
            # Every other start gets states that the outputs read, for a nonlinear sensor.
            direct = outputs if (fold + fold // 2) % 2 and size - outputs >= len(base.A) else 0
            linear = base.grown(size - direct, random)
            linear = linear.whitened(np.concatenate(linear.states(self._parts))).grown(size)
            linear.C[:direct, size - direct :] = np.eye(direct)
            decays = [share * rms(self._linear.trial.residuals) ** 2 for share in _DECAYS]
            start = problem.start(linear, hidden, fold, random)
            return self._judged(problem, problem.refine(start, decays, self._stop))

        before, new = self._cost(self._best_group()), list[_Fit]()
        try:
            self._each(fit, folds, new)
        finally:
            new = [fit for fit in new if fit.cost < math.inf]
            self._fits += new
        return self._cost(new) < 0.95 * before

    def _judged(self, problem: Problem, candidate: Candidate) -> _Fit:
        member, risk = problem.member(candidate), candidate.risk
        if risk == 1 and not judging.settles(member, problem.base, self._parts):
            risk = DOUBTFUL
        residuals = judging.replay(self._parts, member, problem.base.taps)
        trial = Trial(member, problem.base, residuals, candidate.fold, risk)
        return _Fit(
            candidate, trial, risk * max(rms(residuals[self._folds == candidate.fold]), 1e-9)
        )

    def _cost(self, fits: Sequence[_Fit]) -> float:
        return _cost(_ensemble(fits, self._folds), self._folds) if fits else math.inf

    def _leaves_structure(self) -> bool:
        if not self._fits:
            return True
        signals = judging.signals(self._parts, self._linear.trial.base)
        return has_structure(self._held_out(), signals)

    def _seconds(self, size: int, hidden: int, inputs: int, fits: int) -> float:
        """About what these fits take on two cores. No clock is read, so a seed gives one model."""
        outputs = self._parts[0].y.shape[1]
        weights = (size + hidden) * (size + inputs + 1) + size * hidden + outputs * (size + 1)
        weights += size * min(len(self._parts), MOST_STARTS)
        step = 2e-3 + 1e-6 * self._samples * (1.2 + outputs * (weights / 70 + weights**2 / 8000))
        return 3 + 65 * fits * step

    def _each(
        self, function: Callable[[Any, Any], Any], jobs: Sequence[Any], into: list[Any]
    ) -> None:
        """Run jobs on all cores. On Ctrl-C, those under way hand in their best so far."""
        randoms = self._random.spawn(len(jobs))
        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            futures = [pool.submit(function, *job) for job in zip(jobs, randoms)]
            try:
                for future in futures:
                    future.result()
                    self._bar.update()
            except BaseException:
                self._stop.set()
                pool.shutdown(cancel_futures=True)
                raise
            finally:
                into.extend(f.result() for f in futures if not (f.cancelled() or f.exception()))


def _ensemble(fits: Sequence[_Fit], folds: np.ndarray, most: int = 3) -> list[_Fit]:
    """The best few of each fold. More are safer on new data, so they are worth a little error."""
    ranked = [
        sorted((fit for fit in fits if fit.trial.fold == fold), key=lambda fit: fit.cost)
        for fold in range(FOLDS)
    ]
    groups = [
        [fit for own in ranked for fit in own[:count] if fit.cost <= 1.5 * own[0].cost]
        for count in range(most, 0, -1)
    ]
    costs = [_cost(group, folds) for group in groups]
    return next(group for group, cost in zip(groups, costs) if cost <= 1.05 * min(costs))


def _members(group: Sequence[_Fit]) -> list[_Fit]:
    """One whose fold held something that no other fold shows is no use as a member."""
    costs = [rms(fit.trial.residuals) * fit.trial.risk for fit in group]
    return [fit for fit, cost in zip(group, costs) if cost <= 2 * min(costs)]


def _cost(group: Sequence[_Fit], folds: np.ndarray) -> float:
    trials = [fit.trial for fit in group]
    return _risk(trials) * rms(judging.out_of_fold(trials, folds))


def _risk(trials: Sequence[Trial]) -> float:
    return float(np.median([trial.risk for trial in trials]))
