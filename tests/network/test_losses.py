"""The losses by hand, and the errors that bad arrays get."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, random_params

import jax_bptt as jb
from jax_bptt.losses import binary_cross_entropy, cross_entropy, squared_error

SAME = jb.Network(jb.Dense(2, bias=False))
IDENTITY = ({"W": np.eye(2, dtype=np.float32)},)
OUTPUTS = np.array([[[1.0, 3.0], [0.0, np.log(3)]]])
NAN = np.nan


@pytest.mark.parametrize(
    ("loss", "targets", "weights", "expected"),
    [
        (squared_error, [[[0, 0], [2, np.log(3)]]], None, (5 + 2) / 2),
        (squared_error, [[[0, 0], [2, np.log(3)]]], [[3, 1]], (15 + 2) / 2),
        (squared_error, [[[0, 0], [np.inf, 0]]], [[3, 0]], 15),
        (squared_error, [[[0, 0], [2, NAN]]], [[[2, 0], [1, 1]]], (1 + 2) / 2),
        (cross_entropy, [[1, 0]], None, (np.log(1 + np.exp(-2)) + np.log(4)) / 2),
        (cross_entropy, [[NAN, 1]], None, np.log(4 / 3)),
        (cross_entropy, [[-100, 1]], [[0, 1]], np.log(4 / 3)),
        (binary_cross_entropy, [[[NAN, NAN], [1, 0]]], None, np.log(2) + np.log(4)),
        (lambda y, d: abs(y - d), [[[0, NAN], [NAN, NAN]]], None, 1),
        (lambda y, d: jnp.linalg.norm(y - d), [[[4, 7], [NAN, NAN]]], [[2, 1]], 10),
        (lambda y, d: y[d], [[1, 0]], None, 1.5),
    ],
)
def test_values_by_hand(loss, targets, weights, expected):
    value, grads = jb.value_and_grad(
        SAME, IDENTITY, jb.Batch(OUTPUTS, targets, weights=weights), loss
    )
    assert_close(value, expected, 1e-6)
    assert np.isfinite(grads[0]["W"]).all()


@pytest.mark.parametrize(
    ("loss", "targets"), [(cross_entropy, [[0]]), (binary_cross_entropy, [[[1, 1]]])]
)
def test_huge_logits(loss, targets):
    value, grads = jb.value_and_grad(SAME, IDENTITY, jb.Batch([[[-1e4, 1e4]]], targets), loss)
    assert value == (2e4 if loss is cross_entropy else 1e4)
    assert np.isfinite(grads[0]["W"]).all()


@pytest.mark.parametrize("label", [-1, 2])
def test_a_traced_label_out_of_range_gives_nan(label):
    def loss(labels):
        return jb.evaluate(SAME, IDENTITY, jb.Batch(OUTPUTS, labels), cross_entropy)

    assert np.isnan(jax.jit(loss)(np.array([[0, label]])))


MODEL = jb.Network(jb.GRU(4), jb.Dense(2))
GOOD = jb.Batch(np.zeros((2, 5, 3)), np.zeros((2, 5, 2)))
LABELS = np.zeros((2, 5), int)


@pytest.mark.parametrize(
    ("changes", "loss", "message"),
    [
        ({"inputs": np.zeros((5, 3))}, None, r"\(batch, time, features\), but has shape \(5, 3\)"),
        ({"inputs": np.zeros((2, 5, 1))}, None, r"3 features, but inputs has shape \(2, 5, 1\)"),
        ({"inputs": [[[1, 2, 3]], [[1, 2, 3]] * 2]}, None, "jb.pad"),
        ({"inputs": np.full((2, 5, 3), "a")}, None, "real numbers"),
        ({"inputs": np.zeros((2, 5, 3), complex)}, None, "real numbers"),
        ({"inputs": jnp.zeros((2, 5, 3), "complex64")}, None, "real numbers"),
        ({"targets": np.zeros((2, 5, 1))}, None, r"\(2, 5, 2\).* has shape \(2, 5, 1\)"),
        ({"targets": np.zeros((1, 5, 2))}, None, r"\(2, 5, 2\).* has shape \(1, 5, 2\)"),
        ({"targets": None}, None, "no targets"),
        ({"targets": np.zeros((2, 5, 1))}, lambda y, d: y - d, "merely broadcast"),
        ({"targets": GOOD.targets + np.array([0, NAN])}, lambda y, d: y @ d, "wholly missing"),
        ({}, cross_entropy, r"shape \(2, 5\), one integer label"),
        ({"targets": LABELS + 2}, cross_entropy, r"labels in 0\.\.1, but targets\[0, 0\] is 2"),
        ({"targets": jnp.asarray(LABELS - 1)}, cross_entropy, "is -1"),
        ({"targets": LABELS + 0.5}, cross_entropy, "is 0.5"),
        ({"targets": GOOD.targets + 2}, binary_cross_entropy, "between 0 and 1"),
        ({"lengths": [5, 6]}, None, r"in 0\.\.5.* lengths\[1\] is 6"),
        ({"lengths": [-1, 2]}, None, "is -1"),
        ({"lengths": [2.5, 2]}, None, "integers"),
        ({"lengths": [5]}, None, r"shape \(2,\)"),
        ({"resets": np.zeros(5, bool)}, None, r"shape \(2, 5\)"),
        ({"resets": LABELS + 3}, None, "true or false"),
        ({"weights": np.ones(5)}, None, r"\(2, 5\) or \(2, 5, 2\)"),
        ({"weights": -np.ones((2, 5))}, None, "not negative"),
        ({"weights": np.ones((2, 5, 2))}, lambda y, d: y @ d, "one value per step"),
        ({}, "mse", "must be a function"),
    ],
)
def test_bad_batches(changes, loss, message):
    with pytest.raises(ValueError, match=message):
        jb.value_and_grad(
            MODEL, random_params(MODEL, 3), GOOD._replace(**changes), loss or squared_error
        )


def test_concrete_values_are_checked_inside_jit_too():
    with pytest.raises(ValueError, match="is 9"):
        jax.jit(lambda p: MODEL.apply(p, GOOD.inputs, lengths=[9, 1]))(random_params(MODEL, 3))


def test_errors_name_the_real_cause():
    with pytest.raises(TypeError, match=r"len\(batch.inputs\)"):
        len(GOOD)
    with pytest.raises(ValueError, match="quantile loss, return their sum"):
        batch = GOOD._replace(targets=np.zeros((2, 5, 1)))
        jb.evaluate(MODEL, random_params(MODEL, 3), batch, lambda y, d: jnp.maximum(y - d, 0))
    for count in (5, 50_000):
        model = jb.Network(jb.Embed(count, 2), jb.GRU(2))
        with pytest.raises(ValueError, match="number of tokens in one step"):
            model.apply(model.init(jax.random.key(0), count), LABELS)


def test_wrong_state_and_params():
    with pytest.raises(ValueError, match=r"\(\(2, 4\),\).* but has \(\(1, 4\),\)"):
        MODEL.apply(random_params(MODEL, 3), GOOD.inputs, (np.zeros((1, 4)),))
    with pytest.raises(ValueError, match="not this network's"):
        MODEL.apply(random_params(jb.Network(jb.LSTM(4), jb.Dense(2)), 3), GOOD.inputs)
