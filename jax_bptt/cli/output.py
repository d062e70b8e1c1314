"""The CSV that `simulate` writes, and which files a command may replace."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jax_bptt.cli import plots
from jax_bptt.cli.layout import key
from jax_bptt.cli.numbers import is_number
from jax_bptt.cli.table import CLOCK
from jax_bptt.files import archive

_DIGITS = 12


def check_paths(read: list[Path], written: Path | None, plot: Path | None, force: bool) -> None:
    """Refuse now what would fail, or destroy something, only after the work."""
    outputs = [path for path in (written, plot) if path]
    for path, other in [*itertools.product(outputs, read), *itertools.combinations(outputs, 2)]:
        exist = path.exists() and other.exists()
        if path.resolve() == other.resolve() or (exist and path.samefile(other)):
            raise ValueError(f"Writing {path} would overwrite {other}. Choose another name.")
    for path in outputs:
        archive.require_writable(path)
    if plot:
        plots.check_format(plot)
        if not force and _has_content(plot) and not plots.is_own(plot):
            raise _in_the_way(plot, "a plot from jax-bptt")


def require_model_or_nothing(path: Path) -> None:
    try:
        if _has_content(path):
            archive.read(path, "plant")
    except archive.FileError:
        raise _in_the_way(path, "a model from fit") from None


def require_simulation_or_nothing(path: Path, clocks: Sequence[str], names: Sequence[str]) -> None:
    if _has_content(path) and not _is_simulation(path.read_bytes(), clocks, names):
        raise _in_the_way(path, "an earlier simulation of these outputs")


def write(path: Path, times: Any, names: Sequence[str], values: np.ndarray) -> None:
    """The columns of `times`, which is a frame of text, and then those of `values`."""
    with archive.replacing(path) as file:
        file.write(_as_csv([*times.columns, *names], times.values.tolist(), values.tolist()))
    print(f"Saved {path}")


def _as_csv(names: list[str], times: Iterable[list[str]], values: Iterable[list[float]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_as_text, names))
    for own, row in zip(times, values):
        writer.writerow([*map(_as_text, own), *("" if x != x else f"{x:.{_DIGITS}g}" for x in row)])
    return text.getvalue().encode()


def _as_text(cell: str) -> str:
    """The cell, such that a spreadsheet will not take it for a formula."""
    is_value = is_number(cell) or re.fullmatch(r"-\d+(:\d+)+([.,]\d+)?", cell)
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) and not is_value else cell


def _is_simulation(content: bytes, clocks: Sequence[str], names: Sequence[str]) -> bool:
    """Whether it is what `write` makes, byte for byte, with more digits than a measurement has."""
    try:
        header, *rows = csv.reader(io.StringIO(content.decode()))
        split = len(header) - len(names)
        values = [[float(cell or "nan") for cell in row[split:]] for row in rows]
    except (ValueError, csv.Error):
        return False
    return (
        [*map(key, header[split:])] == [*map(key, names)]
        and all(name in ("", *clocks) or CLOCK.fullmatch(name) for name in header[:split])
        and _as_csv(header, (row[:split] for row in rows), values) == content
        and any(abs(x - float(f"{x:.{_DIGITS - 2}g}")) > 0 for row in values for x in row)
    )


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _in_the_way(path: Path, kind: str) -> ValueError:
    return ValueError(f"{path} exists and is not {kind}. Choose another name, or give --force.")
