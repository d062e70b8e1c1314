"""What the time stamps of a recording say about samples that are absent from it."""

import warnings
from typing import Any, NamedTuple

import numpy as np

_LATE = 10  # Late stamps may catch up within so many rows.
_FEW = 0.15  # A logger may lose or repeat this share of its rows in a regular way.
_DRIFT = 0.02  # Clocks of one nominal period may differ by this share.
_IGNORE = "If the time stamps mislead, give arrays, or --no-stamps on the command line."


class Clock(NamedTuple):
    """When the rows were sampled."""

    # The periods from each row to the next: 1 as a rule, 0 for a repeat, -1 where time goes back.
    strides: np.ndarray
    period: float | None = None  # In seconds for dates, and in their own unit for other numbers.
    doubt: float = 0.0  # The share by which jitter or rounding may have put the period off.
    may_be_days: bool = False  # Whether the stamps are numbers that may be a spreadsheet's dates.

    def require_period(self, period: float | None, whose: str) -> None:
        units = np.array([1, 86_400, 1 / 86_400] if self.may_be_days else [1])
        ratios = units * self.period / period if self.period and period else 1
        if abs(np.log(ratios)).min() > _DRIFT + self.doubt:
            raise ValueError(
                f"The samples are {self.period:.4g} apart in time, but those of {whose} are "
                f"{period:.4g} apart. Resample the recording. {_IGNORE}"
            )


def read(recording: Any) -> Clock:
    """The clock in the index of a pandas object. Anything else is evenly sampled."""
    strides = np.ones(len(recording), int)
    if not hasattr(recording, "iloc") or len(recording) < 2:
        return Clock(strides)
    from jax_bptt.identification import dates

    times, are_labels = dates.of_index(recording.index, _IGNORE)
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
    # Whole numbers that go up by one may be only the rows' numbers.
    if (are_labels and tick == 1) or (moves & ~odd).sum() < 5:
        return Clock(strides)
    even = np.trim_zeros(steps[~odd & ~np.isnan(steps)])[1:]  # From the first tick to the last.
    # Each end of a segment is off by as much as its steps differ. Whole seconds may be rounded.
    error = np.ptp(even) * (1 + odd.sum()) + (tick in (1, 60)) * (1 + min(odd.sum(), 5))
    period = tick * even.mean() * (dates.DAY if dates.is_serial(times) else 1)
    return Clock(strides, float(period), error / even.sum(), dates.may_be_days(times))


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
        # The clock ticks less often than the logger samples, and 9.99 is finer than 10.0.
        near, ticks = np.ones(len(steps)), np.pad(steps[steps > 0], 2, "reflect")
        near[steps > 0] = np.median(np.lib.stride_tricks.sliding_window_view(ticks, 5), 1)
        return (steps < 0) | (steps > 1.501 * near.clip(1))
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
