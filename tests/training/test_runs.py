"""Runs that cannot learn, diverge, are stopped, or meet another run or a failing disk."""

import contextlib
import errno
import faulthandler
import functools
import gc
import os
import signal
import subprocess
import sys
import threading
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, assert_close, assert_equal, normal, random_batch

import jax_bptt as jb
from jax_bptt import classic
from jax_bptt.training import job
from jax_bptt.training.progress import Progress

LINE, ZERO = jb.Network(jb.Dense(1, bias=False)), ({"W": np.zeros((1, 1), np.float32)},)
ONES = np.ones((1, 1, 1), np.float32)
fit_line = functools.partial(jb.fit, LINE, optimizer=optax.sgd(0.1), params=ZERO)
DERIVATION = jb.Network(jb.Elman(2, bias=False))


def test_the_derivations_network_trains_from_a_given_state(x64):
    W, x0, d = np.array([[0.5, -0.3], [0.8, 0.2]]), np.array([1.0, -1]), [[0.5], [0], [-0.5]]
    data = jb.Batch(np.zeros((1, 3, 0)), [np.column_stack([d, np.full(3, np.nan)])])
    params = ({"W": W, "U": np.zeros((2, 0))},)
    run = jb.fit(
        DERIVATION, data, optax.sgd(0.3), 5, params=params, state=(x0[None],), validation=data
    )
    for _ in range(5):
        W = W - 0.1 * classic.gradient(W, x0, d, [0])
    assert_close(run.params[0]["W"], W)
    assert_close(3 * run.history.validation_loss[0], 0.11415606, 1e-8)


@pytest.mark.parametrize("how", [{"batch_size": 1}, {"stream": 2}])
def test_each_row_starts_from_its_own_state_in_every_pass(how):
    params, data = DERIVATION.init(KEY, 0), random_batch(DERIVATION, 2, 4, 0)
    state = (normal(0, 2, 2),)
    run = jb.fit(DERIVATION, data, optax.sgd(0.0), 4, params=params, state=state, **how)
    expected = jb.evaluate(DERIVATION, params, data, state=state)
    assert_close(run.history.loss.reshape(2, 2).mean(1), np.full(2, expected), 1e-6)


@pytest.mark.parametrize(
    ("model", "features", "loss", "message"),
    [
        (DERIVATION, 0, None, "fixed point .* state="),
        (
            jb.Network(jb.GRU(2)),
            1,
            lambda y, d: jnp.float32((y > 0) != (d > 0)),
            "loss has no slope",
        ),
        (jb.Network(jb.Dense(2, lambda z: jax.nn.relu(z - 99))), 1, None, "dead"),
    ],
)
def test_a_gradient_that_is_zero_everywhere_is_reported(model, features, loss, message, tmp_path):
    data = random_batch(model, 2, 5, features)
    with pytest.raises(ValueError, match=f"cannot learn.*{message}") as caught:
        jb.fit(model, data, optax.adamw(0.1), 10**8, loss=loss, directory=tmp_path)
    assert not caught.value.run.history.grad_norm.any() and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(optax.cosine_decay_schedule(0.1, 8)),
        optax.MultiSteps(optax.adam(0.1), 4),
        optax.lbfgs(),
    ],
    ids=["schedule", "accumulation", "line search"],
)
def test_it_is_reported_whatever_the_optimizer_does_at_the_end(optimizer):
    with pytest.raises(ValueError, match="cannot learn"):
        fit_line(jb.Batch(0 * ONES, ONES), optimizer=optimizer, steps=8)


def test_a_silent_start_is_no_fault_but_a_gradient_that_dies_is_said():
    inputs = np.float32(np.arange(40) >= 30).reshape(1, 40, 1)
    assert fit_line(jb.Batch(inputs, inputs * 0 + 1), steps=40, stream=1).params[0]["W"] > 0.6
    model = jb.Network(jb.Dense(1, jax.nn.relu, bias=False))
    with pytest.warns(UserWarning, match="zero everywhere since step 1"):
        jb.fit(model, jb.Batch(ONES, ONES / 2), optax.sgd(9.0), 20, params=({"W": ONES[0]},))


