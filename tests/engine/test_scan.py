"""`jb.scan` against `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_close, assert_near, normal, temporary_bytes
from jax import lax

import jax_bptt as jb

pytestmark = pytest.mark.usefixtures("x64")

W, X0, XS = 0.5 * normal(0, 3, 3), normal(1, 3), normal(2, 23, 3)


def plain(scan, w, x0, xs, **options):
    return scan(lambda x, u: (jnp.tanh(w @ x + u), x * u), x0, xs, **options)


def pytrees_integers_and_keys(scan, w, x0, xs):
    def step(carry, now):
        key, draw = jax.random.split(carry["key"])
        x = jnp.sin(carry["x"] @ w + now[0] + jax.random.normal(draw, (3,))) + w[now[1] % 3]
        return {"x": x, "n": carry["n"] + 1, "key": key}, {"y": (x, None), "n": carry["n"]}

    carry, ys = scan(step, {"x": x0, "n": 0, "key": KEY}, (xs, jnp.arange(len(xs))))
    return carry["x"], carry["n"], ys


def no_inputs(scan, w, x0, xs):
    return scan(lambda x, _: (jnp.cos(w @ x), None), x0, length=7)


def no_carry(scan, w, x0, xs):
    return scan(lambda _, u: (None, w @ u + x0), None, xs)


def no_steps(scan, w, x0, xs):
    return plain(scan, w, x0, xs[:0])


def python_scalar_carry(scan, w, x0, xs):
    return scan(lambda total, u: (total + u @ w @ x0, total), 0, xs)


def results_that_are_not_computed(scan, w, x0, xs):
    def step(carry, u):
        a, b, same, _, _ = carry
        return (b, a * u + same, same, x0, 2.0), (w, u, a, a, 1.0, w.sum())

    return scan(step, (x0, -x0, x0, 2 * x0, 1.0), xs)


def nested_calls_and_loops(scan, w, x0, xs):
    @jax.jit
    def step(x, u):
        x = lax.fori_loop(0, 2, lambda _, x: x + 0.1 * jax.nn.relu(w @ x), x)
        x = jax.checkpoint(lambda x: jnp.tanh(x @ w + u))(x)
        return x, scan(lambda c, v: (c * w[0, 0] + v, None), 0.0, x)[0]

    return scan(step, x0, xs)


def products_of_every_layout(scan, w, x0, xs):
    cube = jnp.stack([w, w.T**2])

    def step(x, u):
        y = jnp.einsum("aij,bi->jba", cube, x) + jnp.einsum("bij,bj->ib", cube, x)[..., None]
        halves = jnp.split(w @ x.T + w.T @ jnp.outer(u, x[:, 0]), [1])
        return jnp.tanh(y.sum(2).T + (x @ x.T) @ x / 9), (halves, jnp.convolve(u, x0))

    return scan(step, jnp.stack([x0, -x0]), xs)


def unused_results_that_are_nan(scan, w, x0, xs):
    def step(carry, u):
        x, size = carry
        return (jnp.tanh(w @ x + u), size + jnp.linalg.norm(x)), jnp.log(x) @ w

    return scan(step, (0 * x0, 0.0), xs)[0][0]


def a_clock_that_has_no_derivative(scan, w, x0, xs):
    def step(carry, u):
        t = lax.while_loop(lambda t: t > 1, lambda t: t / 2, 3 * carry[1])
        return (jnp.tanh(t * w @ carry[0] + u), t), 0

    return scan(step, (x0, 0.7), xs)


def clipped_gradient_of_a_weight(scan, w, x0, xs):
    clip = jax.custom_vjp(lambda w: w)
    clip.defvjp(lambda w: (w, None), lambda _, dw: (dw.clip(-0.1, 0.1),))
    return scan(lambda x, u: (jnp.tanh(clip(w) @ x + u), x), x0, xs)


def complex_state(scan, w, x0, xs):
    z, ys = scan(lambda z, u: ((0.5j * w) @ z + u, abs(z) ** 2), x0 + 1j, xs)
    return z.real, ys


def branch(scan, w, x0, xs):
    return scan(lambda x, u: (lax.cond(u[0] > 0, lambda: jnp.tanh(w @ x), lambda: u), x), x0, xs)


def hardware_keys(scan, w, x0, xs):
    keys = jax.random.split(jax.random.key(0, impl="rbg"), len(xs))
    return scan(lambda x, k: (jnp.tanh(w @ x + jax.random.normal(k, (3,))), x), x0, keys)


def clipped_gradient(scan, w, x0, xs):
    @jax.custom_vjp
    def product(w, x):
        return w @ x

    def backward(saved, dz):
        return jnp.outer(dz, saved[1]).clip(-0.1, 0.1), (dz @ saved[0]).clip(-0.3, 0.3)

    product.defvjp(lambda w, x: (w @ x, (w, x)), backward)
    return scan(lambda x, u: (jnp.tanh(product(w, x) + u), x), x0, xs)


CASES = {
    "plain": plain,
    "reverse": functools.partial(plain, reverse=True),
    "unroll": functools.partial(plain, unroll=4, length=23),
    "unroll all": lambda scan, w, x0, xs: plain(scan, w, x0, xs[:3], unroll=True),
    **{
        case.__name__: case
        for case in [
            *(pytrees_integers_and_keys, no_inputs, no_carry, no_steps, python_scalar_carry),
            *(results_that_are_not_computed, nested_calls_and_loops, products_of_every_layout),
            *(unused_results_that_are_nan, a_clock_that_has_no_derivative),
            clipped_gradient_of_a_weight,
            *(complex_state, branch, hardware_keys, clipped_gradient),
        ]
    },
}


def summary(case, scan):
    def function(*arguments):
        results = case(scan, *arguments)
        floats = [x for x in jax.tree.leaves(results) if x.dtype == jnp.float64]
        return sum(jnp.sum(jnp.sin(x + i)) for i, x in enumerate(floats)), results

    return function


@pytest.mark.parametrize(
    ("name", "checkpoint"),
    [(name, False) for name in CASES]
    + [(name, True) for name in ("reverse", "pytrees_integers_and_keys", "no_carry", "branch")],
)
def test_same_results_and_derivatives_as_lax_scan(name, checkpoint):
    def everything(scan):
        function, at = summary(CASES[name], scan), (W, X0, XS)
        backward = jax.value_and_grad(function, (0, 1, 2), has_aux=True)(*at)
        if name.startswith("clipped"):
            return backward
        return backward, jax.jvp(lambda *x: function(*x)[0], at, at)

    found = jax.jit(lambda: everything(functools.partial(jb.scan, checkpoint=checkpoint)))()
    assert_close(found, jax.jit(lambda: everything(lax.scan))())


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jacrev(jax.grad(f)),
        lambda f: jax.grad(lambda w: jax.jvp(f, (w,), (w,))[1]),
        lambda f: jax.grad(jax.checkpoint(f)),
        lambda f: jax.grad(lambda w: lax.scan(lambda c, _: (c + f(c * w), None), 0.1, length=2)[0]),
        lambda f: lambda w: jax.linear_transpose(jax.linearize(f, w)[1], w)(1.0),
    ],
    ids=["reverse twice", "reverse of forward", "remat", "in a scan", "linearize"],
)
def test_composes_with_other_transforms(transform):
    def loss(scan):
        return lambda w: plain(scan, w, X0, XS[:6])[1].sum()

    assert_close(jax.jit(transform(loss(jb.scan)))(W), jax.jit(transform(loss(lax.scan)))(W))


def test_works_outside_jit_and_compiles_a_known_step_once(caplog):
    def step(x, u):
        return jnp.tanh(W @ x + u), x

    assert_close(jb.scan(step, X0, XS), lax.scan(step, X0, XS))
    with jax.log_compiles():
        jb.scan(step, X0, XS)
    assert "Compiling" not in caplog.text
    gradients = (
        jax.grad(lambda w, s=s: plain(s, w, X0, XS)[0].sum())(W) for s in (jb.scan, lax.scan)
    )
    assert_close(*gradients)


def test_forward_mode_through_a_while_loop():
    def halve(scan, x):
        def step(x, _):
            return lax.while_loop(lambda x: x > 1, lambda x: x / 2, 3 * x), x

        return scan(step, x, length=4)

    assert_close(
        *(jax.jvp(functools.partial(halve, s), (0.7,), (1.0,)) for s in (jb.scan, lax.scan))
    )


def test_without_jit_a_step_can_branch_in_python():
    with jax.disable_jit():
        assert jb.scan(lambda x, u: (x + u if u > 1 else x, None), 0, jnp.arange(4))[0] == 5


def test_side_effects_happen_once_per_step_in_order():
    seen = []

    def step(x, k):
        jax.debug.callback(lambda k: seen.append(int(k)), k, ordered=True)
        return jnp.sin(x), None

    jax.grad(lambda x: jb.scan(step, x, jnp.arange(5))[0])(1.0)
    jax.effects_barrier()
    assert seen == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_rows_sharded_by_the_user(kind):
    kinds = (getattr(jax.sharding.AxisType, kind),)
    mesh = jax.make_mesh((2,), ("rows",), kinds, devices=jax.devices("cpu")[:2])

    def loss(scan, w, xs):
        return scan(lambda x, u: (jnp.tanh(x @ w + u), x), xs[0], xs)[1].sum()

    def by_hand(w, xs):
        local = lambda w, xs: lax.psum(loss(jb.scan, w, xs), "rows")  # noqa: E731
        return jax.shard_map(local, in_specs=(jax.P(), jax.P(None, "rows")), out_specs=jax.P())(
            w, xs
        )

    xs = normal(0, 6, 4, 3)
    expected = jax.grad(functools.partial(loss, lax.scan))(W, xs)
    with jax.set_mesh(mesh):
        xs = jax.device_put(xs, jax.P(None, "rows"))
        assert_close(jax.jit(jax.grad(functools.partial(loss, jb.scan)))(W, xs), expected)
        assert_close(jax.jit(jax.grad(by_hand))(W, xs), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((lambda x, u: (x, u), 0.0), ValueError, "length"),
        ((lambda x, u: (x, u), 0.0, XS, 5), ValueError, "length=5"),
        ((lambda x, u: (x, u), 0.0, (XS, XS[1:])), ValueError, "leading axis"),
        ((lambda x, u: (u, u), 0.0, XS), TypeError, "carry"),
        ((lambda x, u: x, 0.0, XS), TypeError, "pair"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jb.scan(*arguments)


def test_flax_lstm_in_half_the_memory():
    cell = pytest.importorskip("flax.linen").OptimizedLSTMCell(128)
    inputs, start = jnp.zeros((200, 32, 16), "float32"), (jnp.zeros((32, 128), "float32"),) * 2
    weights = jax.eval_shape(cell.init, KEY, start, inputs[0])

    def memory(scan):
        def loss(weights, inputs):
            return (scan(functools.partial(cell.apply, weights), start, inputs)[1] ** 2).sum()

        return temporary_bytes(jax.grad(loss), weights, inputs)

    assert memory(jb.scan) <= memory(lax.scan) / 2


def weights_in_the_carry(scan, w, xs):
    return scan(lambda c, u: ((c[0], jnp.tanh(c[1] @ c[0] + u)), None), (w, xs[0]), xs)[0][1].sum()


def a_history_in_the_carry(scan, w, xs):
    def step(carry, u):
        h, history, k = carry
        h = jnp.sin(h @ w + u + history[k // 2])
        return (h, history.at[k].set(h), k + 1), history[k // 3]

    return scan(step, (xs[0], jnp.zeros_like(xs), 0), xs)[1].sum()


@pytest.mark.parametrize("case", [weights_in_the_carry, a_history_in_the_carry])
def test_a_large_carry_that_hardly_changes_is_not_saved_at_each_step(case):
    ours, theirs = (jax.grad(functools.partial(case, scan)) for scan in (jb.scan, lax.scan))
    given = 0.1 * normal(0, 32, 32), normal(1, 400, 1, 32)
    assert_close(ours(*given), theirs(*given))
    assert temporary_bytes(ours, *given) <= temporary_bytes(theirs, *given)


def test_symbolic_shapes():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("k, 3"), XS.dtype)
    exported = jax.export.export(jax.jit(lambda xs: plain(jb.scan, W, X0, xs)))(shape)
    assert_close(exported.call(XS), plain(lax.scan, W, X0, XS))


def test_no_tracer_leaks():
    def gradient(scan):
        return jax.jit(jax.grad(lambda w: plain(scan, w, X0, XS)[0].sum()))(W)

    with jax.checking_leaks():
        assert_close(gradient(jb.scan), gradient(lax.scan))


def test_a_mixed_derivative_through_results_that_one_weight_does_not_move():
    def loss(scan, w, a):
        def step(carry, u):
            p, q, n, key = carry
            return (jnp.sin(w * p + u), jnp.cos(a * q + u), n + 1, jax.random.split(key)[0]), (p, q)

        (p, q, *_), (y, z) = scan(step, (0.1, 0.2, 0, KEY), jnp.arange(4.0))
        return p * q + y @ z

    def mixed(scan):
        return jax.jacrev(lambda a: jax.value_and_grad(loss, 1)(scan, 0.5, a))(0.7)

    assert_close(mixed(jb.scan), mixed(lax.scan))


@pytest.mark.parametrize("kernel", ["auto", False])
@pytest.mark.parametrize(
    "activation",
    [
        lambda z: jnp.maximum(z[:, :200], 0),
        lambda z: jnp.clip(z[:, :200], -1, 1),
        lambda z: z.reshape(3, 2, 200).max(1),
    ],
    ids=["maximum", "clip", "maxout"],
)
def test_a_maximum_finds_its_operand_when_the_product_is_computed_again(activation, kernel):
    """In float32, one step's product and a whole block's differ in their last bits."""
    W, inputs = np.float32(normal(0, 200, 400) / 20), np.float32(normal(1, 100, 3, 400))

    def loss(W, scan):
        def step(x, u):
            return (activation(x @ W + u),) * 2

        return jnp.sum(scan(step, inputs[0, :, :200], inputs)[1] ** 2)

    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    assert_near(gradient(W, functools.partial(jb.scan, kernel=kernel)), gradient(W, lax.scan))
