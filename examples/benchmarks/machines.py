"""A seeded generator of 40 machines, each with a recording to fit and a fresh one to judge by.

Ten kinds of machine meet four kinds of drive. The seed draws their constants, units, noise and
sampling. Time is counted in each machine's own main time constant.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

DRIVES = "one step", "steps", "periodic", "noise"
# Samples to the time constant, and samples in all.
SAMPLINGS = {"slow": (3, 500), "usual": (20, 1500), "very fast": (500, 12_000)}


class Kind(NamedTuple):
    """dx/dt = rates(x, u), with the first states measured after each input's delay."""

    rates: object
    states: int
    delays: tuple = (0,)
    outputs: int = 1
    integrates: bool = False


class Case(NamedTuple):
    name: str
    recording: tuple
    fresh: tuple
    delays: np.ndarray


def lag(a, b):
    return Kind(lambda x, u: [u[0] - x[0]], 1)


def lags_and_delay(a, b):
    return Kind(lambda x, u: [x[1] - x[0], (u[0] - x[1]) / (0.1 + 0.4 * a)], 2, (0.3 + b,))


def inverse_response(a, b):
    def rates(x, u):
        return [(2 * x[1] - x[2] - x[0]) / (0.1 + 0.1 * b), u[0] - x[1], (u[0] - x[2]) * (3 + a)]

    return Kind(rates, 3)


def integrator(a, b):
    return Kind(lambda x, u: [x[1], (u[0] - x[1]) * (2 + 3 * a)], 2, (0.3 * b,), integrates=True)


def friction(a, b):
    def rates(x, u):
        return [x[1], 2 * (u[0] - x[1] - (0.05 + 0.15 * a) * np.tanh(x[1] / 0.03))]

    return Kind(rates, 2, integrates=True)


def resonance(a, b):
    def rates(x, u):
        return [2 * x[1], 2 * (x[2] - x[0] - (0.1 + 0.4 * a) * x[1]), (u[0] - x[2]) * (2 + 4 * b)]

    return Kind(rates, 3)


def stiffening_spring(a, b):
    def rates(x, u):
        return [2 * x[1], 2 * (u[0] - x[0] - (0.5 + a) * x[0] ** 3 - (0.3 + 0.4 * b) * x[1])]

    return Kind(rates, 2)


def saturating_valve(a, b):
    return Kind(lambda x, u: [np.clip(u[0], -0.4 - 0.3 * a, 0.6) - x[0]], 1, (0.3 + b,))


def tanks(a, b):
    def rates(x, u):
        # Levels are counted from the middle. The upper tank overflows.
        lower, upper = (np.sqrt(max(level + 1, 0)) for level in x)
        spill = 8 * max(x[1] - 0.4 - 0.4 * a, 0)
        return [(2 + 2 * b) * (upper - lower), 3 * (1 + 0.6 * u[0] - upper) - spill]

    return Kind(rates, 2)


def several_inputs(a, b):
    def rates(x, u):
        return [u[0] - 0.5 * u[2] + a * x[1] - x[0], 3 * (u[1] * (1 + 0.3 * b * x[0]) - x[1])]

    return Kind(rates, 2, (0, 0.2 + 0.5 * a, 0), outputs=2)


KINDS = [
    *(lag, lags_and_delay, inverse_response, integrator, friction),
    *(resonance, stiffening_spring, saturating_valve, tanks, several_inputs),
]


def drive(name, random, samples, rate):
    """One input within [-1, 1]."""
    time = np.arange(samples) / rate
    if name == "one step":
        return np.where(time < time[-1] * random.uniform(0.01, 0.3), -0.6, 0.6)
    if name == "steps":
        ends = np.cumsum(random.uniform(0.4, 4, samples))
        return random.uniform(-1, 1, samples)[ends.searchsorted(time)]
    if name == "periodic":
        period = samples // random.integers(3, 7)
        turns = 2 * np.pi * np.arange(samples) / period
        harmonics = np.arange(1, random.choice([2, 6, max(period // rate // 2, 9)]))
        u = np.sin(np.outer(turns, harmonics) + random.uniform(0, 7, len(harmonics))).sum(1)
        u = np.sign(u) if random.random() < 0.3 else u
    else:
        u = lfilter([1], [1, -np.exp(-3 / rate)], random.normal(size=samples))
    return u / abs(u).max()


def run(kind, u, rate, settled):
    """Inputs and outputs, sampled with a hold. An integrator follows `u` under feedback."""
    parts = -(-40 // rate)
    delays, x = [round(delay * rate) for delay in kind.delays], np.zeros(kind.states)
    # It has rested at the first inputs, or it is caught in the middle of a movement.
    before = np.tile(u[0], (20 * rate, 1)) if settled else u[-5 * rate :]
    wanted = np.concatenate([before, u])
    inputs, outputs = wanted.copy(), np.zeros((len(wanted), kind.outputs))
    for k in range(len(wanted)):
        outputs[k] = x[: kind.outputs]
        if kind.integrates:
            inputs[k] = np.clip(wanted[k] - x[0], -1, 1)
        now = [inputs[max(k - delay, 0), i] for i, delay in enumerate(delays)]
        for _ in range(parts):
            half = x + np.array(kind.rates(x, now)) / (2 * rate * parts)
            x = x + np.array(kind.rates(half, now)) / (rate * parts)
    return inputs[len(before) :], outputs[len(before) :], np.array(delays)


def case(number, seed=0):
    """Machine `number` of 40. After a step or a periodic drive, the fresh input is random steps."""
    make, name = list(itertools.product(KINDS, DRIVES))[number]
    random = np.random.default_rng([seed, number])
    kind, sampling = make(*random.random(2)), list(SAMPLINGS)[(number + seed) % 3]
    rate, samples = SAMPLINGS[sampling]
    samples //= 3 if name == "one step" else 1
    noise, drifts = random.choice([0.003, 0.01, 0.03]), random.random() < 0.3
    gains, offsets = 10 ** random.uniform(-3, 3, 2), random.normal(0, 3, 2)

    def record(name, size=1.0):
        u = size * np.column_stack([drive(name, random, samples, rate) for _ in kind.delays])
        u, y, delays = run(kind, u, rate, settled=name != "periodic")
        error = random.normal(size=y.shape)
        if drifts:
            slow = lfilter([1], [1, -np.exp(-1 / rate)], random.normal(size=y.shape), axis=0)
            error = 0.7 * (error + slow / slow.std())
        return (
            gains[0] * (u + offsets[0]),
            gains[1] * (y + 0.5 * noise * error + offsets[1]),
        ), delays

    recording, delays = record(name)
    fresh = record(name) if name in ("steps", "noise") else record("steps", 0.6)
    label = f"{make.__name__.replace('_', ' ')}, {name}, {sampling}"
    return Case(label, recording, fresh[0], delays)
