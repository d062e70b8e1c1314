"""Recordings as unbroken segments, and their scaling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_bptt.identification import clock
from jax_bptt.network.batch import refuse

HOLD = 10
"""The last input is held through a gap of up to so many samples."""


class Segment(NamedTuple):
    """Samples (time, columns) with no gap in the inputs, and whether they start steady."""

    u: np.ndarray
    y: np.ndarray
    steady: bool = False


class Taps(NamedTuple):
    """What a model is fed: these inputs, after these delays. An input may have several."""

    inputs: np.ndarray
    delays: np.ndarray

    @property
    def longest(self) -> int:
        return int(self.delays.max())

    def of(self, u: np.ndarray) -> np.ndarray:
        """(time, taps). An input counts as constant before its first sample."""
        return u[(np.arange(len(u))[:, None] - self.delays).clip(0), self.inputs]

    @property
    def key(self) -> tuple[tuple[int, int], ...]:
        """Something to compare and to hash."""
        return tuple(zip(self.inputs.tolist(), self.delays.tolist()))


class Recording(NamedTuple):
    """The rows (time, columns) as they were given, and the `Clock.strides` between them."""

    u: np.ndarray
    y: np.ndarray
    strides: np.ndarray


class Scaling(NamedTuple):
    """Each column's mean and standard deviation, in float64. A constant one has deviation zero."""

    mean: np.ndarray
    deviation: np.ndarray

    @staticmethod
    def of(x: np.ndarray) -> "Scaling":
        mean, deviation = np.nanmean(x, 0), np.nanstd(x, 0)
        return Scaling(mean, np.where(deviation > 1e-13 * abs(mean), deviation, 0))

    def to_unit(self, x: np.ndarray) -> np.ndarray:
        return (x - self.mean) / np.where(self.deviation > 0, self.deviation, np.inf)

    def from_unit(self, x: Any) -> np.ndarray:
        return np.asarray(x, float) * self.deviation + self.mean


def columns(name: str, x: Any, count: int | None = None) -> np.ndarray:
    """One recording as float64 (time, columns)."""
    try:
        if hasattr(x, "iloc"):  # From pandas, with columns of any numeric dtypes.
            x = x.to_numpy(float, na_value=np.nan)
        x = np.ma.filled(np.ma.asarray(x).astype(float, casting="same_kind"), np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be an array of real numbers, with NaN where missing."
        ) from error
    table = x[:, None] if x.ndim == 1 else x
    if table.ndim != 2 or count not in (None, table.shape[1]):
        wanted = "columns" if count is None else count
        raise ValueError(f"{name} must have shape (time, {wanted}), but has shape {x.shape}.")
    refuse(name, x, np.isinf(x), "be finite, or NaN where missing")
    return table


def names_of(x: Any) -> tuple[str, ...]:
    """The column names of a pandas frame or series, if they are all text."""
    names: Any = tuple(x.columns) if hasattr(x, "columns") else (getattr(x, "name", None),)
    return names if all(isinstance(name, str) for name in names) else ()


def by_names(name: str, x: Any, names: Sequence[str]) -> Any:
    """A frame with named columns, as the columns of these names in this order."""
    labels = [label for label in getattr(x, "columns", ()) if isinstance(label, str)]
    if not names or not labels:
        return x
    if absent := [own for own in names if own not in x.columns]:
        raise ValueError(
            f"{name} has no column {absent[0]!r}, but {list(x.columns)}. "
            "To take columns in their order, give an array."
        )
    return x[list(names)]


def listed(x: Any) -> list[Any]:
    """Several recordings are a list of arrays, or one array (recordings, time, columns)."""
    if isinstance(x, list | tuple):
        return list(x) if x and all(getattr(part, "ndim", 0) for part in x) else [x]
    return list(x) if np.ndim(x) == 3 else [x]


def paired(inputs: Any, outputs: Any) -> tuple[list[Recording], float | None]:
    """The recordings, and their period."""
    us, ys, period = listed(inputs), listed(outputs), None
    if len(us) != len(ys):
        raise ValueError(f"There are {len(us)} recordings of inputs, but {len(ys)} of outputs.")
    names, pairs = (names_of(us[0]), names_of(ys[0])), list[Recording]()
    for given in zip(us, ys):
        widths = [x.shape[1] for x in pairs[0][:2]] if pairs else [None, None]
        u, y = (
            columns(side, by_names(side, x, own), width)
            for side, x, own, width in zip(("inputs", "outputs"), given, names, widths)
        )
        if not u.shape[1] or not y.shape[1]:
            raise ValueError("There must be at least one input and one output.")
        if len(u) != len(y):
            raise ValueError(
                f"inputs has {len(u)} samples, but outputs has {len(y)}. Time comes first."
            )
        clock.require_same_times(*given)
        times = max(map(clock.read, given), key=lambda c: (bool(c.period), (c.strides != 1).sum()))
        times.require_period(period, "an earlier recording")
        pairs.append(Recording(u, y, times.strides))
        period = period or times.period
    return pairs, period


def joined(parts: Sequence[Segment]) -> tuple[np.ndarray, np.ndarray]:
    """The inputs and the outputs of segments, end to end."""
    return np.concatenate([part.u for part in parts]), np.concatenate([part.y for part in parts])


