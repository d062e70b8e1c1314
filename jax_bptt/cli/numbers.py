"""From cells of text to numbers, with a decimal point or a decimal comma, and no guessing."""

import re
from typing import Any

import pandas as pd

ABSENT = "", "nan", "-nan", "na", "n/a", "#n/a", "null"
_GROUPS = {".": ", '\u00a0\u202f\u2019", ",": ". '\u00a0\u202f\u2019"}
_NUMBER = {
    mark: f"[-+\u2212]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{groups}][0-9]{{3}})+)(?:[{mark}][0-9]*)?"
    f"|[{mark}][0-9]+)(?:[eEdD][-+]?[0-9]+)?"
    for mark, groups in _GROUPS.items()
}


def is_number(cell: str) -> bool:
    return any(re.fullmatch(pattern, cell) for pattern in _NUMBER.values())


def read_with(column: Any, mark: str) -> Any:
    """A column of text, with NaN for all that is not a number with this decimal mark."""
    plain = str.maketrans(f"{mark}\u2212dD", ".-ee", _GROUPS[mark].replace(" ", ""))
    matches = re.compile(_NUMBER[mark]).fullmatch
    numbers = " ".join(x.replace(" ", "") if matches(x) else "nan" for x in column.tolist())
    return pd.Series(numbers.translate(plain).split(), column.index, object).astype(float)


def to_numbers(
    cells: Any, rows: slice, usual: str, decimal: str | None, missing: str, names: dict[int, str]
) -> tuple[Any, bool]:
    """The chosen rows of a frame of text as numbers, and whether it has decimal commas.

    All rows help to tell the mark. If no cell shows it, it may be the `usual` one.
    """
    absent = cells.apply(lambda column: column.map(str.lower).isin([*ABSENT, missing]))
    read = {mark: cells.mask(absent, "").apply(read_with, mark=mark) for mark in ".,"}
    # A cell shows its mark if it is a number with that one alone. 1,234 is one with either.
    shown = pd.DataFrame({a: (read[a].notna() & read[b].isna()).sum() for a, b in (".,", ",.")})
    in_file = "".join(shown.columns[shown.any()]) or usual

    def refuse(wrong: Any, cause: str) -> None:
        if wrong.iloc[rows].any():
            row = rows.start + int(wrong.iloc[rows].argmax())
            where = f"line {cells.index[row]} (data row {row}), column {names[place]!r}"
            raise ValueError(f"{where}: {cells[place].iloc[row][:40]!r} {cause}")

    numbers = {}
    for place in cells:
        advice = "is not a number. If it stands for no measurement, give it as --missing."
        refuse(read["."][place].isna() & read[","][place].isna() & ~absent[place], advice)
        mark = decimal or (shown.loc[place].idxmax() if shown.loc[place].any() else "")
        if not mark:
            advice = "may be a fraction or may be thousands. Give --decimal . or --decimal ,"
            doubtful = ".,".replace(in_file, "") or ".,"
            refuse(cells[place].str.contains(f"[{doubtful}]") & ~absent[place], advice)
            mark = in_file[:1] or "."
        values, name = read[mark][place], "point" if mark == "." else "comma"
        refuse(values.isna() & ~absent[place], f"is not a number with a decimal {name}.")
        refuse(abs(values) == float("inf"), "is too large.")
        marker = pd.concat(read_with(pd.Series([missing]), own) for own in (mark, *".,")).dropna()
        numbers[place] = values.mask(values.isin(marker.iloc[:1])).iloc[rows]
    return pd.DataFrame(numbers), "," in (decimal or in_file)
