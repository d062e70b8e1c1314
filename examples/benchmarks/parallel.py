"""`Parallel` against `BPTT`: Newton iterations, and the time of a loss and gradient.

python examples/benchmarks/parallel.py
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import timing
from timing import Compiled, normal, print_row

import jax_bptt as jb
from jax_bptt.engine.parallel import newton


def measure(kind, steps, units):
    cell = getattr(jb, kind)(units)
    model, data = jb.Network(cell), jb.Batch(normal(1, 1, steps, 4), normal(2, 1, steps, units))
    params = model.init(jax.random.key(0), 4)

    def iterate(params, inputs):
        each_step = jax.vmap(cell.step, (None, 0, 0))
        return newton(lambda x: each_step(params, x, inputs), jnp.zeros(units), steps)[1:]

    def gradient(method):
        return Compiled(lambda p, b: jb.value_and_grad(model, p, b, method=method), params, data)

    converged, iterations = True, "none"
    if kind == "GRU":
        converged, iterations = jax.jit(iterate)(params[0], data.inputs[0])
    runs = {"BPTT": gradient(jb.BPTT()), "Parallel": gradient(jb.Parallel())}
    timing.require_agreement("Parallel", *(jax.tree.leaves(run()[1])[0] for run in runs.values()))
    ms = timing.milliseconds(runs, rounds=1)
    return iterations if converged else "fell back", round(ms["BPTT"]), round(ms["Parallel"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--brief", action="store_true", help="one tiny shape")
    brief = parser.parse_args().brief
    print(timing.hardware(), "\n")
    print_row(
        "Cell", "Steps", "Units", "Newton iterations", "BPTT, ms", "Parallel, ms", header=True
    )
    for shape in (
        [("GRU", 8, 2)]
        if brief
        else itertools.product(["GRU", "LRU", "MinGRU"], [10_000, 100_000], [4, 32])
    ):
        print_row(*shape, *measure(*shape))


if __name__ == "__main__":
    main()
