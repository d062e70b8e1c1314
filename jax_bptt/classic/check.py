"""Four ways to the same gradient."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_bptt.classic import dense, scans
from jax_bptt.classic.terms import Elementwise, Nodes

_TOLERANCES = {"dense solve": 1e-10, "jax.vjp": 1e-10, "finite differences": 1e-6}


@dataclasses.dataclass(frozen=True)
class GradientCheck:
    """dE/dW by the name of the way it was found. Printing it gives a table."""

    gradients: dict[str, np.ndarray]

    @property
    def errors(self) -> dict[str, float]:
        """The largest difference of each from the reverse scan, over the largest entry of both."""
        ours = self.gradients["reverse scan"]

        def error(other: np.ndarray) -> float:
            scale = max(np.abs(ours).max(), np.abs(other).max())
            return float(np.abs(ours - other).max() / (scale or 1))

        return {name: error(self.gradients[name]) for name in _TOLERANCES}

    @property
    def passed(self) -> bool:
        """Whether the exact gradients agree to 1e-10, and finite differences to 1e-6."""
        return all(error <= _TOLERANCES[name] for name, error in self.errors.items())

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        rows = [
            f"  reverse scan against {name:<19}{error:8.1e}  (limit {_TOLERANCES[name]:.0e})"
            for name, error in self.errors.items()
        ]
        return "\n".join([f"Gradient check {'passed' if self.passed else 'FAILED'}:", *rows])


def check_gradient(
    W: ArrayLike,
    x0: ArrayLike,
    targets: ArrayLike,
    observed: Nodes,
    f: Elementwise = jnp.tanh,
    gradient: Callable[..., Array] = scans.gradient,
) -> GradientCheck:
    """Compare the reverse scan with the dense solve, `jax.vjp` and finite differences.

    It runs in float64 whatever JAX's setting is. Pass your own `gradient`, with
    the signature of `classic.gradient`, to check it in place of the reverse scan.

    Examples:
        >>> W, x0, targets = [[0.5, -0.3], [0.8, 0.2]], [1, -1], [[0.5], [0], [-0.5]]
        >>> jb.classic.check_gradient(W, x0, targets, observed=[0]).passed
        True
    """
    # A TPU has no float64.
    host = jax.local_devices(backend="cpu")[0] if jax.default_backend() == "tpu" else None
    with jax.enable_x64(True), jax.default_device(host):
        w, x, d = (jnp.asarray(jax.device_get(a), jnp.float64) for a in (W, x0, targets))

        def E(W: Array) -> Array:
            return scans.loss(scans.forward(W, x, len(d), f), d, observed)

        states = scans.forward(w, x, len(d), f)
        dg_dx, dg_dw = dense.dg_dx(w, x, states, f), dense.dg_dw(w, x, states, f)
        delta = jnp.linalg.solve(dg_dx.T, dense.dE_dx(states, d, observed))
        gradients = {
            "reverse scan": gradient(w, x, d, observed, f),
            "dense solve": -(delta @ dg_dw).reshape(w.shape),
            "jax.vjp": jax.vjp(E, w)[1](jnp.ones((), w.dtype))[0],
            "finite differences": _central_differences(E, w),
        }
        return GradientCheck({name: np.asarray(g) for name, g in gradients.items()})


def _central_differences(E: Callable[[Array], Array], W: Array, h: float = 1e-6) -> Array:
    def slope(index: Array) -> Array:
        dW = jnp.zeros(W.size, W.dtype).at[index].set(h).reshape(W.shape)
        return (E(W + dW) - E(W - dW)) / (2 * h)

    return lax.map(slope, jnp.arange(W.size)).reshape(W.shape)
