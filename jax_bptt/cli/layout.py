"""What splits a file's columns, what they are called, and which lines are data."""

import csv
import io
import re
import statistics
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from jax_bptt.cli.numbers import is_number

_SPACES = (
    r"\s+(?![\s(\[]|[AP]M\b)",  # Every run but one before a unit.
    r"\s+(?![\s(\[]|[AP]M\b|\d+:|[A-Z]{2,3}T\b)",  # Nor within a date, its time and its zone.
    r"\s\s+|\t|(?<=\d) (?=[-+.,\deEdD]+(?:\s|$))",  # Wide runs, and any between numbers.
)
KINDS = {";": "semicolons", "\t": "tabs", ",": "commas"} | dict.fromkeys(_SPACES, "spaces")
_VALUE = re.compile(r"[-+\u2212]?[.,]?\d")  # The start of a number, a date or a time.
_TIME_UNITS = {"s": "s|secs?|seconds?", "ms": "ms|msec|millis(econds?)?", "us": "[uμ]s", "ns": "ns"}
_TIME_UNITS |= {"min": "mins?|minutes?", "h": "hh?|hrs?|hours?", "d": "d|days?"}
_COMMENT = re.compile(r"\s*(#(?!N/A| ?\d+[,;\t])|%)")
_SUMMARY = re.compile(
    r"(?i)(grand )?(totals?|sum|summe|gesamt|mean|average|avg|median|mittelwert|count"
    r"|m(in|ax)(imum)?|std\.? ?(dev)?|stdev)[.:]?"
)


class Header(NamedTuple):
    separator: str
    names: list[str]  # One for each column, empty where it has none.
    line: int  # The data, or their units, start after this line.
    has_names: bool  # Whether it has the names asked for. If not, columns go by number.


def key(name: str) -> str:
    """A name without its case, its spacing, a comment sign or a guard against formulas."""
    plain = " ".join(unicodedata.normalize("NFKC", name).split()).casefold()
    return re.sub(r"^[#%] ?(?=.)|^'(?=[-=+@])", "", plain)


def time_unit(label: str) -> str:
    words = " ".join(re.findall(r"[^\W_]+", key(label)))
    return next((x for x, form in _TIME_UNITS.items() if re.search(rf"\b({form})\b", words)), "")


def find_header(lines: list[str], needed: Sequence[str], absent: list[str], mark: Any) -> Header:
    """The reading of the first lines that has the names, the evenest rows and the most digits."""
    readings = (_header(lines[:400], separator, needed, absent) for separator in KINDS)
    return max(readings, key=lambda x: (x[0].has_names, x[0].separator != mark, x[1]))[0]


def data_cells(lines: list[str], header: Header, places: list[int], absent: list[str]) -> Any:
    """The data rows and the units rows, as two frames of text by line and place."""
    cells = _parse(lines, header)
    filled = cells[cells.ne("").any(axis=1)]

    def is_units(row: Any) -> bool:
        words = [x for x in row[places] if x.lower() not in (*absent, "1")]
        over_stamps = time_unit(row[0]) and not re.search(r"\d", row[0])
        return bool(words or over_stamps) and not any(map(is_number, words))

    units = next((n for n in range(len(filled))[:4] if not is_units(filled.iloc[n])), 0)
    # A summary is labelled with a word that no other row has.
    labels = [{x.lower() for x in row if _SUMMARY.fullmatch(x)} for row in filled.tail(50).values]
    totals = next((n for n, found in enumerate(reversed(labels)) if not found), 0)
    totals *= len(set().union(*labels)) == sum(map(len, labels))
    kept = filled.index[units : len(filled) - totals]
    data = cells[(cells.index >= kept.min()) & (cells.index <= kept.max())]
    _require_lined_up(data, header, lines)
    return data, filled.head(units)


