"""The shape of the compiled program: where the work is, and how much memory it takes."""

import functools
import re

import jax
import numpy as np
import optax
import pytest
from helpers import (
    KEY,
    Odd,
    assert_close,
    equations,
    random_batch,
    random_params,
    temporary_bytes,
    zeros_batch,
)
from jax import lax
from reference import reference_value_and_grad

import jax_bptt as jb
from jax_bptt.engine import plan

CELLS = [
    jb.StateSpace(7, 0),
    jb.Elman(7),
    jb.GRU(7),
    jb.LSTM(7),
    jb.Leaky(7, noise=0.1, excitatory=0.8),
    Odd(7),
]
EACH_CELL = pytest.mark.parametrize("cell", CELLS, ids=lambda cell: type(cell).__name__)


SCANS = jb.BPTT(kernel=False)
EITHER_WAY = pytest.mark.parametrize("kernel", ["auto", False])


def gradient_of(model, method=jb.BPTT()):
    return lambda params, batch: jb.value_and_grad(model, params, batch, method=method)


def single(model, features):
    return random_params(model, features, dtype=np.float32)


@EACH_CELL
@pytest.mark.parametrize("through", ["apply", "value_and_grad"])
def test_adjoint_is_a_reverse_scan_and_the_weight_gradient_is_outside_it(cell, through):
    model, rows = jb.Network(cell), 5
    params, batch = single(model, 3), random_batch(model, rows, 600, 3)
    applied = jax.grad(
        lambda params, batch: model.apply(params, batch.inputs, method=SCANS)[0].sum()
    )
    traced = jax.make_jaxpr(applied if through == "apply" else gradient_of(model, SCANS))(
        params, batch
    )
    in_steps, in_blocks = [], []
    for eqn, loops in equations(traced.jaxpr):
        if eqn.primitive.name == "dot_general" and loops and loops[0].params["reverse"]:
            assert loops[-1].params["reverse"]
            (in_steps if len(loops) == 2 else in_blocks).append(eqn.outvars[0].aval.shape)
    # Inside the reverse scan over steps every product has the batch's rows; none is a weight's.
    assert in_steps and all(shape[0] % rows == 0 for shape in in_steps)
    assert any(len(shape) == 2 and shape[1] == cell.gates * cell.size for shape in in_blocks)


def test_the_order_of_the_adjoint_comes_from_the_reverse_flag(x64, monkeypatch):
    model, scan = jb.Network(jb.Elman(3)), lax.scan
    params, batch = random_params(model, 2), random_batch(model, 2, 13, 2)
    expected = reference_value_and_grad(model, params, batch)
    assert_close(gradient_of(model, SCANS)(params, batch), expected)
    jax.clear_caches()
    with monkeypatch.context() as patch:
        patch.setattr(
            lax, "scan", lambda f, x, u, n, reverse, unroll: scan(f, x, u, n, False, unroll)
        )
        value, gradient = gradient_of(model, SCANS)(params, batch)
    jax.clear_caches()
    assert_close(value, expected[0])
    assert np.abs(gradient[0]["W"] - expected[1][0]["W"]).max() > 1e-2


@EITHER_WAY
def test_lstm_memory_per_step_row_and_unit(kernel):
    model = jb.Network(jb.LSTM(128))
    gradient = gradient_of(model, jb.BPTT(kernel=kernel))
    used = temporary_bytes(gradient, single(model, 16), zeros_batch(32, 200, 16, 128))
    assert used <= 9 * 4 * 200 * 32 * 128


@EITHER_WAY
def test_small_products_are_repeated_sooner_than_take_fresh_pages(kernel):
    model = jb.Network(jb.LSTM(128), jb.Dense(1))
    gradient = gradient_of(model, jb.BPTT(kernel=kernel))
    assert temporary_bytes(gradient, single(model, 4), zeros_batch(8, 2000, 4, 1)) < 30 * 2**20


@EITHER_WAY
@pytest.mark.parametrize("steps", [200_000, 200_003])
def test_long_sequences_checkpoint_by_default(steps, kernel):
    model = jb.Network(jb.LSTM(128), jb.Dense(1))
    gradient = gradient_of(model, jb.BPTT(kernel=kernel))
    used = temporary_bytes(gradient, single(model, 4), zeros_batch(8, steps, 4, 1))
    assert used <= 128 * 2**20


@EITHER_WAY
def test_checkpoint_memory_grows_as_the_root_of_the_length_for_the_whole_stack(kernel):
    model = jb.Network(jb.GRU(32), jb.LSTM(32), jb.Dense(200))
    gradient, params = gradient_of(model, jb.BPTT(checkpoint=True, kernel=kernel)), single(model, 4)
    short, long = (
        temporary_bytes(gradient, params, zeros_batch(4, n, 4, 200)) for n in (900, 90000)
    )
    assert long < 15 * short


