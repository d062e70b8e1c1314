"""Levenberg-Marquardt for a `StateSpace` and a `Dense` on one long sequence, in float64.

`jb.levenberg_marquardt` serves any network, and takes seconds to compile for each. A search over
sizes cannot afford that. Here the sequence is also cut into short chunks. Within each, the
adjoint gives the outputs' derivatives, and the chain rule then joins the chunks.
"""

import functools
import threading
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax

from jax_bptt.engine.flat import small_product, to_vector
from jax_bptt.engine.precision import full_precision, in_float64
from jax_bptt.identification.members import next_state, read
from jax_bptt.layers.contexts import Params

_CHUNK, _CHUNKS = 8, 32
_STEPS, _TOLERANCE, _PATIENCE, _TRIALS = 14, 1e-3, 3, 12


class Prior(NamedTuple):
    """For each weight: one over the square of its natural size, its decay, and whether it moves."""

    metric: np.ndarray
    decay: np.ndarray
    free: np.ndarray


def simulate(params: Params, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The states and the outputs, which stay finite.

    Segments lie end to end. The last input is -1, or which of the cell's `starts` to start from.
    """
    with in_float64(), full_precision():
        states, outputs = _simulate(params, inputs)
    return np.asarray(states), np.asarray(outputs)


def normal_equations(
    params: Params, inputs: np.ndarray, states: np.ndarray, residuals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """J^T J and J^T r, where r are the `residuals` that are not NaN, and J = dr/dw."""
    block = _CHUNK * _CHUNKS
    series = np.roll(states, 1, 0), inputs, np.nan_to_num(residuals), ~np.isnan(residuals)
    padded = (np.pad(x, [(0, -len(x) % block), (0, 0)]) for x in series)
    blocks = [x.reshape(-1, _CHUNKS, _CHUNK, x.shape[1]) for x in padded]
    with in_float64(), full_precision():
        curvature, gradient = _normal_equations(params, blocks)
    return np.asarray(curvature), np.asarray(gradient)


def descend(
    params: Params,
    data: tuple[np.ndarray, np.ndarray],
    prior: Prior,
    strength: float,
    stop: threading.Event,
) -> tuple[Params, float]:
    """Some steps on the mean squared error of (inputs, targets), plus the decay.

    It starts with this `strength` of the damping, and returns the last.
    """
    (inputs, targets), (metric, decay, free) = data, prior
    leaves, structure = jax.tree.flatten(params)
    ends, count = np.cumsum([x.size for x in leaves]), max((~np.isnan(targets)).sum(), 1)

    def at(w: np.ndarray) -> Params:
        return structure.unflatten(
            [x.reshape(like.shape) for x, like in zip(np.split(w, ends), leaves)]
        )

    def evaluate(w: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        states, outputs = simulate(at(w), inputs)
        return np.nansum((outputs - targets) ** 2) / count + decay @ w**2, states, outputs - targets

    w, slow = np.concatenate([np.ravel(x) for x in leaves]), 0
    loss, states, residuals = evaluate(w)
    for _ in range(_STEPS):
        if stop.is_set() or slow == _PATIENCE:
            break
        JtJ, Jtr = normal_equations(at(w), inputs, states, residuals)
        if not np.isfinite(JtJ).all():
            break
        curvature, gradient = (JtJ / count)[np.ix_(free, free)], (Jtr / count + decay * w)[free]
        for _ in range(_TRIALS):
            damping = (decay + strength * metric)[free] + 1e-13 * curvature.diagonal()
            solve = functools.partial(_solve, curvature + np.diag(damping), free)
            velocity = solve(gradient)
            # The valleys are curved, so the step bends with them (geodesic acceleration).
            near, far = (evaluate(w + share * velocity)[2] for share in (0.1, -0.1))
            bend = np.nan_to_num(near + far - 2 * residuals) / 0.01
            with in_float64(), full_precision():
                pulled = np.asarray(_pulled_back(at(w), inputs, bend))
            acceleration = solve(pulled[free] / count)
            new = w + velocity + acceleration / 2
            found = evaluate(new)
            if found[0] < loss:
                break
            strength *= 5
        else:
            break
        slow = slow + 1 if loss - found[0] <= _TOLERANCE * loss else 0
        w, (loss, states, residuals), strength = new, found, strength / 4
    return at(w), min(strength, 1e-2)


def _solve(matrix: np.ndarray, free: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    step = np.zeros(len(free))
    step[free] = -scipy.linalg.lapack.dposv(matrix, gradient)[1]
    return step


def _step(params: Params, x: Array, inputs: Array) -> Array:
    starts = params[0]["starts"]
    chosen = (inputs[-1] == jnp.arange(len(starts), dtype=x.dtype)).astype(x.dtype)
    x = jnp.where(inputs[-1] < 0, x, chosen @ starts)
    return next_state(params, x, inputs[:-1])


@jax.jit
def _simulate(params: Params, inputs: Array) -> tuple[Array, Array]:
    def step(x: Array, now: Array) -> tuple[Array, Array]:
        x = _step(params, x, now)
        return x, x

    states = lax.scan(step, params[0]["starts"][0], inputs, unroll=4)[1]
    states = jnp.nan_to_num(states, nan=1e9).clip(-1e9, 1e9)
    return states, read(params, states)


@jax.jit
def _pulled_back(params: Params, inputs: Array, r: Array) -> Array:
    """J^T r."""
    return to_vector(jax.grad(lambda p: jnp.sum(_simulate(p, inputs)[1] * r))(params))


@jax.jit
def _normal_equations(params: Params, blocks: Any) -> tuple[Array, Array]:
    C, P = params[1]["W"], len(to_vector(params))
    n, rows = C.shape[1], _CHUNK * len(C)
    # What each row's result reads of the state at each step. Rows are outputs, then the last state.
    at_end = jnp.eye(_CHUNK)[-1, :, None, None] * jnp.eye(n)
    reads = jnp.concatenate([jnp.kron(jnp.eye(_CHUNK), C).T.reshape(_CHUNK, n, -1).mT, at_end], 1)

    def chunk(before: Array, inputs: Array) -> tuple[Array, Array]:
        """The rows' derivatives by the weights, and by the state before the chunk."""

        def back(delta: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            return small_product(delta + now[0], now[1]), delta + now[0]

        def steps(params: Params) -> tuple[Array, Array]:
            states = jax.vmap(_step, (None, 0, 0))(params, before, inputs)
            return states, read(params, lax.stop_gradient(states)).ravel()

        slopes = jax.vmap(jax.jacfwd(_step, 1), (None, 0, 0))(params, before, inputs)
        by_first, deltas = lax.scan(back, 0 * reads[0], (reads, slopes), reverse=True)
        pull = jax.vjp(steps, params)[1]
        by_w = jax.vmap(lambda *bar: to_vector(pull(bar)), (1, 0))(deltas, jnp.eye(rows + n, rows))
        return by_w, by_first

    def join(first: Array, last: tuple[Array, Array]) -> tuple[Array, Array]:
        return last[0] + small_product(last[1], first), first

    def add_block(carry: Any, block: Any) -> tuple[Any, None]:
        (first, JtJ, Jtr), (before, inputs, residuals, counts) = carry, block
        by_w, by_first = jax.vmap(chunk)(before, inputs)
        first, firsts = lax.scan(join, first, (by_w[:, rows:], by_first[:, rows:]))
        J = by_w[:, :rows] + small_product(by_first[:, :rows], firsts)
        J = jnp.where(counts.reshape(-1, 1), J.reshape(-1, P), 0)
        return (first, JtJ + J.T @ J, Jtr + residuals.ravel() @ J), None

    return lax.scan(add_block, (jnp.zeros((n, P)), jnp.zeros((P, P)), jnp.zeros(P)), blocks)[0][1:]
