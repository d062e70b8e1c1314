"""What the native kernel takes, what it leaves to the scans, and that both give the same."""

import ast
import dataclasses
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    KEY,
    assert_near,
    code_blocks,
    host_or_skip,
    kernel_calls,
    normal,
    random_batch,
    random_params,
    run_python,
    temporary_bytes,
)
from jax import lax
from reference import reference_value_and_grad

import jax_bptt as jb

ROOT = Path(__file__).parents[3]
KERNEL, SCANS = jb.BPTT(kernel=True), jb.BPTT(kernel=False)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def host():
    return host_or_skip()


def documented_cells():
    pages = sorted(ROOT.glob("docs/*.md"))
    names = {"jb": jb, "jax": jax, "jnp": jnp, "dataclasses": dataclasses}
    for block in (block for page in pages for block in code_blocks(page)):
        for node in ast.parse(block).body:
            if isinstance(node, ast.ClassDef) and ast.unparse(node.bases[0]) == "jb.Cell":
                exec(ast.unparse(node), names)
                yield names[node.name](2)


CELLS = [
    jb.Elman(19),
    jb.Elman(5, jax.nn.relu, bias=False),
    jb.GRU(19),
    jb.LSTM(19),
    jb.Leaky(8, excitatory=0.75, mask=1 - np.eye(8), noise=0.1),
    jb.Leaky(8, leak="rate", dt=0.5),
    jb.LearnedState(jb.LSTM(6)),
    jb.StateSpace(3, 9),
    jb.StateSpace(2, 0),
    *documented_cells(),
]


def name(x):
    return type(x).__name__


def problem(model, rows=5, steps=12, **fields):
    params = jax.tree.map(lambda w: w / 2, random_params(model, 3, dtype=np.float32))
    return params, random_batch(model, rows, steps, 3, **fields)


