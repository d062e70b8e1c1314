"""Random problems, comparisons, and ways to look into a program."""

import dataclasses
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_bptt as jb
from jax_bptt.engine.kernel import machine
from jax_bptt.engine.kernel.nodes import Unsupported
from jax_bptt.network.shapes import output_shape

KEY = jax.random.key(0)


def assert_close(actual, expected, tolerance=1e-10):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_near(actual, expected, tolerance=2e-5):
    """For float32. Each array is within the tolerance of its largest entry, or of a hundredth."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert np.shape(a) == np.shape(b)
        limit = tolerance * np.abs(np.float64(b)).max(initial=0.01)
        np.testing.assert_allclose(a, b, rtol=0, atol=limit, equal_nan=False)


def assert_equal(actual, expected):
    assert_close(actual, expected, 0)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def random_params(model, features, seed=0, dtype=np.float64):
    """Weights with no zeros or symmetries that could hide a mistake."""
    random = np.random.default_rng(seed)
    shapes = jax.eval_shape(lambda: model.init(KEY, features))
    return jax.tree.map(lambda x: (0.4 * random.normal(size=x.shape)).astype(dtype), shapes)


def random_batch(model, rows, steps, features, seed=0, **fields):
    inputs = normal(seed + 1, rows, steps, features)
    return jb.Batch(inputs, normal(seed + 2, *output_shape(model, inputs)), **fields)


@dataclasses.dataclass(frozen=True)
class Odd(jb.Cell):
    """A user's cell with a dict state, a weight used twice, gains, a norm and feedthrough."""

    def init(self, key, input_size):
        params = super().init(key, input_size)
        return {**params, "gain": jnp.ones(self.size), "leak": jnp.array(0.5)}

    def initial_state(self, params):
        return {"h": jnp.zeros(self.size), "trace": jnp.ones((2, self.size))}

    def step(self, params, state, inputs):
        z = params["W"] @ state["h"] + params["U"] @ inputs + params["b"]
        z = params["gain"] * z / jnp.sqrt(1 + jnp.mean(z**2))
        h = jnp.tanh(z + (state["trace"] @ params["W"]).sum(0) / 4)
        return {"h": h, "trace": params["leak"] * state["trace"] + jnp.stack([h, -(h**2)])}

    def output(self, params, state, inputs):
        return state["h"] + params["U"] @ inputs


def equations(jaxpr, loops=()):
    """Every equation, with the scans that it is inside."""
    for eqn in jaxpr.eqns:
        yield eqn, loops
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from equations(inner, (*loops, eqn) if eqn.primitive.name == "scan" else loops)


def temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def kernel_calls(function, *arguments):
    """The names of the native code that a function calls."""
    text = jax.jit(function).lower(*arguments).as_text()
    return re.findall(r"custom_call @(jax_bptt_\w+)", text)


def host_or_skip():
    try:
        return machine.host()
    except Unsupported as obstacle:
        pytest.skip(f"no kernel here: {obstacle}")


def run_python(*arguments, default_flags=False, **options):
    """As a user would, with one device and optimised code."""
    settings = "JAX_DISABLE", "JAX_NUM", *["XLA_FLAGS"] * default_flags
    env = {k: v for k, v in os.environ.items() if not k.startswith(settings)}
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def zeros_batch(rows, steps, features, outputs):
    """Shapes only, for lowering."""
    shapes = (rows, steps, features), (rows, steps, outputs)
    return jb.Batch(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
