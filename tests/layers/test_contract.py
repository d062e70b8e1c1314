"""One contract for every layer, and for nests of them, under strict dtype and rank promotion.

Each batch has lengths, an empty row, resets, NaN in its padding, weights and a missing target.
"""

import functools

import jax
import numpy as np
import optax
import pytest
from helpers import KEY, Odd, assert_close, assert_equal, assert_near, normal, random_params
from reference import Ahead, CausalConv, Swish, reference_loss

import jax_bptt as jb
from jax_bptt import Bidirectional, Concat, Dense, Network, Residual, Select
from jax_bptt.network.shapes import output_shape

BLOCK = Residual(jb.LayerNorm(), jb.LRU(2), Dense(3))
NAMED = Concat(Network(Select("shop"), jb.Embed(4, 2)), Select("price"))
POOLS = Concat(jb.Last(), Network(jb.Attention(), Dense(1)), Network(jb.Leaky(2), jb.Mean()))
ENDS = Network(Bidirectional(jb.Elman(1)), jb.Dropout(0.2), jb.Last())

CASES = {
    "blocks": [Dense(3), BLOCK, BLOCK, jb.MinGRU(2)],
    "named inputs": [NAMED, Network(jb.GRU(2), jb.Dropout(0.2)), jb.Mean(), Dense(2)],
    "tied": [jb.Tied(jb.Embed(4, 2), jb.LearnedState(jb.LSTM(2)))],
    "tied and pooled": [jb.Tied(jb.Embed(4, 2), jb.Elman(3), jb.Last(), Dense(2)), Dense(2)],
    "pools": [jb.StateSpace(2, 1), POOLS, Network(Dense(2))],
    "feedback": [jb.Feedback(Residual(jb.Elman(2)), Odd(2), Dense(1)), jb.MinGRU(1)],
    "own": [Swish(), CausalConv(2, 3), Residual(jb.Elman(2), CausalConv(2, 2))],
    "both ways": [Residual(Bidirectional(Network(Dense(2), jb.Elman(1)))), Ahead(), jb.MinGRU(1)],
    "both ways, pooled": [NAMED, Concat(ENDS, Network(Bidirectional(Dense(1)), jb.Attention()))],
}
CAUSAL = [name for name, layers in CASES.items() if Network(*layers).is_causal]
LENGTHS, STEPS = np.array([7, 0, 5]), 7
CUSTOM = [Odd, Swish, CausalConv, Ahead]


def cases(quick):
    """All but a few are slow tests."""
    slow = pytest.mark.slow
    return pytest.mark.parametrize(
        "name", [pytest.param(x, marks=() if x in quick else slow) for x in CASES]
    )


@pytest.fixture(autouse=True)
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def awkward(name, dtype=np.float64):
    model, padding = Network(*CASES[name]), (np.arange(STEPS) >= LENGTHS[:, None])[..., None]
    features = np.where(padding, np.nan, normal(1, 3, STEPS, 2))
    tokens = np.where(padding, -1, np.arange(21).reshape(3, STEPS, 1) % 4)
    if name == "feedback":
        features[:, [0, 2, 3, 4, 6], 0] = np.nan
    inputs = {"shop": tokens, "price": features} if NAMED in model.layers else features
    inputs = tokens if name.startswith("tied") else inputs
    targets = normal(2, *output_shape(model, inputs))
    weights, resets = abs(targets), np.arange(21).reshape(3, STEPS) == 3
    targets[0, 1] = np.nan
    params = random_params(model, jax.tree.map(lambda x: x.shape[2], inputs), dtype=dtype)
    return model, params, jb.Batch(inputs, targets, LENGTHS, resets, weights)


@functools.cache
def reference(name):
    """The loss, its gradient, and its gradient by the cells' states."""
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        model, params, batch = awkward(name)
        state = model.initial_state(params, 3)
        added = jax.tree.map(lambda x: np.zeros((3, STEPS, *x.shape[1:])), state)
        loss = jax.value_and_grad(lambda p, x: reference_loss(model, p, batch, x), (0, 1))
        with jax.numpy_rank_promotion("allow"):
            value, gradients = jax.device_get(jax.jit(loss)(params, added))
    return value, *gradients


def every_part(layer):
    yield layer
    for value in jax.tree.leaves(vars(layer)):
        yield from every_part(value) if isinstance(value, jb.Layer) else ()


