"""Identification, from arrays and from the command line."""

import csv
import dataclasses
import os
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import plants
import pytest
from helpers import assert_close, assert_equal

import jax_bptt as jb
from jax_bptt.cli import commands
from jax_bptt.cli.main import main
from jax_bptt.identification import clock, recordings, search
from jax_bptt.identification.plant import Scores

FIXTURES = Path(__file__).parents[1] / "fixtures"


def fit_on_fresh_data(plant, machine):
    u, y = machine(1)
    simulated = plant.simulate(u, plants.noisy(y))
    return Scores.of(*(x.reshape(len(u), -1)[50:] for x in (simulated, y))).fit.min()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "least"),
    [
        (plants.friction, 95),
        (plants.spring, 97),
        (plants.delay, 98),
        (plants.rectifier, 93),
        (plants.two_by_two, 98),
        (plants.tanks, 90),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_the_defaults_serve_many_plants(machine, least):
    u, y = machine(0)
    assert fit_on_fresh_data(jb.identify(u, plants.noisy(y)), machine) > least


@pytest.mark.slow
def test_a_linear_plant_keeps_the_linear_model():
    u, y = plants.linear(0)
    plant = jb.identify(u, plants.noisy(y))
    assert plant.is_linear and "linear model is the best" in commands.describe(plant)
    assert fit_on_fresh_data(plant, plants.linear) > 99


@pytest.mark.slow
def test_several_recordings_with_gaps_and_missing_outputs():
    us, ys = zip(
        *((u[100:], y[100:]) for u, y in (plants.spring(s, 200 + 9 * s) for s in range(2, 8)))
    )
    us[0][40:45], ys[1][::3] = np.nan, np.nan
    assert fit_on_fresh_data(jb.identify(us, ys, quick=True), plants.spring) > 97


@pytest.mark.slow
def test_one_diverged_start_does_not_spoil_the_rest(monkeypatch):
    refine, spoiled = search.Problem.refine, []

    def spoil_one(self, start, decays, steps):
        if start.shape[1] and not spoiled:
            spoiled.append(start)
            start.params[0]["A"] *= 100
        return refine(self, start, decays, steps)

    monkeypatch.setattr(search.Problem, "refine", spoil_one)
    plant = jb.identify(*plants.spring(0), quick=True)
    assert len(plant.members.noise) == 1 and fit_on_fresh_data(plant, plants.spring) > 95


@pytest.mark.slow
def test_a_stable_plant_under_drift_gets_a_model_that_stays_bounded():
    for seed in range(8):
        random = np.random.default_rng(seed)
        u = plants.held(random, 8600, 5, 5) + 1
        y = plants.run(lambda x, u: 0.9 * x + 0.14 * np.sqrt(u), 1.0, u)
        noise = random.normal(0, 0.05, 600) + random.normal(0, 0.005, 600).cumsum()
        plant = jb.identify(u[:600], y[:600] + noise, seed, quick=True)
        assert abs(plant.simulate(u[600:]) - y[600:])[100:].max() < 1


def write(path, header, *columns):
    rows = [["" if x != x else repr(float(x)) for x in row] for row in zip(*columns)]
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return str(path)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A folder with a recording, and the model that the command makes of it."""
    folder, (u, y) = tmp_path_factory.mktemp("plant"), plants.spring(0)
    data = write(folder / "data.csv", ["force", "=x $a_$"], 1e6 * u, 1e-6 * y)
    model, plot = str(folder / "plant.npz"), str(folder / "fit.svg")
    names = ["--inputs", "FORCE", "--outputs", "=x $a_$"]
    more = ["--plot", plot, "--quick", "--missing", "-200"]
    assert main(["fit", data, *names, "--model", model, *more]) == 0
    return folder


def test_the_command_is_a_thin_layer_and_a_seed_gives_one_model(fitted):
    u, y = plants.spring(0)
    plant, saved = jb.identify(1e6 * u, 1e-6 * y, quick=True), jb.Plant.load(fitted / "plant.npz")
    assert_equal(plant.members, saved.members)
    assert plant.held_out.fit > 98 > 85 > plant.linear_held_out.fit
    assert "=x $a_$" in (fitted / "fit.svg").read_text()
    # The scaling is that of the training rows alone.
    assert_close(plant.input_scaling, recordings.Scaling.of(1e6 * u[:300, None]), 1e-14)


def test_ctrl_c_keeps_the_best_so_far(fitted, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(search.Search, "fit_nonlinear", interrupt)
    names = ["--inputs", "force", "--outputs", "=x $a_$", "--quick"]
    assert (
        main(["fit", str(fitted / "data.csv"), *names, "--model", str(fitted / "part.npz")]) == 130
    )
    assert "best so far" in capsys.readouterr().out
    assert jb.Plant.load(fitted / "part.npz").held_out.fit > 60
    finished = (fitted / "plant.npz").read_bytes()
    main(["fit", str(fitted / "data.csv"), *names, "--model", str(fitted / "plant.npz")])
    assert (fitted / "plant.npz").read_bytes() == finished
    assert jb.Plant.load(fitted / "plant-interrupted-1.npz").is_linear


@pytest.fixture(scope="module")
def plant():
    """`plants.delay`, from a version 1 file."""
    return jb.Plant.load(FIXTURES / "plant_v1.npz")


def test_a_version_1_plant_opens(plant):
    assert (plant.input_names, plant.output_names, plant.delays.tolist()) == (("u",), ("y",), [25])
    assert fit_on_fresh_data(plant, plants.delay) > 98


def test_outputs_after_the_warm_up_never_matter(plant):
    u, y = plants.delay(1, 200)
    changed = np.where(np.arange(200) < 50, y, np.inf)
    assert_equal(plant.simulate(u, y), plant.simulate(u, changed))
    assert (plant.simulate(u, y) != plant.simulate(u, y + 0.1)).any()


def test_stepping_is_simulating(plant):
    u, y = plants.delay(1, 200)
    for state, first, expected in [
        (plant.warm_up(u[:50], y[:50]), 50, plant.simulate(u, y)),
        (plant.rest(u[0]), 0, plant.simulate(u)),
    ]:
        for k in range(first, 100):
            output, state = plant.step(state, u[k])
            assert_close(output, expected[k], 1e-5)


def test_without_outputs_it_starts_from_rest_and_a_gap_separates(plant):
    u = np.array([0.5] * 30 + [np.nan] + [-0.25] * 30)
    simulated = plant.simulate(u)
    assert np.isnan(simulated[30])
    assert_close(np.delete(simulated, 30), np.tanh(2 * np.delete(u, 30)), 0.01)


def test_a_member_that_diverges_is_outvoted(plant):
    (cell, dense), u = plant.members.params, plants.delay(1, 200)[0]
    A = cell["A"].copy()
    A[0] *= 50
    broken = dataclasses.replace(
        plant, members=plant.members._replace(params=({**cell, "A": A}, dense))
    )
    assert_close(broken.simulate(u)[100:], plant.simulate(u)[100:], 0.02)


def test_the_columns_of_a_frame_are_matched_by_name(plant):
    u, y = plants.delay(1, 200)
    frame = pd.DataFrame({"on": y > 0, "y": y, "u": u}).convert_dtypes()
    assert_equal(plant.simulate(frame, frame), plant.simulate(u, y))
    with pytest.raises(ValueError, match="inputs only 100"):
        plant.simulate(u[100:], y)
    with pytest.raises(ValueError, match="no column 'u'"):
        plant.simulate(frame.rename(columns={"u": "U"}))
    with pytest.raises(ValueError, match="no column 'u'"):
        plant.simulate(frame[["y"]])
    assert_equal(plant.step(plant.rest(0), frame.iloc[3]), plant.step(plant.rest(0), u[3]))
    in_seconds = pd.Series(y, np.arange(200) / 100)
    assert_equal(plant.simulate(u, in_seconds), plant.simulate(u, y))
    with pytest.raises(ValueError, match="no column 'on'"):
        jb.identify([frame[["on", "u"]], frame[["y", "u"]]], [y, y])


def test_a_simulation_keeps_its_precision_where_products_are_rounded(plant):
    u, y = plants.delay(1, 200)
    with jax.default_matmul_precision("BF16_BF16_F32"):
        rounded = plant.simulate(u, y)
    assert_equal(rounded, plant.simulate(u, y))


LOSSY = np.flatnonzero(np.random.default_rng(0).random(600) > 0.2)


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([0, 1, 2, 5, 6, 7.0], [1, 1, 3, 1, 1, 1]),
        ([0, 1, 2, 0, 1, 2.0], [1, 1, -1, 1, 1, 1]),
        ([0, 1, 2.8, 3, 4, np.nan, 6], [1] * 7),
        (np.arange(40) // 10 * 1.0, [1] * 40),
        (np.floor(np.arange(40) * 1.3), [1] * 40),
        ([0, 1, 2, 2, 3, 4.0], [1, 1, 0, 1, 1, 1]),
        ([0, 1, 3, 4, 5, 5, 6, 7.0], [1] * 8),
        ([0, 1, 2, 5.97, 5.98, 5.99, 6, 7, 8, 9], [1] * 10),
        (np.flatnonzero(np.arange(99) % 10 != 9) / 10, ([1] * 8 + [2]) * 9 + [1] * 9),
        (np.flatnonzero(np.arange(99) % 10 != 9), ([1] * 8 + [2]) * 9 + [1] * 9),
        (LOSSY * 1.0, [*np.diff(LOSSY), 1]),
        (pd.period_range("2024-01", periods=5, freq="M").delete(2), [1, 2, 1, 1]),
        (["2024-01-01", "2024-01-02", "2024-01-04", "2024-01-05"], [1, 2, 1, 1]),
        (["left", "right", "left"], [1] * 3),
        (np.r_[:200, 240:440] // 10 * 1.0, [1] * 199 + [52] + [1] * 200),
        (pd.bdate_range("2024-01-01", periods=20), [1, 1, 1, 1, 3] * 3 + [1] * 5),
        (np.floor(np.r_[:50, 59:99] * 1.3), [1] * 49 + [10] + [1] * 40),
        ([0, 1, 3, 4], [1, 2, 1, 1]),
        ([3, 0, 1, 2], [1] * 4),
        (pd.date_range("2024-03-31", periods=6, freq="h", tz="CET").delete(4), [1, 1, 1, 2, 1]),
        ([3, 2, 1.0], "run backwards"),
        (1.1 ** np.arange(40), "evenly spaced"),
    ],
)
def test_what_time_stamps_say(times, expected):
    recording = pd.Series(0, times)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            clock.read(recording)
    else:
        assert clock.read(recording).strides.tolist() == expected


@pytest.mark.parametrize("period", [1.05, 0.95])
def test_whole_seconds_may_round_a_period(period):
    with pytest.warns(UserWarning, match="rounded"):
        found = clock.read(pd.Series(0, np.floor(np.arange(300) * period)))
    assert found.strides.tolist() == [1] * 300
    assert found.period == pytest.approx(period, 0.01)


def test_a_repeated_row_is_one_sample(plant):
    u, rows = plants.delay(1, 200)[0], np.r_[:90, 89:200]
    assert_equal(plant.simulate(pd.Series(u[rows], rows / 10)), plant.simulate(u)[rows])


def test_recordings_that_disagree_in_time_are_refused(plant):
    u, y = (pd.Series(x, np.arange(200) / 10) for x in plants.delay(1, 200))
    with pytest.raises(ValueError, match="different indexes"):
        jb.identify(u.iloc[:-5], y.iloc[5:])
    with pytest.raises(ValueError, match="different indexes"):
        plant.simulate(u.iloc[100:], y.iloc[50:100])
    with pytest.raises(ValueError, match=r"0\.2 apart .* earlier recording are 0\.1"):
        jb.identify([u, u.iloc[::2]], [y, y.iloc[::2]])
    assert recordings.paired(u.reset_index(drop=True), y)[1] == pytest.approx(0.1)
    timed = dataclasses.replace(plant, period=0.1)
    assert_equal(timed.simulate(u, y), plant.simulate(u.to_numpy(), y.to_numpy()))
    with pytest.raises(ValueError, match=r"0\.2 apart .* the model are 0\.1"):
        timed.simulate(u.iloc[::2])


def test_rows_that_are_absent_are_never_closed_up(plant, tmp_path, capsys):
    (u, y), kept = plants.delay(1, 200), np.r_[:60, 63:120, 150:200]
    u[60:63] = u[59]
    frame = pd.DataFrame({"u": u, "y": y}).iloc[kept]
    stretches = recordings.stretches(recordings.paired(u[kept], frame.y)[0])
    assert [len(part.u) for part in stretches] == [60, 57, 50]

    expected = np.append(plant.simulate(u, y)[kept[:117]], plant.simulate(u[150:]))
    assert_close(plant.simulate(frame, frame), expected, 1e-5)
    data = write(tmp_path / "data.csv", ["Time (s)", "u", "y"], kept / 10, frame.u, frame.y)
    assert main(["simulate", str(FIXTURES / "plant_v1.npz"), data, "--to", f"{data}2"]) == 0
    assert "jump after row 59 (2 jumps in all)" in capsys.readouterr().out
    assert_close(np.loadtxt(f"{data}2", skiprows=1), expected, 1e-5)


def test_simulate_command(fitted, tmp_path, capsys):
    u, y = plants.spring(1, 100)
    u[90], u[95], y[70:] = 3, np.nan, np.nan
    marked = np.where(np.arange(100) % 9, 1e-6 * y, -200)  # The model knows this mark from `fit`.
    data = write(tmp_path / "new.csv", ["=X $a_$", "Force"], marked, 1e6 * u)
    model, out = str(fitted / "plant.npz"), tmp_path / "out.csv"
    assert (
        main(["simulate", model, data, "--to", str(out), "--plot", str(tmp_path / "sim.png")]) == 0
    )
    said = capsys.readouterr().out
    assert "rows Force leaves the training range" in said
    assert float(said.partition(", fit ")[2].partition("%")[0]) > 98
    header, *rows = csv.reader(out.read_text().splitlines())
    assert (header, len(rows), rows[95]) == (["'=X $a_$"], 100, [""])
    assert_close(1e6 * np.array(rows[:70], float)[:, 0], y[:70], 0.02)

    only_inputs = write(tmp_path / "inputs.csv", ["push"], 1e6 * u[:64])
    assert main(["simulate", model, only_inputs, "--inputs", "push", "--rows", "4:"]) == 0
    assert "from rest" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit data.csv --inputs u --outputs z --model plant.npz", "names found are 'u', 'y'"),
        ("fit data.csv --inputs u --outputs y --model plant.npz", "has 3 samples"),
        ("fit data.csv --inputs u --outputs U --model plant.npz", "named twice"),
        ("fit data.csv --inputs u --outputs y --model ./data.csv", "would overwrite"),
        ("fit data.csv --inputs u --outputs y --model no/plant.npz", "there is no folder"),
        ("fit data.csv --inputs u --outputs y --model plant.npz --plot x.doc", "must end in"),
        ("fit plant.npz --inputs u --outputs y --model data.csv", "is not a model"),
        ("fit data.csv --inputs u --outputs y --model book.xlsx", "is not a model"),
        ("simulate plant.npz data.csv --to pipe", "a pipe"),
        ("fit gone.csv --inputs u --outputs y --model plant.npz", "No such file"),
        ("simulate plant.npz data.csv --to link.csv", "would overwrite"),
        ("simulate plant.npz data.csv --to plant.npz", "would overwrite"),
        ("simulate plant.npz data.csv --rows 2:9", "3 data rows"),
        ("simulate plant.npz data.csv --outputs z", "no column 'z'"),
        ("simulate plant.npz data.csv --inputs u y", "has 1 inputs"),
        ("simulate plant.npz data.csv --warmup -1", "zero or more"),
        ("simulate data.csv plant.npz", "not a jax_bptt file"),
    ],
)
def test_errors_are_one_line_and_harm_nothing(tmp_path, monkeypatch, capsys, command, message):
    monkeypatch.chdir(tmp_path)
    files = {
        "plant.npz": (FIXTURES / "plant_v1.npz").read_bytes(),
        "data.csv": b"u,y\n1,2\n2,3\n3,5\n",
        "book.xlsx": b"PK\5\6" + bytes(18),
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
    os.mkfifo("pipe")
    Path("link.csv").hardlink_to("data.csv")
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert files == {name: Path(name).read_bytes() for name in files}


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (np.ones(99), np.ones(98), "99 samples, but outputs has 98"),
        (np.ones((1, 99)), np.ones((1, 99)), r"\(time, columns\)"),
        ([np.ones(99)] * 2, [np.ones(99)], "2 recordings"),
        (np.full(99, np.inf), np.ones(99), r"inputs\[0\] is inf"),
        (np.ones(99), np.arange(99) // 90, "varies only in the last part"),
        (np.full(99, "1"), np.ones(99), "real numbers"),
        (np.full(99, np.nan), np.ones(99), "0 samples"),
        (np.where(np.arange(200) % 2, 1, np.nan), np.ones(200), "stretches shorter than 8"),
    ],
)
def test_bad_arrays(inputs, outputs, message):
    with pytest.raises(ValueError, match=message):
        jb.identify(inputs, outputs)


def test_a_gap_splits_a_recording_and_a_long_one_is_sampled_all_along():
    u = np.arange(100_000.0)[:, None]
    u[10] = np.nan
    whole = recordings.stretches([(u, u)])
    assert [len(part.u) for part in whole] == [10, 99_989]
    parts = recordings.sampled(whole, 8000)
    assert 6000 < sum(len(part.u) for part in parts) <= 9000 and parts[-1].u[-1] == 99_999
    assert all((np.diff(part.u[:, 0]) == 1).all() for part in parts)


def test_narma_follows_its_equation():
    from jax_bptt.cli.demo import narma

    u, y = narma(np.random.default_rng(0), 300, 400)
    expected = (
        0.3 * y[:, 19] + 0.05 * y[:, 19] * y[:, 10:20].sum(1) + 1.5 * u[:, 11] * u[:, 20] + 0.1
    )
    assert_close(y[:, 20], expected)
    assert y.max() < 1.5 and 0 <= u.min() < u.max() <= 0.5
