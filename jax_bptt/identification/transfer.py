"""One output's transfer function, fitted by simulation error.

The inputs pass through a chain of low-pass sections, and the output is a weighted sum of the
chain's states. So only the poles and the delays need a search, and the weights come from a
regression at each trial (variable projection). It runs in float64 and compiles nothing.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from jax_bptt.identification.recordings import Segment

_EPSILON = 1e-5  # For finite differences.


class Form(NamedTuple):
    """What a transfer function is made of.

    Attributes:
        sections: one number for a lag, or two for a pair of poles. Any numbers are stable.
        delays: each input's, in samples. They are whole numbers except during a fit.
        integrates: whether an integrator follows the sections.
        has_zeros: if not, the output reads only the end of the chain.
        rests: whether the segments that start steady start at rest.
    """

    sections: tuple[np.ndarray, ...]
    delays: np.ndarray
    integrates: bool = False
    has_zeros: bool = True
    rests: bool = True

    @property
    def order(self) -> int:
        return sum(map(len, self.sections)) + self.integrates

    @property
    def read(self) -> list[int]:
        """The states of the chain that the output reads."""
        if self.has_zeros:
            return list(range(self.order))
        return [self.order - (1 if self.integrates else len(self.sections[-1]))]

    @property
    def slowest(self) -> float:
        """The longest time constant, in samples, apart from an integrator's."""
        return max((_time_constant(section) for section in self.sections), default=0.0)

    def chain(self) -> tuple[np.ndarray, np.ndarray]:
        """A and b of the chain's x(k) = A x(k-1) + b u(k)."""
        # Each row holds a new state as a combination of the old states and the input.
        old = np.eye(self.order + 1)
        rows, fed = list[np.ndarray](), old[-1]
        for section in self.sections:
            (gain, keep), level = _coefficients(section), old[len(rows)]
            change = gain * (fed - level)
            if len(section) == 2:
                change += keep * math.sqrt(gain) * old[len(rows) + 1]
            fed = level + change
            rows += [fed, change / math.sqrt(gain)][: len(section)]
        rows += [old[-2] + fed] * self.integrates
        return np.array(rows)[:, :-1], np.array(rows)[:, -1]


class Transfer(NamedTuple):
    """A fitted form.

    Attributes:
        form: its poles and delays.
        weights: (states read, inputs).
        offset: the constant that is added to the output, or to an integrator at each step.
        residuals: the error at each scored sample, or NaN.
    """

    form: Form
    weights: np.ndarray
    offset: float
    residuals: np.ndarray

    @property
    def error(self) -> float:
        return math.sqrt(np.nanmean(self.residuals**2))


def section_of(*poles: complex) -> np.ndarray:
    """The section with one real pole or with a pair, moved inside the unit circle if need be."""
    lost = 1 - np.prod(poles).real
    shares = [lost / 2, np.prod(1 - np.array(poles)).real / (2 * max(2 - lost, 1e-9))]
    return scipy.special.logit(np.clip(shares[: len(poles)], 1e-14, 0.99))


def poles_of(section: np.ndarray) -> np.ndarray:
    return np.roots(_denominator(section))


def _coefficients(section: np.ndarray) -> tuple[float, float]:
    """In change(k) = keep change(k-1) + gain (input(k) - level(k-1))."""
    first, last = (2 / (1 + math.exp(-section[i])) for i in (0, -1))
    return (first, 0.0) if len(section) == 1 else ((2 - first) * last, 1 - first)


def _denominator(section: np.ndarray) -> list[float]:
    gain, keep = _coefficients(section)
    return [1, gain - 1 - keep, keep][: len(section) + 1]


def _time_constant(section: np.ndarray) -> float:
    return -1 / math.log(np.clip(abs(poles_of(section)).max(), 1e-9, 1 - 1e-13))


def _responses(form: Form, u: np.ndarray) -> list[np.ndarray]:
    """Each state of the chain, from rest at the first sample of `u`. Time is the last axis."""
    # The tiny constant keeps a decay out of the subnormal numbers, which are very slow.
    first, found = u[..., :1], list[np.ndarray]()
    level = u - first + 1e-30
    for section in form.sections:
        gain = _coefficients(section)[0]
        level = np.asarray(scipy.signal.lfilter([gain], _denominator(section), level))
        found.append(level + first)
        if len(section) == 2:
            found.append(np.diff(level, prepend=0) / math.sqrt(gain))
    return [*found, (level + first).cumsum(-1)] if form.integrates else found


def _scored_times(u: np.ndarray, known: np.ndarray, most_rows: int) -> np.ndarray:
    """If not all can be scored, half are drawn from soon after the inputs' jumps."""
    times, counts = np.arange(u.shape[-1]), known.sum(0)
    jumps = (abs(np.diff(u, prepend=u[..., :1])) > 0.1 * np.ptp(u, axis=(0, 2))[:, None]).any(1)
    since = times - np.maximum.accumulate(np.where(jumps, times, 0), 1)
    soon = (known / (since + 10)).sum(0)
    weights = counts / counts.sum() + soon / soon.sum()
    count = max(most_rows / counts[counts > 0].mean(), min(400, 10 * most_rows / len(u)))
    count = min(math.ceil(count), np.count_nonzero(counts))
    return np.sort(np.random.default_rng(0).choice(times, count, False, weights / 2))


