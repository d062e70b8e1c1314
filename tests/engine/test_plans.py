"""Each plan that real networks get, at a shape that reaches it, against a plain scan in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_near, host_or_skip, random_batch
from reference import scan_cell

import jax_bptt as jb
from jax_bptt.engine import plan
from jax_bptt.engine.compiled import native

pytestmark = pytest.mark.slow


def squared_error(outputs, batch):
    return jnp.sum((outputs - batch.targets) ** 2) / (2 * outputs[..., 0].size)


def reference(cell, params, batch):
    def loss(params, batch):
        outputs = jax.vmap(lambda u: scan_cell(cell, params[0], None, u)[1])(batch.inputs)
        return squared_error(outputs, batch)

    with jax.enable_x64(True):
        wide = jax.tree.map(np.float64, params)
        return jax.device_get(jax.jit(jax.value_and_grad(loss))(wide, batch))


def check(cell, rows, steps, through_apply, method):
    model = jb.Network(cell)
    params, batch = model.init(KEY, 5), random_batch(model, rows, steps, 5)

    def loss(params):
        return squared_error(model.apply(params, batch.inputs, method=method)[0], batch)

    jax.clear_caches()
    if through_apply:
        found = jax.jit(jax.value_and_grad(loss))(params)
    else:
        found = jb.value_and_grad(model, params, batch, method=method)
    assert_near(found, reference(cell, params, batch), 1e-4)


def spy(monkeypatch, module, name):
    results, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *x: results.append(function(*x)) or results[-1])
    return results


# The cell, rows, steps, whether through `apply`, and (saves products, checkpoints).
SCANS = {
    "one small row": (jb.GRU(16), 1, 701, False, (True, False)),
    "one wide row": (jb.LSTM(200), 1, 331, False, (True, False)),
    "saving": (jb.LSTM(64), 16, 101, False, (True, False)),
    "repeating": (jb.LSTM(128), 48, 223, False, (False, False)),
    "repeating a maximum": (jb.Elman(256, jax.nn.hard_tanh), 64, 211, False, (False, False)),
    "wide products": (jb.GRU(400), 40, 103, False, (True, False)),
    "lean": (jb.GRU(96), 24, 127, True, (False, False)),
    "checkpointing": (jb.Leaky(32), 512, 3109, False, (True, True)),
}


@pytest.mark.parametrize("name", SCANS)
def test_the_scans_on_a_cpu(name, monkeypatch):
    monkeypatch.setattr(plan, "platform", lambda: plan._CPU)
    (*problem, expected), plans = SCANS[name], spy(monkeypatch, plan, "choose")
    check(*problem, jb.BPTT(kernel=False))
    assert {(bool(p.saved), p.checkpoint) for p in plans} == {expected}


@pytest.mark.parametrize("through_apply", [False, True])
def test_the_scans_as_on_an_accelerator(through_apply, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    plans = spy(monkeypatch, plan, "choose")
    check(jb.LSTM(96), 48, 1499, through_apply, jb.BPTT())
    assert plans and all(p.block > 100 and bool(p.saved) != through_apply for p in plans)


@pytest.mark.parametrize("name", SCANS)
def test_the_kernel(name, monkeypatch):
    host_or_skip()
    segments, sharings = spy(monkeypatch, plan, "segment"), spy(monkeypatch, native, "share")
    cell, rows, steps, through_apply, _ = SCANS[name]
    check(cell, rows, steps, through_apply, jb.BPTT(kernel=True))
    assert (min(segments) < steps) == (name == "checkpointing")
    assert (sharings[-1].groups > 1) == (rows > 1)
