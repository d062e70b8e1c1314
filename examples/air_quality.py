"""Forecast five air-quality sensors a day ahead, in closed loop.

    python examples/air_quality.py air_quality.csv

The data are the hourly Air Quality set of De Vito et al. (2008), in the UCI repository.
The first 70% train, the next 15% validate, and the last 15% are the test.
"""

import itertools

import common
import jax
import numpy as np
import optax
import pandas as pd

import jax_bptt as jb

SENSORS = ["PT08.S1(CO)", "PT08.S2(NMHC)", "PT08.S3(NOx)", "PT08.S4(NO2)", "PT08.S5(O3)"]
PAST, AHEAD, WEEK = 72, 24, 168
MODEL = jb.Network(jb.Feedback(jb.GRU(48), jb.Dropout(0.1), jb.Dense(len(SENSORS))))


def read(path):
    """The sensors with NaN in their gaps, and the calendar, which is known in advance."""
    table = pd.read_csv(path, sep=";", decimal=",", na_values=-200).dropna(subset="Date")
    time = pd.to_datetime(table["Date"] + table["Time"], format="%d/%m/%Y%H.%M.%S").dt
    angles = np.outer(time.hour, [1, 2]) * np.pi / 12
    calendar = np.column_stack(
        [np.sin(angles), np.cos(angles), time.day_of_week == 5, time.day_of_week == 6]
    )
    return table[SENSORS].to_numpy(float), calendar


def batch(y, calendar, starts, closed_loop):
    """Each step's inputs are the sensors an hour before, which are hidden in a forecast."""
    hours = starts[:, None] + np.arange(-PAST, AHEAD)
    before, targets = y[hours - 1], y[hours]
    if closed_loop:
        before[:, PAST + 1 :] = np.nan
    weights = np.broadcast_to(np.arange(PAST + AHEAD) >= PAST, hours.shape)
    return jb.Batch(np.concatenate([before, calendar[hours]], 2), targets, weights=weights)


def main():
    parser = common.parser(__doc__, "air_quality.png")
    parser.add_argument("data", help="the CSV file, as it is published")
    parser.add_argument("--validation", action="store_true", help="score on it, and not the test")
    args = parser.parse_args()
    y, calendar = read(args.data)
    edges = [WEEK + 1, len(y) * 70 // 100, len(y) * 85 // 100, len(y)]
    y = (y - np.nanmean(y[: edges[1]], 0)) / np.nanstd(y[: edges[1]], 0)
    train, valid, test = (np.arange(a, b - AHEAD + 1) for a, b in itertools.pairwise(edges))
    test = valid if args.validation else test

    hours, (seeds, steps) = test[:, None] + np.arange(AHEAD), (1, 3) if args.brief else (3, 1500)
    forecasts = {"the day before": [y[hours - 24]], "the week before": [y[hours - WEEK]]}
    for name, closed_loop in [("teacher forcing", False), ("closed loop", True)]:
        data, held = batch(y, calendar, train, closed_loop), batch(y, calendar, valid[::5], True)
        optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, steps), weight_decay=0.1)
        runs = (
            jb.fit(MODEL, data, optimizer, steps, jax.random.key(seed), None, 64, held)
            for seed in range(seeds)
        )
        future = batch(y, calendar, test, True)
        forecasts[name] = [jb.predict(MODEL, run.params, future)[:, PAST:] for run in runs]

    # All are scored on the same hours: those that are measured and that all can forecast.
    scored = ~np.isnan(y[hours] + y[hours - 24] + y[hours - WEEK])
    errors, example = common.panels(2)
    row = np.flatnonzero(scored.all((1, 2)))[0]
    example.plot(np.arange(-47, AHEAD + 1), y[test[row] - 48 : test[row] + AHEAD, 0], color="black")
    for name, runs in forecasts.items():
        misses = abs(np.array(runs) - y[hours])
        each = " ".join(f"{x:.3f}" for x in misses.mean((1, 2, 3), where=scored))
        print(f"{name:16} mean absolute error {misses.mean(where=scored):.3f} ({each})")
        errors.plot(np.arange(AHEAD) + 1, misses.mean((0, 1, 3), where=scored), label=name)
        example.plot(np.arange(AHEAD) + 1, runs[0][row, :, 0])
    errors.set(xlabel="hours ahead", ylabel="mean absolute error (standard deviations)")
    errors.legend()
    example.set(
        xlabel="hours ahead", ylabel=SENSORS[0], title="The first forecast; measured in black"
    )
    common.save_picture(args.picture)


if __name__ == "__main__":
    main()
