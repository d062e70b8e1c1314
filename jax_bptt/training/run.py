"""What `fit` gives back: a run with its history, or an exception that has one."""

from typing import Any, NamedTuple

import numpy as np

from jax_bptt.layers.contexts import Params


class History(NamedTuple):
    """The course of a run, as NumPy arrays.

    Attributes:
        loss: the training loss of every step.
        grad_norm: the norm of every step's gradient.
        validation_step: the number of updates before each validation.
        validation_loss: the loss of each validation.
        metrics: each metric's value at each validation, by its name.
    """

    loss: np.ndarray
    grad_norm: np.ndarray
    validation_step: np.ndarray
    validation_loss: np.ndarray
    metrics: dict[str, np.ndarray]

    def plot(self, ax: Any = None) -> Any:
        """Draw the losses on matplotlib axes, and return those.

        By default it makes a new figure, which also has a panel for each metric.
        """
        panels = []
        if ax is None:
            import matplotlib.pyplot as plt

            count = 1 + len(self.metrics)
            options = {"figsize": (1 + 4 * count, 3.6), "layout": "constrained", "sharex": True}
            ax, *panels = plt.subplots(1, count, squeeze=False, **options)[1][0]
        ax.plot(self.loss, color="0.75", linewidth=0.6, label="training batches")
        if len(self.validation_loss):
            ax.plot(self.validation_step, self.validation_loss, ".-", label="validation")
        losses = np.concatenate([self.loss, self.validation_loss])
        losses = losses[np.isfinite(losses)]
        is_wide = len(losses) and 0 < 30 * losses.min() < losses.max()
        ax.set(xlabel="update", ylabel="loss", yscale="log" if is_wide else "linear")
        ax.legend(loc="upper right")
        for panel, (name, values) in zip(panels, self.metrics.items()):
            panel.plot(self.validation_step, values, ".-")
            panel.set_xlabel("update")
            panel.set_ylabel(name, parse_math=False, usetex=False)
        return ax


class Run(NamedTuple):
    """What `fit` returns, and what it gives to its callback.

    Attributes:
        params: the weights that did best on validation, or else the last ones. After a
            divergence they are from before the loss began to rise.
        history: the losses, gradient norms and metrics.
        step: the number of updates that led to `params`.
        stopped: why training ended. It is empty in a callback.
        last_params: the last weights, however they did on validation.
    """

    params: Params
    history: History
    step: int
    stopped: str
    last_params: Params


class Diverged(FloatingPointError):
    """Training ran into NaN or infinity. `run` holds the weights from before, and the history."""

    def __init__(self, message: str, run: Run | None = None) -> None:
        super().__init__(message)
        self.run = run


class Interrupted(KeyboardInterrupt):
    """Ctrl-C. What there is so far is `run` from `fit`, or `plant` from `identify`."""

    def __init__(self, message: str, run: Run | None = None, plant: Any = None) -> None:
        super().__init__(message)
        self.run, self.plant = run, plant
