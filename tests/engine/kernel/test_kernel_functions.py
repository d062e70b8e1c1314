"""The kernel's elementwise functions, against JAX's in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import host_or_skip
from jax import lax

import jax_bptt as jb
from jax_bptt.engine.kernel.primitives import ELEMENTWISE

# Each with the most relative error that it may have, in units of 2^-23.
UNARY = {
    **dict.fromkeys([lax.abs, lax.neg, lax.sign, lax.floor, lax.ceil, lax.is_finite], 0),
    **dict.fromkeys([lax.sqrt, lax.rsqrt, lax.square, lax.sin, lax.cos], 1),
    **dict.fromkeys([lax.exp, lax.exp2, lax.expm1, lax.log, lax.log1p, lax.tanh, lax.erf], 3),
    lax.logistic: 4,
    lax.erfc: 80,
}
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, 1, -1, 3e38, -3e38])


@pytest.fixture(autouse=True)
def host():
    return host_or_skip()


def in_kernel(function, *arguments):
    """The function is on the way to the next state, so that XLA cannot run it instead."""
    start = jax.tree.map(
        lambda t: jnp.zeros(t.shape, t.dtype), jax.eval_shape(function, *arguments)
    )

    def step(state, _):
        return (state[1], state[0], function(*state[0])), None

    return jb.scan(step, (arguments, arguments, start), length=1, kernel=True)[0][2]


def test_accuracy_from_the_tiny_to_the_huge():
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 6000), np.linspace(0, 105, 20000)])
    x = np.concatenate([np.float32(sizes), -np.float32(sizes), SPECIAL])
    found = in_kernel(lambda x: [function(x) for function in UNARY], x)
    for (function, ulps), y in zip(UNARY.items(), found):
        with jax.enable_x64(True):
            expected = np.asarray(function(np.float64(x)).astype(y.dtype))
        tolerance = {"rtol": ulps * 2.0**-23, "atol": 2e-38}
        np.testing.assert_allclose(y, expected, err_msg=function.__name__, **tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, bool])
def test_exact_operations_on_every_pair_of_awkward_values(dtype):
    values = {
        np.float32: [*SPECIAL, 2.5, -0.75],
        np.int32: [0, 1, -1, 7, 2**31 - 1, -(2**31)],
        bool: [False, True],
    }[dtype]
    a, b = (x.ravel() for x in np.meshgrid(*[np.array(values, dtype)] * 2))
    names = [
        "add",
        "sub",
        "mul",
        "div",
        "max",
        "min",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "and",
        "or",
        "xor",
    ]
    names = [name for name in names if np.dtype(dtype).name in ELEMENTWISE[name]]

    functions = [getattr(lax, f"bitwise_{name}", None) or getattr(lax, name) for name in names]

    def all_of_them(a, b):
        pairs = [function(a, b) for function in functions]
        converted = [a.astype(kind) for kind in (np.float32, np.int32, bool)]
        return [
            *pairs,
            *converted,
            jnp.where(a == b, a, b),
            *([] if dtype is bool else [-a, abs(a)]),
        ]

    for found, expected in zip(
        in_kernel(all_of_them, a, b), all_of_them(*map(jnp.asarray, (a, b)))
    ):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_powers():
    x = np.concatenate([np.linspace(-3, 3, 41, dtype=np.float32), SPECIAL[:6]])

    def powers(x):
        return [x**0, x**1, x**2, x**5, x**-3, x**1.5, 2.0**x, lax.clamp(-1.0, x, 2.0)]

    for found, expected in zip(in_kernel(powers, x), powers(jnp.asarray(x))):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("width", [1, 5, 16, 37])
def test_padding_lanes_never_reach_a_reduction(width):
    x = -1 - np.arange(3 * width, dtype=np.float32).reshape(3, width)
    x[2, -1] = np.nan

    def reductions(x):
        return [
            x.max(1),
            (-x).min(1),
            (1 / x).sum(1),
            (x < 0).all(1),
            (x == 0).any(1),
            (x < -2).sum(1),
        ]

    for found, expected in zip(in_kernel(reductions, x), reductions(x)):
        np.testing.assert_allclose(found, expected, rtol=1e-6)
