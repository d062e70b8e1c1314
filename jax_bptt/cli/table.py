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
import pandas as pd

from jax_bptt.cli.numbers import ABSENT, is_number, to_numbers

MOST_BYTES, MOST_ROWS = 500_000_000, 5_000_000
_HEADER_WITHIN = 200
_SEPARATORS = {";": "semicolons", "\t": "tabs", ",": "commas"}
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252", "cp1250", "cp1251"]
_SUMMARY = re.compile(r'[\s",;]*(grand )?(totals?|sum|summe|gesamt|mean|average)\b', re.IGNORECASE)
_FORMULA = ("=", "+", "-", "@")


class Table(NamedTuple):
    """Columns from a file.

    Attributes:
        names: as the file spells them.
        values: (rows, names), with NaN where a value is missing.
        first_row: the number of the first among the file's data rows.
        layout: how the file was understood, in words.
    """

    names: tuple[str, ...]
    values: np.ndarray
    first_row: int
    layout: str


class _Header(NamedTuple):
    separator: str
    cells: list[str]
    line: int  # Its last, counted from 1.
    end: int  # Where the text after it starts.


def read_table(
    path: Path,
    needed: Sequence[str],
    optional: Sequence[str] = (),
    rows: slice = slice(None),
    missing: str | None = None,
    decimal: str | None = None,
) -> Table:
    """The columns `needed`, then the `optional` ones, which are all NaN if they are absent."""
    text = _read_text(path, [*needed, *optional])
    header = _find_header(path, text, needed)
    asked = [*needed, *optional]
    places = [_place(header.cells, name) for name in asked]
    found = [place for place in places if place is not None]
    if len(set(found)) < len(found):
        raise ValueError(f"The same column is named twice among {', '.join(map(repr, asked))}.")
    body, has_summary = _body(text, header)
    cells, has_units = _data_cells(path, body, header, found)
    first, stop = rows.start or 0, len(cells) if rows.stop is None else rows.stop
    if not first < stop <= len(cells):
        wanted = "" if rows == slice(None) else f", so it has no rows {first}:{stop}"
        raise ValueError(f"{path} has {len(cells)} data rows{wanted}.")

    def where(row: int, place: int) -> str:
        return f"{path}, line {cells.index[row]} (data row {row}), column {header.cells[place]!r}"

    chosen = slice(first, stop)
    numbers, mark = to_numbers(cells, chosen, header.separator, decimal, missing, where)
    absent = np.full(stop - first, np.nan)
    values = np.column_stack([absent if place is None else numbers[place] for place in places])
    names = tuple(name if i is None else header.cells[i] for name, i in zip(asked, places))
    separator = _SEPARATORS[header.separator] if len(header.cells) > 1 else "one column"
    layout = [separator, f"names on line {header.line}"]
    layout += ["a units row"] * has_units + ["decimal commas"] * (mark == ",")
    layout += ["a last row of totals left out"] * has_summary
    return Table(names, values, first, ", ".join(layout))


def as_text_cell(name: str) -> str:
    """The name, such that a spreadsheet will not take it for a formula."""
    return "'" + name if name.lstrip().startswith(_FORMULA) else name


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
    return re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff"))


def _key(name: str) -> str:
    plain = " ".join(unicodedata.normalize("NFKC", name).split()).casefold()
    return plain[1:] if plain.startswith("'") and plain[1:].startswith(_FORMULA) else plain


def _candidates(text: str) -> Iterator[_Header]:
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
            yield _Header(separator, cells, last, sum(map(len, lines[:last])))


def _find_header(path: Path, text: str, needed: Sequence[str]) -> _Header:
    candidates = list(_candidates(text))

    def absent(header: _Header) -> list[str]:
        keys = set(map(_key, header.cells))
        return [name for name in needed if _key(name) not in keys]

    def words(header: _Header) -> list[str]:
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


def _body(text: str, header: _Header) -> tuple[str, bool]:
    """The text below the header, without empty last rows; and whether a row of totals went too."""

    def trimmed(body: str) -> str:
        last = len(body.rstrip(f' \t\n"\x1a{header.separator}'))
        return body[:last] + body[last:].partition("\n")[0].rstrip("\x1a") if last else ""

    body = trimmed(text[header.end :])
    above, _, last_row = body.rpartition("\n")
    has_summary = bool(_SUMMARY.match(last_row)) and not _SUMMARY.match(above.rpartition("\n")[2])
    return trimmed(above) if has_summary else body, has_summary


def _data_cells(
    path: Path, body: str, header: _Header, places: list[int]
) -> tuple[pd.DataFrame, bool]:
    """The data rows as text, by line number and place; and whether a units row was left out."""
    width = max(i for i, cell in enumerate(header.cells) if cell) + 1
    separator = header.separator
    names = separator.join(map(str, range(width + 1)))
    try:
        cells = pd.read_csv(
            io.BytesIO(f"{names}\n{body}".encode()),
            sep=separator,
            usecols=[*places, width],
            index_col=False,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        raise ValueError(
            f"{path} cannot be read as CSV below line {header.line}: {error}"
        ) from None
    cells = cells.rename(columns=int).apply(lambda column: column.str.strip())
    cells.index += header.line + 1
    if len(spilled := cells.index[cells.pop(width).to_numpy() != ""]):
        raise ValueError(
            f"{path}, line {spilled[0]} has more cells than the {width} names above it. "
            "Do the numbers hold the separator?"
        )
    cells, has_units = cells.iloc[_blank_lines(body, separator) :], False
    if len(cells) and _is_units(cells.iloc[0].tolist()):
        rest = body.split("\n", cells.index[0] - header.line)[-1]
        cells, has_units = cells.iloc[1 + _blank_lines(rest, separator) :], True
    return cells, has_units


def _blank_lines(text: str, separator: str) -> int:
    """How many lines at the start hold nothing at all."""
    return text[: len(text) - len(text.lstrip(f" \n{separator}"))].count("\n")


def _is_units(cells: list[str]) -> bool:
    return not any(map(is_number, cells)) and any(cell.lower() not in ABSENT for cell in cells)
