"""`generate`, against loops of `apply`."""

import jax
import numpy as np
import pytest
from helpers import KEY, assert_close, normal, random_params

import jax_bptt as jb

TEXT = jb.Network(jb.Tied(jb.Embed(7, 3), jb.Dropout(0.5), jb.Residual(jb.LSTM(3))), jb.Dense(7))


def by_hand(model, params, prompt, steps, choose):
    made, state = [prompt], None
    for _ in range(steps):
        outputs, state = model.apply(params, made[-1], state)
        made.append(choose(outputs[:, -1:]))
    return np.concatenate(made[1:], 1)


def test_tokens_are_the_likeliest_without_a_key_or_at_temperature_zero():
    params = jax.tree.map(lambda x: 4 * x, random_params(TEXT, 1, dtype=np.float32))
    prompt = np.array([[1, 2], [5, 0]], np.uint8)
    expected = by_hand(TEXT, params, prompt, 8, lambda y: y.argmax(2))
    assert len(np.unique(expected)) > 1
    assert (jb.generate(TEXT, params, prompt, 8) == expected).all()
    assert (jb.generate(TEXT, params, prompt, 8, KEY, temperature=0) == expected).all()


def test_features_from_ragged_prompts_and_a_state(x64):
    model = jb.Network(jb.GRU(3), jb.Dense(2))
    params, prompt = random_params(model, 2), normal(0, 2, 4, 2)
    prompt[1, 2:] = np.nan
    state = model.apply(params, prompt[:, :1])[1]
    found = jb.generate(model, params, prompt[:, 1:], 5, state=state, lengths=[3, 1])
    for row, n in enumerate([4, 2]):
        assert_close(found[row], by_hand(model, params, prompt[None, row, :n], 5, np.array)[0])
    assert jb.generate(model, params, prompt[:, :1], 0).shape == (2, 0, 2)


@pytest.mark.parametrize("temperature", [0.5, 2.0])
def test_samples_are_independent_and_follow_the_softmax(temperature):
    model, logits = jb.Network(jb.Embed(4, 4)), np.array([0, 1, -np.inf, 0.5], np.float32)
    params, prompt = ({"table": np.tile(logits, (4, 1))},), np.zeros((200, 1), int)
    tokens = np.array(jb.generate(model, params, prompt, 200, KEY, temperature))
    p = np.exp(logits / temperature) / np.exp(logits / temperature).sum()
    assert 2 not in tokens
    assert_close(np.bincount(tokens.ravel()) / tokens.size, p, 0.01)
    assert_close([np.mean(x[1:] == x[:-1]) for x in (tokens, tokens.T)], [p @ p] * 2, 0.01)


@pytest.mark.parametrize("key", [None, KEY])
def test_logits_of_nan_choose_no_token(key):
    with pytest.raises(FloatingPointError, match="NaN"):
        jb.generate(
            jb.Network(jb.Embed(2, 2)), ({"table": np.full((2, 2), np.nan)},), [[0]], 3, key
        )


@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        ([jb.Dense(1)], {}, "takes 2 features and gives 1"),
        ([jb.Dense(2), jb.Last()], {}, "end the time axis"),
        ([jb.Bidirectional(jb.GRU(1))], {}, "look at the future"),
        ([jb.Dense(2)], {"steps": -1}, "steps must be"),
        ([jb.Dense(2)], {"temperature": -1}, "temperature must be"),
        ([jb.Dense(2)], {"lengths": [0]}, "at least one step"),
    ],
)
def test_refusals(layers, options, message):
    model = jb.Network(*layers)
    with pytest.raises(ValueError, match=message):
        jb.generate(model, random_params(model, 2), np.ones((1, 3, 2)), **{"steps": 2, **options})
