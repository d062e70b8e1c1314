"""How far back in time the gradient reaches."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jax_bptt.layers.contexts import Params, State, shape_of
from jax_bptt.losses import squared_error
from jax_bptt.methods.gradient import adjoint
from jax_bptt.network.batch import Batch
from jax_bptt.network.model import Network
from jax_bptt.network.objective import Objective
from jax_bptt.network.scoring import Loss, counted


class Reach(NamedTuple):
    """The size of delta against lag.

    Attributes:
        sizes: (recurrent layers, lags). Entry k is the root mean square over rows of the
            length of delta, k steps before the step that was scored.
    """

    sizes: np.ndarray

    @property
    def steps(self) -> int:
        """The greatest lag at which delta still has a hundredth of its size at the first lags."""
        return int(np.flatnonzero(self._relative >= 0.01).max(initial=0))

    @property
    def rate(self) -> float:
        """The mean growth per step back in time, in nats, up to where delta under- or overflows."""
        lags = np.flatnonzero((self._relative > 1e-25) & (self._relative < 1e25))
        if len(lags) < 2:
            return -np.inf if len(self._relative) > 1 else 0.0
        return float(np.polyfit(lags, np.log(self._relative[lags]), 1)[0])

    @property
    def verdict(self) -> str:
        """`"explodes"` or `"vanishes"`, by a hundredfold change over the lags, or `"holds"`."""
        if self._relative.max() > 100:
            return "explodes"
        return "vanishes" if self._relative[-1] < 0.01 else "holds"

    def plot(self, ax: Any = None) -> Any:
        """Draw it on matplotlib axes, new ones by default, and return them."""
        if ax is None:
            import matplotlib.pyplot as plt

            ax = plt.subplots(layout="constrained")[1]
        for layer, sizes in enumerate(self.sizes):
            ax.plot(np.where(sizes > 0, sizes, np.nan), label=f"recurrent layer {layer}")
        title = f"The gradient {self.verdict}; it reaches {self.steps} steps"
        ax.set(xlabel="lag (steps)", ylabel="size of δ", yscale="log", title=title)
        ax.legend()
        return ax

    @property
    def _relative(self) -> np.ndarray:
        total = self.sizes.max(0)
        return total / next((size for size in total if 0 < size < np.inf), 1)


def gradient_reach(
    model: Network, params: Params, batch: Batch, loss: Loss = squared_error, state: State = None
) -> Reach:
    """Score only each row's last step that counts, and follow delta back from it.

    Examples:
        >>> model = jb.Network(jb.Elman(1, activation=lambda z: z, bias=False))
        >>> params = ({"W": jnp.full((1, 1), 0.5), "U": jnp.zeros((1, 0))},)
        >>> batch = jb.Batch(jnp.zeros((1, 20, 0)), jnp.ones((1, 20, 1)))
        >>> reach = jb.analysis.gradient_reach(model, params, batch)
        >>> reach.verdict, reach.steps, round(reach.rate, 3)
        ('vanishes', 6, -0.693)
    """
    batch, state = Objective(model, loss).checked(params, batch, state)
    targets, lengths, weights = jax.device_get((batch.targets, batch.lengths, batch.weights))
    (rows, steps), has_time = shape_of(batch.inputs), not model.ends_time
    counts = counted(targets, weights, lengths, has_time) & (targets == targets)
    if has_time:
        counts = counts.any(tuple(range(2, counts.ndim)))
        last = np.where(counts, np.arange(steps), -1).max(1, initial=-1)
        only = np.arange(steps) == last[:, None]
        if weights is not None:
            only = np.where(only.reshape(only.shape + (1,) * (weights.ndim - 2)), weights, 0)
        batch = batch._replace(weights=only)
    else:
        lengths = np.full(rows, steps) if lengths is None else lengths
        last = np.where(counts.reshape(rows, -1).any(1), lengths - 1, -1)
    deltas = adjoint(model, params, batch, loss, state=state)
    if not deltas or last.max(initial=-1) < 0:
        raise ValueError("There is no delta: the network has no cell, or no target counts.")
    times = last[:, None] - np.arange(last.max() + 1)

    def by_lag(delta: State) -> np.ndarray:
        leaves = [np.float64(abs(x)).reshape(rows, steps, -1) for x in jax.tree.leaves(delta)]
        with np.errstate(over="ignore"):
            squares = np.nan_to_num(
                (np.concatenate(leaves, 2) ** 2).sum(2), nan=np.inf, posinf=np.inf
            )
        squares = np.take_along_axis(squares, times.clip(0), 1)
        return np.sqrt(np.mean(squares, 0, where=times >= 0))

    # The loss is a mean over the rows; this undoes that.
    return Reach((last >= 0).sum() * np.array([by_lag(delta) for delta in deltas]))
