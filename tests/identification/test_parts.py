"""The pieces of `identify`, each against something that does not use it."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import plants
import pytest
import scipy.signal
from helpers import assert_close

from jax_bptt.engine.flat import from_vector, to_vector
from jax_bptt.identification import cautions, descent, judging
from jax_bptt.identification.dataset import Dataset
from jax_bptt.identification.evidence import STRICT, has_structure, shows_gain
from jax_bptt.identification.linear import Linear
from jax_bptt.identification.members import Members, Simulator
from jax_bptt.identification.recordings import Segment, Taps, starts_steady
from jax_bptt.identification.transfer import Form, Signals, poles_of, section_of

RANDOM_STEPS = plants.held(np.random.default_rng(0), 1000, 3, 25)
TIME = np.arange(1000)


def test_the_normal_equations_are_those_of_forward_differentiation(x64):
    random = np.random.default_rng(0)
    shapes = {"A": (3, 3), "B": (3, 2), "c": 3, "V": (3, 4), "W": (4, 3), "U": (4, 2), "b": 4}
    shapes = {**shapes, "starts": (2, 3)}, {"W": (2, 3), "b": 2}
    params = tuple({k: 0.3 * random.normal(size=n) for k, n in own.items()} for own in shapes)
    inputs = np.column_stack([random.normal(size=(300, 2)), np.full(300, -1)])
    inputs[[0, 101], 2] = 0, 1
    residuals = np.where(random.random((300, 2)) < 0.2, np.nan, random.normal(size=(300, 2)))

    def outputs(w):
        p, dense = from_vector(w, params)

        def step(x, u):
            x = jnp.where(u[2] < 0, x, p["starts"][u[2].astype(int)])
            hidden = jnp.tanh(p["W"] @ x + p["U"] @ u[:2] + p["b"])
            x = p["A"] @ x + p["B"] @ u[:2] + p["c"] + p["V"] @ hidden
            return x, dense["W"] @ x + dense["b"]

        return jax.lax.scan(step, jnp.zeros(3), inputs)[1]

    J = np.asarray(jax.jit(jax.jacfwd(outputs))(to_vector(params)))[~np.isnan(residuals)]
    found = descent.normal_equations(params, inputs, descent.simulate(params, inputs)[0], residuals)
    assert_close(found, (J.T @ J, residuals[~np.isnan(residuals)] @ J), 1e-10)


@pytest.mark.parametrize("integrates", [False, True])
def test_a_fit_finds_the_poles_and_the_delay_and_its_state_space_form_agrees(integrates):
    poles, u = [0.9 + 0.2j, 0.9 - 0.2j, 0.6], np.r_[0, RANDOM_STEPS[1:]]
    y = scipy.signal.lfilter([0] * 7 + [1, -0.5], np.poly(poles + [1] * integrates).real, u)
    parts = [Segment(u[:, None], y[:, None] / y.std(), True)]
    start = Form(
        (section_of(0.85 + 0.15j, 0.85 - 0.15j), section_of(0.5)), np.array([7]), integrates
    )
    fit = Signals(parts).fit(start, 1e-5)
    found = np.concatenate([poles_of(section) for section in fit.form.sections])
    assert_close(np.poly(found).real, np.poly(poles).real, 1e-4)
    linear = Linear.of([fit])
    residuals = linear.states(parts)[0] @ linear.C.T + linear.d - parts[0].y
    assert residuals.std() < 1e-4 and (linear.slowest == np.inf) == integrates


def test_outputs_that_share_their_poles_share_their_states():
    y = plants.lag(RANDOM_STEPS, 10)[:, None]
    parts = [Segment(RANDOM_STEPS[:, None], gain * y, True) for gain in (1, -2)]
    fits = [Signals([part]).fit(Form((section_of(0.5),), np.array([1])), 1e-5) for part in parts]
    assert len(Linear.of(fits).reduced(parts[0], np.full(2, 1e-3)).A) == 1


def test_a_gain_counts_only_if_the_noise_in_its_own_band_is_small():
    random = np.random.default_rng(0)
    drift = plants.lag(random.normal(size=2000), 200)[1000:]
    drift = (drift - drift.mean()) / drift.std()
    assert not shows_gain(drift + 0.3 * np.sin(TIME / 150), drift, STRICT)
    assert shows_gain(drift + 0.3 * np.sin(TIME), drift, STRICT)


def test_noise_has_no_structure_but_a_curve_or_a_memory_has():
    u, noise = np.random.default_rng(0).normal(size=(2, 1000, 1))
    assert not has_structure(noise, u)
    assert has_structure(noise + 0.5 * abs(u), u) and has_structure(noise + np.roll(noise, 1), u)


def test_a_steady_start_is_told_from_a_moving_one():
    u = (TIME > 100)[:, None] * 1.0
    y = plants.noisy(plants.lag(u[:, 0], 30))[:, None]
    assert starts_steady(u, y) and not starts_steady(u, y + np.exp(-TIME / 30)[:, None])


@pytest.mark.parametrize(
    ("u", "slowest", "expected"),
    [
        (RANDOM_STEPS, 10, ""),
        (np.random.default_rng(0).normal(size=1000), 10, ""),
        (np.sin(TIME / 10), 10, "only one frequency"),
        (np.sin(TIME * np.pi / 50) + np.sin(TIME * np.pi / 10), 10, "only 2 frequencies"),
        (TIME > 500, 10, "few steps or levels"),
        (RANDOM_STEPS > 0, 10, "few steps or levels"),
        (np.tile(RANDOM_STEPS[:330], 4), 10, "repeats one pattern"),
        (np.sin((TIME / 130) ** 1.7), 2, "only moves slowly"),
        (RANDOM_STEPS, 400, "shorter than three time constants"),
        (np.outer(RANDOM_STEPS, [1, -2]), 10, "a and b move together"),
    ],
)
def test_cautions_name_what_was_not_excited(u, slowest, expected):
    u = np.reshape(u, (len(u), -1)) * 1.0
    data = Dataset(pd.DataFrame(u, columns=list("ab"[: u.shape[1]])), u[:, 0])
    found = [*cautions._excitation(data, slowest), *cautions._length(data, slowest)]
    assert len(found) == bool(expected) and expected in "".join(found)


@pytest.mark.parametrize(
    ("pole", "feedback", "settles"), [(0.9, 0.05, True), (0.9, 0.2, False), (-1.01, 0, False)]
)
def test_a_model_with_two_rests_or_none_is_found_out(pole, feedback, settles):
    one, u = np.ones((1, 1)), RANDOM_STEPS[:, None]
    base = Linear(0.9 * one, 0.1 * one, np.zeros(1), one, np.zeros(1), Taps(*np.zeros((2, 1), int)))
    cell = {"A": pole * one, "B": 0.1 * one, "V": feedback * one, "W": one, "U": 0 * one}
    params = cell | {"b": np.zeros(1), "c": np.zeros(1)}, {"W": one, "b": np.zeros(1)}
    member = Members(params, np.full(1, 0.1), np.ones(1), np.float64(2e-4), np.float64(1))
    member = jax.tree.map(lambda x: x[None], member)
    assert judging.settles(member, base, [Segment(u, u)]) == settles


def test_a_model_rests_where_it_would_stay():
    """x + 0.1 (2 tanh(x) - x + 0.1) has an unstable rest at -0.1, nearest to the mean state."""
    one = np.ones((1, 1))
    cell = {"A": 0.9 * one, "B": 0.1 * one, "V": 0.2 * one, "W": one, "U": 0 * one}
    params = cell | {"b": np.zeros(1), "c": np.zeros(1)}, {"W": one, "b": np.zeros(1)}
    member = judging.as_member(params, RANDOM_STEPS[:, None], [RANDOM_STEPS], False)
    rest = Simulator(member, Taps(*np.zeros((2, 1), int))).at_rest(np.full(1, 0.1))[0, 0]
    assert abs(rest - 2.0326) < 1e-3


def test_members_are_compared_where_the_input_has_seldom_been():
    """The input is mostly -1, where the second member's hidden unit is off. At 1 it adds 0.2."""
    one, u = np.ones((1, 1)), np.where(TIME == 500, 1.0, -1.0)[:, None]
    base = Linear(0 * one, one, np.zeros(1), one, np.zeros(1), Taps(*np.zeros((2, 1), int)))
    members = []
    for size in (0, 0.1):
        cell = {"A": 0 * one, "B": one, "V": size * one, "W": 0 * one, "U": 20 * one}
        params = cell | {"b": np.zeros(1), "c": size * one[0]}, {"W": one, "b": np.zeros(1)}
        members.append(judging.as_member(params, u, [u[:, 0]], False))
    model = judging.Trial(Members.joined(members), base, u)
    assert abs(judging.disagreement(model, [Segment(u, u)]) - 0.1) < 0.002
