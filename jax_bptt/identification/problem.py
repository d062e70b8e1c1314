"""Fitting one candidate to the stretches, and scoring it by free simulation."""

import dataclasses
import functools
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_bptt.engine.flat import to_vector
from jax_bptt.engine.precision import cast_floats
from jax_bptt.identification.guesses import Linear
from jax_bptt.identification.recordings import Stretch
from jax_bptt.layers.cells.state_space import StateSpace
from jax_bptt.layers.contexts import Params
from jax_bptt.layers.stateless import Dense
from jax_bptt.methods.bptt import BPTT
from jax_bptt.network.batch import Batch
from jax_bptt.network.model import Network
from jax_bptt.training.levenberg import LevenbergMarquardt

MOST_STARTS = 128
"""The longest stretches get an initial state of their own. Any others share one."""
_PROBE_STEPS = 2**15
# The search amplifies rounding. With the scans, a seed's model does not depend on the kernel.
_SCANS = BPTT(kernel=False)


@dataclasses.dataclass(frozen=True, eq=False)
class _Restarting(StateSpace):
    """Stretches end to end. The last input is -1, or the number of a state to start from."""

    count: int

    def init(self, key: Array, input_size: int) -> Params:
        return {**super().init(key, input_size - 1), "starts": jnp.zeros((self.count, self.size))}

    def step(self, params: Params, state: Array, inputs: Array) -> Array:
        chosen = (inputs[-1] == jnp.arange(self.count, dtype=state.dtype)).astype(state.dtype)
        state = jnp.where(inputs[-1] < 0, state, chosen @ params["starts"])
        return super().step(params, state, inputs[:-1])


class Candidate(NamedTuple):
    """A fitted model.

    Attributes:
        params: the weights of a `StateSpace` with its `starts`, and of a `Dense`.
        speeds: how much each state changes in a step. It sets the natural size of its weights.
        decay: the weight decay that it was fitted with.
        error: the root mean square error on the held-out samples, in scaled units.
        risk: 1 if it stays near the recorded range in a long simulation; 3 if it drifts as an
            integrator would; infinite if it runs away.
    """

    params: Params
    speeds: np.ndarray
    decay: float = 0.0
    error: float = math.inf
    risk: float = math.inf

    @property
    def cost(self) -> float:
        """What candidates are ranked by."""
        return self.error * self.risk if self.risk < math.inf else math.inf

    @property
    def shape(self) -> tuple[int, int]:
        """States and hidden units."""
        return self.params[0]["V"].shape

    @property
    def linear_part(self) -> Linear:
        cell, dense = jax.tree.map(lambda x: np.asarray(x, float), self.params)
        return Linear(cell["A"], cell["B"], cell["c"], dense["W"], dense["b"], cell["starts"])


