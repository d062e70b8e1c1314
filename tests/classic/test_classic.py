import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, equations, normal

from jax_bptt import classic

pytestmark = pytest.mark.usefixtures("x64")

W, X0, TARGETS = np.array([[0.5, -0.3], [0.8, 0.2]]), np.array([1.0, -1]), [[0.5], [0], [-0.5]]
GRADIENT = np.array([[0.46804507, 0.27274811], [-0.1459608, 0.04455736]])


def test_worked_case():
    states = classic.forward(W, X0, 3)
    delta = np.array([[-0.27891501, 0.12633692], [-0.37559914, 0.12380419], [-0.41563868, 0]])
    assert_close(classic.loss(states, TARGETS, [0]), 0.11415606, 1e-8)
    assert_close(classic.adjoint(W, X0, states, TARGETS, [0]), delta, 1e-8)
    assert_close(classic.gradient(W, X0, TARGETS, [0]), GRADIENT, 1e-8)


@pytest.mark.parametrize(
    ("f", "observed", "steps"),
    [(jnp.tanh, [3, 0], 9), (jax.nn.softplus, range(4), 9), (jnp.sin, [2], 1), (jnp.tanh, [], 9)],
)
def test_four_gradients_agree(f, observed, steps):
    targets = normal(2, steps, len(observed))
    check = classic.check_gradient(0.6 * normal(0, 4, 4), normal(1, 4), targets, observed, f)
    assert check.passed
    assert max(check.errors["dense solve"], check.errors["jax.vjp"]) < 1e-10


@pytest.mark.parametrize("fault", ["sign", "shift"])
def test_check_fails_on_a_wrong_derivation(fault):
    def gradient(W, x0, targets, observed, f):
        states = classic.forward(W, x0, len(targets), f)
        delta = classic.adjoint(W, x0, states, targets, observed, f)
        before = states if fault == "shift" else jnp.vstack([x0, states[:-1]])
        return (1 if fault == "sign" else -1) * ((1 - states**2) * delta).T @ before

    check = classic.check_gradient(W, X0, TARGETS, [0], gradient=gradient)
    assert not check
    assert min(check.errors.values()) > 0.1
    assert "FAILED" in str(check)


def test_check_uses_float64_without_changing_the_setting():
    with jax.enable_x64(False):
        assert classic.check_gradient(W, X0, TARGETS, [0]).errors["jax.vjp"] < 1e-14
        assert classic.gradient(W, X0, TARGETS, [0]).dtype == jnp.float32


def test_dense_matrices_are_the_jacobians_of_the_constraint():
    weights, x0 = normal(0, 3, 3), normal(1, 3)
    states = classic.forward(weights, x0, 4)

    def g(x, w):
        x = x.reshape(4, 3)
        return (jnp.tanh(jnp.vstack([x0, x[:-1]]) @ w.reshape(3, 3).T) - x).ravel()

    dense = classic.dg_dx(weights, x0, states), classic.dg_dw(weights, x0, states)
    assert_close(dense, jax.jacfwd(g, (0, 1))(states.ravel(), weights.ravel()))


@pytest.mark.parametrize("matrix", [classic.dg_dx, classic.dg_dw])
def test_dense_matrices_refuse_large_networks(matrix):
    with pytest.raises(ValueError, match="limit of 16,777,216"):
        matrix(np.eye(100), np.ones(100), np.ones((1000, 100)))


def test_sgd_step_is_plain_descent():
    optimizer = optax.sgd(0.25)
    step = classic.train_step(optimizer, [0])
    new, _, E = step(W, optimizer.init(W), X0, np.array(TARGETS))
    assert_close(new, W - 0.25 * classic.gradient(W, X0, TARGETS, [0]), 1e-15)
    assert_close(E, 0.11415606, 1e-8)


@pytest.mark.parametrize("optimizer", [optax.adamw(0.05), optax.lbfgs()])
def test_any_optimizer_trains(optimizer):
    step, weights = classic.train_step(optimizer, [0]), jnp.asarray(W)
    opt_state = optimizer.init(weights)
    for _ in range(60):
        weights, opt_state, E = step(weights, opt_state, X0, np.array(TARGETS))
    assert E < 0.02


def test_gradient_is_two_scans_and_one_product():
    traced = jax.make_jaxpr(lambda W: classic.gradient(W, X0, TARGETS, [0]))(W)
    found = list(equations(traced.jaxpr))
    assert [e.params["reverse"] for e, _ in found if e.primitive.name == "scan"] == [False, True]
    products = [(e, loops) for e, loops in found if e.primitive.name == "dot_general"]
    assert [loops for e, loops in products if e.outvars[0].aval.shape == W.shape] == [()]


def test_vmap_makes_batches():
    starts, targets = normal(0, 3, 2), normal(1, 3, 5, 1)
    batched = jax.vmap(lambda x0, d: classic.gradient(W, x0, d, [1]))(starts, targets)
    assert_close(batched[2], classic.gradient(W, starts[2], targets[2], [1]))


def test_no_steps_and_missing_targets():
    assert_close(classic.gradient(W, X0, np.zeros((0, 1)), [0]), np.zeros((2, 2)))
    missing = classic.gradient(W, X0, [*TARGETS, [np.nan]], [0])
    assert_close(missing, GRADIENT, 1e-8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observed": [2]}, r"in 0\.\.1"),
        ({"observed": [-1]}, r"in 0\.\.1"),
        ({"observed": [1, 1], "targets": np.zeros((3, 2))}, "each node once"),
        ({"observed": [0.5]}, "node indices"),
        ({"observed": [True, False]}, "node indices"),
        ({"targets": np.zeros(3)}, r"\(3, 1\), but has shape \(3,\)"),
        ({"W": np.ones((2, 3))}, "square"),
        ({"x0": np.ones(3)}, r"shape \(2,\)"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        classic.gradient(**{"W": W, "x0": X0, "targets": TARGETS, "observed": [0], **changes})


def test_a_second_call_compiles_nothing_and_a_changed_activation_counts(caplog):
    W, x0, targets = np.full((1, 1), 0.5), np.ones(1), np.zeros((2, 1))
    first = classic.gradient(W, x0, targets, [0])
    with jax.log_compiles():
        second = classic.gradient(W, x0, targets, [0])
    assert "Compiling" not in caplog.text and second == first
    gains = [1.0]

    def f(z):
        return gains[0] * z

    assert classic.forward(W, x0, 2, f)[1] == 0.25
    gains[0] = 4.0
    assert classic.forward(W, x0, 2, f)[1] == 4
