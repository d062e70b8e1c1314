"""`jb.scan` with the kernel, under JAX's transformations and where it meets an obstacle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_near, host_or_skip, kernel_calls, normal, temporary_bytes
from jax import lax

import jax_bptt as jb


@pytest.fixture(autouse=True)
def host():
    return host_or_skip()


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


@pytest.mark.parametrize("shape", [(5, 0, 3), (5, 2, 0), (0, 2, 3), (5,)])
def test_empty_and_scalar_arrays(shape):
    def gradient(scan):
        def loss(a, inputs):
            last, outputs = scan(lambda x, u: (a * x + u, x * u), jnp.ones(shape[1:]), inputs)
            return last.sum() + outputs.sum()

        return jax.value_and_grad(loss, (0, 1))(0.5, jnp.ones(shape))

    assert_near(gradient(compiled_scan), gradient(lax.scan))


@pytest.mark.parametrize("kernel", [True, False])
def test_grad_of_vmap_of_grad_with_as_many_members_as_steps(kernel):
    """A batch axis in the wrong place has the right shape here."""

    def result(scan):
        def outer(W):
            each = jax.vmap(jax.grad(functools.partial(energy, scan), 1), (None, 1))
            return jnp.sum(each(W, INPUTS[:10]) ** 2 * INPUTS[10:20])

        return jax.jit(jax.value_and_grad(outer))(W)

    assert_near(result(functools.partial(jb.scan, kernel=kernel)), result(lax.scan))


def test_outputs_that_nothing_reads_take_no_memory():
    def last(W, inputs):
        return compiled_scan(lambda x, u: (jnp.tanh(x @ W + u), x), inputs[0], inputs)[0]

    inputs = jax.ShapeDtypeStruct((100_000, 10, 6), jnp.float32)
    assert temporary_bytes(last, W, inputs) < 2**20


def test_linear_transpose():
    def transposed(scan):
        def linear(inputs):
            return scan(lambda x, u: (x @ W + u,) * 2, jnp.zeros(inputs.shape[1:]), inputs)[1]

        return jax.linear_transpose(linear, INPUTS)(INPUTS)

    assert_near(transposed(compiled_scan), transposed(lax.scan))


def test_debug_nans_raises():
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        energy(jb.scan, W, INPUTS, jnp.log)


def test_forward_mode_with_a_rule_that_has_no_transpose():
    @jax.custom_jvp
    def odd(x):
        return jnp.tanh(x)

    odd.defjvps(lambda dx, y, x: jnp.clip(dx, -1, 1))

    def change(scan):
        return jax.jvp(lambda W: energy(scan, W, INPUTS, odd), [W], [W.T])

    assert_near(change(jb.scan), change(lax.scan))


def test_vmap_leaves_a_result_unmapped_if_it_is_the_same_for_all():
    def both(scan, inputs):
        def step(carry, u):
            return (jnp.tanh(carry[0] @ W + u), jnp.tanh(carry[1] @ W)), None

        return scan(step, (jnp.ones(6), jnp.ones(6)), inputs)[0]

    def result(scan):
        return jax.vmap(functools.partial(both, scan), 1, (0, None))(INPUTS)

    assert_near(result(compiled_scan), result(lax.scan))


def test_vmap_over_an_explicit_mesh_axis():
    def result(scan, inputs):
        return jax.jit(jax.vmap(functools.partial(energy, scan, W), 1))(inputs)

    expected = result(lax.scan, INPUTS)
    kinds = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), kinds, devices=jax.devices()[:2])):
        assert_near(result(jb.scan, jax.device_put(INPUTS, jax.P(None, "d"))), expected)


def test_export_of_vmap_over_a_symbolic_number_of_sequences():
    mapped = jax.jit(jax.vmap(functools.partial(energy, jb.scan, W), 1))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("40, rows, 6"), jnp.float32)
    assert_near(jax.export.export(mapped)(shape).call(INPUTS), mapped(INPUTS))


def test_a_product_cut_into_very_many_pieces_is_left_to_the_scans():
    def cut(x):
        pieces = jnp.concatenate([jnp.tanh(x[:, i : i + 1]) for i in range(20)], 1)
        return sum(pieces @ matrix for matrix in jnp.float32(normal(2, 12, 20, 20)))

    with pytest.raises(ValueError, match="too many pieces"):
        energy(compiled_scan, jnp.ones((20, 20)), jnp.ones((9, 3, 20)), cut)
