"""Resuming `fit` from its checkpoint."""

import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, assert_equal, random_batch, random_params

import jax_bptt as jb
from jax_bptt.training import job

MODEL = jb.Network(jb.Elman(3), jb.Dense(1))
PARAMS = random_params(MODEL, 2, dtype=np.float32)
DATA = random_batch(MODEL, 7, 6, 2)

BLANK = jb.Network(jb.Dense(1, bias=False))


@jax.jit
def in_jax(key):
    return jb.Batch(jnp.zeros((1, 2, 1)), jnp.full((1, 2, 1), jax.random.uniform(key)))


JOB = """
    import numpy as np, optax, jax_bptt as jb
    random = np.random.default_rng(0)
    data = jb.Batch(random.normal(size=(7, 6, 2)), random.normal(size=(7, 6, 1)))
    model = jb.Network(jb.Elman(3), jb.Dropout(0.2), jb.Dense(1))
    options = dict(model=model, data=data, optimizer=optax.adam(0.01), steps=95, batch_size=3,
                   validation=data._replace(targets=-data.targets), validate_every=10)
"""


@pytest.fixture(scope="module")
def unbroken():
    names = {}
    exec(textwrap.dedent(JOB), names)
    return names["options"], jb.fit(**names["options"])


def assert_same_run(run, expected):
    assert_equal(run[:3], expected[:3])


def test_resumes_bit_for_bit_after_ctrl_c_and_after_a_shorter_run(unbroken, tmp_path, monkeypatch):
    options, expected = unbroken
    jb.fit(**{**options, "steps": 17}, directory=tmp_path)
    advance = job.Loop.advance

    def interrupted(self, state, step, count):
        if step >= 40:
            raise KeyboardInterrupt
        return advance(self, state, step, count)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
        patch.setattr(job.Loop, "advance", interrupted)
        jb.fit(**options, directory=tmp_path)
    assert (
        len(caught.value.run.history.loss)
        == len(np.load(tmp_path / "checkpoint.npz")["records"])
        == 40
    )
    assert_same_run(jb.fit(**options, directory=tmp_path), expected)


@pytest.mark.slow
def test_resumes_bit_for_bit_after_a_kill_during_a_write(unbroken, tmp_path):
    script = """
    import os, sys
    from jax_bptt.training import job
    job.CHECKPOINT_SECONDS, savez = 0, np.savez
    def dying(file, **arrays):
        savez(file, **arrays)
        if len(arrays["records"]) >= 50:
            file.truncate(100)
            os.kill(os.getpid(), 9)
    np.savez = dying
    jb.fit(**options, directory=sys.argv[1])
    """
    command = [sys.executable, "-c", textwrap.dedent(JOB + script), tmp_path]
    assert subprocess.run(command).returncode in (-9, 9)
    assert len(list(tmp_path.iterdir())) == 2
    with np.load(tmp_path / "checkpoint.npz") as kept:
        assert 40 <= len(kept["records"]) < 50
    options, expected = unbroken
    assert_same_run(jb.fit(**options, directory=tmp_path), expected)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.npz"]


def test_a_finished_checkpoint_loads_as_the_result(tmp_path):
    run = jb.fit(MODEL, DATA, optax.sgd(0.01), 9, validation=DATA, directory=tmp_path)
    assert run.step == 9
    assert_equal(jb.load(tmp_path / "checkpoint.npz")[1], run.params)


def test_a_stream_resumes_with_its_state(tmp_path):
    options = {"model": MODEL, "data": DATA, "optimizer": optax.adam(0.1), "stream": 2}
    jb.fit(**options, steps=4, directory=tmp_path)
    assert_same_run(jb.fit(**options, steps=8, directory=tmp_path), jb.fit(**options, steps=8))


def test_another_runs_directory_is_refused_and_left_alone(tmp_path):
    ones = np.ones((4, 1, 1))
    options = {"model": BLANK, "data": jb.Batch(ones, ones), "optimizer": optax.sgd(0.1)}
    run = jb.fit(**options, steps=5, directory=tmp_path)
    assert_equal(jb.load(tmp_path / "checkpoint.npz")[1], run.params)
    before = (tmp_path / "checkpoint.npz").read_bytes()
    for changes, message in [
        ({"model": jb.Network(jb.Dense(1, jnp.tanh, bias=False))}, "different model"),
        ({"data": jb.Batch(ones, ones + 1e-9)}, "different data"),
        ({"data": in_jax}, "different data"),
        ({"key": jax.random.key(1)}, "different key"),
        ({"optimizer": optax.sgd(0.11)}, "different optimizer"),
        ({"optimizer": optax.sgd(optax.piecewise_constant_schedule(0.1, {4: 0.5}))}, "optimizer"),
        ({"steps": 4}, "run of 5 steps"),
    ]:
        with pytest.raises(ValueError, match=message):
            jb.fit(**{**options, "steps": 9, **changes}, directory=tmp_path)
    assert (tmp_path / "checkpoint.npz").read_bytes() == before


def test_optimizers_with_keys_and_accumulation_resume(tmp_path):
    optimizer = optax.MultiSteps(optax.noisy_sgd(0.1, key=KEY), 2)
    jb.fit(BLANK, in_jax, optimizer, 3, directory=tmp_path)
    resumed = jb.fit(BLANK, in_jax, optimizer, 6, directory=tmp_path)
    assert_same_run(resumed, jb.fit(BLANK, in_jax, optimizer, 6))
