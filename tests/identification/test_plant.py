"""Simulating, saving and linearizing a plant."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import plants
import pytest
import scipy.signal
from helpers import assert_close, assert_equal

import jax_bptt as jb
from jax_bptt.identification.plant import Scores

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def plant():
    """`plants.delay`, from a version 1 file."""
    return jb.Plant.load(FIXTURES / "plant_v1.npz")


def test_a_version_1_plant_opens_and_simulates_as_it_did(plant):
    assert (plant.input_names, plant.output_names, plant.delays.tolist()) == (("u",), ("y",), [25])
    (u, y), rows = plants.delay(1, 200), [26, 30, 60, 199]
    # What release 0.1.0 gave, from rest and after a warm-up.
    assert_close(plant.simulate(u)[rows].tolist(), [-0.458889, -0.458888, 0.413668, -0.7021], 1e-5)
    assert_close(
        plant.simulate(u, y + 0.1)[rows].tolist(), [-0.425472, -0.442279, 0.414036, -0.7021], 3e-5
    )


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


def test_without_outputs_it_starts_from_rest_and_a_long_gap_separates(plant):
    u = np.array([0.5] * 30 + [np.nan] * 11 + [-0.25] * 30)
    simulated = plant.simulate(u)
    assert np.isnan(simulated[30:41]).all()
    assert_close(simulated[~np.isnan(u)], np.tanh(2 * u[~np.isnan(u)]), 0.01)


def test_a_short_gap_holds_the_last_input(plant):
    u = plants.delay(1, 200)[0]
    lost, held = u.copy(), u.copy()
    lost[70:80], held[70:80] = np.nan, u[69]
    assert_equal(plant.simulate(lost), plant.simulate(held))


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


def test_a_plant_is_saved_whole(plant, tmp_path):
    changed = dataclasses.replace(plant, cautions=("u never moves.",), period=0.5)
    changed.save(tmp_path / "plant.npz")
    again, (u, y) = jb.Plant.load(tmp_path / "plant.npz"), plants.delay(1, 200)
    assert (again.cautions, again.period) == (("u never moves.",), 0.5)
    assert_equal(again.simulate(u, y), plant.simulate(u, y))


def test_the_linearization_follows_a_small_step_of_a_nonlinear_plant(plant):
    linear = plant.linearize(0.3)
    system = scipy.signal.dlti(linear.A, linear.B, linear.C, linear.D, dt=linear.dt)
    step = np.r_[0, np.ones(80)]
    expected = (plant.simulate(0.3 + 0.01 * step) - plant.simulate(0.3 + 0 * step)) / 0.01
    assert_close(scipy.signal.dlsim(system, step)[1][:, 0], expected, 0.02)
    assert_close(linear.gain.item(), 2 / np.cosh(0.6) ** 2, 0.01)
    assert_close(linear.time_constants[0], -1 / np.log(0.8), 0.01)


@pytest.mark.slow
def test_the_linearization_is_in_the_users_units():
    """Each pair of an input and an output has its own gain and delay, sampled every half second."""
    u = plants.held(np.random.default_rng(0), 900, 3, 30, (2,)) * [100, 0.01] + [500, 0]
    gains, delays, lags = np.array([[0.2, -3e3], [1e-4, 2]]), np.array([[0, 6], [11, 2]]), [8, 3]
    y = np.column_stack(
        [
            sum(gain * plants.lag(x, lag, delay) for x, gain, delay in zip(u.T, *own))
            for lag, *own in zip(lags, gains, delays)
        ]
    )
    times = pd.date_range("2024-01-01", periods=900, freq="500ms")
    plant = jb.identify(pd.DataFrame(u, times), pd.DataFrame(plants.noisy(y, 0.002), times))
    linear = plant.linearize([450, 0])
    assert_close(linear.gain / gains, np.ones((2, 2)), 0.01)
    assert_close(linear.time_constants.tolist(), [4, 1.5], 0.01)
    assert linear.dead_times.tolist() == (delays / 2).tolist()
    assert_close(linear.outputs / (450 * gains[:, 0]), np.ones(2), 0.01)
    u = np.vstack([linear.inputs, u[:100]])
    outputs = scipy.signal.dlsim((linear.A, linear.B, linear.C, linear.D, 0.5), u - u[0])[1]
    assert_close((outputs + linear.outputs) / y.std(0), plant.simulate(u) / y.std(0), 1e-5)


def test_a_simulation_that_overflows_gets_no_good_score():
    simulated, measured = np.array([[1, 2, np.inf], [1, 2, 3]])[..., None]
    assert not Scores.of(simulated, measured).rmse < np.inf