def test_a_stream_that_is_never_finished_is_said():
    with pytest.warns(UserWarning, match="first 6 of the rows' 50 time steps. One pass takes 25"):
        fit_line(jb.Batch(np.ones((1, 50, 1)), np.ones((1, 50, 1))), steps=3, stream=2)


@pytest.mark.parametrize(
    "validation", [{}, {"validation": jb.Batch(ONES, ONES), "validate_every": 999}]
)
def test_divergence_leaves_the_weights_from_before_the_rise(validation, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "CHECKPOINT_SECONDS", 0)
    optimizer = optax.sgd(lambda step: jnp.where(step < 20, 0.1, 30.0))
    with pytest.raises(jb.Diverged, match="weights of step 20") as caught:
        fit_line(
            lambda _: jb.Batch(ONES, ONES), optimizer=optimizer, directory=tmp_path, **validation
        )
    assert_close(caught.value.run.params[0]["W"].item(), 1 - 0.9**20, 1e-6)
    assert_equal(jb.load(tmp_path / "checkpoint.npz")[1], caught.value.run.params)


@pytest.mark.parametrize("kind", ["easy start", "long wandering"])
def test_divergence_tells_harder_data_from_worse_weights(kind):
    targets = np.ones((1, 99, 1))
    targets[0, 0] = 1e-9 if kind == "easy start" else 1
    rates = np.r_[[0.1] * 30, 1e6, [0.01] * 20 * (kind != "easy start"), [1e9] * 68]
    with pytest.raises(jb.Diverged) as caught:
        optimizer = optax.sgd(lambda k: jnp.asarray(rates)[k])
        fit_line(jb.Batch(targets * 0 + 1, targets), optimizer=optimizer, stream=1)
    assert caught.value.run.step == 30 and abs(caught.value.run.params[0]["W"] - 1) < 0.05


def test_a_run_that_ends_just_as_it_blows_up_has_diverged():
    data = jb.Batch(np.ones((2, 1, 1)), np.ones((2, 1, 1)))
    with pytest.raises(jb.Diverged):
        fit_line(data, optimizer=optax.sgd(1001.0), steps=8, batch_size=1)


def test_the_trained_weights_are_to_be_had_when_no_validation_beats_the_first():
    with pytest.warns(UserWarning, match="last_params"):
        run = fit_line(jb.Batch(ONES, ONES), steps=3, validation=jb.Batch(ONES, -ONES))
    assert (run.step, run.params[0]["W"]) == (0, 0)
    assert_close(run.last_params[0]["W"].item(), 1 - 0.9**3, 1e-6)


def late_in_numpy(n):
    targets = iter([1, 1, 1, 1, n, 1, 1, 1, 1])
    return lambda _: jb.Batch(ONES, ONES * next(targets))


def late_in_jax(n):
    return jax.jit(lambda key: jb.Batch(ONES, ONES + n * (jax.random.uniform(key) < 1e-3)))


# Each gives the same first steps for any n.
LATE = {
    "loss": lambda n: {"loss": lambda y, d: (y - d) ** 2 / 2 + n * jax.nn.relu(y - 0.9)},
    "penalty": lambda n: {"penalty": lambda p, _: n * jax.nn.relu(p[0]["W"] - 0.9)},
    "cell or activation": lambda n: {
        "model": jb.Network(jb.Dense(1, lambda z: z.clip(max=n), False))
    },
    "optimizer": lambda n: {
        "optimizer": optax.sgd(lambda k: jnp.asarray(np.r_[[0.1] * 9999, n])[k])
    },
    "sequence of batches": lambda n: {"data": late_in_numpy(n)},
    "data function": lambda n: {"data": late_in_jax(n)},
}


