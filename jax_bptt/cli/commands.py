"""`fit` and `simulate`."""

import argparse
import csv
import dataclasses
import io
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jax_bptt.cli import plots
from jax_bptt.cli.table import Table, as_text_cell, read_table
from jax_bptt.files import archive
from jax_bptt.identification import clock
from jax_bptt.identification.identify import identify
from jax_bptt.identification.plant import Plant, Scores
from jax_bptt.identification.recordings import unbroken
from jax_bptt.training.run import Interrupted


def fit(options: argparse.Namespace) -> int:
    _check_paths([options.data], options.model, options.plot)
    _require_no_other_file(options.model)
    table, times = _read(options, options.inputs, options.outputs, options.missing)
    (u, y), names = _split(table, len(options.inputs))
    frames = [pd.DataFrame(x, table.times, list(own)) for x, own in zip((u, y), names)]
    path, status = options.model, 0
    try:
        plant = identify(frames[0], frames[1], options.seed, quick=options.quick)
    except Interrupted as interrupted:
        if interrupted.plant is None:
            raise
        print("Interrupted; this is the best so far.")
        plant, status = interrupted.plant, 130
        # It must not take the place of a finished model.
        others = (path.with_stem(f"{path.stem}-interrupted-{n}") for n in itertools.count(1))
        path = next(other for other in itertools.chain([path], others) if not other.exists())
    dataclasses.replace(plant, missing=options.missing).save(path)
    print(describe(plant), f"Saved {path}", sep="\n")
    if options.plot:
        simulated, warm = np.full_like(y, np.nan), np.zeros(len(y), bool)
        even, places = times.on_grid(u)
        for part in unbroken(even):
            rows = slice(*places.searchsorted([part.start, part.stop]))
            simulated[rows], warm[rows][: plant.warmup] = plant.simulate(u[rows], y[rows]), True
        plots.compare(options.plot, table.first_row, names[1], simulated, y, warm)
    return status


def simulate(options: argparse.Namespace) -> int:
    _check_paths([options.data, options.model], options.to, options.plot)
    plant = dataclasses.replace(Plant.load(options.model), flat=False)
    inputs, outputs = options.inputs or plant.input_names, options.outputs or plant.output_names
    counts = len(plant.delays), len(plant.output_scaling.mean)
    for side, names, count in zip(("inputs", "outputs"), (inputs, outputs), counts):
        if len(names) != count:
            raise ValueError(f"The model has {count} {side}, so --{side} needs that many names.")
    missing = plant.missing if options.missing is None else options.missing
    table, times = _read(options, inputs, outputs, missing, optional=not options.outputs)
    (u, y), (inputs, outputs) = _split(table, len(inputs))
    if not (parts := unbroken(u)):
        raise ValueError("No row has all the inputs.")

    warmup = plant.warmup if options.warmup is None else options.warmup
    simulated, delay = plant.simulate(pd.DataFrame(u, table.times), y, warmup), plant.delays.max()
    if any((~np.isnan(y[:warmup][rows][delay:])).any() for rows in parts):
        print(f"The first {min(warmup, len(u))} rows set the initial state, and are not scored.")
    else:
        warmup, late = 0, f" later than the delay of {delay} rows" if delay else ""
        print(f"Starting from rest: the warm-up has no measured output{late}.")
    if len(parts) > 1:
        print("After each gap it starts from rest. The rows of a gap get no output.")
    if (times.strides > 1).any() or (times.strides < 0).any():
        print(
            f"It holds the inputs over a jump of up to {clock.HOLD} samples, or starts from rest."
        )
    for name, x, least, most in zip(inputs, u.T, *plant.input_range):
        if outside := int(((x < least) | (x > most)).sum()):
            print(
                f"Note: in {outside} rows {name} leaves the training range {least:.4g} to "
                f"{most:.4g}; it spans {np.nanmin(x):.4g} to {np.nanmax(x):.4g}."
            )
    scores = Scores.of(simulated[warmup:], y[warmup:])
    for name, rmse, share in zip(outputs, *scores):
        if not np.isnan(rmse):
            print(f"{name}: {_score(rmse, share)}")
    if options.to:
        _write(options.to, outputs, simulated)
    if options.plot:
        plots.compare(
            options.plot, table.first_row, outputs, simulated, y, np.arange(len(u)) < warmup
        )
    if not options.to and not options.plot and np.isnan(scores.rmse).all():
        print("There is nothing to score. --to writes the simulation, and --plot draws it.")
    return 0


