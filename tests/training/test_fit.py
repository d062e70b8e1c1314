import functools
import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, assert_close, assert_equal, random_batch, random_params

import jax_bptt as jb
from jax_bptt.training.data import feeds

MODEL = jb.Network(jb.Elman(3), jb.Dense(1))
PARAMS = random_params(MODEL, 2, dtype=np.float32)
DATA = random_batch(MODEL, 7, 6, 2)
STILL = optax.sgd(0.0)

# Its weights are zero, so each step's loss spells out which targets it saw.
BLANK = jb.Network(jb.Dense(1, bias=False))
BLANK_PARAMS = ({"W": np.zeros((1, 1), np.float32)},)


def target_itself(output, target):
    return output + target


def test_a_step_is_the_optimizers_update_of_the_gradient():
    trainer = jb.trainer(MODEL, optax.sgd(0.1))
    state, info = trainer.step(trainer.init(PARAMS, KEY), DATA)
    value, grads = jb.value_and_grad(MODEL, PARAMS, DATA)
    assert_close(state.params, optax.tree.add_scale(PARAMS, -0.1, grads), 1e-6)
    assert_close((info.loss, info.grad_norm), (value, optax.tree.norm(grads)), 1e-6)


def test_fit_takes_the_trainers_steps_and_line_searches_work():
    trainer = jb.trainer(MODEL, optax.lbfgs())
    state, losses = trainer.init(PARAMS), []
    for _ in range(4):
        state, info = trainer.step(state, DATA)
        losses.append(info.loss)
    run = jb.fit(MODEL, DATA, trainer, 4, params=PARAMS)
    assert_close((run.params, run.history.loss), (state.params, np.array(losses)), 1e-4)
    assert (np.diff(losses) < 0).all()


