"""What long sequences, lengths, resets, a forward pass alone and bfloat16 cost.

    python examples/benchmarks/options.py

Needs flax. torch is timed if it is installed.
"""

import argparse
import collections
import importlib.util
import itertools

import jax
import jax.numpy as jnp
import optax
import peers
import timing
from jax import lax
from timing import INPUTS, Compiled, geometric_mean, milliseconds, normal

import jax_bptt as jb

KEY = jax.random.key(0)


def problem(model, steps, batch, features=INPUTS):
    inputs = normal(1, batch, steps, features)
    targets = normal(2, batch, steps, model.layers[-1].size)
    return model.init(KEY, features), jb.Batch(inputs, targets)


def gradient(model, params, batch, **options):
    return Compiled(lambda p, b: jb.value_and_grad(model, p, b, **options), params, batch)


def long_sequences(lengths):
    print("LSTM(128), 8 rows, 4 inputs, 1 output")
    model = jb.Network(jb.LSTM(128), jb.Dense(1))
    runs = {steps: gradient(model, *problem(model, steps, 8, 4)) for steps in lengths}
    for steps, ms in milliseconds(runs, rounds=1).items():
        memory, compiling = runs[steps].temporary_bytes / 2**20, runs[steps].compile_seconds
        print(
            f"  {steps} steps: {1e3 * ms / steps:.1f} us a step, {memory:.0f} MiB, "
            f"compiled in {compiling:.2f} s"
        )


def cost_of_lengths(steps, shapes):
    print(f"Time with lengths, resets or both over time without, {steps} steps")
    for cell, (rows, units) in itertools.product((jb.Elman, jb.GRU, jb.LSTM), shapes):
        model = jb.Network(cell(units), jb.Dense(1))
        params, batch = problem(model, steps, rows)
        lengths, resets = (
            {"lengths": steps - jnp.arange(rows)},
            {"resets": normal(3, rows, steps) > 2},
        )
        fields = {"none": {}, "lengths": lengths, "resets": resets, "both": lengths | resets}
        ms = milliseconds(
            {k: gradient(model, params, batch._replace(**v)) for k, v in fields.items()}
        )
        ratios = (f"{ms[name] / ms['none']:.2f}" for name in ("lengths", "resets", "both"))
        print(f"  {cell.__name__}({units}), {rows} rows:", *ratios)


def plain_forward(params, inputs):
    """A hand-written scan with no transposes in its body."""
    (weights,) = params
    W = jnp.concatenate([weights["W"], weights["U"]], 1).T

    def step(state, u):
        state = peers.lstm_gates(jnp.concatenate([state[0], u], -1) @ W + weights["b"], state)
        return state, state[0]

    start = (jnp.zeros((inputs.shape[1], W.shape[1] // 4)),) * 2
    return lax.scan(step, start, inputs)


def forward_alone(shapes):
    print("The forward pass of an LSTM, in times as fast as each peer")
    speeds = collections.defaultdict(list)
    for steps, rows, units in shapes:
        model = jb.Network(jb.LSTM(units))
        params, batch = problem(model, steps, rows)
        time_major = batch.inputs.swapaxes(0, 1)
        others = {"a plain scan": Compiled(plain_forward, params, time_major)}
        if importlib.util.find_spec("torch"):
            others["torch"] = peers.torch_forward("LSTM", params[0], time_major)
        ms = milliseconds({"ours": Compiled(model.apply, params, batch.inputs), **others})
        for name in others:
            speeds[name].append(ms[name] / ms["ours"])
        each = (f"{name} {own[-1]:.2f}" for name, own in speeds.items())
        print(f"  {(steps, rows, units)}: {ms['ours']:.2f} ms,", ", ".join(each))
    for name, own in speeds.items():
        print(f"  Over {name}: {geometric_mean(own):.2f} (least {min(own):.2f})")


def bfloat16(shapes):
    print("bfloat16 products, LSTM")
    for steps, rows, units in shapes:
        model = jb.Network(jb.LSTM(units))
        given = model, *problem(model, steps, rows)
        exact, rough = gradient(*given), gradient(*given, method=jb.BPTT(bfloat16=True))
        ms = milliseconds({"exact": exact, "rough": rough})
        ours, true = rough()[1], exact()[1]
        error = optax.tree.norm(optax.tree.sub(ours, true)) / optax.tree.norm(true)
        print(
            f"  {(steps, rows, units)}: {ms['exact'] / ms['rough']:.2f} times as fast, "
            f"gradient off by {error:.1e} of its norm"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--brief", action="store_true", help="tiny shapes")
    brief = parser.parse_args().brief
    print(timing.hardware())
    long_sequences([20] if brief else [2000, 200_000])
    cost_of_lengths(*((10, [(2, 4)]) if brief else (1000, [(16, 32), (32, 128)])))
    forward_alone(timing.BRIEF if brief else timing.GRID)
    bfloat16(timing.BRIEF if brief else timing.GRID[-3:])


if __name__ == "__main__":
    main()