class Problem:
    """Scaled stretches in one row, with and without their held-out samples."""

    def __init__(self, parts: Sequence[Stretch], stop: threading.Event) -> None:
        self.parts, self.stop = [part for part in parts if part.split > 0], stop
        self.start_count = min(len(self.parts), MOST_STARTS)
        rank = np.argsort(np.argsort([-len(part.u) for part in self.parts], kind="stable"))
        numbers = rank.clip(max=MOST_STARTS - 1)
        marks = [np.where(np.arange(len(p.u)), -1, n) for p, n in zip(self.parts, numbers)]
        u = np.concatenate([np.column_stack([p.u, m]) for p, m in zip(self.parts, marks)])
        self.y = np.concatenate([part.y for part in self.parts])
        self.held_out = np.concatenate([np.arange(len(p.u)) >= p.split for p in self.parts])
        self._inputs = jnp.asarray(u[None], jnp.float32)
        inputs, targets = (jnp.asarray(x[None, ~self.held_out], jnp.float32) for x in (u, self.y))
        self._batch = Batch(inputs, targets)
        self._probe = _probe(u[~self.held_out, :-1])

    def risk(self, params: Params) -> float:
        """Held-out data are too short to show a slow or a rare instability; the probe is not."""
        outputs = np.asarray(_network(params).apply(params, self._probe, method=_SCANS)[0])
        size = abs(outputs).max() / max(np.nanmax(abs(self.y[~self.held_out])), 1)
        drift = max(_PROBE_STEPS / (~self.held_out).sum(), 2)
        return 1 if size <= 5 else 3 if size <= 5 * drift else math.inf

    def simulate(self, params: Params) -> np.ndarray:
        """The outputs. Held-out samples follow on from training ones, with no measured output."""
        return np.asarray(_network(params).apply(params, self._inputs, method=_SCANS)[0][0], float)

    def states(self, params: Params) -> np.ndarray:
        states = _network(params).states(params, self._inputs, method=_SCANS)[0][0]
        return np.asarray(states, float)[~self.held_out]

    def errors(self, outputs: np.ndarray, held_out: bool = True) -> np.ndarray:
        """Each output's root mean square error; infinite if the simulation diverged."""
        rows = self.held_out == held_out
        y, measured = self.y[rows], ~np.isnan(self.y[rows])
        misses = np.nan_to_num(abs(outputs[rows] - y), nan=np.inf, posinf=np.inf)
        return np.sqrt(np.sum(misses**2, 0, where=measured) / measured.sum(0).clip(1))

    def error(self, outputs: np.ndarray) -> float:
        return float(np.sqrt(np.mean(self.errors(outputs) ** 2)))

    def candidate(self, linear: Linear, hidden: int, key: Array) -> Candidate:
        """A cell that starts as the linear model."""
        cell = StateSpace(len(linear.A), hidden).from_linear(key, linear.A, linear.B, linear.c)
        params = {**cell, "starts": linear.starts}, {"W": linear.C, "b": linear.d}
        params = cast_floats(params, jnp.float32)
        changes = np.nan_to_num(np.diff(self.states(params), axis=0)).clip(-1e3, 1e3)
        return Candidate(params, np.sqrt(np.mean(changes**2, 0)).clip(1e-4, 1))

    def refine(self, start: Candidate, decays: Sequence[float], steps: int) -> Candidate:
        """Up to `steps` steps at each weight decay in turn, while that helps on held-out data.

        The result is the best on held-out data along the way. If there are none, it is the
        last, unless that is riskier than the start.
        """

        def judged(params: Params, decay: float) -> Candidate:
            error = self.error(self.simulate(params)) if checks else start.error
            return Candidate(params, start.speeds, decay, error, self.risk(params))

        trainer, checks = _trainer(_network(start.params)), self.held_out.any()
        best = judged(start.params, start.decay)
        state, (metric, penalised), idle = trainer.init(start.params), _scales(start), 0
        fresh, before = state.opt_state._replace(metric=metric), math.inf
        for decay in decays:
            strength = jnp.clip(state.opt_state.strength, 1e-9, 1e-2)
            state = state._replace(
                opt_state=fresh._replace(strength=strength, decay=decay * penalised)
            )
            for _ in range(steps):
                if self.stop.is_set():
                    return best
                state, info = trainer.step(state, self._batch)
                if not info.finite or trainer.reason(state):
                    break
            new = judged(state.params, decay)
            if new.cost < best.cost or (not checks and new.risk <= best.risk):
                best = new
            # Under a strong decay the model stays linear, which is no reason to give up.
            helped = new.error < 0.97 * before or not best.decay
            idle, before = (0 if helped else idle + 1), min(before, new.error)
            if idle == 2:
                break
        return best


def _probe(u: np.ndarray) -> Array:
    """A long input, of pieces of the recorded one in random order, that grows by a tenth."""
    size = min(max(len(u) // 4, 1), 2000)
    firsts = np.random.default_rng(0).integers(len(u) - size + 1, size=_PROBE_STEPS // size + 1)
    pieces = u[(firsts[:, None] + np.arange(size)).ravel()[:_PROBE_STEPS]]
    pieces = pieces * np.linspace(1, 1.1, _PROBE_STEPS)[:, None]
    return jnp.asarray(np.pad(pieces, [(0, 0), (0, 1)], constant_values=-1)[None], jnp.float32)


def _network(params: Params) -> Network:
    (size, hidden), count = params[0]["V"].shape, len(params[0]["starts"])
    return Network(_Restarting(size, hidden, count), Dense(len(params[1]["b"])))


@functools.lru_cache(maxsize=32)
def _trainer(model: Network) -> LevenbergMarquardt:
    return LevenbergMarquardt(model, 0.0, tolerance=3e-4, method=_SCANS)


def _scales(candidate: Candidate) -> tuple[Array, Array]:
    """For each weight, one over the square of its natural size; and that again where it decays.

    A weight that moves a state is naturally as large as that state's change in a step,
    so the fit does not depend on how finely the plant was sampled.
    """
    cell, dense = candidate.params

    def metric(name: str, x: Any) -> np.ndarray:
        moves_state = name in ("A", "B", "c", "V")
        return (np.ones(x.shape).T / (candidate.speeds**2 if moves_state else 1)).T

    sizes = {name: metric(name, x) for name, x in cell.items()}
    decays = {name: x * (name in ("V", "W", "U", "b")) for name, x in sizes.items()}
    ones, zeros = (jax.tree.map(fill, dense) for fill in (np.ones_like, np.zeros_like))
    both = cast_floats([(sizes, ones), (decays, zeros)], jnp.float32)
    return to_vector(both[0]), to_vector(both[1])