def test_every_row_is_seen_in_every_pass_in_a_new_order():
    data = jb.Batch(np.zeros((7, 1, 1)), 4.0 ** np.arange(7).reshape(7, 1, 1))
    run = jb.fit(BLANK, data, STILL, 6, loss=target_itself, batch_size=3, params=BLANK_PARAMS)
    passes = np.rint(3 * run.history.loss).astype(int).reshape(2, 3)
    for total in passes.sum(1):
        assert all(total // 4**row % 4 for row in range(7))
    assert passes[0].tolist() != passes[1].tolist()


def test_short_batches_are_cut_short_and_lose_no_step():
    lengths = np.array([3] * 28 + [200, 40, 40, 40])
    assert feeds._cuts(lengths, 200, 1) == [3, 40, 200]
    assert feeds._cuts(np.arange(1, 101), 128, 16) == [100]
    targets = np.broadcast_to(np.arange(200.0)[:, None], (32, 200, 1))
    data = jb.Batch(0 * targets, targets, lengths)
    run = jb.fit(BLANK, data, STILL, 32, loss=target_itself, batch_size=1, params=BLANK_PARAMS)
    assert_close(np.sort(run.history.loss), np.sort((lengths - 1) / 2), 1e-6)


def test_a_stream_is_taken_in_order_with_its_state_carried():
    data = random_batch(MODEL, 2, 10, 2)
    errors = (MODEL.apply(PARAMS, data.inputs)[0] - data.targets) ** 2 / 2
    expected = np.array([errors[:, k : k + 4].mean() for k in (0, 4, 8)] * 2)
    run = jb.fit(MODEL, data, STILL, 6, params=PARAMS, stream=4)
    assert_close(run.history.loss, expected, 1e-5)


@jax.jit
def in_jax(key):
    return jb.Batch(jnp.zeros((1, 2, 1)), jnp.full((1, 2, 1), jax.random.uniform(key)))


def in_numpy(key):
    random = np.random.default_rng(np.array(jax.random.key_data(key)))
    steps = random.integers(17, 33)
    return jb.Batch(np.zeros((1, steps, 1)), np.full((1, steps, 1), random.random()))


def ignoring_its_key(key, random=np.random.default_rng(0)):
    return jb.Batch(np.zeros((1, 2, 1)), np.full((1, 2, 1), random.random()))


@pytest.mark.parametrize("make", [in_jax, in_numpy, ignoring_its_key])
def test_a_function_makes_a_fresh_batch_at_every_step_with_few_compilations(make):
    traces = []
    counting = optax.stateless(lambda grads, _: traces.append(1) or optax.tree.zeros_like(grads))
    run = jb.fit(BLANK, make, counting, 20, loss=target_itself, params=BLANK_PARAMS)
    assert len(set(run.history.loss)) == 20
    assert len(traces) <= 3  # Two lengths, and the question of why the gradient is zero.


def test_validation_returns_the_best_weights_and_stops_early():
    ones = np.ones((1, 1, 1))
    train, valid = jb.Batch(ones, ones), jb.Batch(ones, ones / 2)
    options = {"params": BLANK_PARAMS, "validate_every": 2, "patience": 3}
    run = jb.fit(BLANK, train, optax.sgd(0.1), 100, validation=valid, **options)
    assert (run.step, len(run.history.loss)) == (6, 12)
    assert run.history.validation_step.tolist() == [0, 2, 4, 6, 8, 10, 12]
    assert_close(run.params[0]["W"].item(), 1 - 0.9**6, 1e-6)
    assert "no better" in run.stopped


def test_divergence_gives_the_step_and_keeps_weights_to_go_on_from():
    ones = np.ones((1, 1, 1))
    with pytest.raises(jb.Diverged, match=r"at step 7: .*smaller learning rate") as caught:
        jb.fit(BLANK, jb.Batch(ones, ones), optax.sgd(1001.0), 100, params=BLANK_PARAMS)
    run = caught.value.run
    assert (run.step, run.params[0]["W"]) == (0, 0)
    assert jb.evaluate(BLANK, run.last_params, jb.Batch(ones, ones)) == run.history.loss[6] < np.inf


def test_a_rare_update_that_is_not_finite_is_left_out_and_reported():
    rate = optax.sgd(lambda step: jnp.where(step < 0, 0, 0.1))
    data = jb.Batch(np.array([1, 1, 1e30, 1]).reshape(1, 4, 1), np.ones((1, 4, 1)))
    with pytest.warns(UserWarning, match="left out 1 update"):
        run = jb.fit(BLANK, data, rate, 4, params=BLANK_PARAMS, stream=1)
    assert_close(run.params[0]["W"].item(), 1 - 0.9**3, 1e-6)


def test_nan_in_a_made_batch_is_named_as_the_cause():
    @jax.jit
    def mostly_nan(key):
        batch = in_jax(key)
        return batch._replace(inputs=jnp.where(batch.targets == first, 0, jnp.nan))

    first = in_jax(jax.random.fold_in(jax.random.split(KEY, 3)[1], 0)).targets
    with pytest.raises(jb.Diverged, match=r"step 1: .*inputs\[0, 0, 0\] is nan"):
        jb.fit(BLANK, mostly_nan, STILL, 5)


def test_no_batch_of_an_iterator_is_dropped(tmp_path):
    batches = (jb.Batch(np.zeros((1, 1, 1)), np.full((1, 1, 1), k)) for k in range(6))
    run = jb.fit(BLANK, lambda _: next(batches), STILL, 6, loss=target_itself, directory=tmp_path)
    assert run.history.loss.tolist() == [0, 1, 2, 3, 4, 5]


def counting(count):
    """A loader that ignores its key, and refills one array."""
    buffer = np.zeros((1, 1, 1))
    batches = (jb.Batch(buffer * 0, np.add(k // 2, 0.0, out=buffer)) for k in range(count))
    return lambda _: next(batches)


def test_an_iterator_resumes_where_it_was_and_may_run_out(tmp_path):
    options = {"optimizer": STILL, "loss": target_itself, "directory": tmp_path}
    jb.fit(BLANK, counting(9), steps=6, **options)
    run = jb.fit(BLANK, counting(9), steps=20, **options)
    assert run.history.loss.tolist() == [k // 2 for k in range(9)]
    assert run.stopped == "the data ran out after 9 batches"
    assert jb.fit(BLANK, counting(2), STILL, directory=tmp_path / "short").step == 2


def test_any_error_in_training_carries_the_weights():
    ones, fates = np.ones((1, 1, 1)), iter([1] * 5 + [0])
    with pytest.raises(ZeroDivisionError, match="has the weights") as caught:
        load = lambda _: jb.Batch(ones, ones * (1 / next(fates)))  # noqa: E731
        jb.fit(BLANK, load, optax.sgd(0.1), 9, params=BLANK_PARAMS)
    assert_close(caught.value.run.params[0]["W"].item(), 1 - 0.9**5, 1e-6)


def test_one_bad_last_batch_does_not_lose_the_run():
    data = jb.Batch(np.array([1, 1, 1, 1e30]).reshape(1, 4, 1), np.ones((1, 4, 1)))
    with pytest.warns(UserWarning, match="left out 1 update"):
        run = jb.fit(BLANK, data, optax.sgd(0.1), 4, params=BLANK_PARAMS, stream=1)
    assert run.step == 2
    assert_close(run.params[0]["W"].item(), 1 - 0.9**2, 1e-6)


def test_a_batch_in_which_nothing_counts_moves_nothing():
    trainer = jb.trainer(BLANK, optax.adamw(0.1, weight_decay=1.0))
    start = trainer.init(BLANK.init(KEY, 1))
    state, info = trainer.step(start, jb.Batch(np.ones((1, 2, 1)), np.full((1, 2, 1), np.nan)))
    assert info.finite
    assert_equal(state[:2], start[:2])


def test_an_optimizer_state_may_start_infinite():
    optimizer = optax.chain(STILL, optax.contrib.reduce_on_plateau(accumulation_size=5))
    assert jb.fit(BLANK, jb.Batch([[[1.0]]], [[[1.0]]]), optimizer, 2).step == 2


def test_a_trainer_without_a_key_still_drops_out():
    model = jb.Network(jb.Dropout(0.5))
    trainer, ones = jb.trainer(model, STILL), np.ones((1, 1, 1))
    assert trainer.step(trainer.init(({},)), jb.Batch(ones, ones))[1].loss == 0.5


def test_a_schedule_free_optimizer_gives_the_weights_meant_for_use():
    optimizer, ones = optax.contrib.schedule_free_sgd(0.1), np.ones((1, 1, 1))
    params, state = BLANK_PARAMS, optimizer.init(BLANK_PARAMS)
    for _ in range(5):
        updates, state = optimizer.update(({"W": params[0]["W"] - 1},), state, params)
        params = optax.apply_updates(params, updates)
    run = jb.fit(BLANK, jb.Batch(ones, ones), optimizer, 5, params=BLANK_PARAMS)
    assert_close(run.params, optax.contrib.schedule_free_eval_params(state, params), 1e-6)

    model, start = jb.Network(jb.Dense(1)), ({**BLANK_PARAMS[0], "b": np.zeros(1, "f4")},)
    partly = optax.partition({0: optimizer, 1: STILL}, ({"W": 0, "b": 1},))
    ends_badly = jb.Batch(np.array([1] * 6 + [1e30]).reshape(1, 7, 1), np.ones((1, 7, 1)))
    with pytest.warns(UserWarning, match="left out 1 update"):
        other = jb.fit(model, ends_badly, partly, 7, params=start, stream=1)
    assert_close(other.params[0]["W"], run.params[0]["W"], 1e-6)


def test_optimizers_that_need_the_loss():
    ones, polyak = np.ones((1, 2, 1)), optax.polyak_sgd()
    run = jb.fit(BLANK, jb.Batch(ones, ones), optax.MultiSteps(polyak, 2), 2, params=BLANK_PARAMS)
    learner = jb.online_trainer(BLANK, polyak)
    state, _ = learner.step(learner.init(BLANK_PARAMS), jb.Batch(ones, ones))
    assert (run.params[0]["W"].item(), state.params[0]["W"].item()) == (0.5, 0.75)
    with pytest.raises(ValueError, match="two sets of weights"):
        jb.fit(BLANK, jb.Batch(ones, ones), optax.lookahead(STILL, 2, 0.5))


def test_a_large_float16_loss_is_not_taken_for_divergence():
    data, params = jb.Batch(np.ones((1, 1, 1)), [[[1000]]]), ({"W": np.zeros((1, 1), "f2")},)
    assert jb.fit(BLANK, data, STILL, 1, params=params).history[:2] == ([500_000], [1000])


def with_nan(batch):
    inputs = batch.inputs.copy()
    inputs[2, 5, 0] = inputs[3, 4, 1] = np.nan
    return batch._replace(inputs=inputs, lengths=[6, 6, 5, 6, 6, 6, 6])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": with_nan(DATA)}, r"data.inputs\[3, 4, 1\] is nan"),
        ({"validation": with_nan(DATA)}, r"validation.inputs\[3, 4, 1\] is nan"),
        ({"data": DATA._replace(targets=DATA.targets + np.inf)}, r"targets\[0, 0, 0\] is inf"),
        ({"data": DATA._replace(targets=DATA.targets * np.nan)}, "No target in data counts"),
        ({"data": DATA.inputs}, "must be a Batch"),
        ({"data": DATA._replace(inputs=(DATA.inputs, DATA.inputs[..., 0]))}, "tuple of several"),
        ({"data": DATA._replace(inputs={"price": DATA.inputs})}, "dict of several"),
        ({"state": (np.zeros((2, 3)),)}, r"state must have the shapes \(\(7, 3\),\)"),
        ({"data": in_jax, "batch_size": 2}, "makes its own"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"steps": 1e3}, "steps must be"),
        ({"patience": 3}, "needs a validation"),
        ({"stream": 2, "batch_size": 2}, "no batch_size"),
        ({"optimizer": optax.adam}, "such as optax.adam"),
        ({"optimizer": jb.trainer(MODEL, STILL), "loss": target_itself}, "another model or loss"),
        ({"mesh": 2}, "jax.devices"),
        ({"key": 0}, r"jax.random.key\(0\)"),
        (
            {"data": lambda _: (batch for batch in [DATA])},
            "step 0: Expected a Batch .* got generator",
        ),
        ({"data": DATA._replace(targets=np.zeros(7, int))}, "cross_entropy. For one target per"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        jb.fit(**{"model": MODEL, "data": DATA, "optimizer": STILL, "steps": 1, **changes})


def test_the_progress_bar_shows_only_in_a_terminal(monkeypatch):
    for terminal in (False, True):
        stream = io.StringIO()
        stream.isatty = lambda answer=terminal: answer
        monkeypatch.setattr(sys, "stderr", stream)
        jb.fit(BLANK, in_jax, STILL, 3)
        assert ("3/3" in stream.getvalue()) if terminal else not stream.getvalue()


def test_masked_targets_are_missing_ones():
    targets = np.ma.masked_equal([[[2], [-9999]]], -9999)
    assert jb.evaluate(BLANK, BLANK_PARAMS, jb.Batch(np.ones((1, 2, 1)), targets)) == 2
    assert jb.evaluate(BLANK, BLANK_PARAMS, jb.Batch(np.ones((1, 2, 1)), list(targets))) == 2
    model = jb.Network(jb.Embed(3, 2))
    apply = functools.partial(model.apply, model.init(KEY, 1), lengths=[2])
    assert_equal(apply(np.ma.masked_equal([[1, 2, 0]], 0)), apply([[1, 2, 0]]))
    assert np.isnan(jb.pad([np.ones((2, 1))], targets).targets[0, 1])
