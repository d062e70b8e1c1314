import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    KEY,
    assert_close,
    normal,
    random_batch,
    random_params,
    temporary_bytes,
    zeros_batch,
)
from jax.flatten_util import ravel_pytree

import jax_bptt as jb
from jax_bptt import classic
from jax_bptt.engine import sensitivities
from jax_bptt.methods.curvature import normal_equations
from jax_bptt.network.objective import Objective


def equations_of(model, params, batch, state=None):
    checked = Objective(model).checked(params, batch, state)
    return jax.jit(normal_equations, static_argnums=0)(model, params, *checked)


def test_curvature_is_that_of_the_dense_matrices(x64):
    W, x0, targets = 0.7 * normal(0, 3, 3), normal(1, 3), normal(2, 6, 3)
    targets[:, 1] = np.nan
    states = classic.forward(W, x0, 6)
    dx_dw = -np.linalg.solve(classic.dg_dx(W, x0, states), classic.dg_dw(W, x0, states))
    J = dx_dw[~np.isnan(targets.ravel())]
    model, params = jb.Network(jb.Elman(3, bias=False)), ({"W": W, "U": np.zeros((3, 0))},)
    found = equations_of(model, params, jb.Batch(np.zeros((1, 6, 0)), targets[None]), (x0[None],))
    assert_close(found, (J.T @ J, classic.gradient(W, x0, targets, range(3)).ravel()))


@pytest.mark.parametrize(
    "layers",
    [
        [jb.StateSpace(2, 2), jb.Dense(2)],
        [jb.LearnedState(jb.LSTM(2)), jb.Last(), jb.Dense(2)],
        [jb.Bidirectional(jb.Elman(1))],
    ],
    ids=["blocks", "last", "bidirectional"],
)
def test_normal_equations_with_lengths_weights_and_missing_targets(x64, monkeypatch, layers):
    monkeypatch.setattr(sensitivities, "_BLOCK_ENTRIES", 1)
    model = jb.Network(*layers)
    lengths = np.array([11, 0, 4, 7, 11, 2, 9])
    params, batch = random_params(model, 1), random_batch(model, 7, 11, 1, lengths=lengths)
    weights = np.abs(normal(5, *batch.targets.shape))
    batch.targets[0, 1] = np.nan
    w, unravel = ravel_pytree(params)

    def outputs(w):
        return model.apply(unravel(w), batch.inputs, lengths=lengths)[0]

    root = np.where(np.isnan(batch.targets), 0, np.sqrt(weights))
    J = (root[..., None] * jax.jit(jax.jacrev(outputs))(w)).reshape(-1, len(w))
    r = (root * (outputs(w) - np.nan_to_num(batch.targets))).ravel()
    assert_close(equations_of(model, params, batch._replace(weights=weights)), (J.T @ J, r @ J))


def test_weight_decay_gives_ridge_regression_from_float32_and_it_says_why_it_stopped():
    model, u, d = jb.Network(jb.Dense(1)), normal(0, 50, 3), normal(1, 50, 1)
    trainer = jb.levenberg_marquardt(model, weight_decay=({"W": 0.3, "b": 0.0},))
    run = jb.fit(model, jb.Batch(u[None], d[None]), trainer, 100)
    X = np.c_[u, np.ones(50)]
    ridge = np.linalg.solve(X.T @ X / 50 + np.diag([0.3, 0.3, 0.3, 0]), X.T @ d / 50)
    assert_close(np.append(run.params[0]["W"], run.params[0]["b"]), ridge.ravel(), 1e-4)
    assert run.stopped.startswith("converged") and run.step < 12
    assert run.params[0]["W"].dtype == jnp.float32 and not jax.config.jax_enable_x64


def test_converging_on_one_part_of_the_data_does_not_end_a_run():
    model, ones = jb.Network(jb.Dense(1)), np.ones((1, 2, 1))
    run = jb.fit(
        model, jb.Batch(ones, [[[np.nan], [1]]]), jb.levenberg_marquardt(model), 30, stream=1
    )
    assert run.stopped == "took all 30 steps" and run.history.loss[-1] < 1e-10


def test_it_recovers_a_network_and_never_raises_the_loss():
    model, inputs = jb.Network(jb.Elman(2), jb.Dense(1)), normal(0, 4, 50, 1)
    true = random_params(model, 1, dtype=np.float32)
    batch = jb.Batch(inputs, model.apply(true, inputs)[0])
    trainer, losses = jb.levenberg_marquardt(model), []
    state = trainer.init(jax.tree.map(lambda x: 1.3 * x + 0.1, true), KEY)
    while not trainer.reason(state) and state.step < 200:
        state, info = trainer.step(state, batch)
        losses.append(info.loss)
    assert (np.diff(losses) <= 0).all() and losses[-1] < 1e-11


def test_memory_does_not_grow_with_the_recording():
    model = jb.Network(jb.StateSpace(3, 12), jb.Dense(1))
    trainer = jb.levenberg_marquardt(model)
    state = trainer.init(random_params(model, 1, dtype=np.float32))
    sizes = (64, 1000), (64, 10_000), (640, 1000)
    small, *large = (temporary_bytes(trainer.step, state, zeros_batch(*n, 1, 1)) for n in sizes)
    # XLA may copy the data, two floats a sample. The Jacobian would be 115 floats a sample.
    assert max(large) - small < 4 * 4 * 640_000


def test_it_refuses_many_weights_and_names_the_alternative():
    model = jb.Network(jb.GRU(64))
    with pytest.raises(ValueError, match=r"limit of 4,000.*optax.adam"):
        jb.levenberg_marquardt(model).init(random_params(model, 1))


def test_a_bidirectional_row_that_would_not_fit_is_refused():
    model, zeros = jb.Network(jb.Bidirectional(jb.GRU(16)), jb.Dense(1)), np.zeros((1, 100_000, 1))
    with pytest.raises(ValueError, match=r"100,000 targets by 1,793 weights.*jb.windows"):
        jb.fit(model, jb.Batch(zeros, zeros), jb.levenberg_marquardt(model), 1)
