"""A file's columns of dates and times, as seconds."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from jax_bptt.cli.numbers import is_number, read_with

# A capital T or Ts is a temperature. The name may be followed by a unit.
_NAME = re.compile(
    r"(# |_)?((?-i:ts?)|((elapsed|unix|local|utc)[ _]?)?time([ _]?stamp)?|date([ _/]?time)?"
    r"|elapsed|epoch|(milli)?seconds|millis|zeit(stempel)?|uhrzeit|datum)"
    r"(_(s|ms|us|ns|sec|min|h|utc)| ?[(\[,].*)?",
    re.IGNORECASE,
)
_ZONE = r"(?<=\d) (?![AP]M)[A-Z]{2,5}$"
_STAMP = re.compile(
    r"(?=.)(?:(\d+)([-/.])\d+\2(\d+)( ?))?(\d+:\d+(:\d+)?(\.\d+)?( [AP]M)?)?", re.IGNORECASE
)
_DIGITS = {4: "%H%M", 6: "%H%M%S", 8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


def stamp_places(names: Sequence[str]) -> list[int]:
    return [i for i, name in enumerate(names) if _NAME.fullmatch(name)]


def to_seconds(cells: Any, numeric: bool) -> np.ndarray | None:
    """The times in a frame of text, with NaN for empty cells, or `None` if it shows no clock.

    Of the readings that fit, such as with the day first or the month, the steadiest counts.
    Plain numbers are times only if `numeric`.
    """
    columns = [cells[i] for i in cells if numeric or not any(map(is_number, cells[i][:100]))]
    columns = [text.str.replace(_ZONE, "", regex=True) for text in columns]
    if len(columns) > 1:
        date, time = sorted(columns[:2], key=lambda text: text[:9].str.contains(":").any())
        columns.insert(0, (date + " " + time).str.strip())
    # A date with its time comes first. If that cannot be read, the finer of the two counts.
    for choice in (columns[:1], columns[1:]):
        if readings := [times for text in choice for times in _readings(text) if _ticks(times)]:
            return min(readings, key=_unsteadiness)
    return None


def _readings(text: Any) -> list[np.ndarray]:
    filled = text[text != ""]
    sample = "".join(filled[:1])
    marks = (".," if text.str.contains("[.,]").any() else ".") if is_number(sample) else ""
    found = [read_with(text, mark) for mark in marks]
    found += [_as_dates(text, form) for form in _formats(sample.replace(",", "."))]
    if re.match(r"\d{4}-\d\d-\d\d", sample):  # Its fractions and zeros may come and go.
        found.append(_as_dates(text, "ISO8601"))
    if re.fullmatch(r"(\d+ days?,? )?\d+:\d\d:[\d.]+", sample):  # It may pass 24 hours.
        elapsed: Any = pd.to_timedelta(text, errors="coerce")
        found.append(elapsed.dt.total_seconds().to_numpy(float))
    spared = max(len(filled) / 100, len(filled) >= 10)  # Such as a last line of text.
    return [times for times in found if np.isfinite(times).sum() >= len(filled) - spared]


def _formats(sample: str) -> list[str]:
    """The ways to read one stamp. pandas guesses neither AM and PM, nor short years."""
    if is_number(sample):
        return [_DIGITS[len(sample)]] if sample.isdigit() and len(sample) in _DIGITS else []
    if not (match := _STAMP.fullmatch(sample)):
        with warnings.catch_warnings(action="ignore"):
            guesses = {guess_datetime_format(sample, dayfirst) for dayfirst in (False, True)}
        return sorted(guess for guess in guesses if guess)
    first, mark, last, space, clock, seconds, fraction, noon = match.groups("")
    year = "%Y" if len(last) == 4 else "%y"
    orders = [["%Y", "%m", "%d"]] if len(first) == 4 else [["%d", "%m", year], ["%m", "%d", year]]
    time = "%M:%S" if fraction and not seconds else "%I:%M" if noon else "%H:%M"
    rest = (clock and time) + (seconds and ":%S") + (fraction and ".%f") + (noon and " %p")
    return [mark.join(order) + space + rest for order in orders] if first else [rest]


def _as_dates(text: Any, form: str) -> np.ndarray:
    dates: Any = pd.to_datetime(text.str.replace(",", "."), "coerce", utc=True, format=form)
    seconds = (dates - dates.min()).dt.total_seconds()
    # A clock alone starts again at midnight, or on the hour.
    if "%d" not in form and form != "ISO8601":
        turn = 3600 if form.startswith("%M") else 86_400
        seconds += turn * (seconds.ffill().diff() < -turn / 2).cumsum()
    return seconds.to_numpy(float)


def _ticks(times: np.ndarray) -> bool:
    """Whether it moves, and nearly always the same way."""
    steps = np.diff(times)
    few, many = sorted([(steps > 0).sum(), (steps < 0).sum()])
    return 10 * few < many


def _unsteadiness(times: np.ndarray) -> float:
    steps = np.diff(times)
    return float(np.nanstd(steps) / np.nanmean(abs(steps)))
