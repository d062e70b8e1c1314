"""Named columns of numbers from a CSV file, as people save them."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import numpy as np

from jax_bptt.cli.numbers import absences, is_number, to_numbers
from jax_bptt.cli.rows import Header, data_cells
from jax_bptt.cli.stamps import stamp_places, to_seconds

MOST_BYTES, MOST_ROWS = 500_000_000, 5_000_000
_HEADER_WITHIN = 200
_SEPARATORS = {";": "semicolons", "\t": "tabs", ",": "commas"}
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252", "cp1250", "cp1251"]
_FORMULA = ("=", "+", "-", "@")


class Table(NamedTuple):
    """Columns from a file.

    Attributes:
        names: as the file spells them.
        values: (rows, names), with NaN where a value is missing.
        times: each row's time stamp, if the file has a clock.
        unread_stamps: whether a column is named as a clock, but could not be read as one.
        first_row: the number of the first among the file's data rows.
        layout: how the file was understood, in words.
    """

    names: tuple[str, ...]
    values: np.ndarray
    times: np.ndarray | None
    unread_stamps: bool
    first_row: int
    layout: str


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
    asked = [*needed, *optional]
    text = _read_text(path, asked)
    header = _find_header(path, text, needed)
    places = [_place(header.cells, name) for name in asked]
    found = [place for place in places if place is not None]
    if len(set(found)) < len(found):
        raise ValueError(f"The same column is named twice among {', '.join(map(repr, asked))}.")
    named = [i for i in stamp_places(header.cells) if i not in found]
    # Dates in the first column are a clock under any name, or under none.
    stamps = [i for i in named or [0] if use_stamps and i not in found]
    try:
        cells, notes = data_cells(text, header, found, stamps, absences(missing))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    first, stop = rows.start or 0, len(cells) if rows.stop is None else rows.stop
    if not first < stop <= len(cells):
        wanted = "" if rows == slice(None) else f", so it has no rows {first}:{stop}"
        raise ValueError(f"{path} has {len(cells)} data rows{wanted}.")

    def where(row: int, place: int) -> str:
        return f"{path}, line {cells.index[row]} (data row {row}), column {header.cells[place]!r}"

    chosen = slice(first, stop)
    numbers, mark = to_numbers(cells[found], chosen, header.separator, decimal, missing, where)
    absent = np.full(stop - first, np.nan)
    values = np.column_stack([absent if place is None else numbers[place] for place in places])
    names = tuple(name if i is None else header.cells[i] for name, i in zip(asked, places))
    separator = _SEPARATORS[header.separator] if len(header.cells) > 1 else "one column"
    layout = [separator, f"names on line {header.line}"]
    times = to_seconds(cells[stamps].iloc[chosen], numeric=bool(named))
    layout += ["decimal commas"] * (mark == ",") + notes + ["time stamps"] * (times is not None)
    if len(values) > 10 and _is_total(values[:, [place is not None for place in places]]):
        raise ValueError(
            f"{path}, line {cells.index[stop - 1]} holds the sums of the rows above it. "
            f"Leave it out with --rows {first}:{stop - 1}."
        )
    unread = times is None and use_stamps and bool(named)
    return Table(names, values, times, unread, first, ", ".join(layout))


def as_text_cell(name: str) -> str:
    """The name, such that a spreadsheet will not take it for a formula."""
    return "'" + name if name.lstrip().startswith(_FORMULA) else name


def _is_total(values: np.ndarray) -> bool:
    above, last = values[:-1], values[-1]
    stands_out = abs(last) > np.nan_to_num(abs(above)).max(0)
    return np.allclose(np.nansum(above, 0), last, rtol=1e-3, atol=0) and bool(stands_out.any())


def _read_text(path: Path, names: Sequence[str]) -> str:
    limit = f"past the limit of {MOST_ROWS:,} rows and {MOST_BYTES // 10**6} MB"
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is {limit}.")
    data = path.read_bytes()
    if max(data.count(b"\n"), data.count(b"\r")) > MOST_ROWS + _HEADER_WITHIN:
        raise ValueError(f"{path} is {limit}.")
    readings = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=0.6)
    if not readings:
        raise ValueError(f"{path} is not a text file. From a spreadsheet, save it as CSV.")
    # Among numbers there are too few letters to go by, so the names decide between readings.
    text = max(map(str, readings), key=lambda x: sum(_key(n) in _key(x[:50_000]) for n in names))
    return re.sub(r"\r*\n|\r", "\n", text.lstrip("\ufeff"))


def _key(name: str) -> str:
    plain = " ".join(unicodedata.normalize("NFKC", name).split()).casefold()
    plain = plain.removeprefix("# ")  # As numpy.savetxt writes a header.
    return plain[1:] if plain.startswith("'") and plain[1:].startswith(_FORMULA) else plain


def _candidates(text: str) -> Iterator[Header]:
    """Each of the first lines as a header, with each separator."""
    lines = io.StringIO(text[:4_000_000]).readlines()[: _HEADER_WITHIN + 10]
    for start in range(min(len(lines), _HEADER_WITHIN)):
        for separator in _SEPARATORS:
            reader = csv.reader(
                lines[start : start + 10], delimiter=separator, skipinitialspace=True
            )
            try:
                cells = [" ".join(cell.split()) for cell in next(reader)]
            except csv.Error:
                continue
            last = start + reader.line_num
            yield Header(separator, cells, last, sum(map(len, lines[:last])))


def _find_header(path: Path, text: str, needed: Sequence[str]) -> Header:
    candidates = list(_candidates(text))

    def absent(header: Header) -> list[str]:
        keys = set(map(_key, header.cells))
        return [name for name in needed if _key(name) not in keys]

    def words(header: Header) -> list[str]:
        return [cell for cell in header.cells if cell and not is_number(cell)]

    if matches := [header for header in candidates if not absent(header)]:
        # A title may name the columns too. The header is the last such row above the numbers.
        first = matches[0]
        place = list(map(_key, first.cells)).index(_key(needed[0]))
        below = (h for h in candidates if h.separator == first.separator and h.line > first.line)
        numbers = next(
            (h.line for h in below if any(map(is_number, h.cells[place:][:1]))), math.inf
        )
        return max((h for h in matches if h.line < numbers), key=lambda h: (h.line, len(h.cells)))
    if not candidates:
        raise ValueError(f"{path} is empty.")
    likeliest = min(candidates, key=lambda header: (len(absent(header)), -len(words(header))))
    names = ", ".join(repr(name[:40]) for name in words(likeliest)[:60]) or "none"
    raise ValueError(f"{path} has no column {absent(likeliest)[0]!r}. The names found are {names}.")


def _place(cells: list[str], name: str) -> int | None:
    alike = [i for i, cell in enumerate(cells) if _key(cell) == _key(name)]
    places = [i for i in alike if cells[i] == name.strip()] or alike
    if len(places) > 1:
        raise ValueError(f"Columns {places[0] + 1} and {places[1] + 1} are both named {name!r}.")
    return places[0] if places else None
