"""Whole jobs as users call them, beside the same networks in torch and in flax.

    python examples/benchmarks/jobs.py

A train step is `trainer.step` with Adam, and a prediction is `model.apply` outside `jit`.
Every contender is given NumPy arrays. Each job has a usual size and two others.
"""

import argparse
from typing import NamedTuple

import jax
import job_peers
import numpy as np
import optax
import timing
import torch
from job_peers import TorchModel, tensor
from timing import geometric_mean, print_row

import jax_bptt as jb


class Job(NamedTuple):
    rows: int
    steps: int
    features: int
    units: int
    outputs: int
    cell: str = "LSTM"
    depth: int = 1
    dropout: float = 0.0
    tokens: bool = False
    last: bool = False
    ragged: bool = False

    def __str__(self):
        return f"({self.rows}, {self.steps}), {self.features} to {self.units} to {self.outputs}"


def sizes(*shapes, **settings):
    """A shape is (rows, steps, features, units, outputs)."""
    return [Job(*shape, **settings) for shape in shapes]


TEXT = {"tokens": True, "depth": 2, "dropout": 0.2}
FORECASTS = (64, 168, 8, 64, 24), (23, 96, 5, 40, 12), (150, 72, 19, 112, 48)
TRAINING = {
    "Characters": sizes(
        (32, 100, 64, 256, 65), (12, 61, 48, 150, 97), (50, 80, 100, 384, 40), **TEXT
    ),
    "Words": sizes(
        (20, 35, 200, 200, 10_000), (16, 50, 96, 96, 3001), (32, 25, 300, 300, 20_000), **TEXT
    ),
    "Ragged labels": sizes(
        (64, 100, 12, 64, 9), (25, 47, 30, 36, 4), (100, 150, 40, 144, 20), ragged=True, last=True
    ),
    "Forecast": sizes(*FORECASTS, depth=2, last=True),
    "Forecast with GRUs": sizes(*FORECASTS, depth=2, last=True, cell="GRU"),
}
PREDICTION = {
    "Prediction": sizes((32, 256, 16, 128, 3), (5, 700, 7, 72, 1), (90, 60, 33, 300, 10)),
    "One step with a state": sizes((1, 1, 16, 128, 3), (1, 1, 4, 24, 1), (3, 1, 40, 320, 6)),
}
GENERATION = sizes((1, 200, 64, 256, 65), (8, 120, 24, 100, 97), (4, 50, 128, 128, 5000), **TEXT)
WIDE = Job(32, 1000, 128, 128, 50_000, **TEXT)
BRIEF = {"rows": 2, "steps": 3, "features": 4, "units": 4, "outputs": 3}


def ours(module):
    """The torch module as a network, with a copy of its weights."""
    job, (cells, params) = module.job, jb.interop.from_torch(module.cells)
    values = {name: x.detach().cpu().numpy().copy() for name, x in module.named_parameters()}
    parts = [(jb.Embed(job.outputs, job.features), {"table": values.get("embed.weight")})]
    parts = [*parts * job.tokens, *zip(cells.layers, params), *[(jb.Last(), {})] * job.last]
    parts.append((jb.Dense(job.outputs), {"W": values["dense.weight"], "b": values["dense.bias"]}))
    layers, params = zip(*parts)
    return jb.Network(*layers), jax.device_put(params)


