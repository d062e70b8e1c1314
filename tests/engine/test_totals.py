"""A wide read-out, whose loss and gradient are summed a block of steps at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, assert_near, host_or_skip, temporary_bytes

import jax_bptt as jb

LOSS = jb.losses.cross_entropy
MODELS = {
    "dense": [jb.Embed(20_000, 4), jb.GRU(24), jb.Dense(20_000)],
    "tied": [jb.Tied(jb.Embed(20_000, 24), jb.GRU(24))],
    "both ways": [jb.Embed(20_000, 4), jb.Bidirectional(jb.Elman(12)), jb.Dense(20_000)],
}


def problem(name):
    """23 steps are one whole block or more, and a shorter one."""
    host_or_skip()
    model, tokens = (
        jb.Network(*MODELS[name]),
        np.random.default_rng(0).integers(20_000, size=(2, 8, 23)),
    )
    return model, model.init(KEY, 1), jb.Batch(*tokens, lengths=np.arange(8) * 3 + 2)


def by_optax(model, batch):
    def loss(params):
        logits = model.apply(
            params, batch.inputs, None, batch.lengths, method=jb.BPTT(kernel=False)
        )[0]
        each = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
        return each.mean(where=np.arange(23) < batch.lengths[:, None])

    return loss


@pytest.mark.parametrize(
    ("name", "checkpoint"),
    [
        ("tied", False),
        *(pytest.param(x, x == "dense", marks=pytest.mark.slow) for x in ("dense", "both ways")),
    ],
)
def test_the_gradient_is_that_of_the_whole_logits(name, checkpoint):
    model, params, batch = problem(name)
    found = jb.value_and_grad(model, params, batch, LOSS, jb.BPTT(checkpoint, kernel=True))
    assert_near(found, jax.jit(jax.value_and_grad(by_optax(model, batch)))(params))
    assert_near(jb.evaluate(model, params, batch, LOSS), found[0])


@pytest.mark.slow
def test_second_derivatives_a_mesh_and_a_penalty():
    model, params, batch = problem("dense")

    def along_itself(loss):
        return jax.jit(lambda p: jax.jvp(jax.grad(loss), (p,), (p,))[1])(params)

    ours = along_itself(lambda p: jb.evaluate(model, p, batch, LOSS))
    assert_near(ours, along_itself(by_optax(model, batch)), 1e-4)
    options = {
        "penalty": lambda _, state: jnp.cumsum(state[0]) ** 2,
        "mesh": jax.devices("cpu")[:1],
    }
    assert_near(
        *(
            jb.value_and_grad(model, params, batch, LOSS, jb.BPTT(kernel=k), **options)
            for k in (True, False)
        )
    )


@pytest.mark.parametrize("kernel", ["auto", False])
def test_fifty_thousand_logits_are_never_held_for_all_steps(kernel):
    model = jb.Network(jb.Embed(50_000, 64), jb.LSTM(64), jb.Dense(50_000))
    params, tokens = (
        jax.eval_shape(lambda: model.init(KEY, 1)),
        jax.ShapeDtypeStruct((32, 1000), "int32"),
    )

    def gradient(params, tokens):
        return jb.value_and_grad(
            model, params, jb.Batch(tokens, tokens), LOSS, jb.BPTT(kernel=kernel)
        )

    assert temporary_bytes(gradient, params, tokens) < 4 * 32 * 1000 * 50_000 / 25
