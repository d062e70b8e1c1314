"""A mistake in the kernel corrupts memory or depends on timing. These tests look for both."""

import concurrent.futures
import functools
import os
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_equal, assert_near, host_or_skip, kernel_calls, normal, random_batch
from jax import lax
from random_steps import random_problem

import jax_bptt as jb
from jax_bptt.engine.kernel import machine, sharing

pytest.importorskip("llvmlite")
from guards import guarded_call

from jax_bptt.engine.kernel import call, ffi

KERNEL = jb.BPTT(kernel=True)


@pytest.fixture(autouse=True)
def host():
    return host_or_skip()


@pytest.fixture
def guarded(host, monkeypatch):
    """Sets the machine that kernels are compiled for, and runs them between guard pages."""

    def use(lanes, threads, as_team):
        avx2 = machine.Machine("haswell", "+avx2,+fma", 8, 2)
        chosen = avx2 if lanes == 8 else host._replace(lanes=16, panel=4)
        monkeypatch.setattr(machine, "host", lambda: chosen._replace(threads=threads))
        monkeypatch.setattr(jax.ffi, "ffi_call", guarded_call)
        monkeypatch.setattr(call, "_WORK_FOR_HELP", 0)
        if as_team:
            monkeypatch.setattr(sharing, "_TEAM_WORK", 1)
            monkeypatch.setattr(sharing, "_GROUP_ROWS", 10**6)

    return use


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 32))]
)
def test_random_steps_between_guard_pages(guarded, seed):
    guarded(lanes=[8, 16][seed % 2], threads=[2, 3, 1, 5, 2][seed % 5], as_team=seed % 4 > 1)
    problem = random_problem(seed)
    found = problem.results_and_gradients(jb.scan, kernel=True, checkpoint=seed % 7 == 6)
    expected = problem.results_and_gradients(lax.scan)
    try:
        assert_near(found, expected, 1e-4)
    except AssertionError:
        # Some steps amplify rounding so much that the scan itself is not that exact.
        nudged = problem._replace(weights=[np.nextafter(w, np.inf * w) for w in problem.weights])
        pairs = zip(*map(jax.tree.leaves, (nudged.results_and_gradients(lax.scan), expected)))
        assert_near(
            found, expected, 2 * max(abs(a - b).max() / (abs(b).max() + 0.01) for a, b in pairs)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lanes", "threads", "as_team", "rows", "units"),
    [(16, 2, False, 139, 531), (8, 3, False, 23, 77), (16, 3, True, 3, 301), (8, 2, True, 1, 90)],
)
def test_wide_networks_between_guard_pages(guarded, lanes, threads, as_team, rows, units):
    guarded(lanes, threads, as_team)
    model = jb.Network(jb.GRU(units), jb.LSTM(units // 2), jb.Dense(3))
    batch = random_batch(model, rows, 15, 5, lengths=15 - np.arange(rows) % 9)
    given = model, model.init(KEY, 5), batch
    assert_near(*(jb.value_and_grad(*given, method=m) for m in (KERNEL, jb.BPTT(kernel=False))))


@pytest.mark.parametrize(("rows", "units"), [(1, 128), (24, 40)], ids=["columns", "rows"])
def test_the_same_bits_on_every_run_and_from_every_thread(rows, units):
    model = jb.Network(jb.GRU(units))
    params, batch = model.init(KEY, 4), random_batch(model, rows, 100, 4)
    gradient = jax.jit(lambda p: jb.value_and_grad(model, p, batch, method=KERNEL))
    first = jax.block_until_ready(gradient(params))
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        for result in pool.map(lambda _: jax.device_get(gradient(params)), range(60)):
            assert_equal(result, first)


def test_a_process_on_one_core_uses_one_thread(monkeypatch):
    monkeypatch.undo()
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert machine.host().threads == 1
    finally:
        os.sched_setaffinity(0, cores)


def decaying(rate, inputs):
    return jb.scan(
        lambda x, u: (rate * x + u,) * 2, jnp.ones(inputs.shape[1:]), inputs, kernel=True
    )[1]


@pytest.mark.parametrize("count", [10, pytest.param(1000, marks=pytest.mark.slow)])
def test_all_lengths_share_their_code(count):
    def names(steps, function):
        return kernel_calls(function, 0.5, jax.ShapeDtypeStruct((steps, 2), jnp.float32))

    gradient = jax.value_and_grad(lambda *x: decaying(*x).sum())
    known = {*names(1, decaying), *names(1, gradient)}
    compiled = len(ffi.handlers)
    for steps in range(2, 2 + count):
        assert known.issuperset(names(steps, decaying if steps % 10 else gradient))
    assert known.issuperset(names(10**6, gradient))
    assert len(ffi.handlers) == compiled


def test_nan_stays_in_its_row():
    model = jb.Network(jb.LSTM(5), jb.GRU(21), jb.Dense(3))
    params, inputs = model.init(KEY, 2), normal(0, 7, 9, 2)

    @jax.jit
    def run(inputs):
        outputs, pull_back = jax.vjp(lambda u: model.apply(params, u, method=KERNEL)[0], inputs)
        return outputs, *pull_back(jnp.ones_like(outputs))

    clean, others = run(inputs), np.arange(7) != 3
    inputs[3, 4, 1] = np.nan
    outputs, gradient = run(inputs)
    assert np.isnan(outputs[3, 4:]).all() and np.isfinite(outputs[3, :4]).all()
    assert_equal([outputs[others], gradient[others]], [x[others] for x in clean])


def test_a_dying_state_is_flushed_to_zero_on_every_thread(guarded):
    guarded(lanes=8, threads=3, as_team=False)
    states = np.asarray(decaying(0.5, jnp.zeros((140, 9, 4))))
    expected = np.where(np.arange(1, 141) <= 126, 0.5 ** np.arange(1, 141), 0)
    np.testing.assert_array_equal(states, np.broadcast_to(expected[:, None, None], states.shape))
    assert np.float32(1e-38) / np.float32(4) > 0  # The caller's own arithmetic is as it was.


def test_the_offsets_are_those_of_the_installed_header(tmp_path):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    requests = {
        "ThreadPool_Schedule_Args": {"ctx": 16, "task": 24, "data": 32},
        "Error_Destroy_Args": {"error": 16},
    }
    checks = [
        f"static_assert(offsetof(XLA_FFI_{kind}, {field}) == {offset});"
        for kind, fields in (ffi.OFFSETS | requests).items()
        for field, offset in fields.items()
    ]
    checks.append(f"static_assert(XLA_FFI_Extension_Metadata == {ffi.METADATA});")
    source = tmp_path / "offsets.cc"
    source.write_text("\n".join([f'#include "{machine.ffi_header()}"', *checks]))
    done = subprocess.run(["c++", "-fsyntax-only", source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_an_unknown_interface_is_an_obstacle(monkeypatch):
    monkeypatch.setattr(machine, "ffi_version", lambda: (1, 0))
    monkeypatch.setattr(machine, "_processor", functools.cache(machine._processor.__wrapped__))
    with pytest.raises(ValueError, match="foreign function interface"):
        decaying(0.5, jnp.zeros((3, 2)))
