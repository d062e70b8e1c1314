"""RTRL, and its online form."""

import jax
import numpy as np
import optax
import pytest
from helpers import (
    KEY,
    assert_close,
    random_batch,
    random_params,
    temporary_bytes,
    zeros_batch,
)

import jax_bptt as jb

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


def test_the_loss_of_an_online_step_in_fit_is_the_usual_mean():
    def hinge(output, target):
        return jax.nn.relu(target - output)

    params, batch = random_params(MODEL, 2), random_batch(MODEL, 2, 9, 2, lengths=[8, 3])
    run = jb.fit(MODEL, batch, jb.online_trainer(MODEL, optax.sgd(0.0), hinge), 1, params=params)
    assert_close(run.history.loss[0], jb.evaluate(MODEL, params, batch, hinge), 1e-6)


@pytest.mark.parametrize("stream", [None, 3])
def test_fit_takes_the_online_trainer(x64, stream):
    """Two passes. Each starts the rows afresh, and a stream carries them on within it."""
    learner, batch = jb.online_trainer(MODEL, optax.sgd(0.1)), random_batch(MODEL, 2, 6, 2)
    params = random_params(MODEL, 2)
    run = jb.fit(MODEL, batch, learner, 4 if stream else 2, params=params, stream=stream)
    losses = []
    for _ in range(2):
        state, info = learner.step(learner.init(params, batch_size=2), batch)
        params, losses = state.params, [*losses, *info.loss.reshape(-1, stream or 6).mean(1)]
    assert_close((run.params, run.history.loss), (params, np.array(losses)))
