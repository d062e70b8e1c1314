"""Parallel: Newton's method, and the single scan for a diagonal linear recurrence."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    KEY,
    assert_close,
    assert_equal,
    equations,
    normal,
    random_batch,
    random_params,
    temporary_bytes,
    zeros_batch,
)
from reference import CausalConv, reference_value_and_grad

import jax_bptt as jb
from jax_bptt.engine import parallel


def newton(cell, params, inputs):
    def advance(x):
        return jax.vmap(cell.step, (None, 0, 0))(params, x, inputs)

    return jax.jit(lambda: parallel.newton(advance, jnp.zeros(cell.size), len(inputs)))()


@pytest.mark.parametrize("wide", [False, True])
def test_newton_converges_in_a_few_iterations_on_a_long_sequence(wide):
    with jax.enable_x64(wide):
        model, inputs = jb.Network(jb.GRU(4)), jnp.asarray(normal(0, 3000, 2))
        params = model.init(KEY, 2)
        x, converged, iterations = newton(jb.GRU(4), params[0], inputs)
        assert converged and iterations < 10
        assert_close(x, model.apply(params, inputs[None])[0][0], 1e-13 if wide else 1e-5)


def test_a_chaotic_network_falls_back_to_the_sequential_scan(x64):
    model = jb.Network(jb.Elman(32, bias=False))
    params = ({"W": 0.8 * normal(3, 32, 32), "U": 0.1 * normal(1, 32, 1)},)
    batch = random_batch(model, 1, 300, 1)
    assert not newton(model.layers[0], params[0], batch.inputs[0])[1]
    found = jb.value_and_grad(model, params, batch, method=jb.Parallel())
    assert optax.tree.norm(found[1]) > 1e6
    assert_equal(
        model.apply(params, batch.inputs, method=jb.Parallel()), model.apply(params, batch.inputs)
    )
    assert_close(found, jb.value_and_grad(model, params, batch), 1e-8)


def test_parallel_gets_delta_without_a_scan_over_time_and_has_second_derivatives(x64):
    model = jb.Network(jb.Elman(2))
    params, batch = random_params(model, 1), random_batch(model, 1, 4, 1)

    def loss(method):
        return lambda p: (model.apply(p, batch.inputs, method=method)[0] ** 2).sum()

    traced = jax.make_jaxpr(jax.grad(loss(jb.Parallel())))(params)
    branches = [
        e.params["branches"][1] for e, _ in equations(traced.jaxpr) if e.primitive.name == "cond"
    ]
    assert len(branches) == 2
    assert not [e for b in branches for e, _ in equations(b.jaxpr) if e.primitive.name == "scan"]
    assert_close(
        *(jax.jit(jax.hessian(loss(method)))(params) for method in (jb.Parallel(), jb.BPTT()))
    )


def test_parallel_agrees_in_bfloat16():
    model, inputs = jb.Network(jb.Elman(1, bias=False)), normal(0, 1, 100, 1)
    params = ({"W": jnp.full((1, 1), 1.2, "bfloat16"), "U": jnp.full((1, 1), 0.3, "bfloat16")},)
    assert (
        model.apply(params, inputs, method=jb.Parallel())[0] == model.apply(params, inputs)[0]
    ).all()


def test_parallel_refuses_what_would_not_fit():
    model = jb.Network(jb.GRU(256))
    with pytest.raises(ValueError, match="256 by 256"):
        model.apply(random_params(model, 0), np.zeros((8, 1000, 0)), method=jb.Parallel())


def stepping(rule):
    class UserCode(jb.Cell):
        def initial_state(self, params):
            return jnp.zeros(self.size, complex if rule is rotating else float)

        def step(self, params, state, inputs):
            return rule(state, jnp.tanh(params["U"] @ inputs))

        def output(self, params, state, inputs):
            return state.real

    return [UserCode(3)]


def rotating(x, drive):
    return 0.9 * jnp.exp(1j * drive) * x + drive


@pytest.mark.parametrize(
    ("layers", "newtons"),
    [
        ([jb.LRU(2), jb.Residual(jb.LayerNorm(), jb.MinGRU(2)), jb.Mean()], 0),
        ([CausalConv(2, 1), jb.MinGRU(1)], 0),
        (stepping(rotating), 0),
        (stepping(lambda x, drive: jnp.where(drive > 0, x / (2 + drive), -x) + drive), 0),
        (stepping(lambda x, drive: 0.3 * x * x + drive / 2), 1),
        (stepping(lambda x, drive: drive / (2 + x)), 1),
        (stepping(lambda x, drive: x[::-1] / 2 + drive), 1),
        (stepping(lambda x, drive: jnp.where(x > 0, x, x / 3) / 2 + drive), 1),
        ([jb.MinGRU(2), jb.Elman(2), jb.MinGRU(2)], 1),
    ],
)
def test_only_what_is_not_diagonal_and_linear_takes_newtons_method(x64, layers, newtons):
    model = jb.Network(*layers)
    params, batch = random_params(model, 2), random_batch(model, 2, 5, 2, lengths=[5, 3])

    def gradient(params):
        return jb.value_and_grad(model, params, batch, method=jb.Parallel())

    traced = jax.jit(gradient).trace(params)
    names = [eqn.primitive.name for eqn, _ in equations(traced.jaxpr.jaxpr)]
    assert names.count("while") == newtons and (newtons or "scan" not in names)
    assert_close(traced.lower().compile()(params), reference_value_and_grad(model, params, batch))


def test_a_diagonal_recurrence_holds_no_jacobian():
    model = jb.Network(jb.MinGRU(1024))
    params = jax.eval_shape(lambda: model.init(KEY, 1))

    def gradient(params, batch):
        return jb.value_and_grad(model, params, batch, method=jb.Parallel())

    assert temporary_bytes(gradient, params, zeros_batch(1, 512, 1, 1024)) < 30 * 4 * 512 * 1024