@pytest.mark.parametrize("what", LATE)
def test_a_run_that_differs_only_later_is_another_run(what, tmp_path):
    options = {"model": LINE, "data": jb.Batch(ONES, ONES), "optimizer": optax.sgd(0.1)}

    def fit(n, steps):
        return jb.fit(**options | LATE[what](n), steps=steps, params=ZERO, directory=tmp_path)

    fit(1.0, 6)
    before = (tmp_path / "checkpoint.npz").read_bytes()
    with pytest.raises(ValueError, match=f"different {what}"):
        fit(2.0, 9)
    assert (tmp_path / "checkpoint.npz").read_bytes() == before
    assert len(fit(1.0, 9).history.loss) == 9


def test_the_order_of_a_sum_makes_no_other_run(tmp_path):
    for steps, powers in [(2, (1, 2, 3)), (4, (3, 1, 2))]:
        penalty = lambda p, _, ns=powers: sum(p[0]["W"] ** n for n in ns) / 9  # noqa: E731
        run = fit_line(jb.Batch(ONES, ONES), steps=steps, penalty=penalty, directory=tmp_path)
    assert run.step == 4


def released_run(dtype):
    """The calls that wrote the fixtures, with 20 steps, at commit 76b0709."""
    model = jb.Network(jb.GRU(3), jb.Dropout(0.2), jb.Dense(1))
    data = random_batch(model, 7, 6, 2, lengths=np.array([6, 2, 3, 6, 5, 1, 4]))
    options = {"batch_size": 3, "validation": data, "params": model.init(KEY, 2, dtype)}
    return functools.partial(jb.fit, model, data, optax.adam(0.01), **options)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_checkpoints_of_the_first_release_resume(dtype, tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures" / f"checkpoint_v1_{dtype}.npz"
    (tmp_path / "checkpoint.npz").write_bytes(fixture.read_bytes())
    resumed, unbroken = (released_run(dtype)(30, directory=d).history for d in (tmp_path, None))
    with np.load(fixture) as file:
        assert_equal(resumed.loss[:20], file["records"][:, 0])
    assert_close(resumed, unbroken, 1e-5 if dtype == "float32" else 5e-2)


def test_a_released_checkpoint_of_tokens_without_a_feature_axis_resumes(tmp_path):
    """This call wrote the fixture, with 12 steps, at commit 76b0709."""
    model, tokens = (
        jb.Network(jb.Embed(5, 2), jb.GRU(3), jb.Dense(5)),
        np.arange(60).reshape(6, 10) % 5,
    )
    given = model, jb.Batch(tokens, tokens), optax.adam(0.01), 20, None, jb.losses.cross_entropy, 4
    fixture = Path(__file__).parents[1] / "fixtures" / "checkpoint_v1_tokens.npz"
    (tmp_path / "checkpoint.npz").write_bytes(fixture.read_bytes())
    resumed, unbroken = (
        jb.fit(*given, jb.Batch(tokens.tolist(), tokens), d) for d in (tmp_path, None)
    )
    assert_close(resumed.history.loss, unbroken.history.loss, 1e-5)


JOB = """if True:
    import itertools, sys, numpy as np, optax, jax_bptt as jb
    ones, calls = np.ones((1, 1, 1)), itertools.count()
    def data(key):
        if next(calls) == 30:
            print("waiting", flush=True)
            sys.stdin.read()
        return jb.Batch(ones, ones)
    start = ({"W": np.zeros((1, 1), "float32")},)
    model = jb.Network(jb.Dense(1, bias=False))
    jb.fit(model, data, optax.sgd(0.1), params=start, directory=sys.argv[1])
"""


@pytest.mark.slow
def test_another_process_is_kept_out_and_sigterm_keeps_the_work(tmp_path):
    fit = functools.partial(fit_line, lambda _: jb.Batch(ONES * 1.0, ONES * 1.0), steps=40)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", JOB, tmp_path], **pipes) as process:
        try:
            assert process.stdout.readline() == b"waiting\n"
            with pytest.raises(ValueError, match="Another run is using"):
                fit(directory=tmp_path)
            process.terminate()
            assert process.wait(60) == -signal.SIGTERM
        finally:
            process.kill()
    assert_close(jb.load(tmp_path / "checkpoint.npz")[1][0]["W"].item(), 1 - 0.9**30, 1e-6)


def doing_at(step, action):
    calls = iter(range(10**6))
    return lambda _: (next(calls) == step and action(), jb.Batch(ONES, ONES))[1]


def test_a_signal_still_reaches_the_users_handler(tmp_path):
    def handler(*_):
        kept.append(jb.load(tmp_path / "checkpoint.npz")[1][0]["W"].item())

    kept, before = [], signal.signal(signal.SIGTERM, handler)
    try:
        data = doing_at(5, lambda: signal.raise_signal(signal.SIGTERM))
        assert fit_line(data, steps=9, directory=tmp_path).step == 9
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, before)
    assert_close(kept, [1 - 0.9**5], 1e-6)