def unbroken(u: np.ndarray) -> list[slice]:
    """The runs of rows in which no input is missing."""
    return _runs(~np.isnan(u).any(1))


def on_grid(recording: Recording) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The inputs and outputs of evenly spaced samples, and the place of each given row.

    Short gaps are bridged, and a long one has NaN in the inputs. Rows with one stamp are one
    sample, except that the first row always counts, since it says where the machine rested.
    The outputs may end before the inputs.
    """
    u, y, strides = recording
    u = u.copy()
    for column in u.T:
        for rows in _runs(np.isnan(column)):
            if rows.start and rows.stop - rows.start <= HOLD:
                column[rows] = column[rows.start - 1]
    bridged = (strides >= 0) & (strides <= HOLD + 1)
    counts = np.where(bridged, strides, 2)
    counts[:1] = counts[:1].clip(1)
    u, places = u.repeat(counts, 0), counts.cumsum() - counts
    u[places[~bridged] + 1] = np.nan
    measured = np.full((places[: len(y)].max(initial=-1) + 1, y.shape[1]), np.nan)
    measured[places[: len(y)]] = y
    return u, measured, places


def segments(recording: Recording) -> list[Segment]:
    """The segments that have a measured output, each up to its last one.

    Where an input may have changed during a short gap, the bridge is a guess that a fit should not
    learn from. A few such gaps of some length split the recording. After any others the next
    outputs do not count, unless that would take half of them.
    """
    u, y, places = on_grid(recording)
    given, doubtful = np.zeros((2, len(u)), bool)
    given[places[~np.isnan(recording.u).any(1)]] = True
    gaps = _guessed(u, given)
    cuts = [rows for rows in gaps if rows.stop - rows.start > 2]
    for rows in gaps:
        if len(cuts) <= max(len(u) / 500, 1) and rows in cuts:
            u[rows] = np.nan
        else:
            doubtful[rows.start : rows.stop + 3 * HOLD] = True
    if doubtful.mean() < 0.5:
        y[doubtful] = np.nan
    return [part for rows in unbroken(u) for part in _measured(u[rows], y[rows])]


def starts_steady(u: np.ndarray, y: np.ndarray) -> bool:
    """Whether scaled outputs stand still, but for noise, until a scaled input first moves."""
    still = np.append((abs(u - u[0]) > 0.1).any(1), True).argmax()
    for column in y.T:
        known = column[~np.isnan(column)]
        first = known[: max((~np.isnan(column[:still])).sum(), 4)]
        if len(first) >= 4:
            noise = np.median(abs(np.diff(known, 2))) / 1.65
            levels = [third.mean() for third in np.array_split(first, 3)]
            if np.ptp(levels) > 0.1 + 4 * noise / np.sqrt(len(first) / 3):
                return False
    return True


def sampled(parts: Sequence[Segment], most: int) -> list[Segment]:
    """About `most` samples, in pieces that are spread over the times when the inputs move."""
    total, size = sum(len(part.u) for part in parts), most // 4
    if total <= 1.25 * most:
        return list(parts)
    pieces = [(i, k) for i, part in enumerate(parts) for k in range(0, len(part.u), size)]
    inputs = [parts[i].u[max(k - 1, 0) : k + size] for i, k in pieces]
    spans = np.array([np.ptp(u, axis=0) for u in inputs])
    moves = (spans / spans.max(0).clip(1e-300)).max(1)
    # The response to a move at the end of a piece lies in the next.
    weights = (moves + 0.5 * np.append(0, moves[:-1]) + 0.01) * [len(u) for u in inputs]
    ends, count = weights.cumsum(), max(round(len(pieces) * most / total), 1)
    kept, found = [np.zeros(len(part.u), bool) for part in parts], []
    for i, k in np.array(pieces)[ends.searchsorted(ends[-1] * (np.arange(count) + 0.5) / count)]:
        kept[i][max(k - size // 32, 0) : k + size] = True
    for part, own in zip(parts, kept):
        for rows in _runs(own):
            steady = part.steady and not rows.start
            found += [
                piece._replace(steady=steady) for piece in _measured(part.u[rows], part.y[rows])
            ]
    return found


def _guessed(u: np.ndarray, given: np.ndarray) -> list[slice]:
    """The bridged gaps across which an input changes; or all, if one changes at every sample."""
    if given.sum() < 2:
        return []
    small = 0.5 * u[given].std(0)
    is_rough = (np.median(abs(np.diff(u[given], axis=0)), 0) > small).any()
    gaps = [r for r in _runs(~given) if r.stop < len(u) and not np.isnan(u[r]).any()]
    return [r for r in gaps if is_rough or (abs(u[r.stop] - u[r.start]) > small).any()]


def _measured(u: np.ndarray, y: np.ndarray) -> list[Segment]:
    """A segment up to the last measured output, if there is any."""
    stops = np.flatnonzero(~np.isnan(y).all(1))[-1:] + 1
    return [Segment(u[:stop], y[:stop]) for stop in stops]


def _runs(flags: Any) -> list[slice]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return [slice(int(start), int(stop)) for start, stop in edges.reshape(-1, 2)]
