"""Recordings as unbroken stretches, and their scaling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_bptt.identification import clock
from jax_bptt.network.batch import refuse

HELD_OUT = 0.25


class Stretch(NamedTuple):
    """Samples (time, columns) with no gap in the inputs. Those from `split` on are held out."""

    u: np.ndarray
    y: np.ndarray
    split: int

    @property
    def training(self) -> "Stretch":
        return Stretch(self.u[: self.split], self.y[: self.split], self.split)

    def delayed(self, delays: np.ndarray) -> "Stretch":
        """With each input shifted by its delay, and without the samples that then lack one."""
        most = int(delays.max(initial=0))
        return Stretch(shifted(self.u, delays)[most:], self.y[most:], max(self.split - most, 0))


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


def shifted(x: np.ndarray, delays: Any) -> np.ndarray:
    """Each column so many steps later. It counts as constant before its first sample."""
    times = np.arange(len(x))[:, None] - np.broadcast_to(delays, x.shape[1:])
    return np.take_along_axis(x, times.clip(0, len(x) - 1), 0)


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


def paired(inputs: Any, outputs: Any) -> tuple[list[tuple[np.ndarray, np.ndarray]], float | None]:
    """Each recording's inputs and outputs, with a row of NaN at each jump; and their period."""
    us, ys, period = listed(inputs), listed(outputs), None
    if len(us) != len(ys):
        raise ValueError(f"There are {len(us)} recordings of inputs, but {len(ys)} of outputs.")
    names, pairs = (names_of(us[0]), names_of(ys[0])), list[tuple[np.ndarray, np.ndarray]]()
    for given in zip(us, ys):
        widths = [x.shape[1] for x in pairs[0]] if pairs else [None, None]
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
        pairs.append((times.on_grid(u)[0], times.on_grid(y)[0]))
        period = period or times.period
    return pairs, period


def unbroken(u: np.ndarray) -> list[slice]:
    """The runs of rows in which no input is missing."""
    edges = np.flatnonzero(np.diff(~np.isnan(u).any(1), prepend=False, append=False))
    return [slice(int(start), int(stop)) for start, stop in edges.reshape(-1, 2)]


def stretches(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[Stretch]:
    """The stretches that have a measured output, each up to its last one. Nothing is held out."""
    found = []
    for u, y in pairs:
        for rows in unbroken(u):
            if len(measured := np.flatnonzero(~np.isnan(y[rows]).all(1))):
                stop = int(measured[-1]) + 1
                found.append(Stretch(u[rows][:stop], y[rows][:stop], stop))
    return found


def sampled(parts: Sequence[Stretch], most: int) -> list[Stretch]:
    """About `most` samples, in pieces that are spread over the whole."""
    total, size = sum(len(part.u) for part in parts), most // 8
    if total <= 1.25 * most:
        return list(parts)
    pieces = [
        (p.u[k : k + size], p.y[k : k + size]) for p in parts for k in range(0, len(p.u), size)
    ]
    chosen = np.linspace(0, len(pieces) - 1, max(round(len(pieces) * most / total), 1))
    return stretches([pieces[round(i)] for i in chosen])


def with_held_out(parts: Sequence[Stretch]) -> list[Stretch]:
    """Hold out the last quarter of each stretch; or, of many alike, most of every fourth one."""
    lengths = np.array([len(part.u) for part in parts])
    splits = np.where(np.arange(len(parts)) % 4 == 3, np.ceil(lengths / 5), lengths)
    if not 0.12 < 1 - splits.sum() / lengths.sum() < 0.35:
        splits = np.ceil(lengths * (1 - HELD_OUT))
    return [part._replace(split=int(split)) for part, split in zip(parts, splits)]
