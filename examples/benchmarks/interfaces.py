"""Each public interface beside the obvious alternative, on an input and on ten times as much.

    python examples/benchmarks/interfaces.py [--only pad windows]

Ours are called as a user would call them, and outside `jax.jit` unless the name says otherwise.
The alternatives that are written in JAX are jitted. The sizes are odd on purpose.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import alternatives
import jax
import numpy as np
import optax
import pandas as pd
import scipy.signal
import torch
from timing import milliseconds

import jax_bptt as jb
from jax_bptt.cli.table import read_table

KEY, RANDOM = jax.random.key(0), np.random.default_rng(0)
CASES = {}


def case(alternative, size):
    """Register a function from a size to our call and the alternative's."""
    return lambda function: CASES.setdefault(function.__name__, (function, alternative, size))


def normal(*shape):
    return RANDOM.normal(size=shape).astype("float32")


def problem(units, rows, steps, features=3):
    model = jb.Network(jb.Elman(units), jb.Dense(1))
    batch = jb.Batch(normal(rows, steps, features), normal(rows, steps, 1))
    return model, model.init(KEY, features), batch


@case("jax.grad of lax.scan", 310)
def classic(steps):
    given = normal(45, 45) / 9, normal(45), normal(steps, 2)
    return lambda: jb.classic.gradient(*given, [0, 1]), lambda: alternatives.classic(*given)


@case("lax.scan", 130)
def scan_in_jit(steps):
    _, params, batch = problem(75, 11, steps)
    ours, theirs = (alternatives.gradient_by(scan) for scan in (jb.scan, jax.lax.scan))
    return lambda: ours(params, batch), lambda: theirs(params, batch)


@case("jax.grad by added zeros", 130)
def adjoint(steps):
    model, *given = problem(75, 11, steps)
    return lambda: jb.adjoint(model, *given), lambda: alternatives.adjoint(*given)


@case("jax.jacfwd of lax.scan", 330)
def rtrl(steps):
    model, *given = problem(13, 3, steps)
    return (
        lambda: jb.value_and_grad(model, *given, method=jb.RTRL()),
        lambda: alternatives.forward_mode(*given),
    )


@case("RTRL written by hand", 330)
def online_trainer(steps):
    model, params, batch = problem(13, 1, steps)
    learner = jb.online_trainer(model, optax.adam(1e-3))
    state = learner.init(params)
    return lambda: learner.step(state, batch), lambda: alternatives.online(params, batch)


@case("BPTT", 3300)
def parallel(steps):
    given = problem(5, 1, steps)
    return (
        lambda: jb.value_and_grad(*given, method=jb.Parallel()),
        lambda: jb.value_and_grad(*given),
    )


@case("jax.jacfwd and a solve", 710)
def levenberg_marquardt(steps):
    model, params, batch = problem(9, 3, steps)
    trainer = jb.levenberg_marquardt(model)
    state = trainer.init(params)
    return lambda: trainer.step(state, batch), lambda: alternatives.gauss_newton(params, batch)


@case("jax.grad by added zeros", 130)
def gradient_reach(steps):
    model, *given = problem(75, 11, steps)
    return lambda: jb.analysis.gradient_reach(model, *given), lambda: alternatives.reach(*given)


@case("scipy.optimize.root", 21)
def fixed_points(count):
    model, params, _ = problem(37, 1, 1)
    params, starts = jax.tree.map(lambda w: 1.5 * w, params), normal(count, 37)
    return (
        lambda: jb.analysis.fixed_points(model, params, np.ones(3), (starts,)),
        lambda: alternatives.fixed_points(params[0], np.ones(3), starts),
    )


@case("a loop in NumPy", 430)
def lyapunov_spectrum(steps):
    model, params, batch = problem(37, 1, steps)
    return (
        lambda: jb.analysis.lyapunov_spectrum(model, params, batch.inputs),
        lambda: alternatives.lyapunov_spectrum(params[0], batch.inputs[0]),
    )


@case("torch's pad_sequence", 1900)
def pad(count):
    rows = [normal(n, 7) for n in RANDOM.integers(5, 90, count)]
    stack = torch.nn.utils.rnn.pad_sequence
    return lambda: jb.pad(rows), lambda: stack([*map(torch.from_numpy, rows)], batch_first=True)


