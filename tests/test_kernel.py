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
    reference_value_and_grad,
    run_python,
    temporary_bytes,
)
from jax import lax

import jax_bptt as jb

ROOT = Path(__file__).parents[1]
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


W, INPUTS = jnp.float32(normal(0, 6, 6) / 3), jnp.float32(normal(1, 40, 10, 6))
compiled_scan = functools.partial(jb.scan, kernel=True)


def energy(scan, W, inputs, activation=jnp.tanh):
    def step(x, u):
        return (activation(x @ W + u),) * 2

    return jnp.sum(scan(step, jnp.zeros_like(inputs[0]), inputs)[1] ** 2)


TRANSFORMS = {
    "vmap over inputs": lambda f: jax.vmap(jax.grad(f, (0, 1)), (None, 1))(W, INPUTS),
    "vmap over batches": lambda f: jax.vmap(jax.grad(f), (None, 0))(
        W, jnp.stack([INPUTS, -INPUTS])
    ),
    "vmap over weights": lambda f: jax.vmap(jax.grad(f), (0, None))(jnp.stack([W, W.T]), INPUTS),
    "grad of vmap": lambda f: jax.grad(lambda W: jax.vmap(f, (None, 1))(W, INPUTS).sum())(W),
    "forward mode": lambda f: jax.jvp(f, (W, INPUTS), (W.T, INPUTS)),
    "hessian": lambda f: jax.hessian(f)(W, INPUTS),
    "grad of grad": lambda f: jax.grad(lambda W: jnp.sum(jax.grad(f)(W, INPUTS) ** 2))(W),
    "remat": lambda f: jax.grad(jax.checkpoint(f))(W, INPUTS),
    "in a scan": lambda f: jax.grad(lambda W: lax.map(lambda a: f(a * W, INPUTS), W[0]).sum())(W),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformations(transform):
    def result(scan):
        return jax.jit(lambda: TRANSFORMS[transform](functools.partial(energy, scan)))()

    assert_near(result(compiled_scan), result(lax.scan))


def test_vmap_over_sequences_makes_them_the_rows_of_one_call():
    mapped = jax.vmap(functools.partial(energy, compiled_scan, W), 1)
    text = jax.jit(mapped).lower(INPUTS).as_text()
    assert text.count("custom_call @jax_bptt") == 1 and "stablehlo.while" not in text


def test_each_device_of_a_mesh_runs_the_kernel():
    model = jb.Network(jb.GRU(5), jb.Dropout(0.2), jb.Dense(2))
    params, batch = problem(model, 7, **ragged(7))

    def gradient(method, mesh, params):
        return jb.value_and_grad(model, params, batch, key=KEY, method=method, mesh=mesh)

    split = functools.partial(gradient, KERNEL, jax.devices())
    assert len(kernel_calls(split, params)) == 2
    assert_near(split(params), gradient(SCANS, None, params))


def test_shard_map_and_automatic_sharding():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",))
    inputs = jax.device_put(INPUTS, jax.NamedSharding(mesh, jax.P(None, "d")))
    expected = jax.grad(functools.partial(energy, lax.scan), (0, 1))(W, INPUTS)

    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(jax.P(), jax.P(None, "d")), out_specs=jax.P()
    )
    def by_hand(W, inputs):
        return lax.psum(energy(compiled_scan, W, inputs), "d")

    for function in (by_hand, functools.partial(energy, jb.scan)):
        assert_near(jax.jit(jax.grad(function, (0, 1)))(W, inputs), expected)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_an_exported_program_has_the_scans(platform):
    gradient = jax.jit(jax.grad(functools.partial(energy, compiled_scan)))
    exported = jax.export.export(gradient, platforms=[platform])(W, INPUTS)
    assert "jax_bptt_" not in exported.mlir_module()
    if platform == "cpu":
        assert_near(exported.call(W, INPUTS), gradient(W, INPUTS))


@jax.custom_jvp
def with_an_odd_rule(x):
    return jnp.tanh(x)


with_an_odd_rule.defjvps(lambda dx, y, x: dx * jnp.arctan(x))

OBSTACLES = {
    "no rule for cumsum": lambda x: jnp.tanh(jnp.cumsum(x, 1)),
    "mixes the rows": lambda x: jnp.tanh(x - x.mean(0)),
    "float16": lambda x: jnp.tanh(x.astype(jnp.float16)).astype(x.dtype),
    "cond must run one step at a time": lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
    "in its derivative, it has no rule for atan": with_an_odd_rule,
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_an_obstacle_is_named_or_left_to_the_scans(obstacle):
    def gradient(scan):
        return jax.jit(jax.grad(lambda W: energy(scan, W, INPUTS, OBSTACLES[obstacle])))(W)

    with pytest.raises(ValueError, match=f"kernel=True.*{obstacle}"):
        gradient(compiled_scan)
    assert_near(gradient(jb.scan), gradient(lax.scan), 1e-2 if obstacle == "float16" else 2e-5)


def test_kernel_false_is_always_the_scan_and_other_choices_are_refused():
    assert not kernel_calls(
        jax.grad(functools.partial(energy, functools.partial(jb.scan, kernel=False))), W, INPUTS
    )
    with pytest.raises(ValueError, match='kernel must be True, False or "auto"'):
        jb.BPTT(kernel="yes")


def test_float32_gets_the_kernel_when_float64_is_enabled(x64):
    model = jb.Network(jb.GRU(5), jb.Dropout(0.2), jb.Dense(2))
    params, batch = problem(model, **ragged())
    batch = batch._replace(inputs=np.float32(batch.inputs), targets=np.float32(batch.targets))
    assert_near(
        *(jb.value_and_grad(model, params, batch, key=KEY, method=m) for m in (KERNEL, SCANS))
    )


@pytest.mark.parametrize("shape", [(5, 0, 3), (5, 2, 0), (0, 2, 3), (5,)])
def test_empty_and_scalar_arrays(shape):
    def gradient(scan):
        def loss(a, inputs):
            last, outputs = scan(lambda x, u: (a * x + u, x * u), jnp.ones(shape[1:]), inputs)
            return last.sum() + outputs.sum()

        return jax.value_and_grad(loss, (0, 1))(0.5, jnp.ones(shape))

    assert_near(gradient(compiled_scan), gradient(lax.scan))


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
