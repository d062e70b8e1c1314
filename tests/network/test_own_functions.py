"""A user's function counts for what it computes now, whichever object it is."""

import functools
import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, assert_close, assert_equal

import jax_bptt as jb
from jax_bptt.losses import binary_cross_entropy, cross_entropy

SAME, ONE = jb.Network(jb.Dense(1, bias=False)), ({"W": np.ones((1, 1), np.float32)},)
BATCH = jb.Batch(np.ones((1, 1, 1)), np.zeros((1, 1, 1)))


def by_trainer(make, model, params, loss):
    trainer = make(model, optax.sgd(0.1), loss)
    return lambda: trainer.step(trainer.init(params), BATCH)[1].loss.item()


CALLS = {
    "evaluate": lambda model, params, loss: lambda: jb.evaluate(model, params, BATCH, loss),
    "gradient": lambda model, params, loss: (
        lambda: jb.value_and_grad(model, params, BATCH, loss)[0]
    ),
    "trainer": functools.partial(by_trainer, jb.trainer),
    "online": functools.partial(by_trainer, jb.online_trainer),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_changed_setting_is_seen(call):
    number, array, gain = {"x": 1.0}, np.ones(1), [1.0]

    class Gain(jb.Cell):
        def step(self, params, state, inputs):
            return gain[0] * inputs

    model = jb.Network(jb.Dense(1, lambda z: number["x"] * z, bias=False), Gain(1))
    params = *ONE, model.init(KEY, 1)[1]
    value = CALLS[call](model, params, lambda y, d: array * (y - d))
    values = [value()]
    for setting, place, new in [(number, "x", 2.0), (array, 0, 3.0), (gain, 0, 5.0)]:
        setting[place] = new
        values.append(value())
    assert values == [1, 2, 6, 30]
    assert model.apply(params, BATCH.inputs)[0] == 10


FACTOR = 1.0


def through_a_global(z):
    return sum(FACTOR * z for _ in range(1))


@pytest.mark.parametrize("way", ["global", "class attribute", "object", "default", "method"])
def test_a_change_is_seen_wherever_it_is_made(way, monkeypatch):
    settings = types.SimpleNamespace(factor=1.0)

    def through_a_default(z, factor=np.ones(1)):
        return factor * z

    class Base(jb.Cell):
        factor = 1.0

        def scaled(self, z):
            return self.factor * through_a_default(through_a_global(z))

    class Scaling(Base):
        def step(self, params, state, inputs):
            return self.scaled(inputs)

    last = jb.Dense(1, (lambda z: settings.factor * z) if way == "object" else None, False)
    model = jb.Network(Scaling(1), last)
    params = model.init(KEY, 1)[0], *ONE
    assert model.apply(params, BATCH.inputs)[0] == 1
    {
        "global": lambda: monkeypatch.setitem(globals(), "FACTOR", 2.0),
        "class attribute": lambda: setattr(Base, "factor", 2.0),
        "object": lambda: setattr(settings, "factor", 2.0),
        "default": lambda: through_a_default.__defaults__[0].fill(2),
        "method": lambda: setattr(Base, "scaled", lambda self, z: 2 * z),
    }[way]()
    assert model.apply(params, BATCH.inputs)[0] == 2


def test_a_trainer_is_freed():
    trainer = jb.trainer(SAME, optax.sgd(0.1))
    trainer.step(trainer.init(ONE), BATCH)
    trainer = weakref.ref(trainer)
    gc.collect()
    assert trainer() is None


def test_a_changed_penalty_and_a_changed_derivative_rule_are_seen():
    @functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
    def scaled(factor, x):
        return x

    scaled.defvjp(lambda factor, x: (x, None), lambda factor, _, g: (factor * g,))
    settings = {"factor": 1.0, "weight": 0.0}

    def penalty(params, states):
        return settings["weight"] * params[0]["W"]

    def gradient():
        loss = lambda y, d: scaled(settings["factor"], y)  # noqa: E731
        return jb.value_and_grad(SAME, ONE, BATCH, loss, penalty=penalty)[1][0]["W"].item()

    assert gradient() == 1
    settings["factor"] = 2.0
    assert gradient() == 2
    settings["weight"] = 10.0
    assert gradient() == 12


def test_a_fresh_lambda_neither_compiles_again_nor_stays_alive(caplog):
    def call():
        loss, model = lambda y, d: abs(y - d), jb.Network(jb.Dense(1, lambda z: 2 * z, False))
        assert jb.value_and_grad(model, ONE, BATCH, loss)[0] == 2
        return weakref.ref(loss)

    call()
    with jax.log_compiles():
        losses = [call() for _ in range(3)]
    gc.collect()
    assert "Compiling" not in caplog.text
    assert [loss() for loss in losses[:-1]] == [None, None]


def test_callbacks_and_traced_values_are_not_mixed_up():
    def through_host(factor):
        def loss(y, d):
            shape = jax.ShapeDtypeStruct(d.shape, d.dtype)
            return y * jax.pure_callback(lambda d: d + factor, shape, d, vmap_method="sequential")

        return jb.evaluate(SAME, ONE, BATCH, loss)

    def closed_over(factor):
        return jb.evaluate(SAME, ONE, BATCH, lambda y, d: factor * y)

    assert [through_host(2), through_host(3)] == [2, 3]
    with jax.checking_leaks():
        assert jax.vmap(closed_over)(jnp.array([2.0, 3.0])).tolist() == [2, 3]
    assert jax.grad(closed_over)(5.0) == 1


TWO = jb.Network(jb.Dense(2, bias=False)), ({"W": np.zeros((2, 1), np.float32)},)


@pytest.mark.parametrize(
    ("loss", "targets", "message"),
    [
        (functools.partial(cross_entropy), [0, -1], r"labels in 0\.\.1, but targets\[0, 1\] is -1"),
        (lambda y, d: 3 * cross_entropy(y / 2, d), [2, 1], "is 2"),
        (jax.jit(cross_entropy), [1, 0.5], "is 0.5"),
        (lambda y, d: 2 * binary_cross_entropy(y, d), [[1, 0], [1, -1]], "between 0 and 1"),
    ],
)
def test_a_wrapped_cross_entropy_checks_its_targets(loss, targets, message):
    with pytest.raises(ValueError, match=message):
        jb.evaluate(*TWO, jb.Batch(np.ones((1, 2, 1)), [targets]), loss)


def test_a_loss_may_shift_or_mask_labels_itself():
    def loss(y, d):
        return jnp.where(d < 0, 0, cross_entropy(y, d - 1))

    batch = jb.Batch(np.ones((1, 2, 1)), [[-1, 2]])
    assert_close(jb.evaluate(*TWO, batch, loss), np.log(2) / 2, 1e-6)


@pytest.mark.parametrize("name", ["apply", "states", "initial_state"])
def test_a_network_whose_override_training_would_ignore_is_refused(name):
    mixin = type("Mixin", (), {name: lambda *_: None})
    with pytest.raises(TypeError, match=f"overrides Network.{name}"):
        type("Changed", (mixin, jb.Network), {})


def test_a_network_with_its_own_init_is_trained_from_it():
    class Ones(jb.Network):
        def init(self, key, input_size):
            return ONE

    assert_equal(jb.fit(Ones(*SAME.layers), BATCH, optax.sgd(0.1), 0).params, ONE)
