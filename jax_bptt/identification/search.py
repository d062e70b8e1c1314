"""Choosing delays, size, weight decay and an ensemble, all by free simulation on held-out data."""

import concurrent.futures
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from jax_bptt.engine.precision import full_precision
from jax_bptt.identification import guesses
from jax_bptt.identification.guesses import Linear
from jax_bptt.identification.problem import Candidate, Problem
from jax_bptt.identification.recordings import Stretch

_ROUNDING = 1e-4  # A linear model with an error below this is exact.
_STEPS = 20
_DECAYS = 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8  # Times the linear model's squared error.
_SIZES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32


class Search:
    """Its attributes always hold the best so far, so that it can be interrupted.

    Attributes:
        delays: each input's delay.
        problem: the stretches, with those delays.
        linear: the best linear model of each size.
        nonlinear: every nonlinear candidate.
    """

    def __init__(self, parts: Sequence[Stretch], key: Array, bar: tqdm) -> None:
        self._parts, self._key, self._bar, self._jobs = parts, key, bar, 0
        self._stop = threading.Event()
        self.delays = np.zeros(parts[0].u.shape[1], int)
        self.problem = Problem(parts, self._stop)
        self.linear: dict[int, Candidate] = {}
        self.nonlinear: list[Candidate] = []

    def fit_linear(self, quick: bool) -> None:
        """Larger and larger linear models, with and without the delays that regression suggests."""
        self._bar.set_description("linear models")
        self._grow_linear(self.problem, self.linear, quick)
        delays = guesses.delays([part.training for part in self.problem.parts])
        parts = [part.delayed(delays) for part in self._parts]
        kept = sum(part.split for part in parts) / sum(part.split for part in self._parts)
        if delays.any() and kept > 0.7:
            problem, linear = Problem(parts, self._stop), dict[int, Candidate]()
            self._grow_linear(problem, linear, quick)
            # Many states can mimic a delay, so doing as well with half as many counts too.
            simpler = 2 * _enough(linear) <= _enough(self.linear)
            if _least(linear.values()).cost < (1.05 if simpler else 0.85) * self.best_linear.cost:
                self.delays, self.problem, self.linear = delays, problem, linear

    def fit_nonlinear(self, starts: int, quick: bool) -> None:
        """A few starts for each of a few sizes, then more for the size that did best."""
        if self.best_linear.error < _ROUNDING:
            return
        self._bar.set_description("nonlinear models")
        base, outputs = _enough(self.linear), self.problem.y.shape[1]
        # A linear model that explains little, as of a rectifier, says nothing about the order.
        size, hidden = base + 2 * (self.best_linear.error > 0.7), 4 + 4 * outputs
        self._start(base, size + outputs, hidden, starts)
        if quick:
            return
        self._start(base, size, hidden, starts)
        for larger in (size + outputs + 1, size + outputs + 2):
            if _least(self.nonlinear).shape[0] == larger - 1:
                self._start(base, larger, hidden, starts)
        self._start(base, _least(self.nonlinear).shape[0], 2 * hidden, starts)
        self._start(base, *_least(self.nonlinear).shape, starts)

    @property
    def best_linear(self) -> Candidate:
        return _least(self.linear.values())

    def chosen(self) -> list[Candidate]:
        """The ensemble whose median does best, unless the linear model does as well.

        More members are safer on new data, so a larger ensemble is worth a little error.
        """
        ranked = sorted(self.nonlinear, key=lambda candidate: candidate.cost)
        ranked = [c for c in ranked if c.risk <= ranked[0].risk and c.risk < np.inf]
        outputs = [self.problem.simulate(candidate.params) for candidate in ranked]
        errors = {
            n: self.problem.error(np.median(outputs[:n], 0)) for n in range(1, len(ranked) + 1)
        }
        risk = ranked[0].risk if ranked else 1
        limit = min(1.3 * min(errors.values(), default=0), 0.98 * self.best_linear.cost / risk)
        count = max((n for n, error in errors.items() if error < limit), default=0)
        return ranked[:count] or [self.best_linear]

    def refit(self, members: Sequence[Candidate], parts: Sequence[Stretch]) -> tuple[Problem, Any]:
        """The members after a few more steps on all of `parts`, held-out samples included."""
        self._bar.set_description("all the data")
        whole = [part._replace(split=len(part.u)).delayed(self.delays) for part in parts]
        problem = Problem(whole, self._stop)

        def refit(member: Candidate, _: Array) -> Candidate:
            cell, dense = member.params
            if len(parts) != len(self._parts) or problem.start_count != self.problem.start_count:
                cell = {**cell, "starts": np.zeros((problem.start_count, member.shape[0]), "f4")}
            return problem.refine(member._replace(params=(cell, dense)), [member.decay], _STEPS)

        results: list[Candidate] = []
        self._each(refit, members, results)
        return problem, results

    def _grow_linear(self, problem: Problem, found: dict[int, Candidate], quick: bool) -> None:
        training, outputs = [part.training for part in problem.parts], problem.y.shape[1]
        most = 4 if quick else max(8, 4 * outputs)

        def fit(job: tuple[int, str], key: Array) -> Candidate:
            (size, how), random = job, _numpy_random(key)
            if how == "subspace":
                guess = guesses.subspace(training, size, problem.start_count)
            elif how == "lags":
                guess = guesses.lags(training, size, problem.start_count, random)
            else:
                guess = found[max(found)].linear_part.grown(size, random)
            # Idle states stay zero. Padding with them lets several sizes share one compilation.
            padded = guess.grown(-(-size // 4) * 4)
            fitted = problem.refine(problem.candidate(padded, 0, key), [0.0], 40)
            cut = jax.tree.map(np.float32, fitted.linear_part.cut(size))
            return fitted._replace(params=_with_linear(fitted, cut), speeds=fitted.speeds[:size])

        for size in (n for n in _SIZES if n <= most):
            results: list[Candidate] = []
            ways = ["subspace", "lags", *(["grown"] if found else [])]
            self._each(fit, [(size, how) for how in ways], results)
            found[size] = _least(results)
            errors = [candidate.error for candidate in found.values()]
            if size > 2 * outputs and min(errors[-2:]) > 0.95 * min(errors[:-2], default=np.inf):
                break

    def _start(self, base: int, size: int, hidden: int, count: int) -> None:
        """Grow the linear model of order `base`. Every other start gets states for the outputs."""
        problem = self.problem

        def fit(number: int, key: Array) -> Candidate:
            random, outputs = _numpy_random(key), problem.y.shape[1]
            direct = outputs if number % 2 == 0 and size - outputs >= base else 0
            linear = self.linear[base].linear_part.grown(size - direct, random)
            linear = linear.whitened(problem.states(problem.candidate(linear, 0, key).params))
            linear = linear.grown(size)
            linear.C[:direct, size - direct :] = np.eye(direct)
            start = problem.candidate(linear, hidden, key)
            start.speeds[size - direct :] = 1
            variance = np.mean(problem.errors(problem.simulate(start.params), held_out=False) ** 2)
            return problem.refine(start, [float(variance) * share for share in _DECAYS], _STEPS)

        self._each(fit, range(count), self.nonlinear)

    def _each(
        self, function: Callable[[Any, Array], Any], jobs: Sequence[Any], into: list[Any]
    ) -> None:
        """Run jobs on all cores. On Ctrl-C, those under way hand in their best so far."""
        keys = [jax.random.fold_in(self._key, self._jobs + i) for i in range(len(jobs))]
        self._jobs += len(jobs)
        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            futures = [pool.submit(full_precision()(function), *job) for job in zip(jobs, keys)]
            try:
                for future in futures:
                    future.result()
                    self._bar.update()
            except BaseException:
                self._stop.set()
                pool.shutdown(cancel_futures=True)
                raise
            finally:
                into += [f.result() for f in futures if not f.cancelled() and not f.exception()]


def _numpy_random(key: Array) -> np.random.Generator:
    return np.random.default_rng(np.array(jax.random.key_data(key)))


def _least(candidates: Any) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.cost)


def _enough(linear: dict[int, Candidate]) -> int:
    """The lowest order that comes within a tenth of the best."""
    limit = 1.1 * _least(linear.values()).cost
    return min(size for size, candidate in linear.items() if candidate.cost <= limit)


def _with_linear(candidate: Candidate, linear: Linear) -> Any:
    size, cell = len(linear.A), candidate.params[0]
    empty = {"W": cell["W"][:, :size], "U": cell["U"], "b": cell["b"], "V": cell["V"][:size]}
    own = {"A": linear.A, "B": linear.B, "c": linear.c, "starts": linear.starts}
    return {**own, **empty}, {"W": linear.C, "b": linear.d}
