"""From cells of text to numbers, with a decimal point or a decimal comma, and no guessing."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

_SPACES = " '\u00a0\u202f\u2019"


def absences(missing: str | None) -> list[str]:
    """What stands for no measurement, in lower case."""
    return ["", "nan", "-nan", "na", "n/a", "#n/a", "null", (missing or "").strip().lower()]


def _number(mark: str) -> str:
    """Digits, perhaps grouped in threes, with this decimal mark."""
    point, group = re.escape(mark), "[" + _SPACES + ("," if mark == "." else ".") + "]"
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+)"
    return f"[-+\u2212]?(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][-+]?[0-9]+)?"


def is_number(cell: str) -> bool:
    return any(re.fullmatch(_number(mark), cell) for mark in ".,")


def read_with(column: Any, mark: str) -> np.ndarray:
    """A column of text, with NaN for all that is not a number with this decimal mark."""
    return _plain(column, column.str.fullmatch(_number(mark)).to_numpy(bool), mark)


def to_numbers(
    cells: Any,
    rows: slice,
    separator: str,
    decimal: str | None,
    missing: str | None,
    where: Callable[[int, int], str],
) -> tuple[dict[int, np.ndarray], str]:
    """The chosen rows of each column of a data frame of text, and the decimal mark.

    All rows help to tell the mark, but only the chosen ones must be numbers.
    """
    absent = {place: cells[place].str.lower().isin(absences(missing)).to_numpy() for place in cells}
    fits = {
        place: {
            m: cells[place].str.fullmatch(_number(m)).to_numpy(bool) & ~absent[place] for m in ".,"
        }
        for place in cells
    }
    # A cell shows its mark if it is a number with that one alone.
    shown = {
        p: {m for m, other in (".,", ",.") if (fits[p][m] & ~fits[p][other]).any()} for p in cells
    }
    in_file = set[str]().union(*shown.values())

    def refuse(place: int, wrong: np.ndarray, cause: str) -> None:
        if wrong[rows].any():
            row = rows.start + int(wrong[rows].argmax())
            raise ValueError(f"{where(row, place)}: {cells[place].iloc[row][:40]!r} {cause}")

    numbers = {}
    for place in cells:
        column, (as_point, as_comma) = cells[place], fits[place].values()
        advice = "is not a number. If it stands for no measurement, give it as --missing."
        refuse(place, ~(as_point | as_comma | absent[place]), advice)
        mark = decimal or _mark(column, shown[place], in_file, separator)
        if not mark:
            advice = "may be a fraction or may be thousands. Give --decimal . or --decimal ,"
            refuse(place, as_point & as_comma & column.str.contains("[.,]").to_numpy(bool), advice)
            mark = "."
        name = "point" if mark == "." else "comma"
        refuse(
            place, ~(fits[place][mark] | absent[place]), f"is not a number with a decimal {name}."
        )
        values = _plain(column, fits[place][mark], mark)
        refuse(place, np.isinf(values), "is too large.")
        if missing is not None and is_number(missing.strip()):
            own = next(m for m in (mark, *".,") if re.fullmatch(_number(m), missing.strip()))
            values[values == read_with(pd.Series([missing.strip()]), own)[0]] = np.nan
        numbers[place] = values[rows]
    return numbers, decimal or ("," if "," in in_file else ".")


def _mark(column: Any, own: set[str], in_file: set[str], separator: str) -> str:
    """The column's decimal mark, or nothing if it is in doubt, as with 1,234 alone."""
    used = {mark for mark in ".," if column.str.contains(mark, regex=False).any()}
    if len(own) == 2:
        return max(".,", key=lambda mark: column.str.contains(mark, regex=False).sum())
    if own:
        return min(own)
    if used == in_file and len(used) == 1:
        return min(used)
    return "." if used == {"."} and separator == "," and not in_file else ""


def _plain(column: Any, fits: np.ndarray, mark: str) -> np.ndarray:
    """The cells that fit as numbers, and NaN for the others."""
    dropped = dict.fromkeys(_SPACES + ("," if mark == "." else "."))
    table = str.maketrans({**dropped, mark: ".", "\u2212": "-"})
    values = np.full(len(column), np.nan)
    values[fits] = column[fits].str.translate(table).to_numpy(object).astype(float)
    return values
