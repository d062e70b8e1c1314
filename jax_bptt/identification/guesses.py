"""First guesses from linear regressions: input delays, and linear models to refine."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_bptt.identification.recordings import Stretch, shifted

MOST_DELAY = 200
_ROWS = 20_000


class Linear(NamedTuple):
    """x(k) = A x(k-1) + B u(k) + c and y(k) = C x(k) + d, with each stretch's x(0) in `starts`."""

    A: np.ndarray
    B: np.ndarray
    c: np.ndarray
    C: np.ndarray
    d: np.ndarray
    starts: np.ndarray

    def grown(self, size: int, random: np.random.Generator | None = None) -> "Linear":
        """With more states that no output reads: lags of the inputs, or zeros without `random`."""
        n, more = len(self.A), size - len(self.A)
        A, B = np.pad(self.A, (0, more)), np.pad(self.B, [(0, more), (0, 0)])
        if random is not None:
            poles = random.uniform(0, 0.8, more)
            A[n:, n:] = np.diag(poles)
            B[n:] = (1 - poles[:, None]) * random.normal(size=B[n:].shape)
        C, starts = (np.pad(x, [(0, 0), (0, more)]) for x in (self.C, self.starts))
        return Linear(A, B, np.pad(self.c, (0, more)), C, self.d, starts)

    def cut(self, size: int) -> "Linear":
        n = slice(size)
        return Linear(self.A[n, n], self.B[n], self.c[n], self.C[:, n], self.d, self.starts[:, n])

    def whitened(self, states: np.ndarray) -> "Linear":
        """The same model in states that are centred, of unit size, and sorted by their speed."""
        mean = states.mean(0)
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(states.T)))
        T = (axes / np.sqrt(variances.clip(1e-6 * variances.max() + 1e-12))).T
        changes = np.diff(states, axis=0) @ T.T
        T = np.linalg.eigh(changes.T @ changes)[1].T @ T
        back, c = np.linalg.inv(T), T @ (self.A @ mean + self.c - mean)
        d, starts = self.d + self.C @ mean, (self.starts - mean) @ T.T
        return Linear(T @ self.A @ back, T @ self.B, c, self.C @ back, d, starts)


def delays(parts: Sequence[Stretch]) -> np.ndarray:
    """For each input, the lag from which three of its samples best predict the next output."""
    found = np.zeros(parts[0].u.shape[1], int)
    most = min(MOST_DELAY, max(len(part.u) for part in parts) // 8)
    y, u = _windows(parts, [-k for k in range(7)], [-k for k in range(most + 3)])
    past = y[:, 1:].reshape(len(y), -1)

    def error(i: int, delay: int) -> float:
        lags = np.where(np.arange(len(found)) == i, delay, found)
        drive = [u[:, lag : lag + 3, j] for j, lag in enumerate(lags)]
        return float(np.sum(_regress(np.hstack([past, *drive]), y[:, 0])[1] ** 2))

    for i in [*range(len(found))] * min(len(found), 2):
        found[i] = np.argmin([error(i, delay) for delay in range(most + 1)])
    return np.where(found > 1, found, 0)


def subspace(parts: Sequence[Stretch], size: int, start_count: int) -> Linear:
    """The states are the main components of what the past says about the future outputs."""
    samples, width = sum(len(p.u) for p in parts), parts[0].u.shape[1] + parts[0].y.shape[1]
    h = int(np.clip(samples // (25 * width), size + 1, max(20, size + 1)))
    y, u = _windows(parts, range(-h - 1, h), range(-h - 1, h))

    def past(now: int) -> np.ndarray:
        return np.hstack(
            [x.reshape(len(x), -1) for x in (y[:, now - h : now], u[:, now - h : now + 1])]
        )

    recent, later = past(h + 1), u[:, h + 2 :].reshape(len(u), -1)
    effect = _regress(np.hstack([recent, later]), y[:, h + 1 :].reshape(len(y), -1))[0]
    effect = effect[: recent.shape[1]]
    to_state = effect @ np.linalg.svd(recent @ effect, full_matrices=False)[2][:size].T
    to_state /= (recent @ to_state).std(0) + 1e-6
    x, before = recent @ to_state, past(h) @ to_state
    step, readout = _regress(np.hstack([before, u[:, h + 1]]), x)[0], _regress(x, y[:, h + 1])[0]
    A, B = step[:size].T, step[size:-1].T
    A = A / max(1, abs(np.linalg.eigvals(A)).max() / (1 - 0.1 / samples))
    return Linear(A, B, step[-1], readout[:-1].T, readout[-1], np.zeros((start_count, size)))


def lags(
    parts: Sequence[Stretch], size: int, start_count: int, random: np.random.Generator
) -> Linear:
    """Lags from quick to slow. They find slow dynamics, which `subspace` cannot see under noise."""
    longest = max(len(part.u) for part in parts)
    inputs, outputs = parts[0].u.shape[1], parts[0].y.shape[1]
    rates = np.geomspace(min(4 / longest, 0.5), 1, size + 1)[:-1]
    B = np.sqrt(rates[:, None] * rates.max()) * random.choice([-1, 1], (size, inputs))
    C, starts = np.zeros((outputs, size)), np.zeros((start_count, size))
    return Linear(np.diag(1 - rates), B, np.zeros(size), C, np.zeros(outputs), starts)


def _windows(
    parts: Sequence[Stretch], y_offsets: Sequence[int], u_offsets: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """y(k + offset) and u(k + offset) for samples k, each (samples, offsets, columns).

    Missing outputs are interpolated. That serves these guesses only, never a fit.
    """
    every = -(-sum(len(part.u) for part in parts) // _ROWS)

    def filled(column: np.ndarray) -> np.ndarray:
        known = np.flatnonzero(~np.isnan(column))
        steps = range(len(column))
        return np.interp(steps, known, column[known]) if len(known) else np.zeros(len(steps))

    def window(x: np.ndarray, offsets: Sequence[int]) -> np.ndarray:
        return np.stack([shifted(x, -offset)[::every] for offset in offsets], 1)

    y = [window(np.apply_along_axis(filled, 0, part.y), y_offsets) for part in parts]
    return np.concatenate(y), np.concatenate([window(part.u, u_offsets) for part in parts])


def _regress(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients, with the constant's last, and the residuals."""
    x = np.column_stack([x, np.ones(len(x))])
    coefficients = np.linalg.solve(x.T @ x + 1e-9 * len(x) * np.eye(x.shape[1]), x.T @ y)
    return coefficients, y - x @ coefficients
