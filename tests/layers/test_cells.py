import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, Odd, assert_close, normal, random_batch, random_params

import jax_bptt as jb

CELLS = [
    jb.Elman(4),
    jb.Elman(4, jax.nn.relu, bias=False),
    jb.GRU(4),
    jb.GRU(1, bias=False),
    jb.LSTM(4),
    jb.Leaky(4, excitatory=0.75, mask=1 - np.eye(4)),
    jb.Leaky(4, leak="rate", dt=0.5),
    jb.LearnedState(jb.LSTM(2)),
    jb.StateSpace(3, 4),
    jb.StateSpace(2, 0),
    jb.LRU(3),
    jb.MinGRU(3),
    Odd(4),
]


@pytest.mark.parametrize("cell", CELLS, ids=lambda cell: type(cell).__name__)
def test_every_cell_passes_the_public_check(cell):
    jb.testing.check_cell(cell)


def test_the_check_finds_a_wrong_derivative():
    @jax.custom_jvp
    def mislabelled(z):
        return jnp.tanh(z)

    mislabelled.defjvps(lambda dz, y, z: dz * (1 - y))
    with pytest.raises(AssertionError, match="finite differences"):
        jb.testing.check_cell(jb.Elman(3, mislabelled))


def test_the_check_finds_nan():
    with pytest.raises(AssertionError, match="NaN"):
        jb.testing.check_cell(jb.Elman(3, lambda z: jnp.sqrt(z - 5)))


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def test_gru_equations(x64):
    (p,), h, u = random_params(jb.Network(jb.GRU(2)), 3), normal(1, 2), normal(2, 3)
    (r_h, z_h, n_h), (r_u, z_u, n_u) = np.split(p["W"] @ h, 3), np.split(p["U"] @ u + p["b"], 3)
    n, z = np.tanh(n_u + sigmoid(r_h + r_u) * (n_h + p["b_hn"])), sigmoid(z_h + z_u)
    assert_close(jb.GRU(2).step(p, h, u), z * h + (1 - z) * n)


def test_lstm_equations(x64):
    (p,), (h, c), u = random_params(jb.Network(jb.LSTM(2)), 3), normal(1, 2, 2), normal(2, 3)
    i, f, g, o = np.split(p["W"] @ h + p["U"] @ u + p["b"], 4)
    new_c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    assert_close(jb.LSTM(2).step(p, (h, c), u), (sigmoid(o) * np.tanh(new_c), new_c))


def test_initial_weights():
    (params,) = jb.Network(jb.LSTM(5)).init(KEY, 3)
    for W in np.split(np.array(params["W"]), 4):
        assert_close(W @ W.T, np.eye(5), 1e-5)
    assert params["b"].tolist() == [0] * 5 + [1] * 5 + [0] * 10


def test_a_deep_stack_and_an_ensemble_are_initialised_one_matrix_at_a_time():
    """Batched factorisations that run side by side can wait for each other's threads for ever."""
    init = jax.vmap(lambda key: jb.Network(jb.LSTM(4), jb.GRU(4)).init(key, 1))
    text = jax.jit(init).lower(jax.random.split(KEY, 5)).as_text()
    operands = re.findall(r"custom_call @\w*geqrf.* : \(tensor<(\w+)>", text)
    assert set(operands) == {"4x4xf32"}


@pytest.mark.parametrize("leak", ["current", "rate"])
def test_leaky_equations(x64, leak):
    cell = jb.Leaky(2, dt=10, tau=40, leak=leak)
    (p,), x, u = random_params(jb.Network(cell), 3), normal(1, 2), normal(2, 3)
    drive = p["U"] @ u + p["b"]
    goal = p["W"] @ np.tanh(x) + drive if leak == "current" else np.tanh(p["W"] @ x + drive)
    assert_close(cell.step(p, x, u), 0.75 * x + 0.25 * goal)
    assert_close(cell.output(p, x, u), np.tanh(x) if leak == "current" else x)


