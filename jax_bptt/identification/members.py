"""Starting and running the members of a plant, in scaled units and in float64.

`Plant.simulate` and the search both come here, so models are chosen by what they will do.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_bptt.analysis.least_squares import least_squares
from jax_bptt.engine.precision import full_precision, in_float64
from jax_bptt.identification.linear import split_axes
from jax_bptt.identification.recordings import Taps
from jax_bptt.layers.cells.state_space import StateSpace
from jax_bptt.layers.contexts import Params
from jax_bptt.layers.stateless import Dense
from jax_bptt.network.model import Network

WARMUP = 50
_FAR = 100  # In standard deviations of the recorded outputs.
_SETTLING = 4096
_BLOCK = 512  # Running a block at a time, one compilation serves all lengths.


class Members(NamedTuple):
    """An ensemble, with the members first on every leaf.

    Attributes:
        params: the weights of a `StateSpace` and a `Dense`.
        speeds: how much each state changes in a step.
        noise: each output's error within a warm-up.
        pull: how strongly a start is drawn to the mean state. An integrator has no other rest.
        calm: 1 if a start is expected to lie near a stable rest and to move no faster than
            `speeds`. It is 0 if nothing is known, as in a file of version 1.
    """

    params: Params
    speeds: Any
    noise: Any
    pull: Any
    calm: Any

    @staticmethod
    def joined(groups: Sequence["Members"]) -> "Members":
        """Members of different sizes as one network."""
        size, hidden = np.max([group.shape for group in groups], 0)
        padded = (group.padded(size, hidden) for group in groups)
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *padded)

    @property
    def shape(self) -> tuple[int, int]:
        """States and hidden units."""
        return self.params[0]["V"].shape[-2:]

    @property
    def network(self) -> Network:
        return Network(StateSpace(*self.shape), Dense(self.noise.shape[-1]))

    def each(self) -> list["Members"]:
        """Each member alone, without that axis."""
        return [jax.tree.map(lambda x, i=i: x[i], self) for i in range(len(self.noise))]

    def padded(self, size: int, hidden: int) -> "Members":
        """With further states and hidden units, which stay zero."""
        (cell, dense), (n, h) = self.params, np.subtract((size, hidden), self.shape)

        def pad(x: np.ndarray, *more: int) -> np.ndarray:
            return np.pad(np.asarray(x, float), [(0, 0), *((0, m) for m in more)])

        more = {
            "A": (n, n),
            "B": (n, 0),
            "c": (n,),
            "V": (n, h),
            "W": (h, n),
            "U": (h, 0),
            "b": (h,),
        }
        cell = {name: pad(x, *more[name]) for name, x in cell.items()}
        dense = {"W": pad(dense["W"], 0, n), "b": pad(dense["b"], 0)}
        speeds = pad(self.speeds - 1.0, n) + 1
        return self._replace(params=(cell, dense), speeds=speeds, noise=pad(self.noise, 0))


def default_warmup(taps: Taps) -> int:
    return max(WARMUP, 2 * taps.longest)


class Simulator:
    """The members, padded so that those of several sizes share their compilations."""

    def __init__(self, members: Members, taps: Taps) -> None:
        size, hidden = members.shape
        self.members, self.taps = members.padded(size + -size % 6, hidden + -hidden % 16), taps
        self._each = self.members.each()
        with in_float64():
            self._params = jax.device_put(self.members.params)

    def at_rest(self, u: np.ndarray) -> np.ndarray:
        """The states that one constant sample of the inputs would leave as they are.

        An integrator goes on at a steady speed, from the middle of its recorded range.
        """
        v = u[self.taps.inputs]
        with in_float64(), full_precision():
            return np.array([_at_rest(m, _without_integrators(m), v) for m in self._each])

    def from_start(self, u: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs and last states of an unbroken segment, whose first outputs are `y`.

        Those of them that depend on inputs from before the segment are not used.
        """
        y = np.where(np.arange(len(y))[:, None] < self.taps.longest, np.nan, y)
        states, v = self.at_rest(u[0]), self.taps.of(u)
        if not np.isnan(y).all():
            pads = [(0, max(64, 1 << (len(y) - 1).bit_length()) - len(y)), (0, 0)]
            warm = np.pad(v[: len(y)], pads, "edge"), np.pad(y, pads, constant_values=np.nan)
            with in_float64(), full_precision():
                pairs = zip(self._each, states)
                states = np.array([_fitting(*pair, *warm) for pair in pairs])
        return self.run(states, v)

    def run(self, states: Any, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs and the last states, for inputs that have been through the taps."""
        outputs, padded = [], np.pad(v, [(0, -len(v) % _BLOCK), (0, 0)])
        with in_float64():
            for k in range(0, len(v), _BLOCK):
                length = min(len(v) - k, _BLOCK)
                y, states = _run(self._params, states, padded[k : k + _BLOCK], length)
                outputs.append(np.asarray(y)[:length])
        return np.concatenate(outputs), np.asarray(states)

    def step(self, states: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`run` for one sample. Its results come as one array, since each transfer takes time."""
        with in_float64():
            both = np.asarray(_step(self._params, states, v))
        return both[states.size :], both[: states.size].reshape(states.shape)


def next_state(params: Params, x: Array, v: Array) -> Array:
    return StateSpace(*params[0]["V"].shape).step(params[0], x, v)


def read(params: Params, states: Array) -> Array:
    """The outputs of states (time, size)."""
    return states @ params[1]["W"].T + params[1]["b"][None]


def _outputs(params: Params, x: Array, v: Array) -> tuple[Array, Array]:
    """The outputs and the states."""

    def step(x: Array, now: Array) -> tuple[Array, Array]:
        x = next_state(params, x, now)
        return x, x

    states = lax.scan(step, x, v)[1]
    return read(params, states), states


@jax.jit
@full_precision()
def _run(params: Params, states: Array, v: Array, length: Any) -> tuple[Array, Array]:
    y, states = jax.vmap(_outputs, (0, 0, None))(params, states, v)
    # A member that has run off has no vote, unless all have.
    near = abs(y) < _FAR
    votes = jnp.where(near.any(0, keepdims=True), near, jnp.isfinite(y))
    outputs = jnp.nanmedian(jnp.where(votes, y, jnp.nan), 0) if len(y) > 1 else y[0]
    return outputs, states[:, length - 1]


@jax.jit
def _step(params: Params, states: Array, v: Array) -> Array:
    outputs, states = _run(params, states, v[None], 1)
    return jnp.append(states, outputs)


def _motion(member: Members, x: Array, v: Array) -> Array:
    return (next_state(member.params, x, v) - x) / member.speeds


def _without_integrators(member: Members) -> np.ndarray:
    """The projection that takes the integrators' share out of a `_motion`."""
    integrators = (split_axes(member.params[0]["A"])[1] / member.speeds).T
    return np.eye(len(integrators)) - integrators @ np.linalg.pinv(integrators)


@jax.jit
def _at_rest(member: Members, projection: Array, v: Array) -> Array:
    def residuals(x: Array) -> Array:
        return jnp.append(projection @ _motion(member, x, v), member.pull * x)

    # Solved from the mean state, a nonlinear model may end at an unstable rest or at none. So it
    # first runs towards a stable one, unless it integrates.
    start = jnp.zeros_like(member.speeds)
    if member.shape[1]:
        end = lax.fori_loop(0, _SETTLING, lambda _, x: next_state(member.params, x, v), start)
        is_stable = (abs(end) < _FAR).all() & (jnp.trace(projection) > len(start) - 0.5)
        start = jnp.where(is_stable & (member.calm > 0), end, start)
    return least_squares(residuals, start, 100)[0]


@jax.jit
def _fitting(member: Members, rest: Array, v: Array, y: Array) -> Array:
    """The likeliest initial state, given noisy outputs. It stands still if that explains them."""

    def search(start: tuple[Array, Array]) -> tuple[Array, Array]:
        def residuals(x: Array) -> Array:
            outputs = _outputs(member.params, x, v)[0]
            differences = jnp.where(jnp.isnan(y), 0, (outputs - y) / member.noise[None])
            motion = start[1] * member.calm * _motion(member, x, v[0])
            return jnp.concatenate([differences.ravel(), 100 * member.pull * x, motion])

        return least_squares(residuals, start[0], 50)

    starts = jnp.stack([rest, rest, 0 * rest, 0 * rest + 1, 0 * rest - 1])
    found, costs = jax.vmap(search)((starts, jnp.array([100.0, 1, 1, 1, 1])))
    allowance = member.calm * (10 + (~jnp.isnan(y)).sum() / 2)
    return found[costs.at[0].add(-allowance).argmin()]