def test_every_layer_is_under_contract():
    public = {x for x in vars(jb).values() if isinstance(x, type) and issubclass(x, jb.Layer)}
    used = {type(x) for layers in CASES.values() for x in every_part(Network(*layers))}
    assert public - used == {jb.Layer, jb.Cell, jb.Stateless}


@cases(quick=CASES)
def test_the_gradient_in_float32(name):
    model, params, batch = awkward(name, np.float32)
    assert_near(jb.value_and_grad(model, params, batch), reference(name)[:2], 1e-4)


@cases(quick=[])
@pytest.mark.parametrize(
    "method", [jb.BPTT(checkpoint=True), jb.RTRL(), jb.Parallel()], ids=lambda x: type(x).__name__
)
def test_every_method(x64, name, method):
    model, params, batch = awkward(name)
    if method == jb.RTRL() and name not in CAUSAL:
        with pytest.raises(ValueError, match="needs the future"):
            jb.value_and_grad(model, params, batch, method=method)
    else:
        assert_close(jb.value_and_grad(model, params, batch, method=method), reference(name)[:2])


@cases(quick=[])
def test_the_curvature_has_the_same_gradient(x64, name):
    model, params, batch = awkward(name)
    trainer = jb.levenberg_marquardt(model)
    info = trainer.step(trainer.init(params), batch)[1]
    value, grads = jb.value_and_grad(model, params, batch, key=jax.random.fold_in(KEY, 0))
    assert_close((info.loss, info.grad_norm), (value, optax.tree.norm(grads)))


@cases(quick=["feedback"])
def test_delta_of_every_cell(x64, name):
    model, params, batch = awkward(name)
    found, expected = jb.adjoint(model, params, batch), reference(name)[2]
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    pairs = list(zip(jax.tree.leaves(found), jax.tree.leaves(expected)))
    assert any(gradient.any() for _, gradient in pairs)
    for delta, gradient in pairs:
        assert np.isfinite(delta).all() and not delta[1].any() and not delta[2, 5:].any()
        if gradient.any():  # The reference has no state for the other layers.
            assert_close(delta, -gradient)


@cases(quick=["named inputs", "both ways"])
def test_streaming_in_pieces(x64, name):
    model, params, batch = awkward(name)
    if name not in CAUSAL:
        with pytest.raises(ValueError, match="needs whole sequences"):
            jb.fit(model, batch, optax.sgd(0.1), 1, params=params, stream=4)
        return
    pieces, state = [], model.initial_state(params, 3)
    for k in (0, 4):
        inputs, resets = jax.tree.map(lambda x, k=k: x[:, k : k + 4], (batch.inputs, batch.resets))
        outputs, state = model.apply(params, inputs, state, (LENGTHS - k).clip(0, 4), resets)
        pieces.append(outputs)
    given = params, batch.inputs, None, LENGTHS, batch.resets
    streamed = pieces[-1] if model.ends_time else np.concatenate(pieces, 1)
    assert_close((streamed, state), model.apply(*given))
    assert_close(jax.tree.map(lambda x: x[:, -1], model.states(*given)), state)


@cases(quick=[])
def test_a_mesh_with_draws_a_penalty_and_a_state(name):
    model, params, batch = awkward(name, np.float32)
    options = {
        "key": KEY,
        "state": jax.tree.map(lambda x: x + 0.5, model.initial_state(params, 3)),
        "penalty": lambda params, state: jax.tree.leaves(state)[0] ** 2,
    }
    found = jb.value_and_grad(model, params, batch, mesh=jax.devices("cpu")[:2], **options)
    assert_near(found, jb.value_and_grad(model, params, batch, **options), 1e-4)


@cases(quick=CASES)
def test_saving_and_loading(name, tmp_path):
    model, params, _ = awkward(name, np.float32)
    jb.save(tmp_path / "model.npz", model, params)
    loaded, weights = jb.load(tmp_path / "model.npz", CUSTOM)
    assert loaded == model
    assert_equal(weights, params)


@cases(quick=[])
def test_fit_learns_and_its_checkpoint_loads(name, tmp_path):
    model, _, batch = awkward(name)
    run = jb.fit(model, batch, optax.sgd(0.02, 0.5), 30, None, None, 2, batch, tmp_path)
    assert run.history.validation_loss[-1] < run.history.validation_loss[0]
    assert_equal(jb.load(tmp_path / "checkpoint.npz", CUSTOM)[1], run.params)
