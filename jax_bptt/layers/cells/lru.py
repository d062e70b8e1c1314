"""The linear recurrent unit of Orvieto et al. 2023."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_bptt.layers.cells.cell import Cell
from jax_bptt.layers.contexts import Params
from jax_bptt.layers.stateless import unit_gain


@dataclasses.dataclass(frozen=True, eq=False)
class LRU(Cell):
    """A diagonal linear recurrence of `size` complex units, which is stable for any weights.

        λ = exp(-exp(log_decay) + i exp(log_phase))
        x' = λ * x + exp(log_gain) * (B u)
        y = Re(C x') + D u

    All its arrays are real. The state is the pair (Re x, Im x). `B` has the real part above the
    imaginary one, and `C` is (Re C, -Im C) side by side. The gains start at sqrt(1 - |λ|²), so
    that slow units are no larger than fast ones.

    Attributes:
        radii: the ring in which λ starts. A unit remembers about 1 / (1 - |λ|) steps.
        max_phase: the greatest angle that λ starts with, in radians per step.

    Examples:
        >>> block = jb.Residual(jb.LayerNorm(), jb.LRU(16), jb.Dense(8, jax.nn.gelu))
        >>> model = jb.Network(jb.Dense(8), block, block)
        >>> params = model.init(jax.random.key(0), 1)
        >>> model.apply(params, jnp.ones((1, 100, 1)), method=jb.Parallel())[0].shape
        (1, 100, 8)
    """

    _: dataclasses.KW_ONLY
    radii: tuple[float, float] = (0.5, 0.999)
    max_phase: float = math.pi

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "radii", tuple(np.ravel(self.radii).astype(float).tolist()))
        object.__setattr__(self, "max_phase", float(self.max_phase))
        if not (len(self.radii) == 2 and 0 <= self.radii[0] <= self.radii[1] < 1):
            raise ValueError(f"LRU needs radii (r, R) with 0 <= r <= R < 1, but got {self.radii}.")
        if not self.max_phase > 0:
            raise ValueError(f"LRU needs max_phase > 0, but got {self.max_phase}.")

    def init(self, key: Array, input_size: int) -> Params:
        keys, n, (low, high) = jax.random.split(key, 5), self.size, self.radii
        squares = jax.random.uniform(keys[0], (n,), minval=low**2, maxval=high**2).clip(1e-12)
        phases = jax.random.uniform(keys[1], (n,), minval=1e-4) * self.max_phase
        return {
            "log_decay": jnp.log(-jnp.log(squares) / 2),
            "log_phase": jnp.log(phases),
            "log_gain": jnp.log1p(-squares) / 2,
            "B": unit_gain(keys[2], 2 * n, input_size) * 0.5**0.5,
            "C": unit_gain(keys[3], n, 2 * n),
            "D": unit_gain(keys[4], n, input_size) * 0.5**0.5,
        }

    def initial_state(self, params: Params) -> tuple[Array, Array]:
        return jnp.zeros(self.size), jnp.zeros(self.size)

    def step(
        self, params: Params, state: tuple[Array, Array], inputs: Array
    ) -> tuple[Array, Array]:
        radius, phase = jnp.exp(-jnp.exp(params["log_decay"])), jnp.exp(params["log_phase"])
        a, b, gain = radius * jnp.cos(phase), radius * jnp.sin(phase), jnp.exp(params["log_gain"])
        (re, im), (drive_re, drive_im) = state, jnp.split(inputs @ params["B"].T, 2)
        return a * re - b * im + gain * drive_re, b * re + a * im + gain * drive_im

    def output(self, params: Params, state: tuple[Array, Array], inputs: Array) -> Array:
        return jnp.concatenate([*state, inputs]) @ jnp.concatenate([params["C"], params["D"]], 1).T