@EITHER_WAY
def test_a_forward_pass_saves_nothing(kernel):
    model = jb.Network(jb.LSTM(64), jb.Dense(1))
    apply = functools.partial(model.apply, method=jb.BPTT(kernel=kernel))
    used = temporary_bytes(apply, single(model, 4), zeros_batch(8, 20000, 4, 1).inputs)
    assert used < 0.1 * 4 * 20000 * 8 * 64


@EITHER_WAY
def test_the_program_does_not_grow_with_the_length(kernel):
    model = jb.Network(jb.GRU(8))
    gradient = gradient_of(model, jb.BPTT(kernel=kernel))
    traced = (
        jax.make_jaxpr(gradient)(single(model, 2), zeros_batch(2, n, 2, 8)) for n in (1000, 50000)
    )
    short, long = (len(list(equations(x.jaxpr))) for x in traced)
    assert long == short


@pytest.mark.parametrize(
    "platform",
    [plan._CPU._replace(cheap_bytes=0, block_steps=3), plan._ACCELERATOR._replace(block_steps=4)],
    ids=["recomputing", "accelerator"],
)
def test_every_plan_gives_the_same_gradient(x64, monkeypatch, platform):
    monkeypatch.setattr(plan, "platform", lambda: platform)
    model = jb.Network(jb.GRU(platform.block_steps), Odd(3), jb.Dense(5))
    params, batch = random_params(model, 2), random_batch(model, 4, 11, 2)
    assert_close(gradient_of(model)(params, batch), reference_value_and_grad(model, params, batch))


@EACH_CELL
def test_the_train_step_lowers_for_gpu_and_tpu_without_callbacks(cell, monkeypatch):
    platforms, platform = [], plan.platform
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(plan, "platform", lambda: platforms.append(platform()) or platforms[-1])
    model = jb.Network(jb.Embed(9, 3), jb.Bidirectional(cell), jb.Dropout(0.1), jb.Dense(2))
    trainer = jb.trainer(model, optax.adam(1e-3), jb.losses.cross_entropy)
    state = jax.eval_shape(trainer.init, single(model, 1), KEY)
    tokens = np.zeros((32, 1200), np.int32)
    batch = jb.Batch(tokens, tokens, np.arange(32), tokens > 0)
    export = jax.export.export(
        jax.jit(lambda s, b: jax.tree.leaves(trainer.step(*tree.unflatten(s), b))),
        platforms=["cuda", "tpu"],
    )
    leaves, tree = jax.tree.flatten([state])
    exported = export(leaves, batch)
    assert exported.platforms == ("cuda", "tpu") and set(platforms) == {plan._ACCELERATOR}
    assert not re.search(
        r"custom_call @\w*callback|stablehlo\.(send|recv|infeed|outfeed)", exported.mlir_module()
    )


def test_both_passes_obey_the_matmul_precision():
    model = jb.Network(jb.GRU(4), jb.Dense(2))
    with jax.default_matmul_precision("highest"):
        traced = jax.make_jaxpr(gradient_of(model, SCANS))(
            single(model, 2), zeros_batch(2, 9, 2, 2)
        )
    products = [e for e, _ in equations(traced.jaxpr) if e.primitive.name == "dot_general"]
    assert {e.params["precision"] for e in products} == {(jax.lax.Precision.HIGHEST,) * 2}


def test_bfloat16_products_keep_float32_state_and_sums():
    model = jb.Network(jb.LSTM(32), jb.Dense(2))
    params, batch = model.init(KEY, 4), random_batch(model, 8, 100, 4)
    rough = gradient_of(model, jb.BPTT(bfloat16=True))
    traced = jax.make_jaxpr(rough)(params, batch)
    for eqn, _ in equations(traced.jaxpr):
        if eqn.primitive.name == "dot_general":
            dtypes = [v.aval.dtype.name for v in (*eqn.invars, *eqn.outvars)]
            assert dtypes[2] == "float32"
            assert dtypes[:2] == ["bfloat16"] * 2 or jax.__version_info__ < (0, 12)
    found, exact = rough(params, batch)[1], gradient_of(model)(params, batch)[1]
    assert {x.dtype.name for x in jax.tree.leaves(found)} == {"float32"}
    assert 1e-5 < optax.tree.norm(optax.tree.sub(found, exact)) / optax.tree.norm(exact) < 1e-2