def describe(plant: Plant) -> str:
    """What was chosen, and how it did."""
    count, size, hidden = plant.members.params[0]["V"].shape
    kind = f"the median of {count} nonlinear models" if count > 1 else "a nonlinear model"
    lines = [f"Kept {kind} of up to {size} states and {hidden} hidden units."]
    if plant.is_linear:
        lines = [f"The linear model is the best one found, so it is kept. Its order is {size}."]
    for name, delay, spread in zip(plant.input_names, plant.delays, plant.input_scaling.deviation):
        if not spread:
            lines.append(f"{name} is constant in the training rows, so the model ignores it.")
        elif delay:
            lines.append(f"{name} acts after a delay of {delay} samples.")
    lines.append("Free simulation of the held-out rows:")
    for name, *scores in zip(plant.output_names, *plant.held_out, *plant.linear_held_out):
        lines.append(f"  {name}: {_score(*scores[:2])}   (linear model: {_score(*scores[2:])})")
    return "\n".join(lines)


def _score(rmse: float, share: float) -> str:
    return f"RMSE {rmse:.4g}" + ("" if np.isnan(share) else f", fit {share:.1f}%")


def _read(
    options: argparse.Namespace,
    inputs: Sequence[str],
    outputs: Sequence[str],
    missing: str | None,
    optional: bool = False,
) -> tuple[Table, clock.Clock]:
    needed, others = (inputs, outputs) if optional else ([*inputs, *outputs], [])
    how = options.rows, missing, options.decimal, not options.no_stamps
    table = read_table(options.data, needed, others, *how)
    (u, y), names = _split(table, len(inputs))
    rows = f"{table.first_row}:{table.first_row + len(u)}"
    print(f"Read rows {rows} of {options.data} ({table.layout}).")
    if table.unread_stamps:
        print("Its time stamps were not understood, so absent rows go unnoticed.")
    for side, x, own in zip(("input", "output"), (u, y), names):
        for name, column in zip(own, x.T):
            known = column[~np.isnan(column)]
            span = f"{known.min():.6g} to {known.max():.6g}" if len(known) else "no values"
            missing = f", {len(x) - len(known)} missing" if 0 < len(known) < len(x) else ""
            print(f"  {side} {name}: {span}{missing}")
    if len(parts := unbroken(u)) > 1:
        print(f"Gaps in the inputs split it into {len(parts)} stretches.")
    times = clock.read(pd.DataFrame(u, table.times))
    for verb, odd in [("jump", ~np.isin(times.strides, (0, 1))), ("repeat", times.strides == 0)]:
        if len(found := table.first_row + np.flatnonzero(odd)):
            more = f" ({len(found)} {verb}s in all)" if len(found) > 1 else ""
            print(f"The time stamps {verb} after row {found[0]}{more}.")
    if (times.strides != 1).any():
        print("If only the clock does so, as for daylight saving, give --no-stamps.")
    return table, times


def _split(table: Table, inputs: int) -> tuple[list[np.ndarray], list[tuple[str, ...]]]:
    return np.split(table.values, [inputs], 1), [table.names[:inputs], table.names[inputs:]]


def _check_paths(read: list[Path], written: Path | None, plot: Path | None) -> None:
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


def _require_no_other_file(model: Path) -> None:
    try:
        if model.exists() and model.stat().st_size:
            archive.read(model, "plant")
    except archive.FileError:
        raise ValueError(
            f"{model} exists and is not a model from fit. Choose another name."
        ) from None


def _write(path: Path, names: Sequence[str], values: np.ndarray) -> None:
    text = io.StringIO()
    rows = (["" if x != x else f"{x:.12g}" for x in row] for row in values.tolist())
    csv.writer(text, lineterminator="\n").writerows(
        itertools.chain([map(as_text_cell, names)], rows)
    )
    with archive.replacing(path) as file:
        file.write(text.getvalue().encode())
    print(f"Saved {path}")
