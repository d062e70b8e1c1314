"""Linear state-space models: made of transfer functions, reduced, and grown."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from jax_bptt.identification.recordings import Segment, Taps
from jax_bptt.identification.transfer import Transfer

NEAR_ONE = 1e-10
"""A pole this near to one is an integrator."""


class Linear(NamedTuple):
    """x(k) = A x(k-1) + B v(k) + c and y(k) = C x(k) + d, where v are the `taps` of the inputs."""

    A: np.ndarray
    B: np.ndarray
    c: np.ndarray
    C: np.ndarray
    d: np.ndarray
    taps: Taps

    @staticmethod
    def of(outputs: Sequence[Transfer]) -> "Linear":
        """Each output gets its own states: those of its chain, transposed to serve all inputs."""
        pairs = sorted({(i, int(d)) for fit in outputs for i, d in enumerate(fit.form.delays)})
        As, Bs, cs, Cs = [], [], [], []
        for form, weights, offset, _ in outputs:
            A, b = form.chain()
            B, c = np.zeros((len(A), len(pairs))), np.zeros(len(A))
            B[np.ix_(form.read, [pairs.index(pair) for pair in enumerate(form.delays)])] = weights
            c[-1] = offset * form.integrates
            As, Bs, cs, Cs = [*As, A.T], [*Bs, B], [*cs, c], [*Cs, b]
        A, C = scipy.linalg.block_diag(*As), scipy.linalg.block_diag(*Cs)
        d = np.array([fit.offset * (not fit.form.integrates) for fit in outputs])
        return Linear(A, np.vstack(Bs), np.hstack(cs), C, d, Taps(*np.transpose(pairs)))

    @property
    def slowest(self) -> float:
        """The longest time constant in samples, which is infinite for an integrator."""
        largest = abs(np.linalg.eigvals(self.A)).max()
        return np.inf if largest > 1 - NEAR_ONE else -1 / np.log(max(largest, 1e-9))

    @property
    def gain(self) -> np.ndarray:
        """(outputs, taps), of a model that does not integrate."""
        return self.C @ np.linalg.solve(np.eye(len(self.A)) - self.A, self.B)

    def states(self, parts: Sequence[Segment]) -> list[np.ndarray]:
        """Those of each segment, from rest."""
        found = []
        for part in parts:
            states = self.taps.of(part.u) @ self.B.T + self.c
            x = np.linalg.lstsq(np.eye(len(self.A)) - self.A, states[0], 1e-13)[0]
            for row in states:
                x = row[:] = row + self.A @ x
            found.append(states)
        return found

    def changed(self, to: np.ndarray, back: np.ndarray, origin: np.ndarray) -> "Linear":
        """In the states `to @ (x - origin)`."""
        c, d = to @ (self.A @ origin + self.c - origin), self.d + self.C @ origin
        return Linear(to @ self.A @ back, to @ self.B, c, self.C @ back, d, self.taps)

    def scaled(self, states: np.ndarray) -> "Linear":
        """The same model in states that are centred and of unit size."""
        sizes = states.std(0).clip(1e-3)
        return self.changed(np.diag(1 / sizes), np.diag(sizes), states.mean(0))

    def whitened(self, states: np.ndarray) -> "Linear":
        """The same model in states that are also uncorrelated, and sorted by their speed.

        Integrators come last, as states of their own on which no other depends.
        """
        groups = (group for group in split_axes(self.A) if len(group))
        T = np.vstack([_whitening(states @ group.T) @ group for group in groups])
        return self.changed(T, np.linalg.inv(T), states.mean(0))

    def reduced(self, part: Segment, tolerances: np.ndarray) -> "Linear":
        """With the fewest states that keep each output this near, by balanced truncation.

        Outputs of one machine share their poles, so most of their own states say the same.
        """
        part, identity = part._replace(u=part.u[:10_000]), np.eye(len(self.A))
        if len(self.C) == 1 or self.slowest == np.inf:
            return self
        roots = []
        for A, B in [(self.A, self.B), (self.A.T, self.C.T)]:
            # The bilinear method stays well conditioned when the poles are near one.
            gramian = scipy.linalg.solve_discrete_lyapunov(A, B @ B.T, "bilinear")
            values, axes = np.linalg.eigh(gramian)
            roots.append(axes * np.sqrt(values.clip(0)))
        left, values, right = np.linalg.svd(roots[1].T @ roots[0])
        origin = np.linalg.solve(identity - self.A, self.c)
        whole = self.states([part])[0] @ self.C.T + self.d
        for size in range(1, min(len(self.A), (values > 1e-12).sum() + 1)):
            scales = values[:size] ** -0.5
            to, back = (roots[1] @ left[:, :size] * scales).T, roots[0] @ right[:size].T * scales
            small = self.changed(to, back, origin)
            residuals = small.states([part])[0] @ small.C.T + small.d - whole
            if (np.sqrt(np.mean(residuals**2, 0)) <= tolerances).all():
                return small
        return self

    def with_direct_taps(self) -> "Linear":
        """Also fed at once with each input that it gets a sample late, to no effect as yet."""
        inputs, delays = self.taps
        late = np.setdiff1d(inputs[delays == 1], inputs[delays == 0])
        taps = Taps(np.append(inputs, late), np.append(delays, 0 * late))
        return self._replace(B=np.pad(self.B, [(0, 0), (0, len(late))]), taps=taps)

    def grown(self, size: int, random: np.random.Generator | None = None) -> "Linear":
        """With more states that no output reads: lags of the inputs, or zeros without `random`."""
        n, more = len(self.A), size - len(self.A)
        A, B = np.pad(self.A, (0, more)), np.pad(self.B, [(0, more), (0, 0)])
        if random is not None:
            rates = np.exp(random.uniform(-np.log(np.clip(self.slowest, 5, 50)), 0, more))
            A[n:, n:] = np.diag(1 - rates)
            B[n:] = rates[:, None] * random.normal(size=B[n:].shape)
        c, C = np.pad(self.c, (0, more)), np.pad(self.C, [(0, 0), (0, more)])
        return Linear(A, B, c, C, self.d, self.taps)


def split_axes(A: np.ndarray) -> list[np.ndarray]:
    """Orthonormal rows in two groups. The second spans the integrators, which A leaves alone."""
    integrators = (abs(np.linalg.eigvals(A) - 1) < NEAR_ONE).sum()
    return np.split(np.linalg.svd(A - np.eye(len(A)))[2], [len(A) - integrators])


def _whitening(states: np.ndarray) -> np.ndarray:
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(states.T)))
    T = (axes / np.sqrt(variances.clip(1e-6 * variances.max() + 1e-12))).T
    changes = np.diff(states, axis=0) @ T.T
    return np.linalg.eigh(changes.T @ changes)[1].T @ T
