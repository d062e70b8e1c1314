"""Dates and times as seconds, for files and pandas indexes alike. Importing this loads pandas."""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd

DAY = 86_400
_ROUND_SECONDS = 1, 2, 5, 10, 15, 20, 30, 60, 120, 180, 300, 360, 600, 720, 900, 1200, 1800, 3600
_DATE = r"(?i)\d{8}|\d{4}-\d\d|\d/\d|\d[-.]\d+[-.]\d|jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec"
_ISO = r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+)?Z?"
_STAMP = (
    r"(?i)^(?P<day>.*?)(?:[ T_,]*(?P<hours>\d+):(?P<minutes>[0-5]?\d)(?::(?P<seconds>[0-5]?\d))?"
    r"(?:[.,:](?P<fraction>\d+))? ?(?P<noon>[AP]M\b)? ?\(?(?P<zone>[A-Z]{1,5})?\)? ?"
    r"(?:(?P<sign>[-+])(?P<east>\d\d?):?(?P<east_minutes>\d\d)?[A-Z ()]*?)?(?P<year> \d{4})?)?$"
)
_WITHOUT_COLONS = r"^(\d{8}T?|\S{8,10} |)([0-2]\d)\.?([0-5]\d)\.?([0-5]\d)?$"
_ORDERS: Any = {"dayfirst": True}, {"dayfirst": False}, {"yearfirst": True}
_HOURS_EAST = {
    **dict(Z=0, UTC=0, GMT=0, WET=0, WEST=1, BST=1, CET=1, CEST=2, MEZ=1, MESZ=2, EET=2, EEST=3),
    **dict(AST=-4, ADT=-3, EST=-5, EDT=-4, CST=-6, CDT=-5, MST=-7, MDT=-6, PST=-8, PDT=-7),
    **dict(AKST=-9, AKDT=-8, ACST=9.5, ACDT=10.5, AEST=10, AEDT=11, NZST=12, NZDT=13),
}


def of_index(index: Any, advice: str) -> tuple[np.ndarray, bool]:
    """The stamps, and whether they are row labels, which tell of dropped rows unless mixed up."""
    if isinstance(index, pd.PeriodIndex):
        return np.where(index.isna(), np.nan, index.astype("int64")), True
    if index.dtype.kind in "mM":
        seconds = np.asarray((index - index.min()).total_seconds(), float)
        return seconds - (_weekends(index) if index.dtype.kind == "M" else 0), False
    if index.inferred_type in ("string", "date", "datetime", "time"):
        text = pd.Series(index.astype(str)).where(index.notna(), "")
        if found := readings(text):
            return min(found, key=unsteadiness), False
        if re.search(r"\d:\d\d|\d\W+\w+\W+\d{4}\b", first := text.iloc[0]):
            raise ValueError(f"The index, from {first!r} on, cannot be read as times. {advice}")
    labels = index.dtype.kind in "iu" and index.is_monotonic_increasing
    return np.asarray(index, float) if labels or index.dtype.kind == "f" else np.zeros(0), labels


def readings(text: Any) -> list[np.ndarray]:
    """Each way to read a series of text as seconds, such as with the day first or the month."""
    sample = "".join(text[text != ""].iloc[:1])
    if re.fullmatch(_ISO, sample):  # The usual form, which pandas reads ten times as fast.
        dates: Any = pd.to_datetime(pd.Index(text), "coerce", utc=True, format="ISO8601")
        if not (dates.isna() & (text != "")).any():
            return [(dates - dates.min()).total_seconds().values - _weekends(dates.normalize())]
    found = _readings(text) if re.search(_DATE, sample) or ":" in sample else []
    if re.match(_WITHOUT_COLONS, sample):
        found += _readings(text.str.replace(_WITHOUT_COLONS, r"\1 \2:\3:\4", regex=True))
    return [times for times in found if covers(times, text)]


