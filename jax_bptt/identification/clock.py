"""What the time stamps of a recording say about samples that are absent from it."""

import warnings
from typing import Any, NamedTuple

import numpy as np

HOLD = 10
"""A simulation holds the last input through a jump in time of up to so many samples."""
_LATE = 10  # Late stamps may catch up within so many rows.
_FEW = 0.15  # A logger may lose or repeat this share of its rows in a regular way.
_IGNORE = "If the time stamps mislead, give arrays, or --no-stamps on the command line."


class Clock(NamedTuple):
    """When the rows were sampled.

    Attributes:
        strides: the sampling periods from each row to the next. They are 1 where all is well
            or nothing is known, 0 where a sample is repeated, and -1 where the stamps go back.
        period: in seconds, or in the stamps' own unit if they are numbers; `None` if unknown.
    """

    strides: np.ndarray
    period: float | None = None

    def require_period(self, period: float | None, whose: str) -> None:
        if self.period and period and not 0.8 < self.period / period < 1.25:
            raise ValueError(
                f"The samples are {self.period:.4g} apart in time, but those of {whose} are "
                f"{period:.4g} apart. Resample the recording. {_IGNORE}"
            )

    def on_grid(self, x: np.ndarray, bridged: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """`x` with a row of NaN after each jump, and where its own rows then are.

        If `bridged`, a row is held through a short jump instead, and a repeated one counts once.
        """
        kept = (self.strides >= 0) & (self.strides <= HOLD) if bridged else self.strides == 1
        counts = np.where(kept, self.strides, 2)
        filled, places = x.repeat(counts, 0), counts.cumsum() - counts
        filled[places[~kept] + 1] = np.nan
        return filled, places


def read(recording: Any) -> Clock:
    """The clock in the index of a pandas object. Anything else is evenly sampled."""
    (times, are_labels), strides = _times(recording), np.ones(len(recording), int)
    moves = abs(np.diff(times)) > 0
    if not moves.any():
        return Clock(strides)
    if (tick := np.quantile(np.diff(times)[moves], 0.5, method="lower")) < 0:
        raise ValueError("The time stamps run backwards. Put the earliest row first.")
    steps = np.diff(times) / tick
    odd = _odd_steps(steps, times / tick, tick, are_labels)
    uneven = odd & (abs(steps - steps.round().clip(1)) > 0.25) & (steps != 0)
    if uneven.sum() > max(len(times) / 10, 1) or not (moves & ~odd).any():
        raise ValueError(
            f"The samples must be evenly spaced in time, but {uneven.sum()} of {len(steps)} steps "
            f"are not, the first after row {uneven.argmax()}. Resample the recording. {_IGNORE}"
        )
    usual = np.nanmean(steps[~odd])
    strides[:-1][odd] = np.where(steps < 0, -1, (steps / usual).round().clip(0, 2**31))[odd]
    known = not are_labels and moves.sum() >= 10
    return Clock(strides, float(tick * usual) if known else None)


def require_same_times(inputs: Any, outputs: Any) -> None:
    """Rows are paired by position, so indexes of one kind must agree as far as outputs go."""
    if hasattr(inputs, "iloc") and hasattr(outputs, "iloc"):
        ours, theirs = inputs.index[: len(outputs)], outputs.index
        if ours.dtype.kind == theirs.dtype.kind and not ours.equals(theirs):
            raise ValueError(
                "The inputs and the outputs have different indexes. Join them in one frame, "
                "or give arrays to pair their rows by position."
            )


def _odd_steps(steps: np.ndarray, times: np.ndarray, tick: float, exact: bool) -> np.ndarray:
    """The steps that neither late nor rounded stamps explain. All but `tick` are in ticks."""
    short = (steps >= 0) & (steps <= 2.5)
    standing = (steps == 0).sum() - (short & (steps > 1.5)).sum()
    if standing > max(2, _FEW * len(steps)) and not exact:
        return (steps < 0) | (steps > 1.501)  # The clock ticks less often than the logger samples.
    mean = steps[short].mean()
    odd = (abs(steps - 1) > 0.501) & (exact | ~_caught_up(times) | (steps < 0))
    doubtful, many = odd & short, mean > 1 + _FEW
    # Only whole seconds or minutes are coarse enough to round a period that is nearly theirs.
    if exact or doubtful.sum() <= 5 or not (many or tick in (1, 60)):
        return odd
    if max(map(_scatter, np.split(times, np.flatnonzero(odd & ~short) + 1))) > (2 if many else 1.3):
        return odd
    if not many:
        warnings.warn(
            f"The time stamps are taken for a period of {mean * tick:.4g}, rounded. If rows were "
            "lost or repeated at regular intervals instead, put in an empty row at each.",
            stacklevel=1,
        )
    return odd & ~short


def _caught_up(times: np.ndarray) -> np.ndarray:
    """The steps within any few in a row that together take as long as they should."""
    found = np.zeros(len(times) - 1, bool)
    for count in range(2, min(_LATE, len(found)) + 1):
        on_time = abs(times[count:] - times[:-count] - count) < 0.5
        found |= np.convolve(on_time, np.ones(count, bool))
    return found


def _scatter(times: np.ndarray) -> float:
    """The width of the band in which the stamps lie about a straight line."""
    rows = np.flatnonzero(~np.isnan(times))
    if len(rows) < 3:
        return 0.0
    since = times[rows] - times[rows[0]]
    return float(np.ptp(since - np.polyval(np.polyfit(rows, since, 1), rows)))


def _times(recording: Any) -> tuple[np.ndarray, bool]:
    """The stamps, and whether they are row labels, which tell of dropped rows unless mixed up."""
    if not hasattr(recording, "iloc"):
        return np.zeros(0), False
    import pandas as pd

    index: Any = recording.index
    if isinstance(index, pd.PeriodIndex):
        return np.where(index.isna(), np.nan, index.astype("int64")), True
    if index.inferred_type in ("string", "date", "datetime"):
        index = pd.to_datetime(index, "coerce", utc=True, format="ISO8601")
    if index.dtype.kind in "mM":
        return np.asarray((index - index.min()).total_seconds(), float), False
    labels = index.dtype.kind in "iu" and index.is_monotonic_increasing
    return np.asarray(index, float) if labels or index.dtype.kind == "f" else np.zeros(0), labels
