"""Simulated machines. Each function gives inputs and noise-free outputs for a seed."""

import numpy as np


def held(random, samples, shortest, longest, columns=()):
    """Random levels in [-1, 1], each held for a random time."""
    times = random.integers(shortest, longest + 1, samples)
    return np.repeat(random.uniform(-1, 1, (samples, *columns)), times, 0)[:samples]


def run(step, x, u):
    states = []
    for now in u:
        x = step(x, now)
        states.append(x)
    return np.array(states)


def lag(u, time_constant, delay=0):
    """Of unit gain, from rest, with the input held between samples."""
    rate, late = -np.expm1(-1 / time_constant), np.pad(u, (delay + 1, 0), "edge")[: len(u)]
    return run(lambda x, u: x + rate * (u - x), u[0], late)


def servo(seed, samples=8000):
    """A stage with friction, under feedback, with a thousand samples to a movement."""
    knots = np.random.default_rng(seed).uniform(0, 1, samples // 1000 + 1)

    def step(x, wanted):
        force = np.clip(60 * (wanted - x[0]) - 8 * x[1], -20, 20)
        return (
            x[0] + x[1] / 1000,
            x[1] + (force - 3 * x[1] - 0.3 * np.tanh(x[1] / 0.01)) / 1000,
            force,
        )

    states = run(
        step, (knots[0], 0, 0), np.interp(np.arange(samples) / 1000, range(len(knots)), knots)
    )
    return states[:, 2], states[:, 0]


def friction(seed, samples=6000):
    """A cart's speed, with dry friction and drag. It takes some 1000 samples to settle."""
    u = held(np.random.default_rng(seed), samples, 50, 400)
    return u, run(lambda v, u: v + 0.002 * (u - 0.3 * np.tanh(v / 0.03) - 0.2 * v), 0.0, u)


def spring(seed, samples=400):
    """A mass on a stiffening spring."""

    def step(x, u):
        speed = x[1] + 0.3 * (u - 0.6 * x[0] - x[0] ** 3 - 0.6 * x[1])
        return x[0] + 0.3 * speed, speed

    u = held(np.random.default_rng(seed), samples, 2, 10)
    return u, run(step, (0.0, 0.0), u)[:, 0]


def delay(seed, samples=1500):
    """A valve that saturates, at the end of a pipe 25 samples long."""
    u = held(np.random.default_rng(seed), samples + 25, 1, 12)
    return u[25:], run(lambda x, u: 0.8 * x + 0.2 * np.tanh(2 * u), 0.0, u[:-25])


def rectifier(seed, samples=1500):
    """A resonance, of which only the size is measured."""
    u = held(np.random.default_rng(seed), samples, 1, 8)
    return u, abs(run(lambda x, u: (1.5 * x[0] - 0.7 * x[1] + 0.2 * u, x[0]), (0, 0), u)[:, 0])


def two_by_two(seed, samples=2000):
    """Two coupled lags, in units of 1e-6 and 1e6 with offsets, and a constant third input."""

    def step(x, u):
        return 0.9 * x[0] + 0.2 * np.tanh(u[0] + x[1]), 0.7 * x[1] + 0.3 * u[1] * (1 + x[0] / 3)

    u = held(np.random.default_rng(seed), samples, 2, 15, (2,))
    inputs = np.column_stack([1e-6 * u[:, 0], 1e6 * (50 + u[:, 1]), np.full(samples, 0.1)])
    return inputs, run(step, (0, 0), u) * [1e6, 1e-6] + [0, 3e-4]


def tanks(seed, samples=1000):
    """Two tanks that drain one into the next, and can overflow."""

    def step(x, u):
        flows = 0.06 * np.sqrt(x)
        return np.clip(x + np.array([0.055 * u, flows[0]]) - flows, 0, 4)

    random = np.random.default_rng(seed)
    waves = np.arange(samples)[:, None] * np.arange(1, 15) / 150 + random.uniform(0, 7, 14)
    u = (1.7 + 0.3 * np.sin(waves).sum(1)).clip(0)
    return u, run(step, random.uniform(1, 3, 2), u)[:, 1]


def linear(seed, samples=600):
    u = np.random.default_rng(seed).normal(size=samples)
    return u, run(lambda x, u: (1.2 * x[0] - 0.5 * x[1] + u, x[0]), (0, 0), u)[:, 0]


def noisy(y, share=0.02):
    return y + share * y.std(0) * np.random.default_rng(99).normal(size=y.shape)