def covers(times: np.ndarray, text: Any) -> bool:
    """Whether nearly every stamp was read. A last line of text need not be."""
    count = (text != "").sum()
    return np.isfinite(times).sum() >= count - max(count / 100, count >= 10)


def unsteadiness(times: np.ndarray) -> float:
    """The least marks the best reading. It is infinite unless time nearly always moves one way."""
    steps = np.diff(times[~np.isnan(times)])
    few, many = sorted([(steps > 0).sum(), (steps < 0).sum()])
    return round(steps.std() / abs(steps).mean(), 9) if 10 * few < many else np.inf


def may_be_days(times: np.ndarray) -> bool:
    return not ((times < 32_874) | (times > 58_440)).any()  # 1990 and 2060 in a spreadsheet.


def is_serial(times: np.ndarray) -> bool:
    """Whether numbers are a spreadsheet's dates: days, in steps such as a second or ten minutes."""
    steps: Any = pd.Series(times).diff()
    seconds = DAY * steps[abs(steps) < 2.5 * steps[steps > 0].quantile(0.5)].mean()
    return may_be_days(times) and any(abs(seconds / n - 1) < 0.01 for n in _ROUND_SECONDS)


def _weekends(dates: Any) -> Any:
    """The seconds to take out, so that daily samples from Monday to Friday are evenly spaced."""
    days = ((dates.tz_localize(None) - pd.Timestamp("1970-01-05")) / pd.Timedelta(days=1)).values
    is_daily = 2 * np.isclose(np.diff(days), 1).sum() >= len(days) - 1
    return 2 * DAY * (days // 7) if is_daily and not (days % 7 >= 5).any() else 0


def _readings(text: Any) -> list[np.ndarray]:
    parts = text.str.strip(" :").str.extract(_STAMP).fillna("")
    hours, minutes = (parts[name].replace("", "nan").astype(float) for name in ("hours", "minutes"))
    hours = hours.where(parts.noon == "", hours % 12 + 12 * (parts.noon.str.upper() == "PM"))
    clock = 3600 * hours + 60 * minutes + ("0" + parts.seconds + "." + parts.fraction).astype(float)
    places, days = (parts.day + parts.year).str.strip().factorize()  # Each day is parsed once.
    if not days.str.contains(_DATE).any():
        # A clock without dates starts again at midnight, or on the hour if it reads 59:59.9.
        turn = 3600 if parts.seconds.eq("").all() and parts.fraction.ne("").any() else DAY
        clock = clock if turn == DAY else clock // 60 + clock % 1
        elapsed = parts.day.replace("", "0").str.extract(r"^(\d+)(?: days?)?$")[0].astype(float)
        clock += DAY * elapsed
        return [(clock + turn * (clock.ffill().diff() < -turn / 2).cumsum()).values - _zone(parts)]
    found, clock, zone = [], clock.fillna(0).values, _zone(parts)
    for order in _ORDERS[-1:] if days.str.match(r"\d{4}").any() else _ORDERS:
        with warnings.catch_warnings(action="ignore"):
            dates: Any = pd.to_datetime(days, "coerce", utc=True, format="mixed", **order)[places]
        dates = dates.normalize() if parts.hours.ne("").any() else dates  # The clock counts once.
        found.append((dates - dates.min()).total_seconds().values + clock - zone - _weekends(dates))
    return found


def _zone(parts: Any) -> np.ndarray:
    """The seconds by which each stamp is ahead of UTC, or of the only zone that there is."""
    names = parts.zone.str.upper().where(parts.sign == "", "")
    if len(used := set(names) - {""}) > 1 and (unknown := used - set(_HOURS_EAST)):
        raise ValueError(f"The time zone {min(unknown)} is unknown. Give offsets, such as +01:00.")
    hours, minutes = ((parts.sign + "0" + parts[x]).astype(float) for x in ("east", "east_minutes"))
    return (3600 * (hours + names.map(_HOURS_EAST).fillna(0)) + 60 * minutes).to_numpy(float)