def ragged(rows=5, steps=12):
    resets = np.random.default_rng(0).random((rows, steps)) < 0.2
    return {"lengths": np.arange(rows) * steps // (rows - 1), "resets": resets}


@pytest.mark.parametrize("cell", CELLS, ids=name)
def test_every_cell_gets_the_kernel_by_default(cell):
    """This fails when a new JAX brings a primitive that the kernel has no rule for."""
    model = jb.Network(cell)
    params, batch = problem(model, 8, 100, **ragged(8, 100))

    def gradient(params):
        return jb.value_and_grad(model, params, batch, key=KEY)

    assert len(kernel_calls(gradient, params)) == 2


@pytest.mark.parametrize("rows", [3, slow(1)])
@pytest.mark.parametrize("cell", CELLS, ids=name)
def test_every_cell_has_the_gradient_of_a_plain_scan(cell, rows):
    model = jb.Network(cell)
    params, batch = problem(model, rows)
    found = jb.value_and_grad(model, params, batch, method=KERNEL)
    assert_near(found, reference_value_and_grad(model, params, batch))


STACKS = {
    "stacked": [jb.Dense(7, jax.nn.gelu), jb.GRU(18), jb.Dropout(0.3), jb.LSTM(9), jb.Dense(2)],
    "both ways": [jb.Bidirectional(jb.GRU(6)), jb.Leaky(5, noise=0.2), jb.Last(), jb.Dense(2)],
}


@pytest.mark.parametrize(
    ("stack", "options"),
    [
        ("stacked", {}),
        slow("stacked", {"checkpoint": True}),
        slow("stacked", {"truncate": 4}),
        slow("both ways", {}),
        slow("both ways", {"checkpoint": True}),
    ],
)
def test_stacks_with_lengths_resets_and_noise(stack, options):
    model = jb.Network(*STACKS[stack])
    params, batch = problem(model, steps=17, **ragged(steps=17))
    batch.inputs[0] = np.nan  # That row has length zero.
    methods = (jb.BPTT(kernel=kernel, **options) for kernel in (True, False))
    assert_near(*(jb.value_and_grad(model, params, batch, key=KEY, method=m) for m in methods))


@pytest.mark.parametrize("options", [{}, {"checkpoint": True, "truncate": 5}])
def test_gradients_by_inputs_and_state(options):
    model = jb.Network(jb.LSTM(6), jb.Dense(2))
    params, batch = problem(model, steps=11)
    state = jax.tree.map(lambda x: x + normal(3, *x.shape), model.initial_state(params, 5))

    def loss(params, inputs, state, kernel):
        method = jb.BPTT(kernel=kernel, **options)
        results = model.apply(params, inputs, state, method=method, **ragged(steps=11))
        return sum(jnp.sin(x).sum() for x in jax.tree.leaves(results))

    gradient = jax.jit(jax.value_and_grad(loss, (0, 1, 2)), static_argnums=3)
    assert_near(*(gradient(params, batch.inputs, state, kernel) for kernel in (True, False)))


@pytest.mark.slow
def test_tokens_and_cross_entropy():
    model = jb.Network(jb.Embed(11, 4), jb.LSTM(6), jb.Dense(11))
    tokens = np.random.default_rng(0).integers(11, size=(4, 10))
    given = model, model.init(KEY, 1), jb.Batch(tokens[:, :-1], tokens[:, 1:], [9, 2, 0, 5])
    loss = jb.losses.cross_entropy
    assert_near(*(jb.value_and_grad(*given, loss, method=m) for m in (KERNEL, SCANS)))


@pytest.mark.parametrize("batch", [(4,), ()], ids=["batch", "one sequence"])
@pytest.mark.parametrize(
    "kind", ["GRUCell", "LSTMCell", "OptimizedLSTMCell", "eqx GRU", "eqx LSTM"]
)
def test_flax_and_equinox_cells(kind, batch):
    zero = jnp.zeros((*batch, 10))
    start, inputs = (zero, zero) if "LSTM" in kind else zero, normal(0, 9, *batch, 3)
    if kind.startswith("eqx"):
        weights = getattr(pytest.importorskip("equinox").nn, f"{kind[4:]}Cell")(3, 10, key=KEY)

        def step(cell, state, u):
            state = (jax.vmap(cell) if batch else cell)(u, state)
            return state, state
    else:
        cell = getattr(pytest.importorskip("flax.linen"), kind)(10)
        weights, step = cell.init(KEY, start, inputs[0]), cell.apply

    def loss(weights, scan):
        outputs = scan(functools.partial(step, weights), start, inputs)[1]
        return jnp.sin(jax.tree.leaves(outputs)[0]).sum()

    gradient = jax.jit(jax.value_and_grad(loss), static_argnums=1)
    assert_near(
        gradient(weights, functools.partial(jb.scan, kernel=True)), gradient(weights, lax.scan)
    )


def test_each_device_of_a_mesh_runs_the_kernel():
    model = jb.Network(jb.GRU(5), jb.Dropout(0.2), jb.Dense(2))
    params, batch = problem(model, 7, **ragged(7))

    def gradient(method, mesh, params):
        return jb.value_and_grad(model, params, batch, key=KEY, method=method, mesh=mesh)

    split = functools.partial(gradient, KERNEL, jax.devices())
    assert len(kernel_calls(split, params)) == 2
    assert_near(split(params), gradient(SCANS, None, params))


def test_float32_gets_the_kernel_when_float64_is_enabled(x64):
    model = jb.Network(jb.GRU(5), jb.Dropout(0.2), jb.Dense(2))
    params, batch = problem(model, **ragged())
    batch = batch._replace(inputs=np.float32(batch.inputs), targets=np.float32(batch.targets))
    assert_near(
        *(jb.value_and_grad(model, params, batch, key=KEY, method=m) for m in (KERNEL, SCANS))
    )


@pytest.mark.slow
def test_the_jsb_example_trains_with_the_kernel(data, tmp_path):
    arguments = data / "jsb_chorales.json", "--kernel", "True", "--brief"
    assert "Test" in run_python(ROOT / "examples" / "jsb_chorales.py", *arguments, cwd=tmp_path)


@pytest.mark.slow
def test_everything_works_without_llvmlite():
    script = """if True:
        import sys
        sys.modules["llvmlite"] = None
        import numpy as np, optax, jax_bptt as jb
        model, x = jb.Network(jb.GRU(16), jb.Dense(1)), np.ones((8, 50, 1))
        losses = jb.fit(model, jb.Batch(x, x), optax.adam(0.01), 30).history.loss
        assert losses[-1] < losses[0] / 2
        try:
            jb.fit(model, jb.Batch(x, x), optax.adam(0.01), 30, method=jb.BPTT(kernel=True))
        except ValueError as error:
            print(error)
    """
    assert "llvmlite is not installed" in run_python("-c", script)


def test_rows_of_single_numbers_keep_the_scans():
    def total(a, inputs):
        return jb.scan(lambda x, u: (jnp.tanh(a * x + u), None), inputs[0], inputs)[0].sum()

    calls = [len(kernel_calls(total, 0.5, jnp.ones((9, *shape)))) for shape in [(), (99, 1), (99,)]]
    assert calls == [0, 0, 1]


def test_a_wide_loss_that_xla_computes_is_held_for_a_few_steps_only():
    def lookup_loss(logits, label):
        return jax.nn.logsumexp(logits) - logits[label.astype(int)]

    model = jb.Network(jb.GRU(8), jb.Dense(20_000))
    batch = jb.Batch(np.zeros((16, 2500, 2), np.float32), np.zeros((16, 2500), np.float32))

    def gradient(params):
        return jb.value_and_grad(model, params, batch, lookup_loss, KERNEL)

    assert temporary_bytes(gradient, model.init(KEY, 2)) < 64 * 2**20
