"""A plant near one operating point, as an ordinary linear system in the user's units."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jax_bptt.engine.precision import full_precision, in_float64
from jax_bptt.identification.linear import NEAR_ONE
from jax_bptt.identification.members import Simulator
from jax_bptt.identification.recordings import Scaling, Taps

Matrices = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Linearization:
    """x(k+1) = A x(k) + B u(k) and y(k) = C x(k) + D u(k), as `Plant.linearize` returns it.

    u and y are deviations from the operating point, in the units of the recording. Delays are
    states, so it is ready for `scipy.signal.dlti(A, B, C, D, dt=dt)` and for
    `control.ss(A, B, C, D, dt)`.

    Attributes:
        dt: the plant's `period`, or 1 if it has none. Times are in its unit.
        gain: (outputs, inputs), the steady change per unit of input; infinite for an integrator.
        ramp: (outputs, inputs), an integrator's steady slope per unit of input; otherwise zero.
        poles: those of the modes that show in the outputs, slowest first and without the delays'.
        time_constants: one for each of `poles`. For an oscillation it is that of the decay.
        dead_times: (outputs, inputs), how long an output stays put after a step in an input.
        inputs: the operating point's.
        outputs: the plant's at rest there.
        undelayed: the smaller A, B, C and D that remain if each input is first held back by the
            least of its dead times.
    """

    dt: float
    gain: np.ndarray
    ramp: np.ndarray
    poles: np.ndarray
    time_constants: np.ndarray
    dead_times: np.ndarray
    inputs: np.ndarray
    outputs: np.ndarray
    undelayed: Matrices = dataclasses.field(repr=False)
    _core: tuple[np.ndarray, np.ndarray, np.ndarray, Taps] = dataclasses.field(repr=False)

    @property
    def A(self) -> np.ndarray:
        """(states, states)."""
        return self._matrices[0]

    @property
    def B(self) -> np.ndarray:
        """(states, inputs)."""
        return self._matrices[1]

    @property
    def C(self) -> np.ndarray:
        """(outputs, states)."""
        return self._matrices[2]

    @property
    def D(self) -> np.ndarray:
        """(outputs, inputs)."""
        return self._matrices[3]

    @functools.cached_property
    def _matrices(self) -> Matrices:
        """Long delays make them large, so they are built only when asked for."""
        return _with_delays(*self._core)


def linearize(
    simulator: Simulator, u: np.ndarray, scalings: tuple[Scaling, Scaling], dt: float
) -> Linearization:
    """At rest under the scaled sample `u`. Of several members, the most central one counts."""
    taps, states = simulator.taps, simulator.at_rest(u)
    cell: Any = simulator.members.network.layers[0]
    systems = []
    for member, x in zip(simulator.members.each(), states):
        with in_float64(), full_precision():
            F, G = map(np.asarray, _slopes(cell, member.params[0], x, u[taps.inputs]))
        used = np.hstack([F, G]).any(1) | (np.arange(len(F)) == 0)  # The others are padding.
        systems.append((F[np.ix_(used, used)], G[used], member.params[1]["W"][:, used]))
    curves = np.nan_to_num([_step_response(*system) for system in systems], nan=1e9)
    F, G, H = systems[abs(curves - np.median(curves, 0)).sum((1, 2, 3)).argmin()]

    poles = _visible_poles(F, G, H)
    rates = -np.log(abs(poles).clip(1e-300))
    time_constants = np.where(abs(rates) < NEAR_ONE, np.inf, dt / np.where(rates, rates, 1))

    # Of an input's taps, the one that does most to an output is the one that it was fitted with.
    own = taps.inputs == np.arange(len(u))[:, None]
    effects = np.nan_to_num(abs(_step_response(F, G, H))).max(0)
    dead_times = dt * (taps.delays[np.where(own, effects[:, None], -1).argmax(2)] - 1).clip(0)

    per_input = 1 / np.where(scalings[0].deviation > 0, scalings[0].deviation, np.inf)
    units = np.outer(scalings[1].deviation, per_input)
    gain, ramp = (x @ own.T for x in _gain_and_ramp(F, G, H))
    ramp = np.where(abs(ramp) > NEAR_ONE, ramp * units / dt, 0)
    gain = np.where(ramp, np.copysign(np.inf, ramp), gain * units)

    G, H = G * per_input[taps.inputs], H * scalings[1].deviation[:, None]
    shortest = np.where(own, taps.delays, np.inf).min(1).astype(int)
    sooner = taps._replace(delays=taps.delays - (shortest - 1).clip(0)[taps.inputs])
    outputs = simulator.run(states, u[None, taps.inputs])[0][0]
    return Linearization(
        *(dt, gain, ramp, poles, time_constants, dead_times),
        inputs=scalings[0].from_unit(u),
        outputs=scalings[1].from_unit(outputs),
        undelayed=_with_delays(F, G, H, sooner),
        _core=(F, G, H, taps),
    )


_slopes = jax.jit(lambda cell, *at: jax.jacfwd(cell.step, (1, 2))(*at), static_argnums=0)


def _visible_poles(F: np.ndarray, G: np.ndarray, H: np.ndarray) -> np.ndarray:
    """A network may have states to spare, whose modes do next to nothing."""
    poles, modes = np.linalg.eig(F)
    sizes = np.linalg.norm(H @ modes, axis=0) * np.linalg.norm(np.linalg.pinv(modes) @ G, axis=1)
    peaks = sizes / (abs(1 - abs(poles)) + NEAR_ONE)
    return np.array(sorted(poles[peaks >= 0.01 * min(peaks.max(), 1)], key=abs, reverse=True))


def _gain_and_ramp(F: np.ndarray, G: np.ndarray, H: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(outputs, taps): where the stable modes settle, and how far integrators go in a step."""
    leak = np.eye(len(F)) - F
    stable = (abs(np.linalg.eigvals(leak)) > NEAR_ONE).sum()
    left, _, right = np.linalg.svd(leak)
    left, right = left[:, stable:].T, right[stable:].T
    integrators = right @ np.linalg.pinv(left @ right) @ left
    return H @ np.linalg.solve(leak + integrators, G - integrators @ G), H @ integrators @ G


