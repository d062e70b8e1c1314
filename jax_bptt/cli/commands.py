"""`fit` and `simulate`."""

import argparse
import contextlib
import csv
import dataclasses
import itertools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jax_bptt.cli import output, plots, report
from jax_bptt.cli.table import Table, read_table
from jax_bptt.identification import clock
from jax_bptt.identification.cautions import Caution
from jax_bptt.identification.identify import identify
from jax_bptt.identification.judging import warmup_of
from jax_bptt.identification.plant import Plant, Scores
from jax_bptt.identification.recordings import HOLD, unbroken
from jax_bptt.training.run import Interrupted


def fit(options: argparse.Namespace) -> int:
    output.check_paths(options.data, options.model, options.plot, options.force)
    if not options.force:
        output.require_model_or_nothing(options.model)
    tables, us, ys, earlier = list[Table](), list[pd.DataFrame](), list[pd.DataFrame](), (None, "")
    for data in options.data:
        with _naming(data):
            table, times = _read(data, options, options.inputs, options.outputs, options.missing)
            times.require_period(*earlier)
        earlier = earlier if earlier[0] else (times.period, str(data))
        tables.append(table)
        # The files may spell the names differently. The model gets those of the first.
        frame = pd.DataFrame(table.values, table.times, list(tables[0].names))
        us.append(frame.iloc[:, : len(options.inputs)])
        ys.append(frame.iloc[:, len(options.inputs) :])
    path, status = options.model, 0
    try:
        with warnings.catch_warnings(action="ignore", category=Caution):  # The report has them.
            plant = identify(us, ys, options.seed, quick=options.quick)
    except Interrupted as interrupted:
        if interrupted.plant is None:
            raise
        print("Interrupted; this is the best so far.")
        plant, status = interrupted.plant, 130
        # It must not take the place of a finished model.
        others = (path.with_stem(f"{path.stem}-interrupted-{n}") for n in itertools.count(1))
        path = next(other for other in itertools.chain([path], others) if not other.exists())
    dataclasses.replace(plant, missing=options.missing).save(path)
    unit = "samples" if plant.period is None else tables[0].time_unit or "time units"
    print(report.describe(plant, list(map(str, options.data)), unit), f"Saved {path}", sep="\n")
    if options.plot:
        replays = []
        for data, table, u, y in zip(options.data, tables, us, ys):
            warmup = warmup_of(len(u), plant.taps)
            simulated = plant.simulate(u, y, warmup)
            replays.append(plots.Replay(data.name, table.first_row, simulated, y.values, warmup))
        plots.draw(options.plot, plant.output_names, replays, plant, unit)
    return status


def simulate(options: argparse.Namespace) -> int:
    output.check_paths([options.data, options.model], options.to, options.plot, options.force)
    plant = dataclasses.replace(Plant.load(options.model), flat=False)
    inputs, outputs = options.inputs or plant.input_names, options.outputs or plant.output_names
    counts = len(plant.delays), len(plant.output_scaling.mean)
    for side, names, count in zip(("inputs", "outputs"), (inputs, outputs), counts):
        if len(names) != count:
            raise ValueError(f"The model has {count} {side}, so --{side} needs that many names.")
    missing = plant.missing if options.missing is None else options.missing
    with _naming(options.data):
        table, times = _read(options.data, options, inputs, outputs, missing, not options.outputs)
        times.require_period(plant.period, "the model")
        (u, y), (inputs, outputs) = _split(table, len(inputs))
        if not (parts := unbroken(u)):
            raise ValueError("no row has all the inputs.")
    if options.to and not options.force:
        output.require_simulation_or_nothing(options.to, list(table.stamps.columns), outputs)

    warmup = plant.warmup if options.warmup is None else options.warmup
    simulated, delay = plant.simulate(pd.DataFrame(u, table.times), y, warmup), plant.taps.longest
    if any((~np.isnan(y[:warmup][rows][delay:])).any() for rows in parts):
        print(f"The first {min(warmup, len(u))} rows set the initial state, and are not scored.")
    else:
        warmup, late = 0, f" later than the delay of {delay} rows" if delay else ""
        print(f"Starting from rest: the warm-up has no measured output{late}.")
    for name, x, least, most in zip(inputs, u.T, *plant.input_range):
        if outside := int(((x < least) | (x > most)).sum()):
            print(
                f"Note: in {outside} rows {name} leaves the training range {least:.4g} to "
                f"{most:.4g}; it spans {np.nanmin(x):.4g} to {np.nanmax(x):.4g}."
            )
    scores = Scores.of(simulated, y, warmup)
    for name, rmse, share in zip(outputs, *scores):
        if not np.isnan(rmse):
            print(f"{name}: {report.score(rmse, share)}")
    for caution in report.cautions(plant):
        print(caution)
    if options.to:
        output.write(options.to, table.stamps, outputs, simulated)
    if options.plot:
        replay = plots.Replay(options.data.name, table.first_row, simulated, y, warmup)
        plots.draw(options.plot, outputs, [replay])
    if not options.to and not options.plot and np.isnan(scores.rmse).all():
        print("There is nothing to score. --to writes the simulation, and --plot draws it.")
    return 0


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def _read(
    path: Path,
    options: argparse.Namespace,
    inputs: Sequence[str],
    outputs: Sequence[str],
    missing: str | None,
    optional: bool = False,
) -> tuple[Table, clock.Clock]:
    needed, others = (inputs, outputs) if optional else ([*inputs, *outputs], [])
    how = options.rows, missing, options.decimal, not options.no_stamps
    table = read_table(path, needed, others, *how)
    (u, y), names = _split(table, len(inputs))
    rows = f"{table.first_row}:{table.first_row + len(u)}"
    print(f"Read rows {rows} of {path} ({table.layout}).")
    if table.times is None and len(table.stamps.columns) and not options.no_stamps:
        print("Its time stamps were not understood, so absent rows go unnoticed.")
    for side, x, own in zip(("input", "output"), (u, y), names):
        for name, column in zip(own, x.T):
            known = column[~np.isnan(column)]
            span = f"{known.min():.6g} to {known.max():.6g}" if len(known) else "no values"
            missing = f", {len(x) - len(known)} missing" if 0 < len(known) < len(x) else ""
            print(f"  {side} {name}: {span}{missing}")
    times = clock.read(pd.DataFrame(u, table.times))
    jumps = ~np.isin(times.strides, (0, 1))
    for verb, odd in [("jump", jumps), ("repeat", times.strides == 0)]:
        if len(found := table.first_row + np.flatnonzero(odd)):
            more = f" ({len(found)} {verb}s in all)" if len(found) > 1 else ""
            print(f"The time stamps {verb} after row {found[0]}{more}.")
    if (times.strides == 0).any():
        print("Rows with the same stamp are one sample.")
    if jumps.any() or np.isnan(u).any():
        print(f"A gap of up to {HOLD} samples holds the last inputs. A longer one splits the file.")
    if jumps.any():
        print("If only the clock jumps, as for daylight saving, give --no-stamps.")
    return table, times


def _split(table: Table, inputs: int) -> tuple[list[np.ndarray], list[tuple[str, ...]]]:
    return np.split(table.values, [inputs], 1), [table.names[:inputs], table.names[inputs:]]
