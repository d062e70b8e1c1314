"""Compiling, timing and checking contenders side by side."""

import gc
import os
import platform
import re
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

# (steps, batch, units)
GRID = [
    (1000, 1, 32),
    (1000, 1, 128),
    (500, 1, 512),
    (200, 8, 256),
    (200, 16, 32),
    (200, 32, 128),
    (100, 64, 256),
    (100, 128, 512),
]
BRIEF = [(12, 2, 8)]
INPUTS = 16


def odd_shapes(seed, count=8):
    """Random shapes that no vector or tile divides. Each is at most the grid's largest job."""
    random, shapes = np.random.default_rng(seed), []
    while len(shapes) < count:
        sizes = np.exp(random.uniform(np.log([20, 1, 8]), np.log([1500, 200, 600])))
        steps, batch, units = (int(size) | 1 for size in sizes)
        if steps * batch * units**2 <= 100 * 128 * 512**2:
            shapes.append((steps, batch, units))
    return sorted(shapes, key=lambda shape: shape[1:])


class Compiled:
    """A function compiled for its arguments, from empty caches. Calling it waits for the result."""

    def __init__(self, function, *arguments):
        jax.clear_caches()
        gc.collect()
        start = time.perf_counter()
        self.executable = jax.jit(function).lower(*arguments).compile()
        self.arguments, self.compile_seconds = arguments, time.perf_counter() - start
        self.temporary_bytes = self.executable.memory_analysis().temp_size_in_bytes

    def __call__(self):
        return jax.block_until_ready(self.executable(*self.arguments))


def milliseconds(contenders, rounds=9, seconds=0.05):
    """Each one's best median over interleaved rounds, so that drift hits all alike."""
    medians = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            run()
            times = []
            while sum(times) < seconds or len(times) < 2:
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
            medians[name].append(np.median(times))
    return {name: 1e3 * float(min(times)) for name, times in medians.items()}


def require_agreement(name, gradient, expected):
    """The tolerance leaves room for the TF32 products that GPUs use by default."""
    limit = 1e-3 if jax.default_backend() == "cpu" else 2e-2
    error = np.abs(np.asarray(gradient) - expected).max() / np.abs(expected).max()
    if not error < limit:
        raise SystemExit(f"The result of {name} differs by {error:.1e}.")


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(list(values)))))


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def large_product():
    """A large float32 matrix product, and its number of operations."""
    n = 2048 if jax.default_backend() == "cpu" else 8192
    return Compiled(jnp.matmul, normal(0, n, n), normal(1, n, n)), 2 * n**3


def hardware():
    name = jax.devices()[0].device_kind
    if jax.default_backend() == "cpu":
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        name = f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}"
    return f"JAX {jax.__version__} on {name}"


def print_row(*cells, header=False):
    print(
        "| " + " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in cells) + " |",
        flush=True,
    )
    if header:
        print("|" + "---|" * len(cells), flush=True)
