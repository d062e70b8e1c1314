"""What `identify` makes of many kinds of recording."""

import warnings

import numpy as np
import pandas as pd
import plants
import pytest
from helpers import assert_close

import jax_bptt as jb
from jax_bptt.identification import recordings, search
from jax_bptt.identification.dataset import Dataset
from jax_bptt.identification.plant import Scores


def identify(*arguments, **options):
    """Its warnings are the plant's cautions, and there are no others."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        plant = jb.identify(*arguments, **options)
    assert tuple(str(warning.message) for warning in caught) == plant.cautions
    return plant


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
    assert fit_on_fresh_data(identify(u, plants.noisy(y)), machine) > least


@pytest.mark.slow
def test_a_linear_plant_keeps_the_linear_model():
    u, y = plants.linear(0)
    plant = identify(u, plants.noisy(y))
    assert plant.is_linear and plant.members.shape == (2, 0) and not plant.cautions
    assert fit_on_fresh_data(plant, plants.linear) > 99


@pytest.mark.slow
def test_several_recordings_with_gaps_and_missing_outputs():
    us, ys = zip(
        *((u[100:], y[100:]) for u, y in (plants.spring(s, 200 + 9 * s) for s in range(2, 8)))
    )
    us[0][40:45], ys[1][::3] = np.nan, np.nan
    assert fit_on_fresh_data(identify(us, ys, quick=True), plants.spring) > 97


@pytest.mark.slow
def test_one_diverged_start_does_not_spoil_the_rest(monkeypatch):
    refine = search.Problem.refine

    def spoil_one(self, start, *others):
        if start.fold == 1:
            start.params[0]["A"] *= 100
        return refine(self, start, *others)

    monkeypatch.setattr(search.Problem, "refine", spoil_one)
    plant = identify(*plants.spring(0), quick=True)
    assert len(plant.members.noise) <= 3 and fit_on_fresh_data(plant, plants.spring) > 95


@pytest.mark.slow
def test_a_stable_plant_under_drift_gets_a_model_that_stays_bounded():
    for seed in range(8):
        random = np.random.default_rng(seed)
        u = plants.held(random, 8600, 5, 5) + 1
        y = plants.run(lambda x, u: 0.9 * x + 0.14 * np.sqrt(u), 1.0, u)
        noise = random.normal(0, 0.05, 600) + random.normal(0, 0.005, 600).cumsum()
        plant = identify(u[:600], y[:600] + noise, seed, quick=True)
        assert abs(plant.simulate(u[600:]) - y[600:])[100:].max() < 1


def test_one_step_gives_the_simplest_model_and_its_rest():
    """Only the first row comes before the step, and the last three quarters are flat."""
    u = np.r_[20, np.full(799, 70.0)]
    y = plants.noisy(5 + 0.4 * plants.lag(plants.lag(u, 40), 9, delay=5), 0.01)
    plant = identify(u, y)
    linear = plant.linearize(20)
    assert plant.is_linear and plant.held_out.fit > 98 and "few steps" in plant.cautions[0]
    assert_close(linear.time_constants.tolist(), [40, 9], 0.03)
    assert linear.dead_times == 6 and abs(linear.gain - 0.4) < 0.004
    assert abs(plant.simulate(np.full(3000, 20)) - 13).max() < 0.1
    replayed = Scores.of(plant.simulate(u, y)[:, None], y[:, None], plant.warmup)
    assert_close(plant.replays.rmse[0], replayed.rmse, 1e-9)
    assert plant.held_out.rmse >= replayed.rmse


@pytest.mark.slow
def test_the_heater(data):
    table = pd.read_csv(data / "heater_step.csv", index_col="Time")
    plant = identify(table.Q1, table.T1)
    simulated = plant.simulate(np.repeat([0, 50], 3000))
    assert abs(simulated[:3000] - 20.9).max() < 0.5 and abs(simulated[4500:] - 55.4).max() < 0.5


@pytest.mark.slow
def test_a_periodic_input_through_a_curve_invents_no_delay():
    u = np.sqrt(abs(np.arange(1500) % 300 - 150.0))
    plant = identify(u, plants.noisy(u**2), quick=True)
    assert plant.delays <= 1 and "periodic" in plant.cautions[0]


@pytest.mark.slow
def test_an_input_that_moves_late_is_used_and_one_that_never_does_is_named():
    u = plants.held(np.random.default_rng(0), 900, 5, 20, (3,))
    u[:750, 1], u[:, 2] = 0, 4
    plant = identify(u, plants.noisy(plants.lag(u[:, 0] + 3 * u[:, 1], 15)))
    assert_close(plant.linearize([0, 0, 4]).gain.tolist(), [[1, 3, 0]], 0.01)
    assert "Input 2 never moves" in plant.cautions[-1]


@pytest.mark.slow
def test_a_finely_sampled_servo_integrates_and_replays_as_reported():
    u, y = plants.servo(0)
    plant = identify(u, y, quick=True)
    error = np.sqrt(np.mean((plant.simulate(u, y) - y) ** 2))
    assert error < 0.3 * y.std() and error <= plant.held_out.rmse
    sliding = plant.linearize(2)  # The drag of 3 sets the speed, and a sample is a millisecond.
    assert sliding.gain == np.inf and abs(3000 * sliding.ramp - 1) < 0.3
    assert any("integrates" in caution for caution in plant.cautions)
    assert plant.linearize(0).ramp > 0


def test_an_integrator_rests_at_a_steady_speed():
    u = plants.held(np.random.default_rng(0), 600, 5, 30)
    plant = identify(u, plants.noisy(plants.lag(u, 8).cumsum(), 0.002))
    assert_close(np.diff(plant.simulate(np.full(20, 0.5))), np.full(19, 0.5), 0.02)


@pytest.mark.parametrize(("rows", "value"), [([300], -999), ([20, 21, 25, 500], 0), ([599], 80)])
def test_a_glitch_in_a_sensor_is_left_out_and_named(rows, value):
    u = np.repeat([0, 50.0], [40, 560])
    y = plants.noisy(20 + 0.7 * plants.lag(u, 60, 4), 0.005)
    y[rows] = value
    plant = identify(u, y)
    linear = plant.linearize(0)
    assert abs(linear.gain - 0.7) < 0.003 and abs(linear.time_constants[0] - 60) < 1
    assert plant.held_out.rmse < 0.1 and f"spike {rows[0]} samples after" in plant.cautions[-1]


def test_a_quick_response_is_no_glitch():
    step, pulse = np.arange(500) >= 100, np.arange(500) == 100
    ringing = plants.run(lambda x, u: (u - 0.8 * x[1], x[0]), (0, 0), step)[:, 0]
    steps = np.random.default_rng(0).uniform(0, 1, 20).repeat(50)
    late = np.roll(np.diff(steps, prepend=steps[0]), 5)
    for u, y in [
        (step, np.roll(pulse, 1) + plants.lag(1.0 * step, 30)),
        (pulse, np.roll(pulse, 30)),
        (step, ringing),
        (steps, late),
        (steps, late + plants.lag(steps, 20)),
    ]:
        assert not Dataset(1.0 * u, plants.noisy(1.0 * y, 0.005)).spikes


def test_glitches_are_found_under_inputs_that_jump_all_the_time():
    random = np.random.default_rng(0)
    u = np.column_stack([random.random(900) > 0.5, random.random(900) > 0.99]) * 1.0
    y = plants.noisy(plants.lag(u[:, 0], 10))
    y[[100, 105, 400, 700]] = 50
    assert [row for _, row, _ in Dataset(u, y).spikes] == [100, 105, 400, 700]


@pytest.mark.slow
def test_a_nonlinear_model_says_how_far_the_output_went():
    u = np.random.default_rng(0).uniform(-1, 1, 1000)
    y = plants.run(lambda x, u: 0.95 * x + 0.05 * (u + u**2 / 2), 0.17, u)
    (caution,) = identify(u, y, quick=True).cautions
    assert f"only went from {y.min():.4g} to {y.max():.4g}" in caution


@pytest.mark.slow
def test_a_drifting_sensor_makes_no_integrator():
    u = plants.held(np.random.default_rng(0), 1000, 5, 40)
    plant = identify(u, plants.noisy(plants.lag(u, 10) + np.arange(1000) / 3000), quick=True)
    assert abs(plant.linearize(0).gain - 1) < 0.15
    assert np.ptp(plant.simulate(np.zeros(20_000))) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("size", [0, 1])
def test_an_output_that_ignores_the_input_gets_no_gain(size):
    random = np.random.default_rng(0)
    plant = identify(plants.held(random, 600, 3, 20), 3 + size * random.normal(size=600))
    assert plant.is_linear and abs(plant.linearize(0).gain) < 0.5
    assert ["hardly explained" in caution for caution in plant.cautions] == [True] * size


def with_lost_cells():
    random = np.random.default_rng(0)
    u = random.uniform(-1, 1, 12).repeat(250)
    seen = np.where(random.random(3000) < 0.015, np.nan, u + random.normal(0, 0.04, 3000))
    return seen, plants.noisy(plants.lag(u, 60, 100), 0.01), 60, 100


def in_many_files():
    us = [np.where(np.arange(1000) < 100, 0, level) for level in np.linspace(1, 2, 30)]
    noise = np.random.default_rng(0).normal(0, 0.01, (30, 1000))
    return us, [plants.lag(u, 5, 10) + own for u, own in zip(us, noise)], 5, 10


def steps(u, time_constant, delay):
    return lambda: (u, plants.noisy(plants.lag(u, time_constant, delay)), time_constant, delay)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recording",
    [
        with_lost_cells,
        in_many_files,
        steps(np.repeat([0, 1.0], 15_000), 4, 12),
        steps(np.repeat([0, 1.0], [20, 280]), 20, 110),
        steps(np.tile(np.repeat([0, 1.0], 200), 3), 200, 60),
    ],
    ids=["lost cells", "many files", "mostly flat", "mostly waiting", "up and down"],
)
def test_the_lag_and_the_delay_are_found(recording, monkeypatch):
    monkeypatch.setattr(search.Search, "run", lambda *_: True)
    u, y, time_constant, delay = recording()
    linear = identify(u, y).linearize(0.5)
    assert abs(linear.dead_times - delay) <= 1 and abs(linear.gain - 1) < 0.03
    assert abs(linear.time_constants[0] / time_constant - 1) < 0.05


@pytest.mark.slow
def test_an_input_that_is_only_noise_is_named():
    u = np.column_stack([np.arange(500) > 50, np.random.default_rng(0).normal(5, 0.01, 500)])
    plant = identify(u, plants.noisy(plants.lag(u[:, 0], 40)))
    assert "Input 1 has no clear effect" in plant.cautions[-1]


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (np.ones(99), np.ones(98), "99 samples, but outputs has 98"),
        (np.ones((1, 99)), np.ones((1, 99)), r"\(time, columns\)"),
        ([np.ones(99)] * 2, [np.ones(99)], "2 recordings"),
        (np.full(99, np.inf), np.ones(99), r"inputs\[0\] is inf"),
        (np.full(99, "1"), np.ones(99), "real numbers"),
        (np.full(99, np.nan), np.ones(99), "0 samples"),
        (np.where(np.arange(900) % 16 < 4, 1, np.nan), np.ones(900), "stretches shorter than 8"),
    ],
)
def test_bad_arrays(inputs, outputs, message):
    with pytest.raises(ValueError, match=message):
        jb.identify(inputs, outputs)


def test_a_long_gap_splits_a_recording_and_a_long_one_is_sampled_all_along():
    u = np.arange(100_000.0)[:, None]
    u[10:21], u[500] = np.nan, np.nan
    whole = recordings.segments(recordings.paired(u, u)[0][0])
    assert [len(part.u) for part in whole] == [10, 99_979]
    parts = recordings.sampled(whole, 8000)
    assert 6000 < sum(len(part.u) for part in parts) <= 9000 and parts[-1].u[-1] > 80_000
    assert all((np.diff(part.u[:, 0]) <= 2).all() for part in parts)


def test_sampling_keeps_the_only_step():
    u = (np.arange(100_000) > 15_500)[:, None] * 1.0
    part = recordings.sampled([recordings.Segment(u, u)], 8000)[0]
    assert part.u[0] == 0 and part.u.sum() > 2000


def test_narma_follows_its_equation():
    from jax_bptt.cli.demo import narma

    u, y = narma(np.random.default_rng(0), 300, 400)
    expected = (
        0.3 * y[:, 19] + 0.05 * y[:, 19] * y[:, 10:20].sum(1) + 1.5 * u[:, 11] * u[:, 20] + 0.1
    )
    assert_close(y[:, 20], expected)
    assert y.max() < 1.5 and 0 <= u.min() < u.max() <= 0.5