def random_batch(job):
    random, shape = np.random.default_rng(0), (job.rows, job.steps)
    if job.tokens:
        return jb.Batch(*random.integers(job.outputs, size=(2, *shape)))
    inputs = random.normal(size=(*shape, job.features)).astype(np.float32)
    if job.ragged:
        lengths = random.integers(job.steps // 5 + 1, job.steps + 1, job.rows)
        return jb.Batch(inputs, random.integers(job.outputs, size=job.rows), lengths)
    return jb.Batch(inputs, random.normal(size=(job.rows, job.outputs)).astype(np.float32))


def training(job):
    module, batch = TorchModel(job), random_batch(job)
    model, params = ours(module)
    loss = jb.losses.cross_entropy if job.tokens or job.ragged else jb.losses.squared_error
    trainer = jb.trainer(model, optax.adam(1e-3), loss)
    state = [trainer.init(params)]

    def step():
        state[0] = trainer.step(state[0], batch)[0]
        jax.block_until_ready(state[0].params)

    peers = {
        "flax": job_peers.flax_step(job, params, batch),
        "torch": job_peers.torch_step(module, batch),
    }
    for name, (_, first) in peers.items():
        timing.require_agreement(name, first, np.asarray(jb.evaluate(model, params, batch, loss)))
    return {"ours": step} | {name: run for name, (run, _) in peers.items()}


def prediction(job):
    """Single steps hand their state on."""
    module, inputs = TorchModel(job).eval(), random_batch(job).inputs
    model, params = ours(module)
    states = {"ours": None, "torch": None}

    def apply():
        outputs, state = model.apply(params, inputs, states["ours"])
        states["ours"] = state if job.steps == 1 else None
        return np.asarray(outputs)

    @torch.no_grad()
    def forward():
        outputs, state = module(tensor(inputs), state=states["torch"])
        states["torch"] = state if job.steps == 1 else None
        return outputs.cpu().numpy()

    timing.require_agreement("torch", forward(), apply())
    return {"ours": apply, "torch": forward}


def generation(job):
    """The tokens are sampled. The likeliest first ones must agree."""
    module, prompt = TorchModel(job).eval(), random_batch(job).inputs[:, :10]
    (model, params), key = ours(module), jax.random.key(0)
    if (
        job_peers.torch_generate(module, prompt, 2, False) != jb.generate(model, params, prompt, 2)
    ).any():
        raise SystemExit("torch generates other tokens.")
    return {
        "ours": lambda: np.asarray(jb.generate(model, params, prompt, job.steps, key)),
        "torch": lambda: job_peers.torch_generate(module, prompt, job.steps, True),
    }


def wide_vocabulary(job):
    """The peers would hold several copies of all the logits, so this has none."""
    (model, params), batch = ours(TorchModel(job)), random_batch(job)
    trainer = jb.trainer(model, optax.adam(1e-3), jb.losses.cross_entropy)
    step = timing.Compiled(trainer.step, trainer.init(params), batch)
    ms, logits = timing.milliseconds({"step": step}, 1), 4 * batch.inputs.size * job.outputs
    print(
        f"\n{job}: {ms['step'] / 1e3:.1f} s a step, with {step.temporary_bytes / 2**20:.0f} MiB "
        f"of temporaries. The logits would take {logits / 2**20:.0f} MiB."
    )


def measure(prepare, jobs, args):
    """Print a row for each size of each job, and return the speeds over each peer."""
    speeds = {"torch": [], "flax": []}
    for name, all_sizes in jobs.items():
        if args.only and not any(word in name for word in args.only):
            continue
        for job in [all_sizes[0]._replace(**BRIEF)] if args.brief else all_sizes[: args.sizes]:
            torch.manual_seed(0)
            ms = timing.milliseconds(prepare(job), rounds=1 if args.brief else 5)
            found = {peer: ms[peer] / ms["ours"] for peer in speeds if peer in ms}
            print_row(name, job, f"{ms['ours']:.3g}", *(found.get(peer, "") for peer in speeds))
            for peer, speed in found.items():
                speeds[peer].append(speed)
    return speeds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--brief", action="store_true", help="one tiny size of each job")
    parser.add_argument("--sizes", type=int, default=3, help="1 for the usual sizes alone")
    parser.add_argument("--only", nargs="*", help="the jobs that have one of these words")
    args = parser.parse_args()
    print(timing.hardware(), "\n")
    print_row("Job", "Size", "ms", "Over torch", "Over flax", header=True)
    steps, calls = measure(training, TRAINING, args), measure(prediction, PREDICTION, args)
    speeds = {
        "Whole jobs over torch": steps["torch"] + calls["torch"],
        "Train steps over flax": steps["flax"],
        "generate over torch": measure(generation, {"Generate": GENERATION}, args)["torch"],
    }
    for name, values in speeds.items():
        if values:
            print(f"\n{name}: geometric mean {geometric_mean(values):.2f}, worst {min(values):.2f}")
    if not args.only:
        wide_vocabulary(WIDE._replace(**BRIEF) if args.brief else WIDE)


if __name__ == "__main__":
    main()