class Signals:
    """The inputs and one output of some segments, side by side, and the samples to score."""

    def __init__(self, parts: Sequence[Segment], most_rows: int = 2500) -> None:
        # Of very many segments, those far shorter than the longest would be mostly padding.
        parts = sorted(parts, key=lambda part: -len(part.u))
        lengths = np.cumsum([len(part.u) for part in parts])
        padded = np.arange(1, len(parts) + 1) * lengths[0]
        parts = parts[: (padded <= np.maximum(6 * lengths, 2**19)).sum()]
        self.length = max(len(part.u) for part in parts)
        pads = [[(0, self.length - len(part.u)), (0, 0)] for part in parts]
        self.u = np.stack([np.pad(p.u, pad, "edge").T for p, pad in zip(parts, pads)])
        y = [np.pad(p.y, pad, constant_values=np.nan)[:, 0] for p, pad in zip(parts, pads)]
        known = ~np.isnan(y)
        self.times = _scored_times(self.u, known, most_rows)
        self.y = np.array(y)[:, self.times]
        self.steady = np.array([part.steady for part in parts])
        # With the missing outputs interpolated. That serves first guesses only, never a fit.
        every = np.arange(self.length)
        self.filled = np.array(
            [np.interp(every, every[k], x[k]) if k.any() else 0.0 * every for x, k in zip(y, known)]
        )

    def score(self, form: Form, noise: float) -> Transfer:
        """The best weights for these poles and delays. `noise` is the error to expect."""
        return _Regression(self, form, noise, int(form.delays.max())).solve(form.delays)[0]

    def fit(self, form: Form, noise: float, most_delays: np.ndarray | None = None) -> Transfer:
        """The nearest best poles; and with `most_delays`, the nearest best delays up to them."""
        form = form._replace(sections=tuple(sorted(form.sections, key=_time_constant)))
        if most_delays is not None and most_delays.any():
            form = self._descend(form, noise, most_delays)
            form = form._replace(delays=form.delays.round().astype(int))
        return self.score(self._descend(form, noise) if form.sections else form, noise)

    def scan(self, form: Form, noise: float, tried: Sequence[np.ndarray]) -> Form:
        """The form with the best of the `tried` delays of each input in turn."""
        lead = min(max(delays.max() for delays in tried), self.length // 8)
        regression, found = _Regression(self, form, noise, lead), form.delays.copy()
        for i, delays in enumerate(tried):
            found[i] = delays[regression.costs(found, i, delays).argmin()]
        return form._replace(delays=found)

    def _descend(self, form: Form, noise: float, most_delays: np.ndarray | None = None) -> Form:
        count, lead = form.order - form.integrates, int(form.delays.max())
        ends = np.cumsum([len(section) for section in form.sections])
        slow = math.log(0.05 / self.length)
        bounds = [(slow * (i + 1), 5.0) for section in form.sections for i in range(len(section))]
        bounds += [] if most_delays is None else [(0, most + 0.01) for most in most_delays]

        def at(point: Sequence[float]) -> Form:
            sections = tuple(np.split(np.array(point[:count]), ends)[:-1]) if count else ()
            delays = form.delays if most_delays is None else np.array(point[count:])
            return form._replace(sections=sections, delays=delays)

        @functools.lru_cache(1)
        def solved(*point: float) -> tuple[_Regression, Transfer, np.ndarray, np.ndarray]:
            regression = _Regression(self, at(point), noise, lead)
            return regression, *regression.solve(at(point).delays)

        def jacobian(point: np.ndarray) -> np.ndarray:
            """With the weights held, and then without what new weights would undo (Kaufman)."""
            regression, found, all_residuals, design = solved(*point)
            delays, shifts = found.form.delays, _EPSILON * np.eye(len(point))[:count]
            perturbed = (_Regression(self, at(point + shift), noise, lead) for shift in shifts)
            columns = [
                (other.all_residuals(found) - all_residuals) / _EPSILON for other in perturbed
            ]
            if most_delays is not None:
                change = (regression.design(delays + _EPSILON) - design)[:-1] / _EPSILON
                change = change.reshape(*found.weights.shape, -1)
                columns += list(np.einsum("si,sir->ir", found.weights, change))
            J = np.array(columns).T
            return J - design.T @ regression.weights(design, J)

        low, high = np.transpose(bounds)
        start = np.concatenate([*form.sections, form.delays])[: len(bounds)].clip(low, high)
        scales = [1.0] * count + [max(form.slowest / 4, 1)] * (len(bounds) - count)
        found = scipy.optimize.least_squares(
            lambda point: solved(*point)[2],
            start,
            jacobian,  # pyright: ignore[reportArgumentType]
            (low, high),
            x_scale=scales,  # pyright: ignore[reportArgumentType]
            ftol=1e-4,
            gtol=1e-14,
            max_nfev=30,
        )
        return at(found.x)


class _Regression:
    """The output on a chain's states, with each segment's initial state eliminated.

    An initial state is rest plus a free response. A prior keeps that response small, so it cannot
    stand in for the gain where the data cannot tell them apart, as after a single step. A segment
    that is not steady has unknown inputs on their way, so its first `lead` samples do not count.
    """

    def __init__(self, signals: Signals, form: Form, noise: float, lead: int) -> None:
        self._form, self._times, self._noise = form, signals.times, noise
        states = _responses(form, signals.u)
        self._states = [states[i] for i in form.read]
        moving = ~(signals.steady & form.rests)
        self._counts = ~np.isnan(signals.y) & (signals.steady[:, None] | (self._times >= lead))
        free, priors = list[np.ndarray](), list[float]()
        if moving.any():
            decays = _responses(form._replace(integrates=False), np.eye(1, signals.length)[0])
            rows = (self._times - lead * ~signals.steady[:, None]).clip(0)
            free = [moving[:, None] * x[rows] / abs(x).max() for x in decays]
            priors = [noise] * len(free)
        if form.integrates:
            free, priors = [*free, np.ones(self._counts.shape)], [*priors, 1e-6]
        self._free = np.reshape(free, (-1, *self._counts.shape)).swapaxes(0, 1)
        self._free, self._priors = self._free * self._counts[:, None], np.array(priors)
        gram = self._free @ self._free.swapaxes(1, 2) + np.diag(self._priors**2)
        self._to_free = np.linalg.solve(gram, self._free)
        self._y = self._eliminated(np.nan_to_num(signals.y)[None])[0]

    def design(self, delays: np.ndarray) -> np.ndarray:
        """(columns, rows): each state for each input, and last the constant."""
        columns = [self._delayed(x, i, d) for x in self._states for i, d in enumerate(delays)]
        constant = np.ones(self._counts.shape) * (self._times if self._form.integrates else 1)
        return self._eliminated(np.array([*columns, constant]))

    def weights(self, design: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """A slight ridge shares the effect between inputs that move together."""
        gram = design @ design.T
        ridge = gram.diagonal() * (1e-12 + 0.01 * self._noise**2 / design.shape[1]) + 1e-24
        return np.linalg.solve(gram + np.diag(ridge), design @ targets)

    def solve(self, delays: np.ndarray) -> tuple[Transfer, np.ndarray, np.ndarray]:
        """The fit, its residuals with those of the prior, and the design."""
        design = self.design(delays)
        weights = self.weights(design, self._y)
        all_residuals = weights @ design - self._y
        residuals = np.where(self._counts.ravel(), all_residuals[: self._counts.size], np.nan)
        found = Transfer(self._form, weights[:-1].reshape(-1, len(delays)), weights[-1], residuals)
        return found, all_residuals, design

    def all_residuals(self, other: Transfer) -> np.ndarray:
        """With the weights and delays of another fit."""
        return np.append(other.weights, other.offset) @ self.design(other.form.delays) - self._y

    def costs(self, delays: np.ndarray, i: int, tried: np.ndarray) -> np.ndarray:
        """The least sum of squares for each tried delay of input `i`."""
        design = self.design(delays)
        others = np.delete(design, np.s_[i : -1 : len(delays)], 0)
        own = np.array([self._delayed(x, i, delay) for delay in tried for x in self._states])
        both = np.vstack([self._eliminated(own), self._y])
        both -= self.weights(others, both.T).T @ others
        own, y = both[:-1].reshape(len(tried), len(self._states), -1), both[-1]
        return np.array([np.sum((self.weights(x, y) @ x - y) ** 2) for x in own])

    def _delayed(self, states: np.ndarray, i: int, delay: float) -> np.ndarray:
        whole, times = math.floor(delay), self._times
        x = states[:, i].take(times - whole, 1, mode="clip")
        if delay > whole:
            x += (delay - whole) * (states[:, i].take(times - whole - 1, 1, mode="clip") - x)
        if self._form.integrates and states is self._states[-1]:
            # It has been adding up the first input before the start, too.
            x += states[:, i, :1] * np.minimum(times - delay, 0)
        return x

    def _eliminated(self, columns: np.ndarray) -> np.ndarray:
        """(columns, segments, times) less what initial states explain, and the prior's share."""
        x = (columns if self._counts.all() else columns * self._counts).swapaxes(0, 1)
        if not self._priors.size:
            return x.swapaxes(0, 1).reshape(len(columns), -1)
        starts = x @ self._to_free.swapaxes(1, 2)
        parts = x - starts @ self._free, starts * self._priors
        return np.hstack([part.swapaxes(0, 1).reshape(len(columns), -1) for part in parts])