def test_a_handler_that_c_code_has_set_is_left_alone(tmp_path):
    with (tmp_path / "trace").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file)
        try:
            fit_line(jb.Batch(ONES, ONES), steps=2, directory=tmp_path)
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert __file__ in (tmp_path / "trace").read_text()


def test_fit_with_a_directory_runs_in_any_thread(tmp_path):
    options = {"data": jb.Batch(ONES, ONES), "steps": 2, "directory": tmp_path}
    thread = threading.Thread(target=fit_line, kwargs=options)
    thread.start(), thread.join()
    assert_close(jb.load(tmp_path / "checkpoint.npz")[1][0]["W"].item(), 0.19, 1e-6)


def test_without_locks_another_runs_checkpoint_is_not_overwritten(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["jax_bptt.training.fit"], "owning", contextlib.nullcontext)
    other = functools.partial(fit_line, jb.Batch(ONES, -ONES), steps=1, directory=tmp_path)
    with pytest.raises(ValueError, match="Another run has written") as caught:
        fit_line(doing_at(5, other), steps=9, directory=tmp_path)
    assert caught.value.run.step == 9
    assert_close(jb.load(tmp_path / "checkpoint.npz")[1][0]["W"].item(), -0.1, 1e-6)


@pytest.mark.parametrize("failures", [1, 5, 10**6])
def test_failed_writes_do_not_end_the_run(failures, tmp_path, monkeypatch, recwarn):
    calls = iter(range(10**6))

    def fsync(_):
        if next(calls) < failures:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(job, "_DISPATCH_SECONDS", 1e-9)
    monkeypatch.setattr(job, "CHECKPOINT_SECONDS", 0)
    run = fit_line(lambda _: jb.Batch(ONES, ONES), steps=9, directory=tmp_path)
    assert run.step == 9 and any("No space" in str(w.message) for w in recwarn) == (failures > 1)
    kept = [jb.load(path)[1] for path in tmp_path.iterdir()]
    assert_equal(kept, [run.params] * (failures < 9))


def test_a_validation_copies_little_of_those_before():
    state = types.SimpleNamespace(train=types.SimpleNamespace(learned=None))
    progress, capacities = Progress.start(state, 0), set()
    for step in range(4096):
        progress = progress.scored([0.0], abs(step - 100)).after(state, np.zeros((1, 2)))
        capacities.add(len(progress.scores.buffer))
    assert progress.best[1:] == (100, 0, 3995) and sum(capacities) < 4096 * 4


@pytest.mark.parametrize("how", [{}, {"batch_size": 2}, {"stream": 3}])
def test_fit_gives_the_memory_of_its_data_back_at_once(how, tmp_path):
    data = jb.Batch(np.ones((13, 6, 1)), np.ones((13, 6, 1)))
    gc.disable()
    try:
        fit_line(data, steps=2, validation=data, directory=tmp_path, **how)
        assert not [x for x in jax.live_arrays() if x.shape[:2] == (13, 6)]
    finally:
        gc.enable()
