"""RTRL, its online form, and Parallel."""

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

import jax_bptt as jb
from jax_bptt.engine import parallel

MODEL = jb.Network(jb.LearnedState(jb.GRU(3)), jb.Dense(1))


def test_rtrl_memory_does_not_grow_with_the_length():
    def gradient(params, batch):
        return jb.value_and_grad(MODEL, params, batch, method=jb.RTRL())

    params = random_params(MODEL, 2, dtype=np.float32)
    short, long = (
        temporary_bytes(gradient, params, zeros_batch(4, n, 2, 1)) for n in (10**4, 10**6)
    )
    assert long < 1.1 * short


def test_rtrl_refuses_with_the_reason():
    both_ways, wide = jb.Network(jb.Bidirectional(jb.GRU(2))), jb.Network(jb.LSTM(256))
    for model, message in [(both_ways, "needs the future"), (wide, "512 state values by 265,216")]:
        params = random_params(model, 2)
        with pytest.raises(ValueError, match=message):
            jb.value_and_grad(model, params, random_batch(model, 1, 2, 2), method=jb.RTRL())
        with pytest.raises(ValueError, match=message):
            jb.online_trainer(model, optax.sgd(0.1)).init(params)


def test_online_gradients_add_up_to_bptts_while_the_weights_stand_still(x64):
    add_up = optax.GradientTransformation(
        optax.tree.zeros_like,
        lambda grads, total, _: (optax.tree.zeros_like(grads), optax.tree.add(total, grads)),
    )
    params, resets = random_params(MODEL, 2), np.arange(12).reshape(2, 6) == 3
    batch, learner = random_batch(MODEL, 2, 6, 2, resets=resets), jb.online_trainer(MODEL, add_up)
    state, info = learner.step(learner.init(params, batch_size=2), batch)
    found = info.loss.mean(), optax.tree.scale(1 / 6, state.opt_state)
    assert_close(found, jb.value_and_grad(MODEL, params, batch))
    assert_close((info.outputs, state.state), MODEL.apply(params, batch.inputs, resets=resets))


def test_online_learning_is_the_same_however_the_stream_is_cut_and_survives_nan(x64):
    learner, batch = jb.online_trainer(MODEL, optax.adam(0.1)), random_batch(MODEL, 1, 6, 2)
    batch.inputs[0, 2] = batch.targets[0, 4] = np.nan
    state = learner.init(random_params(MODEL, 2), KEY)
    whole, info = learner.step(state, batch)
    moved = []
    for k in range(6):
        new, _ = learner.step(state, jax.tree.map(lambda x, k=k: x[:, k : k + 1], batch))
        moved.append(bool((new.params[1]["b"] != state.params[1]["b"]).any()))
        state = new
    assert_close(state._replace(key=None), whole._replace(key=None))
    assert moved == [True, True, False, True, False, True]
    assert info.finite.tolist() == [True, True, False, True, True, True]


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
