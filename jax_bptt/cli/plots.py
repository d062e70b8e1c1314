"""Measured against simulated, and step responses."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jax_bptt.files.archive import replacing
from jax_bptt.identification.plant import Plant

_MOST_REPLAYS = 24
_MARK = "Drawn by jax-bptt"
_FORMATS: dict[str, Any] = {
    ".png": {"metadata": {"Software": _MARK}},
    ".pdf": {"metadata": {"Creator": _MARK}},
    ".svg": {"metadata": {"Creator": _MARK}},
    ".jpg": {"pil_kwargs": {"comment": _MARK}},
}


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"The plot {path} must end in one of {', '.join(_FORMATS)}.")


def is_own(path: Path) -> bool:
    return _MARK.encode() in path.read_bytes()


class Replay(NamedTuple):
    """One file's rows from `first_row` on, (rows, outputs). The first few are the warm-up."""

    title: str
    first_row: int
    simulated: np.ndarray
    measured: np.ndarray
    warmup: int


def draw(
    path: Path,
    names: Sequence[str],
    replays: Sequence[Replay],
    steps_of: Plant | None = None,
    time_unit: str = "",
) -> None:
    """The replays, in rows of up to four, and below them the step responses of a plant."""
    import matplotlib
    from matplotlib.figure import Figure

    rows, columns = -(-len(replays[:_MOST_REPLAYS]) // 4), min(len(replays), 4)
    heights = [3.9 * len(names)] * rows + [2.6 * len(names)] * (steps_of is not None)
    # Names are text, whatever dollar signs they hold.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure((max(10, 5 * columns), 0.8 + sum(heights)), layout="constrained")
        grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
        for k, replay in enumerate(replays[:_MOST_REPLAYS]):
            _compare(figure.add_subfigure(grid[k // 4, k % 4]), names, replay)
        if steps_of:
            _steps(figure.add_subfigure(grid[-1, :]), steps_of, time_unit)
        with replacing(path) as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            suffix = path.suffix.lower()
            figure.savefig(file, format=suffix[1:], dpi=100, **_FORMATS[suffix])
    print(f"Saved {path}")


def _compare(figure: Any, names: Sequence[str], replay: Replay) -> None:
    """For each output, both signals, and below them the error."""
    title, first_row, simulated, measured, warmup = replay
    rows, known = first_row + np.arange(len(simulated)), ~np.isnan(measured)
    heights = [h for column in known.T for h in ([2, 1] if column.any() else [2])]
    grid = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)
    axes = iter(grid[:, 0])
    for name, ours, theirs, has in zip(names, simulated.T, measured.T, known.T):
        ax = next(axes)
        if has.any():
            # A line cannot show a measurement that has no neighbour.
            alone = has & ~np.roll(has, 1) & ~np.roll(has, -1)
            dots = {"marker": ".", "markersize": 4, "markevery": alone.tolist()}
            ax.plot(rows, theirs, color="0.6", linewidth=1.6, label="measured", **dots)
            below = next(axes)
            below.plot(rows, ours - theirs, color="C3", linewidth=0.6, **dots)
            below.set_ylabel("simulated\n- measured")
        ax.plot(rows, ours, color="C0", linewidth=0.7, label="simulated")
        ax.set_ylabel(name)
        if warmup:
            shade = {"color": "C1", "alpha": 0.15, "linewidth": 0, "label": "warm-up"}
            ax.axvspan(rows[0], rows[:warmup][-1], **shade)
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderpad=0)
    grid[-1, 0].set_xlabel(f"data row of {title}")


def _steps(figure: Any, plant: Plant, time_unit: str) -> None:
    """From rest, each input steps over the middle half of its range, with the others held."""
    middle, span = plant.input_range.mean(0), np.ptp(plant.input_range, axis=0)
    linear = plant.linearize(middle)
    slowest = max((t for t in linear.time_constants if t < np.inf), default=0) / linear.dt
    length = plant.taps.longest + int(np.clip(6 * slowest, 20, 200_000))
    times = np.arange(-length // 20, length) * linear.dt
    axes = figure.subplots(len(plant.output_names), sharex=True, squeeze=False)[:, 0]
    labels = []
    for i in np.flatnonzero(span):
        u = np.tile(middle, (len(times), 1))
        u[:, i] += np.where(times < 0, -0.25, 0.25) * span[i]
        y = plant.simulate(u).reshape(len(u), -1)
        for ax, own in zip(axes, y.T):
            ax.plot(times, own)
        labels.append(f"{plant.input_names[i]} from {u[0, i]:.4g} to {u[-1, i]:.4g}")
    for ax, name in zip(axes, plant.output_names):
        ax.set_ylabel(name)
    axes[0].set_title("Step response", loc="left")
    axes[0].legend(axes[0].lines, labels, frameon=False, ncols=1 + len(labels) // 8)
    axes[-1].set_xlabel(f"time after the step ({time_unit})")
