"""What `fit` costs beside the bare compiled steps, from arrays, from a file and from loaders.

    python examples/benchmarks/fit.py

Needs torch and grain. The bare steps are one compiled loop of the trainer's step, on one batch.
They run in `fit`'s callback, so that the two take turns and drift hits both alike.
"""

import argparse
import itertools
import tempfile
import time
from functools import partial, reduce
from pathlib import Path

import grain
import jax
import numpy as np
import optax
import timing
import torch
from jax import lax

import jax_bptt as jb

KEY, OPTIMIZER, BATCHES = jax.random.key(0), optax.adam(1e-3), 256

# (cell, rows, steps, features)
JOBS = [
    (jb.GRU(32), 16, 20, 4),
    (jb.GRU(64), 32, 100, 8),
    (jb.LSTM(256), 4, 20, 64),
    (jb.Elman(96), 45, 130, 21),
    (jb.LSTM(512), 8, 16, 128),
    (jb.LSTM(128), 64, 100, 32),
]


def problem(rows, steps, features):
    random = np.random.default_rng(0)
    return tuple(random.standard_normal((rows, steps, n), np.float32) for n in (features, 1))


def sources(inputs, targets, rows, folder):
    """The arguments of `fit` for each kind of data."""
    pairs = list(zip(np.split(inputs, BATCHES), np.split(targets, BATCHES)))
    np.save(folder / "inputs.npy", inputs)
    mapped = np.load(folder / "inputs.npy", mmap_mode="r")
    each_row = torch.utils.data.TensorDataset(*map(torch.from_numpy, (inputs, targets)))
    return {
        "Arrays": {"data": (inputs, targets), "batch_size": rows},
        "File": {"data": (mapped, targets), "batch_size": rows},
        "List": {"data": pairs},
        "torch, by batch": {"data": torch.utils.data.DataLoader(pairs, None, shuffle=True)},
        "torch, by row": {"data": torch.utils.data.DataLoader(each_row, rows, shuffle=True)},
        "grain, by batch": {"data": grain.MapDataset.source(pairs).shuffle(0)},
    }


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def over_bare(model, options, bare, turns):
    """The median over the turns of `fit`'s time per step over the bare steps'."""
    ratios, last = [], None

    def take_turn(run):
        nonlocal last
        if last:
            took, steps = time.perf_counter() - last[0], run.step - last[1]
            ratios.extend([took / seconds(lambda: bare(steps))] * steps)
        last = time.perf_counter(), run.step, (last[2] if last else 0) + 1
        return last[2] > turns

    jb.fit(model, optimizer=OPTIMIZER, steps=10**9, callback=take_turn, progress=False, **options)
    return float(np.median(ratios))


def bare_steps(model, batch):
    trainer = jb.trainer(model, OPTIMIZER)
    state = trainer.init(model.init(KEY, batch.inputs.shape[-1]))

    @jax.jit
    def run(state, batch, count):
        return lax.fori_loop(0, count, lambda _, state: trainer.step(state, batch)[0], state)

    jax.block_until_ready(run(state, batch, 1))
    return lambda count: jax.block_until_ready(run(state, batch, count))


def kinds_of_data(jobs, turns):
    for i, (cell, rows, steps, features) in enumerate(jobs):
        model = jb.Network(cell, jb.Dense(1))
        inputs, targets = problem(BATCHES * rows, steps, features)
        bare = bare_steps(model, jax.device_put(jb.Batch(inputs[:rows], targets[:rows])))
        with tempfile.TemporaryDirectory() as folder:
            kinds = sources(inputs, targets, rows, Path(folder))
            cells = [f"{over_bare(model, x, bare, turns):.2f}{alone(x)}" for x in kinds.values()]
        if not i:
            timing.print_row("Cell, rows x steps x features", "Bare ms", *kinds, header=True)
        name = f"{type(cell).__name__}({cell.size}), {rows} x {steps} x {features}"
        timing.print_row(name, timing.milliseconds({"": partial(bare, 50)}, 3)[""] / 50, *cells)


def alone(options):
    """The milliseconds that a loader itself takes for a batch."""
    if isinstance(loader := options["data"], tuple | list):
        return ""
    return f" ({1e3 * seconds(lambda: sum(1 for _ in loader)) / BATCHES:.2f})"


def other_ways(cell, rows, steps, features, turns):
    model, (inputs, targets) = (
        jb.Network(cell, jb.Dense(1)),
        problem(BATCHES * rows, steps, features),
    )
    params, first = model.init(KEY, features), jb.Batch(inputs[:rows], targets[:rows])
    options = {"data": (inputs, targets), "batch_size": rows, "params": params}
    objective = lambda params, batch, key: jb.evaluate(model, params, batch, key=key)  # noqa: E731
    ratio = over_bare(objective, options, bare_steps(model, jax.device_put(first)), turns)
    print(f"An objective, from arrays: {ratio:.2f} times the bare steps")

    lengths = np.random.default_rng(0).integers(steps // 4 + 1, 2 * steps, 40)
    batches = [problem(rows, n, features) for n in lengths]
    trainer = jb.trainer(model, OPTIMIZER)
    state, step = trainer.init(params), jax.jit(lambda *x: trainer.step(*x)[0])
    on_device = itertools.cycle(jax.device_put(batches))

    def one_by_one(count):
        jax.block_until_ready(reduce(step, itertools.islice(on_device, count), state))

    theirs = seconds(lambda: one_by_one(len(batches)))
    ours = seconds(lambda: jb.fit(model, batches, OPTIMIZER, epochs=1))
    ratio = over_bare(model, {"data": batches}, one_by_one, 6 * turns)
    print(
        f"{len(set(lengths))} lengths: {ratio:.2f} times a jitted step for each length. "
        f"The first pass takes {ours:.1f} s against {theirs:.1f} s"
    )

    metrics = {"loss": jb.losses.squared_error}
    for data in first, jb.Batch(inputs, targets):
        ms = timing.milliseconds(
            {
                "predict": partial(jb.predict, model, params, data.inputs),
                "apply": lambda data=data: np.asarray(model.apply(params, data.inputs)[0]),
                "score": partial(jb.score, model, params, data, metrics),
                "evaluate": lambda data=data: float(jb.evaluate(model, params, data)),
            },
            3,
        )
        print(f"{len(data.inputs)} rows:", ", ".join(f"{k} {x:.2f} ms" for k, x in ms.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--brief", action="store_true", help="tiny shapes")
    jobs, turns = ([(jb.GRU(2), 2, 2, 1)], 2) if parser.parse_args().brief else (JOBS, 12)
    print(timing.hardware())
    torch.set_num_threads(1)  # Its idle threads would spin on the cores that train.
    kinds_of_data(jobs, turns)
    other_ways(*jobs[:2][-1], turns)


if __name__ == "__main__":
    main()