def _step_response(F: np.ndarray, G: np.ndarray, H: np.ndarray) -> np.ndarray:
    """(times, outputs, taps), after 1, 2, 4 and so on samples."""
    found = []
    with np.errstate(all="ignore"):
        for _ in range(14):
            found.append(H @ G)
            F, G = F @ F, G + F @ G
    return np.array(found)


def _with_delays(F: np.ndarray, G: np.ndarray, H: np.ndarray, taps: Taps) -> Matrices:
    """A, B, C and D of x(k) = F x(k-1) + G v(k) and y(k) = H x(k), where v are the taps of u.

    The new state is x(k) less what u(k) adds to it, and then each input's last few samples.
    """
    n, inputs = len(F), taps.inputs.max() + 1
    lengths = [max(taps.delays[taps.inputs == i].max() - 1, 0) for i in range(inputs)]
    firsts, size = n + np.cumsum([0, *lengths]), n + sum(lengths)
    A, B, C, D = (
        np.zeros((rows, columns)) for rows in (size, len(H)) for columns in (size, inputs)
    )
    A[:n, :n], C[:, :n] = F, H
    for i, (first, length) in enumerate(zip(firsts, lengths)):
        if length:
            B[first, i] = 1
            A[first : first + length, first : first + length] = np.eye(length, k=-1)
    for column, i, delay in zip(G.T, *taps):
        if delay > 1:
            A[:n, firsts[i] + delay - 2] += column
        else:
            B[:n, i] += column if delay else F @ column
            D[:, i] += 0 if delay else H @ column
    return A, B, C, D
