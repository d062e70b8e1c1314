"""The rate network of neuroscience."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_bptt.layers.cells.cell import Cell, affine
from jax_bptt.layers.contexts import Params
from jax_bptt.layers.settings import require_options


@dataclasses.dataclass(frozen=True, eq=False)
class Leaky(Cell):
    """Euler steps of a continuous-time rate network. The output is the rate.

    With a = dt / tau, and the state x a current or a rate according to `leak`:

        "current":  x' = (1 - a) x + a (W f(x) + U u + b),   output f(x')
        "rate":     x' = (1 - a) x + a f(W x + U u + b),     output x'

    Attributes:
        dt: the step size, in the unit of `tau` and no longer than it.
        tau: the time constant.
        leak: what leaks, `"current"` or `"rate"`.
        activation: f.
        noise: in a call with a key, each step adds noise * sqrt(2 a) * N(0, 1) to the
            state. An unconnected unit then has this standard deviation, whatever `dt` is.
        mask: (size, size) zeros and ones; `mask[i][j]` allows a connection to i from j.
        excitatory: Dale's law. This share of the units, the first ones, only excite
            and the others only inhibit. It holds whatever an optimizer does to `W`.

    Examples:
        >>> cell = jb.Leaky(5, dt=20, tau=100, activation=jax.nn.relu, excitatory=0.8)
        >>> W = cell.effective_weights(cell.init(jax.random.key(0), 2))
        >>> print(jnp.sign(W[0]))
        [ 1.  1.  1.  1. -1.]
    """

    _: dataclasses.KW_ONLY
    dt: float = 0.1
    tau: float = 1.0
    leak: Literal["current", "rate"] = "current"
    activation: Callable[[Array], Array] = jnp.tanh
    noise: float = 0.0
    mask: Any = dataclasses.field(default=None, repr=False)
    excitatory: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_options(self)
        for name in ("dt", "tau", "noise"):
            object.__setattr__(self, name, float(getattr(self, name)))
        if not 0 < self.dt <= self.tau:
            raise ValueError(f"Leaky needs 0 < dt <= tau, but got dt={self.dt}, tau={self.tau}.")
        if self.leak not in ("current", "rate"):
            raise ValueError(f'Leaky: leak must be "current" or "rate", but got {self.leak!r}.')
        if not self.noise >= 0:
            raise ValueError(f"Leaky: noise must be zero or more, but got {self.noise}.")
        if self.excitatory is not None and not 0 <= self.excitatory <= 1:
            raise ValueError(f"Leaky: excitatory is a share from 0 to 1, not {self.excitatory}.")
        if self.mask is not None:
            object.__setattr__(self, "mask", _as_text(self.mask, self.size))

    def effective_weights(self, params: Params) -> Array:
        """The W of the equations, after Dale's law and the mask. W[i, j] goes to i from j."""
        W = params["W"]
        if self.excitatory is not None:
            W = jnp.where(self._excites(), abs(W), -abs(W))
        return W if self.mask is None else jnp.where(self._allowed(), W, 0)

    def init(self, key: Array, input_size: int) -> Params:
        params = super().init(key, input_size)
        if self.excitatory is None:
            return params
        # Each unit's excitation and inhibition start in balance, or else sum to less than one.
        W = self.effective_weights(params)
        plus, minus = (jnp.maximum(sign * W, 0).sum(1, keepdims=True) for sign in (1, -1))
        total = jnp.where(plus * minus > 0, jnp.sqrt(plus * minus), 0.9)
        return {**params, "W": W * total / jnp.maximum(jnp.where(W > 0, plus, minus), 1e-30)}

    def step(self, params: Params, state: Array, inputs: Array) -> Array:
        params = {**params, "W": self.effective_weights(params)}
        if self.leak == "current":
            goal = affine(params, self.activation(state), inputs)
        else:
            goal = self.activation(affine(params, state, inputs))
        return state + self.dt / self.tau * (goal - state)

    def output(self, params: Params, state: Array, inputs: Array) -> Array:
        return self.activation(state) if self.leak == "current" else state

    def add_noise(self, params: Params, state: Array, key: Array) -> Array:
        if not self.noise:
            return state
        scale = self.noise * math.sqrt(2 * self.dt / self.tau)
        return state + scale * jax.random.normal(key, state.shape, state.dtype)

    def _excites(self) -> np.ndarray:
        return np.arange(self.size)[None] < round((self.excitatory or 0) * self.size)

    def _allowed(self) -> np.ndarray:
        return np.array([list(row) for row in self.mask]) == "1"


def _as_text(mask: Any, size: int) -> tuple[str, ...]:
    """The mask as one string of digits per row, which is quick to hash and can be saved."""
    rows = np.array([list(map(int, row)) if isinstance(row, str) else row for row in mask])
    if rows.shape != (size, size) or not np.isin(rows, (0, 1)).all():
        raise ValueError(
            f"Leaky: mask must be zeros and ones of shape {(size, size)}, "
            f"but has shape {rows.shape} and values {np.unique(rows)[:5].tolist()}."
        )
    return tuple("".join(row) for row in np.where(rows, "1", "0"))