@case("sliding_window_view and a copy", 270_000)
def windows(steps):
    arrays, view = (normal(steps, 7), normal(steps, 1)), np.lib.stride_tricks.sliding_window_view
    return (
        lambda: jb.windows(*arrays, length=90, warmup=13),
        lambda: [view(x, 103, 0)[::90].swapaxes(1, 2).copy() for x in arrays],
    )


@case("np.savez and np.load", 1300)
def save_and_load(features):
    model, params, _ = problem(310, 1, 1, features)

    def ours():
        jb.save(FOLDER / "ours.npz", model, params)
        return jb.load(FOLDER / "ours.npz")[1]

    def theirs():
        np.savez(FOLDER / "theirs.npz", *jax.tree.leaves(params))
        with np.load(FOLDER / "theirs.npz") as arrays:
            return [jax.numpy.asarray(x) for x in arrays.values()]

    return ours, theirs


def csv_case(rows, times, **options):
    columns = {name: normal(rows).round(4) for name in ("valve", "level", "flow", "spare")}
    pd.DataFrame({"time": times, **columns}).to_csv(path := FOLDER / "run.csv", index=False)
    return lambda: read_table(path, ["valve", "level"]), lambda: pd.read_csv(path, **options)


@case("pandas.read_csv", 17_000)
def csv_of_numbers(rows):
    return csv_case(rows, np.arange(rows) / 20)


@case("pandas.read_csv", 17_000)
def csv_with_dates(rows):
    return csv_case(rows, pd.date_range("2026-03-14", periods=rows, freq="s"), parse_dates=[0])


def plant_and_system():
    u = normal(600)
    plant = jb.identify(u, scipy.signal.lfilter([0, 1], [1, -1.2, 0.5], u), progress=False)
    linear = plant.linearize(0)
    return plant, (linear.A, linear.B, linear.C, linear.D)


@case("scipy.signal.dlsim", 7300)
def simulate(samples):
    (plant, system), u = plant_and_system(), normal(samples)
    return lambda: plant.simulate(u, u), lambda: scipy.signal.dlsim((*system, 1), u)


@case("A x + B u in NumPy", 73)
def plant_step(samples):
    (plant, (A, B, C, D)), inputs = plant_and_system(), normal(samples, 1)
    rest = plant.rest(0)

    def run(step, state):
        for u in inputs:
            state = step(state, u)[1]

    return (
        lambda: run(plant.step, rest),
        lambda: run(lambda x, u: (C @ x + D @ u, A @ x + B @ u), np.zeros(len(A))),
    )


def process_seconds(*arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - began


def measure(make, size, rounds):
    """The seconds of our first call, and the milliseconds of later ones and of the alternative."""
    ours, theirs = (lambda call=call: jax.block_until_ready(call()) for call in make(size))
    began = time.perf_counter()
    ours()
    first = time.perf_counter() - began
    return first, *milliseconds({"ours": ours, "theirs": theirs}, rounds).values()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=CASES, help="some of the interfaces")
    parser.add_argument("--brief", action="store_true", help="two interfaces, for one round")
    args = parser.parse_args()
    print(f"{'':20}{'size':>8}{'first s':>9}{'ms':>10}{'speed':>7}{'10x ms':>10}{'speed':>7}  over")
    for name in ["classic", "pad"] if args.brief else args.only or CASES:
        (make, alternative, size), rounds = CASES[name], 1 if args.brief else 3
        first, *small = measure(make, size, rounds)
        large = measure(make, 10 * size, rounds)[1:]
        times = "".join(f"{ours:10.2f}{theirs / ours:7.2f}" for ours, theirs in (small, large))
        print(f"{name:20}{size:8}{first:9.2f}{times}  {alternative}", flush=True)
    if not (args.only or args.brief):
        for modules in "jax_bptt", "jax, optax, chex":
            seconds = min(process_seconds("-c", f"import {modules}") for _ in range(3))
            print(f"import {modules}: {seconds:.2f} s")
        print(f"The demo: {process_seconds('-m', 'jax_bptt', 'demo'):.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        FOLDER = Path(folder)
        main()
