"""Columns of numbers and their time stamps from a text file, as people save them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from bs4 import UnicodeDammit

from jax_bptt.cli.layout import KINDS, Header, data_cells, find_header, key, time_unit
from jax_bptt.cli.numbers import ABSENT, is_number, read_with, to_numbers
from jax_bptt.identification import dates

MOST_BYTES, MOST_ROWS = 500_000_000, 5_000_000
# A capital T or Ts is a temperature. The name may be followed by a unit.
CLOCK = re.compile(
    r"(?i)([#%] ?|_)?((?-i:ts?)|((elapsed|unix|local|utc)[ _]?)?time([ _]?stamp)?|date([ _/]?time)?"
    r"|elapsed|epoch|(milli)?seconds|millis|zeit(stempel)?|uhrzeit|datum|x-axis)"
    r"(_(s|ms|us|ns|sec|min|h|utc)| ?[(\[,].*| ?/ ?([mnuμµ]?s|sec|min|h|d)| in \w+)?"
)


class Table(NamedTuple):
    names: tuple[str, ...]  # As the file spells them, or the columns' numbers.
    values: np.ndarray  # (rows, names), with NaN where a value is missing.
    times: np.ndarray | None  # The index to give a frame of the values, if there is a clock.
    time_unit: str  # That of the period which those times give, or "" if it is unknown.
    stamps: Any  # The time columns as a frame of text, whether they were understood or not.
    first_row: int  # The number of the first among the file's data rows.
    layout: str  # How the file was understood, in words.


def read_table(
    path: Path,
    needed: Sequence[str],
    optional: Sequence[str] = (),
    rows: slice = slice(None),
    missing: str | None = None,
    decimal: str | None = None,
    use_stamps: bool = True,
) -> Table:
    """The columns `needed`, then the `optional` ones, which are all NaN if they are absent."""
    lines, asked, missing = _read_lines(path), [*needed, *optional], (missing or "").strip().lower()
    header = find_header(lines, needed, [*ABSENT, missing], decimal)
    places = [_place(header, name, name in needed) for name in asked]
    found = [place for place in places if place is not None]
    if len(set(found)) < len(found):
        raise ValueError(f"The same column is named twice among {', '.join(map(repr, asked))}.")
    cells, units = data_cells(lines, header, found, [*ABSENT, missing])
    first, stop = rows.start or 0, len(cells) if rows.stop is None else rows.stop
    if not first < stop <= len(cells):
        wanted = "" if rows == slice(None) else f", so it has no rows {first}:{stop}"
        raise ValueError(f"it has {len(cells)} data rows{wanted}.")
    spelled = {i: header.names[i] if header.has_names else str(i + 1) for i in found}
    kind, chosen = KINDS[header.separator], slice(first, stop)
    usual = "." if kind in ("commas", "spaces") else ""
    numbers, has_commas = to_numbers(cells[found], chosen, usual, decimal, missing, spelled)
    above, last = numbers.iloc[:-1], numbers.iloc[-1]
    is_sum = np.allclose(above.sum(), last, 1e-3, 0) and (abs(last) > abs(above).max()).any()
    if is_sum and len(above) >= 10:
        advice = f"Leave it out with --rows {first}:{stop - 1}."
        raise ValueError(f"line {last.name} holds the sums of the rows above it. {advice}")
    clocks = _clock_places(cells, header.names, found)
    labels = {i: " ".join([header.names[i], *units[i]]) for i in clocks if use_stamps}
    times, unit = _read_times(cells.iloc[chosen], labels)
    text = cells[clocks].iloc[chosen]
    text.columns = [header.names[i] if any(header.names) else "time" for i in clocks]
    layout = [kind if len(header.names) > 1 else "one column"]
    layout += [f"names on line {header.line}" if header.has_names else "columns by number"]
    layout += [f"data on lines {cells.index[0]} to {cells.index[-1]}"]
    layout += ["decimal commas"] * has_commas + ["time stamps"] * (times is not None)
    names = tuple(name if i is None else spelled[i] for name, i in zip(asked, places))
    values = numbers.reindex(columns=[-1 if i is None else i for i in places]).to_numpy(float)
    return Table(names, values, times, unit, text, first, ", ".join(layout))


def _read_lines(path: Path) -> list[str]:
    if path.stat().st_size > MOST_BYTES or path.read_bytes().count(b"\n") > MOST_ROWS + 200:
        raise ValueError(f"it is past the limit of {MOST_ROWS:,} rows and {MOST_BYTES:,} bytes.")
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252", "latin-1"])
    # Padding after the last line is harmless, but within a line it may have cut a number short.
    lines = re.split(r"\r*\n|\r|(?<=[\r\n])\0+\s*\Z", str(decoded.unicode_markup).strip("\x1a"))
    if line := next((n + 1 for n, text in enumerate(lines) if "\0" in text), 0):
        advice = (
            "Delete it if a logger lost power. If this is not a text file in UTF-8, save it so."
        )
        raise ValueError(f"line {line} holds NUL bytes. {advice}")
    if not any(map(str.strip, lines)):
        raise ValueError("it is empty.")
    return lines


def _place(header: Header, name: str, is_needed: bool) -> int | None:
    names = header.names
    if not header.has_names and name.isdecimal() and 0 < int(name) <= len(names):
        return int(name) - 1
    alike = [i for i, cell in enumerate(names) if key(cell) == key(name)]
    places = [i for i in alike if names[i] == name.strip()] or alike
    if len(places) > 1:
        raise ValueError(f"Columns {places[0] + 1} and {places[1] + 1} are both named {name!r}.")
    if is_needed and not places:
        found = ", ".join(repr(cell[:40]) for cell in names[:60] if cell) or "none"
        advice = f"Columns also go by number, from 1 to {len(names)}."
        advice += "" if found.isascii() else " If letters look wrong, save the file in UTF-8."
        raise ValueError(f"it has no column {name!r}. The names found are {found}. {advice}")
    return places[0] if places else None


def _clock_places(cells: Any, names: list[str], used: list[int]) -> list[int]:
    """Dates in the first columns are a clock under any name, and so are even steps under none."""
    top, free = cells.head(100), [i for i in range(len(names)) if i not in used]
    steps = read_with(top[0], ".").fillna(read_with(top[0], ",")).diff()
    is_even = (abs(steps - steps.quantile(0.5)) < steps / 4).mean() > 0.8
    texts = [i for i in free if i < 2 and not any(map(is_number, top[i]))]
    dated = [i for i in texts if dates.readings(top[i])]
    counted = [0] if is_even and 0 in free and not any(names) else []
    return [i for i in free if CLOCK.fullmatch(names[i])] or dated or counted


def _read_times(cells: Any, labels: dict[int, str]) -> tuple[np.ndarray | None, str]:
    """A date with its time comes first. If that cannot be read, the steadiest reading counts."""
    pair = sorted([cells[i] for i in labels][:2], key=lambda text: ":" in "".join(text.head(9)))
    joined = dates.readings((pair[0] + " " + pair[1]).str.strip()) if len(pair) == 2 else []
    found = [(times, "s") for times in joined]
    for i in [] if found else labels:
        for mark in ".," if any(map(is_number, cells[i].head(100))) else "":
            if dates.covers(times := read_with(cells[i], mark).to_numpy(), cells[i]):
                found.append((times, "s" if dates.is_serial(times) else time_unit(labels[i])))
        found += [(times, "s") for times in dates.readings(cells[i])]
    ticking = [reading for reading in found if dates.unsteadiness(reading[0]) < np.inf]
    return min(ticking, key=lambda reading: dates.unsteadiness(reading[0]), default=(None, ""))
