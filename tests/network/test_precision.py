"""Complex numbers, 16-bit weights, and devices that round products or lack float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, assert_close, assert_near, normal, random_batch
from jax import lax
from jax.flatten_util import ravel_pytree
from reference import reference_value_and_grad

import jax_bptt as jb
from jax_bptt.engine import parallel


class Rotating(jb.Cell):
    """A complex state, and both real and complex weights."""

    def init(self, key, input_size):
        U = jax.random.normal(key, (self.size, input_size), complex) / 2
        return {"U": U, "angle": jnp.linspace(0.5, 1, self.size)}

    def initial_state(self, params):
        return jnp.zeros(self.size, complex)

    def step(self, params, state, inputs):
        return 0.8 * jnp.exp(1j * params["angle"]) * state + params["U"] @ inputs

    def output(self, params, state, inputs):
        return state.real - 2 * state.imag


COMPLEX = jb.Network(Rotating(2))


@pytest.mark.parametrize("method", [jb.BPTT(), jb.BPTT(True), jb.RTRL(), jb.Parallel()], ids=str)
def test_every_method_has_the_complex_gradient_of_autodiff(x64, method):
    params, batch = COMPLEX.init(KEY, 2), random_batch(COMPLEX, 2, 6, 2, lengths=np.array([6, 4]))
    found = jb.value_and_grad(COMPLEX, params, batch, method=method)
    assert_close(found, reference_value_and_grad(COMPLEX, params, batch))


def test_complex_products_survive_rounding_to_bfloat16():
    params, batch = COMPLEX.init(KEY, 2), random_batch(COMPLEX, 2, 6, 2)
    methods = jb.BPTT(bfloat16=True), jb.BPTT()
    assert_close(*(jb.value_and_grad(COMPLEX, params, batch, method=m) for m in methods), 3e-2)


@pytest.mark.parametrize("online", [False, True])
def test_a_complex_step_goes_down_the_slope_of_both_parts(x64, online):
    params, batch = COMPLEX.init(KEY, 1), random_batch(COMPLEX, 1, 1, 1)
    trainer = (jb.online_trainer if online else jb.trainer)(COMPLEX, optax.sgd(0.1))
    moved = trainer.step(trainer.init(params), batch)[0].params[0]["U"] - params[0]["U"]
    miss = (COMPLEX.apply(params, batch.inputs)[0] - batch.targets)[0].T
    assert_close(moved, -0.1 * miss * batch.inputs.item() * (1 - 2j))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [optax.adam(0.05), optax.lbfgs(), None], ids=list("abc"))
def test_complex_weights_are_learned(optimizer):
    inputs = normal(0, 4, 20, 2)
    data = jb.Batch(inputs, COMPLEX.apply(COMPLEX.init(jax.random.key(1), 2), inputs)[0])
    run = jb.fit(COMPLEX, data, optimizer or jb.levenberg_marquardt(COMPLEX, 1e-9), 300)
    assert run.history.loss[-1] < 1e-4


def test_a_complex_state_in_the_checks_and_analyses(x64):
    jb.testing.check_cell(Rotating(2))
    params = COMPLEX.init(KEY, 1)
    batch = jb.Batch(np.zeros((1, 9, 1)), np.ones((1, 9, 2)))
    assert_close(jb.adjoint(COMPLEX, params, batch)[0][0, -1], np.full(2, (1 + 2j) / 9))
    assert_close(jb.analysis.gradient_reach(COMPLEX, params, batch).rate, np.log(0.8))
    spectrum = jb.analysis.lyapunov_spectrum(COMPLEX, params, batch.inputs)
    assert_close(spectrum, np.full((1, 4), np.log(0.8)))
    (point,) = jb.analysis.fixed_points(COMPLEX, params, [1.0], count=2)
    assert_close(point.state[0], params[0]["U"][:, 0] / (1 - 0.8 * np.exp([0.5j, 1j])))


def test_complex_outputs_are_refused():
    class Bare(Rotating):
        output = jb.Cell.output

    with pytest.raises(ValueError, match="outputs are complex"):
        jb.Network(Bare(2)).apply(COMPLEX.init(KEY, 1), np.ones((1, 2, 1)))


MODEL = jb.Network(jb.GRU(4), jb.Dense(2))
HALVES = pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])


def cast(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype), tree)


@HALVES
def test_a_half_gradient_of_many_steps_is_the_rounded_one(dtype):
    params, inputs = MODEL.init(KEY, 2, dtype), np.float32(normal(0, 256, 500, 2))
    batch = jb.Batch(inputs, MODEL.apply(cast(params, "float32"), inputs)[0] + 0.01)
    value, grads = jb.value_and_grad(MODEL, params, batch)
    exact = jb.value_and_grad(MODEL, cast(params, "float32"), batch)[1]
    assert {x.dtype for x in jax.tree.leaves((grads, MODEL.apply(params, inputs)))} == {
        np.dtype(dtype)
    }
    assert_close(value / 1e-4, 1.0, 1e-3)
    assert_near(*(ravel_pytree(cast(g, "float32"))[0] for g in (grads, exact)), 2**-8)
    assert jb.adjoint(MODEL, params, batch)[0].all()


@HALVES
@pytest.mark.parametrize("online", [False, True])
def test_updates_too_small_for_a_half_weight_add_up(dtype, online):
    model, params = jb.Network(jb.Dense(1, bias=False)), ({"W": jnp.ones((1, 1), dtype)},)
    ones, optimizer = np.ones((1, 1000, 1)), optax.adam(1e-4)
    batch = jb.Batch(ones, 1000 * ones)
    if online:
        learner = jb.online_trainer(model, optimizer)
        (weights,) = learner.step(learner.init(params), batch)[0].params
    else:
        (weights,) = jb.fit(model, batch, optimizer, 1000, params=params).params
    assert weights["W"].dtype == dtype and weights["W"] == dtype(1.1)


def test_a_weight_that_outgrows_float16_is_divergence():
    model, params = jb.Network(jb.Dense(1, bias=False)), ({"W": jnp.zeros((1, 1), "float16")},)
    with pytest.raises(jb.Diverged):
        jb.fit(model, jb.Batch([[[1.0]]], [[[1e6]]]), optax.sgd(0.01), 50, params=params)


def test_scan_sums_a_bfloat16_gradient_in_float32():
    def total(w):
        inputs = jnp.ones(256 * 1000, "bfloat16")
        return jb.scan(lambda _, u: (None, w * u), None, inputs)[1].sum()

    assert jax.grad(total)(jnp.bfloat16(1)) == 256 * 1000


@pytest.fixture
def round_products(monkeypatch):
    """From a call on, products keep ten bits unless they ask for more, as TF32 does."""
    bind = lax.dot_general_p.bind

    def rounded(a, b, **params):
        if params["precision"] is None and a.dtype == jnp.float32:
            a, b = (lax.reduce_precision(x, 8, 10) for x in (a, b))
        return bind(a, b, **params)

    def start():
        monkeypatch.setattr(lax.dot_general_p, "bind", rounded)
        jax.clear_caches()
        assert (jnp.full((1, 1), 1 + 2**-16) @ jnp.ones((1, 1))).item() == 1

    with jax.default_matmul_precision(None):
        yield start
    jax.clear_caches()


@pytest.mark.slow
def test_the_solvers_converge_where_products_are_rounded(round_products, monkeypatch):
    model, inputs = jb.Network(jb.Elman(2), jb.Dense(1)), normal(0, 1, 300, 1)
    params = model.init(KEY, 1)
    data, verdicts = jb.Batch(inputs, model.apply(params, inputs)[0]), []
    round_products()

    def newton(*arguments, newton=parallel.newton):
        results = newton(*arguments)
        jax.debug.callback(verdicts.append, results[1])
        return results

    monkeypatch.setattr(parallel, "newton", newton)
    assert_near(model.apply(params, inputs, method=jb.Parallel())[0], data.targets)
    assert verdicts == [True]
    start = optax.tree.scale(0.9, params)
    assert jb.fit(model, data, jb.levenberg_marquardt(model), params=start).history.loss[-1] < 1e-11


@pytest.mark.slow
def test_a_checkpoint_resumes_where_products_are_rounded(round_products, tmp_path):
    options = {"data": random_batch(MODEL, 2, 9, 2), "optimizer": optax.sgd(0.5)}
    first = jb.fit(MODEL, steps=5, directory=tmp_path, **options).history.loss
    round_products()
    assert (jb.fit(MODEL, steps=9, directory=tmp_path, **options).history.loss[:5] == first).all()


@pytest.mark.slow
def test_beside_a_tpu_float64_is_solved_on_the_host(monkeypatch):
    host = jax.devices("cpu")[-1]
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(jax, "local_devices", lambda backend: [host])
    model, inputs = jb.Network(jb.Elman(1), jb.Dense(1)), normal(0, 1, 50, 1)
    run = jb.fit(model, jb.Batch(inputs, np.tanh(inputs) / 2), jb.levenberg_marquardt(model), 100)
    assert run.history.loss[-1] < 1e-10 and run.params[0]["W"].devices() == {host}
    assert jb.analysis.fixed_points(model, run.params, [0.0], count=2)[0].stability == "stable"
