"""`jb.scan` against `lax.scan`, around unmodified flax and equinox cells.

    python examples/benchmarks/scan.py

Needs flax and equinox.
"""

import argparse
import itertools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import timing
from jax import lax
from peers import mean_loss
from timing import INPUTS, Compiled, geometric_mean, normal, print_row

import jax_bptt as jb


def from_flax(kind, batch, units):
    cell, key = kind(units), jax.random.key(0)
    start = cell.initialize_carry(key, (batch, INPUTS))
    return cell.init(key, start, jnp.zeros((batch, INPUTS))), start, cell.apply


def from_equinox(kind, batch, units):
    def step(cell, state, u):
        state = jax.vmap(cell)(u, state)
        return state, jax.tree.leaves(state)[0]

    zero = jnp.zeros((batch, units))
    start = (zero, zero) if kind is eqx.nn.LSTMCell else zero
    return kind(INPUTS, units, key=jax.random.key(0)), start, step


CELLS = {
    "flax GRU": (from_flax, nn.GRUCell),
    "flax LSTM": (from_flax, nn.OptimizedLSTMCell),
    "equinox GRU": (from_equinox, eqx.nn.GRUCell),
    "equinox LSTM": (from_equinox, eqx.nn.LSTMCell),
}


def measure(name, steps, batch, units):
    build, kind = CELLS[name]
    weights, start, step = build(kind, batch, units)
    data = normal(1, steps, batch, INPUTS), normal(2, steps, batch, units)

    def compiled(scan):
        def loss(weights, inputs, targets):
            return mean_loss(scan(lambda x, u: step(weights, x, u), start, inputs)[1], targets)

        return Compiled(jax.value_and_grad(loss), weights, *data)

    ours, plain = compiled(jb.scan), compiled(lax.scan)
    for a, b in zip(*(jax.tree.leaves(run()[1]) for run in (ours, plain))):
        timing.require_agreement(name, a, np.asarray(b))
    ms = timing.milliseconds({"ours": ours, "plain": plain}, rounds=2)
    return ms["ours"], ms["plain"] / ms["ours"], ours.temporary_bytes / plain.temporary_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--brief", action="store_true", help="one tiny shape")
    shapes = timing.BRIEF if parser.parse_args().brief else timing.GRID
    print(timing.hardware(), "\n")
    print_row("Cell", "Shape", "ms", "Speed / lax.scan", "Memory / lax.scan", header=True)
    results = {name: [] for name in CELLS}
    for name, shape in itertools.product(CELLS, shapes):
        results[name].append(measure(name, *shape))
        print_row(name, shape, *results[name][-1])
    print()
    for name, rows in {**results, "all": list(itertools.chain(*results.values()))}.items():
        _, speed, memory = zip(*rows)
        print(
            f"{name}: {geometric_mean(speed):.2f} times as fast (least {min(speed):.2f}), "
            f"in {geometric_mean(memory):.2f} of the memory (most {max(memory):.2f})"
        )


if __name__ == "__main__":
    main()
