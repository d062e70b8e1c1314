"""Every method with every cell and layer, under strict dtype and rank promotion.

Each case has lengths, resets, weights and missing targets, and gives the reference
result or refuses with the reason.
"""

import jax
import numpy as np
import optax
import pytest
from helpers import KEY, Odd, assert_close, assert_equal, random_batch, random_params
from reference import reference_value_and_grad

import jax_bptt as jb

METHODS = {
    "BPTT": jb.BPTT(),
    "checkpoint": jb.BPTT(checkpoint=True),
    "RTRL": jb.RTRL(),
    "Parallel": jb.Parallel(),
}
NETWORKS = {
    "Embed, LSTM, Last": [jb.Embed(4, 2), jb.LearnedState(jb.LSTM(2)), jb.Last(), jb.Dense(2)],
    "Elman, StateSpace, own": [jb.Elman(2), jb.StateSpace(2, 2), Odd(2)],
    "GRU, Dropout, Leaky": [jb.GRU(2), jb.Dropout(0.3), jb.Leaky(2, noise=0.3, excitatory=0.5)],
    "Bidirectional": [jb.Dense(2), jb.Bidirectional(jb.GRU(1))],
}


@pytest.fixture(autouse=True)
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def awkward(name, dtype):
    model = jb.Network(*NETWORKS[name])
    resets = np.arange(21).reshape(3, 7) % 8 == 3
    batch = random_batch(model, 3, 7, 1, lengths=np.array([7, 0, 5]), resets=resets)
    batch.targets[0, 1] = np.nan
    inputs = (batch.inputs > 0) + 2 if name.startswith("Embed") else batch.inputs
    weights = np.abs(np.nan_to_num(batch.targets, nan=1))
    return (
        model,
        random_params(model, 1, dtype=dtype),
        batch._replace(inputs=inputs, weights=weights),
    )


def reference(model, params, batch):
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        params = jax.tree.map(np.float64, params)
        return jax.device_get(reference_value_and_grad(model, params, batch))


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("method", METHODS)
def test_each_method_with_each_layer_in_float64(x64, method, network):
    model, params, batch = awkward(network, np.float64)
    if (method, network) == ("RTRL", "Bidirectional"):
        with pytest.raises(ValueError, match="needs the future"):
            jb.value_and_grad(model, params, batch, method=METHODS[method])
        return
    found = jb.value_and_grad(model, params, batch, method=METHODS[method])
    assert_close(found, reference(model, params, batch))


@pytest.mark.slow
@pytest.mark.parametrize("network", NETWORKS)
def test_rounding_and_curvature_with_each_layer(network):
    model, params, batch = awkward(network, np.float32)
    value, grads = reference(model, params, batch)
    rounded = jb.value_and_grad(model, params, batch, method=jb.BPTT(bfloat16=True))
    assert_close(rounded, (value, grads), 3e-2)
    if "Dropout" not in network:
        trainer = jb.levenberg_marquardt(model)
        info = trainer.step(trainer.init(params), batch)[1]
        norm = np.sqrt(sum((g**2).sum() for g in jax.tree.leaves(grads)))
        assert_close((info.loss, info.grad_norm), (value, norm), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("network", ["Elman, StateSpace, own", "GRU, Dropout, Leaky"])
def test_truncation_is_a_sum_over_pieces_that_hand_on_their_state(x64, network):
    model, params, batch = awkward(network, np.float64)
    batch = batch._replace(targets=np.nan_to_num(batch.targets))
    total, state = jax.tree.map(np.zeros_like, params), None
    for k in (0, 4):
        u, d, resets, weights = (x[:, k : k + 4] for x in (*batch[:2], *batch[3:]))
        lengths = (batch.lengths - k).clip(0, u.shape[1])
        piece = jb.Batch(u, d, lengths, resets, weights)
        grads = jb.value_and_grad(model, params, piece, state=state)[1]
        total = optax.tree.add_scale(total, float(lengths.sum() / batch.lengths.sum()), grads)
        state = model.apply(params, u, state, lengths, resets)[1]
    for checkpoint in (False, True):
        method = jb.BPTT(checkpoint, truncate=4)
        assert_close(jb.value_and_grad(model, params, batch, method=method)[1], total)


@pytest.mark.slow
@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("method", METHODS)
def test_each_method_with_draws_a_penalty_a_state_and_a_mesh_in_float32(x64, method, network):
    model, params, batch = awkward(network, np.float32)
    if (method, network) == ("RTRL", "Bidirectional"):
        return test_each_method_with_each_layer_in_float64(x64, method, network)
    state = jax.tree.map(lambda x: x + 0.5, model.initial_state(params, 3))
    options = {"key": KEY, "state": state, "penalty": first_state}
    mesh = jax.devices("cpu")[:2]
    found = jb.value_and_grad(model, params, batch, method=METHODS[method], mesh=mesh, **options)
    assert {x.dtype.name for x in jax.tree.leaves(found)} == {"float32"}
    assert_close(found, jb.value_and_grad(model, params, batch, **options), 2e-5)


def first_state(params, states):
    return jax.tree.leaves(states)[0] ** 2


@pytest.mark.slow
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("method", [*METHODS, "truncate", "bfloat16", "Levenberg-Marquardt"])
def test_each_method_resumes_and_saves(tmp_path, method, wide):
    model, params, batch = awkward("GRU, Dropout, Leaky", np.float64 if wide else np.float32)
    methods = {**METHODS, "truncate": jb.BPTT(truncate=2), "bfloat16": jb.BPTT(bfloat16=True)}
    with jax.enable_x64(wide):
        if method in methods:
            mesh = None if wide else jax.devices("cpu")[:2]
            trainer = jb.trainer(model, optax.sgd(0.1, 0.9), method=methods[method], mesh=mesh)
        else:
            trainer = jb.levenberg_marquardt(model)
        options = {"params": params, "validation": batch, "batch_size": 2}
        jb.fit(model, batch, trainer, 3, directory=tmp_path, **options)
        resumed = jb.fit(model, batch, trainer, 6, directory=tmp_path, **options)
        assert_equal(resumed[:3], jb.fit(model, batch, trainer, 6, **options)[:3])
        jb.save(tmp_path / "model.npz", model, resumed.params)
        assert_equal(jb.load(tmp_path / "model.npz")[1], resumed.params)


@pytest.mark.parametrize("loss", [jb.losses.cross_entropy, jb.losses.binary_cross_entropy])
def test_each_loss_in_a_whole_job(loss):
    model, params, batch = awkward("Embed, LSTM, Last", np.float32)
    targets = np.array([0, 1, 1]) if loss is jb.losses.cross_entropy else np.ones((3, 2), bool)
    batch = batch._replace(targets=targets, weights=None)
    run = jb.fit(model, batch, optax.sgd(0.5), 4, loss=loss, params=params)
    assert (np.diff(run.history.loss) < 0).all()
