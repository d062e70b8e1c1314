"""What the time stamps of a recording say about samples that are absent from it."""

from typing import Any

import numpy as np


def strides(recording: Any) -> np.ndarray:
    """The sampling periods from each row to the next, by the index of a pandas object.

    They are 1 where all is well or nothing is known, and 0 where the stamps go back or bunch.
    """
    times, found = _times(recording), np.ones(len(recording), int)
    moves = abs(np.diff(times)) > 0
    if not moves.any():
        return found
    if (period := np.median(np.diff(times)[moves])) < 0:
        raise ValueError("The time stamps run backwards. Put the earliest row first.")
    steps = np.diff(times) / period
    # Equal stamps come from a coarse clock, and a late one is made up for by the next.
    made_up = abs(steps[:-1] + steps[1:] - 2) < 0.5
    odd = moves & (abs(steps - 1) > 0.5) & ~np.append(made_up, False) & ~np.append(False, made_up)
    # Between long jumps, stamps that keep to a straight line are only rounded.
    long = np.flatnonzero((steps > 2.5) | (steps < 0))
    for first, last in zip([0, *(long + 1)], [*long, len(steps)]):
        if (count := odd[first:last].sum()) > 2:
            band = 2 if count > (last - first) / 10 else 1.1
            odd[first:last] &= _scatter(times[first : last + 1]) > band * period
    uneven = odd & (abs(steps - steps.round().clip(1)) > 0.25)
    if uneven.sum() > max(len(times) / 10, 1) or not (moves & ~odd).any():
        raise ValueError(
            f"The samples must be evenly spaced in time, but {uneven.sum()} of {len(steps)} steps "
            f"are not, the first after row {uneven.argmax()}. Resample the recording. If its time "
            "stamps mislead, give arrays, or --no-stamps on the command line."
        )
    found[:-1][odd] = (steps[odd] / np.nanmean(steps[~odd])).round().clip(0, 2**31)
    return found


def on_grid(x: np.ndarray, strides: np.ndarray, hold: int) -> tuple[np.ndarray, np.ndarray]:
    """`x` with its absent rows put in, and where its own rows then are.

    A row is held for a stride of up to `hold`. After any other jump comes one row of NaN.
    """
    gap = (strides < 1) | (strides > hold)
    counts = np.where(gap, 2, strides)
    filled, places = x.repeat(counts, 0), counts.cumsum() - counts
    filled[places[gap] + 1] = np.nan
    return filled, places


def _scatter(times: np.ndarray) -> float:
    """The width of the band in which the stamps lie about a straight line."""
    rows = np.flatnonzero(~np.isnan(times))
    since = times[rows] - times[rows[0]]
    return float(np.ptp(since - np.polyval(np.polyfit(rows, since, 1), rows)))


def _times(recording: Any) -> np.ndarray:
    """Row labels tell of dropped rows, unless sorting has mixed them."""
    index: Any = recording.index if hasattr(recording, "iloc") else np.zeros(0)
    if index.dtype.kind in "mM":
        return np.asarray((index - index.min()).total_seconds(), float)
    labels = index.dtype.kind in "iu" and index.is_monotonic_increasing
    return np.asarray(index, float) if labels or index.dtype.kind == "f" else np.zeros(0)
