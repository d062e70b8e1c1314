"""`fit` and `simulate` on the command line."""

import csv
import dataclasses
import os
from pathlib import Path

import numpy as np
import pandas as pd
import plants
import pytest
from helpers import assert_close, assert_equal

import jax_bptt as jb
from jax_bptt.cli import commands, plots
from jax_bptt.cli.main import main
from jax_bptt.identification import recordings, search

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def plant():
    """`plants.delay`, from a version 1 file."""
    return jb.Plant.load(FIXTURES / "plant_v1.npz")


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
    assert "Step response" in (fitted / "fit.svg").read_text()


def test_ctrl_c_keeps_the_best_so_far(fitted, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(search.Search, "run", interrupt)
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


def test_rows_that_are_absent_are_never_closed_up(plant, tmp_path, capsys):
    (u, y), kept = plants.delay(1, 200), np.r_[:60, 63:120, 150:200]
    u[60:63] = u[59]
    frame = pd.DataFrame({"u": u, "y": y}).iloc[kept]
    segments = recordings.segments(recordings.paired(u[kept], frame.y)[0][0])
    assert [len(part.u) for part in segments] == [60, 57, 50]

    expected = np.append(plant.simulate(u, y)[kept[:117]], plant.simulate(u[150:]))
    assert_close(plant.simulate(frame, frame), expected, 1e-5)
    data = write(tmp_path / "data.csv", ["Time (s)", "u", "y"], kept / 10, frame.u, frame.y)
    assert main(["simulate", str(FIXTURES / "plant_v1.npz"), data, "--to", f"{data}2"]) == 0
    assert "jump after row 59 (2 jumps in all)" in capsys.readouterr().out
    assert_close(pd.read_csv(f"{data}2").y.to_numpy(), expected, 1e-5)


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
    assert (header, len(rows)) == (["'=X $a_$"], 100) and rows[95] != [""]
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
        ("fit data.csv b.csv --inputs u --outputs y --model b.csv --force", "would overwrite"),
        ("fit data.csv b.csv --inputs u --outputs y --model plant.npz", "b.csv: line 3"),
        ("simulate plant.npz data.csv --to b.csv", "b.csv exists and is not an earlier"),
        ("simulate plant.npz data.csv --to data.csv --force", "would overwrite"),
        ("simulate plant.npz data.csv --plot photo.png", "photo.png exists and is not a plot"),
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
        "b.csv": b"u,y\n1,2\n2,x\n",
        "photo.png": b"\x89PNG",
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


@pytest.fixture
def run(tmp_path, monkeypatch, plant):
    """Runs a command among files given by name, with `identify` answering at once."""

    def identify(inputs, outputs, *_, **__):
        run.given = inputs, outputs
        names = {"input_names": (*inputs[0].columns,), "output_names": (*outputs[0].columns,)}
        return dataclasses.replace(plant, flat=False, **names)

    def run(command, **files):
        for name, content in files.items():
            Path(f"{name}.csv").write_text(content, "utf-8")
        return main(command.split())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands, "identify", identify)
    plant.save("plant.npz")
    return run


def timed(period, header="t,u,y"):
    return header + "\n" + "".join(f"{k * period},{k % 3},{k % 4}\n" for k in range(-2, 60))


def test_several_files_are_several_recordings(run, capsys):
    fit = "fit a.csv b.csv --inputs u --outputs y --model m.npz"
    assert run(fit + " --plot fit.png", a=timed(5), b=timed(5, "Time,Y,U")) == 0
    us, ys = run.given
    assert [x.u.iloc[0] for x in us] == [1, 2] and [x.y.iloc[0] for x in ys] == [2, 1]
    assert run(fit, b=timed(6)) == 1
    assert "b.csv: The samples are 6 apart in time, but those of a.csv" in capsys.readouterr().err


def test_a_model_from_a_file_without_a_header_simulates_another(run, plant):
    assert run("fit a.csv --inputs 1 --outputs 2 --model m.npz", a="1,2\n3,4\n5,6\n") == 0
    assert run.given[0][0].to_dict("list") == {"1": [1, 3, 5]}
    for _ in range(2):
        assert run("simulate m.npz b.csv --to out.csv", b=" 0.5\n\n 0.25\n") == 0
    assert_close(pd.read_csv("out.csv")["2"].to_numpy(), plant.simulate([0.5, 0.25]))


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("u;Time [ms]\n1;-0,50\n2;0,00\n", "", [["Time [ms]"], ["-0,50"], ["0,00"]]),
        ("u,t\n1,-00:00:01\n2,=1+1\n", "--no-stamps", [["t"], ["-00:00:01"], ["'=1+1"]]),
        ("t,u\n0,1\n1,2\n2,3\n", "--rows 1:", [["t"], ["1"], ["2"]]),
        ("Date u Time\n1/2/24 1 9:00\n", "", [["Date", "Time"], ["1/2/24", "9:00"]]),
        ("2024-01-01,1\n2024-01-02,2\n", "--inputs 2", [["time"], ["2024-01-01"], ["2024-01-02"]]),
    ],
)
def test_the_output_keeps_the_time_columns(run, content, options, expected):
    for _ in range(2):
        assert run(f"simulate plant.npz a.csv --to out.csv {options}", a=content) == 0
    rows = list(csv.reader(Path("out.csv").read_text().splitlines()))
    assert [row[:-1] for row in rows] == expected and rows[0][-1] == "y"


@pytest.mark.parametrize(
    ("content", "is_own"),
    [
        ("", True),
        ('y\n0.123456789012\n""\n-1.5\n', True),
        ("Date,y\n2024-01-01,0.123456789012\n", True),
        ("t,y\n0,0.25\n1,20.125\n", False),
        ("t,y\n0,0.12345678901234568\n", False),
        ("u,y\n1,0.123456789012\n", False),
        ("t,level\n0,0.123456789012\n", False),
        ("t,y\n", False),
        ("\n", False),
    ],
)
def test_only_an_earlier_simulation_is_replaced_unasked(run, content, is_own):
    command = "simulate plant.npz a.csv --to out.csv"
    assert run(command, a=timed(1), out=content) == (not is_own)
    assert (Path("out.csv").read_text() != content) == is_own
    assert run(command + " --force") == 0 and len(pd.read_csv("out.csv")) == 62


@pytest.mark.parametrize("plot", ["a.png", "a.pdf", "a.svg", "a.JPG"])
def test_an_earlier_plot_is_known_as_such(run, plot):
    Path(plot).write_text("A picture")
    assert run(f"simulate plant.npz a.csv --plot {plot} --force", a=timed(1)) == 0
    assert plots.is_own(Path(plot))