def _header(lines: list[str], separator: str, needed: Sequence[str], absent: list[str]) -> Any:
    """The header that this separator gives, and its merit."""
    text, delimiter = _delimited(lines, separator)
    reader = csv.reader((line + "\n" for line in text), delimiter=delimiter, skipinitialspace=True)
    rows = dict((reader.line_num, [" ".join(x.split()) for x in row]) for row in reader if any(row))
    body = {n: row for n, row in rows.items() if not _COMMENT.match(lines[n - 1])}
    lower = [*body.values()][len(body) // 2 :] or [[""]]
    count = statistics.mode(map(len, lower))
    usual = max((row for row in lower if len(row) == count), key=lambda x: sum(map(is_number, x)))

    def is_data(row: list[str]) -> bool:
        words = [y for x, y in zip(row, usual) if x.lower() not in absent and not _VALUE.match(x)]
        is_plain = re.match(r"[-+]?\d+[-.,:/]\d", row[0]) or not any(map(_VALUE.match, words))
        return 2 * len(row) > count and bool(is_plain)

    data = [n for n, row in body.items() if is_data(row)]
    wide = [n for n, row in rows.items() if _width(row) >= _width(usual)]
    named = [n for n, row in rows.items() if {*map(key, needed)} <= {*map(key, row)}]
    if all(re.fullmatch(r"[1-9]\d*", name) for name in needed):
        # 1,2 are names only beside or above a word, or after the empty name of a pandas index.
        top = [n for n in body if n >= min(data, default=0)][:2]
        is_no_header = top and {*top} <= {*data} and (body[top[0]][0] or not usual[0])
        last = min(data, default=0) - bool(is_no_header)
        named = [n for n in named if n <= last and n in wide and n in body]
    # A title may name the columns too. The header is the last such row above the data.
    first = next((n for n in data if n > min(named, default=0)), len(lines) + 1)
    line = max((n for n in named if n < first), default=first - 1)
    titles = [rows[n] for n in wide if n < first][-2:] or [[""] * count]  # Names, and then units.
    names = rows[line] if named else titles[0]
    below = [row for n, row in rows.items() if n > line] or [[]]
    even = statistics.fmean(len(x) == len(names) or _width(x) == _width(names) for x in below)
    digits = sum(len(x.strip(",")) for row in below for x in row if is_number(x))
    merit = even * (bool(named) or count > 1), digits, any(any(row[:1]) for row in below)
    return Header(separator, names, line, bool(named)), merit


def _parse(lines: list[str], header: Header) -> Any:
    """Each line that is not blank gets its number as a first cell, so that errors can give it."""
    text, delimiter = _delimited(lines, header.separator)
    space = " " if header.separator == "\t" else r"\s"
    blank = re.compile(rf"{space}*([#%]( (?!\d+[,;\t]).*)?)?")  # "# 1,5,7" is a numbered row.
    body = {n + 1: text[n] for n in range(header.line, len(lines)) if not blank.fullmatch(lines[n])}
    most = max([len(header.names), *(line.count(delimiter) + 1 for line in body.values())])
    numbered = "".join(f"{n}{delimiter}{line}\n" for n, line in body.items())
    how: Any = {"sep": delimiter, "dtype": object, "na_filter": False, "skipinitialspace": True}
    cells = pd.read_csv(io.BytesIO(numbered.encode()), names=range(-1, most + 1), **how)
    cells.index = cells.pop(-1).astype(int)
    for n in sorted(body.keys() - set(cells.index)):
        if body[n].count(delimiter) >= max(_width(header.names) - 1, 1):
            opening = cells.index[cells.index < n][-1]
            raise ValueError(f"line {opening} opens a quote that swallows the rows below it.")
    return pd.DataFrame(
        {i: [*map(str.strip, cells[i].values)] for i in cells}, cells.index, dtype=object
    )


def _require_lined_up(cells: Any, header: Header, lines: list[str]) -> None:
    count = _width(header.names) if header.has_names else len(header.names)
    filled, hint = cells.ne(""), "Do the numbers hold the separator?"
    wrong = {"more": filled.iloc[:, count:].any(axis=1)}
    if header.separator in _SPACES:
        wrong["fewer"], hint = ~filled[count - 1], "Is a cell empty, or does one hold a space?"
    elif len(cells) and not filled[count - 1].iloc[0]:
        # A comma in a number pushes the cells after it into an empty last column.
        sizes = cells.index.map(lambda n: re.sub('".*?"', "", lines[n - 1]).count(header.separator))
        wrong["more"] |= filled[count - 1] & (sizes > max(sizes[0], len(header.names) - 1))
    for kind, rows in wrong.items():
        if rows.any():
            raise ValueError(f"line {rows.idxmax()} has {kind} cells than {count} columns. {hint}")


def _delimited(lines: list[str], separator: str) -> tuple[list[str], str]:
    """The lines with one character between their cells, and that character."""
    if separator not in _SPACES:
        return lines, separator
    bare = (re.sub(r"^\s*[#%]+(?!N/A)", "", line).strip() for line in lines)
    return [re.sub(separator, "\t", line) for line in bare], "\t"


def _width(cells: list[str]) -> int:
    return max((i + 1 for i, cell in enumerate(cells) if cell), default=0)