@pytest.mark.parametrize("dt", [0.05, 0.025])
def test_noise_has_the_same_variance_at_any_step_size(dt):
    model = jb.Network(jb.Leaky(8, dt=dt, noise=0.3))
    params = jax.tree.map(np.zeros_like, random_params(model, 0, dtype=np.float32))
    (states,) = model.states(params, np.zeros((32, 2000, 0)), key=KEY)
    assert np.var(states[:, 200:]) == pytest.approx(0.3**2, rel=0.06)
    assert not model.apply(params, np.zeros((1, 5, 0)))[0].any()


def test_dales_law_and_the_mask_hold_after_every_update():
    mask = np.random.default_rng(0).random((10, 10)) < 0.6
    cell = jb.Leaky(10, excitatory=0.8, mask=mask)
    model = jb.Network(cell, jb.Dense(1))
    trainer = jb.trainer(model, optax.adam(0.3))
    state, batch = trainer.init(model.init(KEY, 2)), random_batch(model, 4, 10, 2)
    first = np.array(cell.effective_weights(state.params[0]))
    mixed = (first > 0).any(1) & (first < 0).any(1)
    assert_close(first[mixed].sum(1), np.zeros(mixed.sum()), 1e-5)
    for _ in range(10):
        state, _ = trainer.step(state, batch)
        W = np.array(cell.effective_weights(state.params[0]))
        assert (W[:, :8] >= 0).all() and (W[:, 8:] <= 0).all() and not W[~mask].any()
    assert np.abs(W - first).max() > 0.3


def test_cells_that_differ_only_in_plain_attributes_are_not_confused():
    class Scaled(jb.Elman):
        def __init__(self, gain):
            super().__init__(1)
            self.gain = gain

        def step(self, params, state, inputs):
            return self.gain * inputs

    models = [jb.Network(Scaled(gain)) for gain in (2.0, 3.0)]
    assert [m.apply(m.init(KEY, 1), np.ones((1, 1, 1)))[0].item() for m in models] == [2, 3]


def test_a_step_that_returns_more_than_the_state_is_explained():
    class Pair(jb.Cell):
        def step(self, params, state, inputs):
            return state, state

    model = jb.Network(Pair(2))
    with pytest.raises(ValueError, match="only the new state"):
        model.apply(random_params(model, 1), np.ones((1, 2, 1)))


def test_a_cell_that_holds_an_array_is_explained():
    @dataclasses.dataclass(frozen=True)
    class Holder(jb.Elman):
        table: object = None

    with pytest.raises(ValueError, match="hashable"):
        jb.Network(Holder(2, table=np.ones(2)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jb.GRU(0), "size must be a whole number"),
        (lambda: jb.Dense(2.5), "size must be a whole number"),
        (lambda: jb.Leaky(2, dt=2), "dt <= tau"),
        (lambda: jb.Leaky(2, leak="voltage"), "current"),
        (lambda: jb.Leaky(2, noise=-1), "noise"),
        (lambda: jb.Leaky(2, excitatory=80), "share"),
        (lambda: jb.Leaky(2, mask=np.ones((2, 3))), r"shape \(2, 2\)"),
        (lambda: jb.Dropout(1), "rate < 1"),
        (lambda: jb.Bidirectional(jb.Last()), "ends the time"),
        (lambda: jb.Network(), "at least one"),
        (lambda: jb.Network([jb.GRU(2)]), "one by one"),
        (lambda: jb.Network(jb.Last(), jb.GRU(2)), "after Last"),
        (lambda: jb.Network(jb.Dense(1), jb.Embed(2, 2)), "first layer"),
        (lambda: jb.BPTT(truncate=0), "truncate"),
        (lambda: jb.GRU(2, 64), "only its own size"),
        (lambda: jb.Dense(1, "relu"), "must be a function"),
        (lambda: jb.BPTT(checkpoint="yes"), "checkpoint"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=message):
        make()
