"""Measured against simulated."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jax_bptt.files.archive import replacing

_FORMATS = ".png", ".pdf", ".svg", ".jpg"


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"The plot {path} must end in one of {', '.join(_FORMATS)}.")


def compare(
    path: Path,
    first_row: int,
    names: Sequence[str],
    simulated: np.ndarray,
    measured: np.ndarray,
    warm: np.ndarray,
) -> None:
    """For each output, both signals, and below them the error. `warm` marks warm-up rows."""
    import matplotlib
    from matplotlib.figure import Figure

    rows, known = first_row + np.arange(len(simulated)), ~np.isnan(measured)
    heights = [h for column in known.T for h in ([2, 1] if column.any() else [2])]
    # Column names are text, whatever dollar signs they hold.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure((10, 0.8 + 1.3 * sum(heights)), layout="constrained")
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
            if warm.any():
                shade = {"color": "C1", "alpha": 0.15, "linewidth": 0, "label": "warm-up"}
                ax.fill_between(rows, 0, 1, warm, transform=ax.get_xaxis_transform(), **shade)
            ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderpad=0)
        grid[-1, 0].set_xlabel("data row")
        with replacing(path) as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=100)
    print(f"Saved {path}")
