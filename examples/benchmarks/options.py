"""What long sequences, lengths, a forward pass alone, bfloat16 and the fit loop cost.

    python examples/benchmarks/options.py

Needs flax.
"""

import argparse
import functools
import time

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
    print(f"Time with lengths over time without, {steps} steps")
    for cell in (jb.Elman, jb.GRU, jb.LSTM):
        for rows, units in shapes:
            model = jb.Network(cell(units), jb.Dense(1))
            params, batch = problem(model, steps, rows)
            ragged = batch._replace(lengths=steps - jnp.arange(rows))
            runs = {
                "full": gradient(model, params, batch),
                "ragged": gradient(model, params, ragged),
            }
            ms = milliseconds(runs)
            print(
                f"  {model.layers[0].__class__.__name__}({units}), {rows} rows: "
                f"{ms['ragged'] / ms['full']:.2f}"
            )


def plain_forward(cell, params, inputs):
    """A hand-written scan with no transposes in its body."""
    (weights,) = params
    W = jnp.concatenate([weights["W"], weights["U"]], 1).T
    gates = peers.lstm_gates if isinstance(cell, jb.LSTM) else peers.elman_gates

    def step(state, u):
        state = gates(jnp.concatenate([state[0], u], -1) @ W + weights["b"], state)
        return state, state[0]

    start = tuple(jax.tree.leaves(jb.Network(cell).initial_state(params, len(inputs))))
    state, outputs = lax.scan(step, start, inputs.swapaxes(0, 1))
    return outputs.swapaxes(0, 1), state


def forward_alone(shapes):
    ratios = []
    for steps, rows, units in shapes:
        for cell in (jb.Elman(units), jb.LSTM(units)):
            model = jb.Network(cell)
            params, batch = problem(model, steps, rows)
            ours = Compiled(model.apply, params, batch.inputs)
            plain = Compiled(functools.partial(plain_forward, cell), params, batch.inputs)
            ms = milliseconds({"ours": ours, "plain": plain})
            ratios.append(ms["plain"] / ms["ours"])
    print(
        f"Forward pass: {geometric_mean(ratios):.2f} times as fast as a plain scan "
        f"(least {min(ratios):.2f})"
    )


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


def fit_loop(steps):
    """Against one bare `lax.scan`. A short run is taken from a long one to cancel compiling."""
    model, optimizer = jb.Network(jb.GRU(32), jb.Dense(1)), optax.adam(1e-3)
    params, data = problem(model, 20, 512, 4)
    trainer = jb.trainer(model, optimizer)

    def bare(state, batch):
        return lax.scan(lambda s, _: (trainer.step(s, batch)[0], None), state, length=steps)[0]

    def seconds(count):
        start = time.perf_counter()
        jb.fit(model, data, optimizer, count, batch_size=16, progress=False)
        return time.perf_counter() - start

    run = Compiled(bare, trainer.init(params, KEY), jax.tree.map(lambda x: x[:16], data))
    seconds(1)
    times = [(seconds(steps + 1), seconds(1), milliseconds({"": run}, 1)[""]) for _ in range(3)]
    long, short, ms = map(min, zip(*times))
    print(
        f"fit, GRU(32), 16 rows of 20 steps: {1e3 * (long - short) / ms:.2f} times the bare "
        f"steps' {1e3 * ms / steps:.0f} us"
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
    fit_loop(5 if brief else 10_000)


if __name__ == "__main__":
    main()
