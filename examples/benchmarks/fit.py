"""What `fit` costs beside the bare compiled steps, from arrays, from a file and from loaders.

    python examples/benchmarks/fit.py

Needs torch and grain. The bare steps are one `lax.scan` of the trainer's step, on a batch that is
on the device. They run in `fit`'s callback, so that the two take turns and drift hits both alike.
"""

import argparse
import tempfile
import time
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


class Slices(torch.utils.data.Dataset):
    """Whole batches at a time, which spares torch stacking their rows."""

    def __init__(self, pairs):
        self.pairs = pairs

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, i):
        return self.pairs[i]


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
        "torch, by batch": {"data": torch.utils.data.DataLoader(Slices(pairs), None, True)},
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--brief", action="store_true", help="tiny shapes")
    brief, random = parser.parse_args().brief, np.random.default_rng(0)
    print(timing.hardware())
    torch.set_num_threads(1)  # Its idle threads would spin on the cores that train.
    for i, (cell, rows, steps, features) in enumerate([(jb.GRU(2), 2, 3, 1)] if brief else JOBS):
        model, shape = jb.Network(cell, jb.Dense(1)), (BATCHES * rows, steps)
        inputs, targets = (random.standard_normal((*shape, n), np.float32) for n in (features, 1))
        bare = bare_steps(model, jax.device_put(jb.Batch(inputs[:rows], targets[:rows])))
        with tempfile.TemporaryDirectory() as folder:
            kinds = sources(inputs, targets, rows, Path(folder))
            ratios = [over_bare(model, x, bare, 2 if brief else 10) for x in kinds.values()]
        if not i:
            timing.print_row("Cell, rows x steps x features", "Bare ms", *kinds, header=True)
        name = f"{type(cell).__name__}({cell.size}), {rows} x {steps} x {features}"
        timing.print_row(name, min(seconds(lambda: bare(20)) for _ in range(5)) * 50, *ratios)  # noqa: B023


if __name__ == "__main__":
    main()
