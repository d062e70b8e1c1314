"""Which of the rows below a header are data, and whether each lines up with it."""

import csv
import io
import re
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from jax_bptt.cli.numbers import is_number

_LABEL = re.compile(
    r"(grand )?(totals?|sum|summe|gesamt|mean|average|avg|median|mittelwert|count"
    r"|m(in|ax)(imum)?|std\.? ?(dev)?|stdev)[.:]?",
    re.IGNORECASE,
)
_DIGIT = re.compile(r"\d")
_MOST_UNITS, _MOST_SUMMARIES = 3, 10


class Header(NamedTuple):
    separator: str
    cells: list[str]
    line: int  # Its last, counted from 1.
    end: int  # Where the text after it starts.

    @property
    def width(self) -> int:
        return max(i for i, cell in enumerate(self.cells) if cell) + 1


def data_cells(
    text: str, header: Header, places: list[int], others: list[int], absences: Sequence[str]
) -> tuple[Any, list[str]]:
    """The data rows as a frame of text by line number and place, and what was left out.

    It has the columns `places`, which must hold numbers, and the `others`.
    """
    body, separator = text[header.end :].rstrip("\0\x1a"), header.separator
    lines, filled, tail = _survey(body, header)
    names = separator.join(map(str, range(header.width)))
    cells: Any = pd.read_csv(
        io.BytesIO(f"{names}\n{body}".encode()),
        sep=separator,
        usecols=sorted({*places, *others}),
        index_col=False,
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    cells = cells.rename(columns=int).apply(lambda column: column.str.strip())
    cells.index = lines[: len(cells)]

    def is_units(row: int) -> bool:
        words = [x for x in cells.iloc[row][places] if x.lower() not in absences and x != "1"]
        # A unit such as "s" over the stamps has no digit, as they all do.
        stamps = zip(cells.iloc[row][others], cells.iloc[filled[len(filled) // 2]][others])
        words += [x for x, usual in stamps if x and _DIGIT.search(usual) and not _DIGIT.search(x)]
        return bool(words) and not any(map(is_number, words))

    units = next((n for n, row in enumerate(filled[: _MOST_UNITS + 1]) if not is_units(row)), 0)
    totals = _count_summaries(tail)
    rows = filled[units : len(filled) - totals]
    counts = {"units": units, "summary": totals}
    notes = [f"{n} {kind} row{'s' * (n > 1)} left out" for kind, n in counts.items() if n]
    return cells.iloc[rows[0] : rows[-1] + 1] if rows else cells.iloc[:0], notes


def _survey(body: str, header: Header) -> tuple[list[int], list[int], list[list[str]]]:
    """Each row's line number, the rows that are not blank, and the cells of the last such rows."""
    reader = csv.reader(io.StringIO(body), delimiter=header.separator, skipinitialspace=True)
    lines, filled, tail, usual = [header.line + 1], list[int](), deque[list[str]](maxlen=50), None
    width, separators = header.width, max(header.width - 1, 1)
    try:
        for row in reader:
            line, following = lines[-1], header.line + reader.line_num + 1
            lines.append(following)
            if following > line + 1 or (row and "\n" in row[-1]):
                inner = (part for cell in row for part in cell.split("\n")[1:])
                if any(part.count(header.separator) >= separators for part in inner):
                    raise ValueError(f"line {line} opens a quote that swallows the rows below it.")
            if not "".join(row).strip():
                continue
            # A comma in a number pushes the cells after it into an empty last column, or past it.
            usual = usual or row
            pushed = len(row) > max(len(usual), len(header.cells)) and len(usual) >= width
            if "".join(row[width:]).strip() or (pushed and row[width - 1] and not usual[width - 1]):
                raise ValueError(
                    f"line {line} has more cells than the {width} names above it. "
                    "Do the numbers hold the separator?"
                )
            filled.append(len(lines) - 2)
            tail.append(row)
    except csv.Error as error:
        raise ValueError(f"line {lines[-1]} cannot be read as CSV: {error}.") from None
    return lines, filled, list(tail)


def _count_summaries(tail: list[list[str]]) -> int:
    """How many last rows are labelled as a total or the like, with a word that no data row has."""

    def labels(row: list[str]) -> set[str]:
        return {cell.strip().lower() for cell in row if _LABEL.fullmatch(cell.strip())}

    count = next((n for n, row in enumerate(reversed(tail)) if not labels(row)), 0)
    found = [label for row in tail for label in labels(row)]
    return count if count <= _MOST_SUMMARIES and len(found) == len(set(found)) else 0
