"""The best linear model of low order, as a yardstick that shares no code with `jb.identify`.

It has advantages that no user has. It is told the true delays, and of the orders 1 to 3, started
from rest or from a fitted state, it takes whichever does best on the fresh recording.
"""

import itertools

import numpy as np
from scipy.optimize import least_squares
from scipy.signal import lfilter


def columns(log_rates, u, rests):
    """The responses of a lag, a damped oscillator or both to the inputs, and their free ones."""
    rates = np.exp(np.clip(log_rates, -16, 3))
    poles = [-rates[-1]] * (len(rates) % 2)
    if len(rates) > 1:
        poles += list(np.roots([1, 2 * rates[0] * rates[1], rates[0] ** 2]))
    # A constant input lets an integrator drift, and an impulse gives the free responses.
    first = np.append(u[0], 1) * rests
    x = np.column_stack([u, np.ones(len(u)), np.arange(len(u)) == 0]) - np.append(first, 0)
    forced, free = [np.ones((len(u), 1))], []
    for pole in np.array(poles, complex):
        x, first = lfilter([1], [1, -np.exp(pole)], x, axis=0), first / -np.expm1(pole)
        forced.append((x[:, :-1] + first).real)
        free.append(x[:, -1].real)
    return np.hstack(forced), np.column_stack(free)


def solve(x, y):
    sizes = np.linalg.norm(x, axis=0) + 1e-300
    return np.linalg.lstsq(x / sizes, y, rcond=1e-10)[0] / sizes


def fit(u, y, order, rests):
    """The logarithms of the rates, and the weights of the forced responses, by simulation error."""

    def design(log_rates):
        forced, free = columns(log_rates, u, rests)
        return forced if rests else np.hstack([forced, free])

    def misses(log_rates):
        x = design(log_rates)
        return (x @ solve(x, y) - y) / y.std()

    rates = np.log(np.geomspace(1 / len(u), 1, 7))
    grid = itertools.product(*[rates, [-1.5, 0.5], rates[::2]][:order])
    starts = sorted(grid, key=lambda start: np.sum(misses(start) ** 2))[:2]
    best = min((least_squares(misses, x, max_nfev=30) for x in starts), key=lambda r: r.cost).x
    return best, solve(design(best), y)[: None if rests else -order]


def errors(u, y, fresh_u, fresh_y, warmup):
    for order, rests in itertools.product((1, 2, 3), (True, False)):
        log_rates, weights = fit(u, y, order, rests)
        forced, free = columns(log_rates, fresh_u, rests)
        miss = fresh_y - forced @ weights
        for start in (np.zeros(order), solve(free[:warmup], miss[:warmup])):
            yield np.sqrt(np.mean((miss - free @ start)[warmup:] ** 2))


def least_errors(recording, fresh, delays, warmup):
    """Each output's RMSE on the fresh recording, after the warm-up."""
    times = (np.arange(len(fresh[0]))[:, None] - delays - 1).clip(0)
    mean = recording[0].mean(0)
    u, v = (np.take_along_axis(x, times, 0) - mean for x in (recording[0], fresh[0]))
    return np.array([min(errors(u, y, v, z, warmup)) for y, z in zip(recording[1].T, fresh[1].T)])
