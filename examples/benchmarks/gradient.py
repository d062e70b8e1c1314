"""One float32 loss and gradient, against hand-written scans, flax and torch.

    python examples/benchmarks/gradient.py [--chart speed.png]
    JAX_NUM_CPU_DEVICES=2 python examples/benchmarks/gradient.py --split --cells LSTM

Needs flax. torch is timed if it is installed.
"""

import argparse
import importlib.util
import itertools
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU.

import jax
import numpy as np
import peers
import timing
from timing import INPUTS, Compiled, geometric_mean, normal, print_row

import jax_bptt as jb

GATES = {"Elman": 1, "GRU": 3, "LSTM": 4}


def problem(kind, steps, batch, units):
    model = jb.Network(getattr(jb, kind)(units))
    params = model.init(jax.random.key(0), INPUTS)
    return model, params, jb.Batch(normal(1, batch, steps, INPUTS), normal(2, batch, steps, units))


def on_devices(params, data):
    """The weights on every device and the rows split over them, as in a training loop."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("batch",))
    whole, rows = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("batch")))
    return mesh, jax.device_put(params, whole), jax.device_put(data, rows)


def measure(kind, shape, split):
    model, params, data = problem(kind, *shape)
    given = kind, params[0], data.inputs.swapaxes(0, 1), data.targets.swapaxes(0, 1)
    mesh = None
    if split and shape[1] % jax.device_count() == 0:
        mesh, params, data = on_devices(params, data)
    ours = Compiled(lambda p, batch: jb.value_and_grad(model, p, batch, mesh=mesh), params, data)
    others = {
        "scan": peers.hand_written(*given, before=False),
        "scan, inputs first": peers.hand_written(*given, before=True),
        "flax": peers.flax_rnn(*given),
    }
    if importlib.util.find_spec("torch"):
        others["torch"] = peers.torch_rnn(*given)
    for name, (run, gradient) in others.items():
        timing.require_agreement(name, gradient(run()), np.asarray(ours()[1][0]["W"]))
    runs = {"ours": ours, **{name: run for name, (run, _) in others.items()}}
    ms = timing.milliseconds(runs)
    steps, batch, units = shape
    floats, flax = 4 * steps * batch * units, runs["flax"]
    # Forward, adjoint and weight gradient for W; forward and weight gradient for U.
    flop = 2 * steps * batch * GATES[kind] * units * (3 * units + 2 * INPUTS)
    return {
        "cell": kind,
        "shape": shape,
        "ms": ms["ours"],
        "JAX": min(ms[name] for name in ("scan", "scan, inputs first", "flax")) / ms["ours"],
        "flax": ms["flax"] / ms["ours"],
        "torch": ms.get("torch", np.nan) / ms["ours"],
        "floats": f"{ours.temporary_bytes / floats:.1f} / {flax.temporary_bytes / floats:.1f}",
        "compile": ours.compile_seconds() / flax.compile_seconds(),
        "GFLOP/s": flop / ms["ours"] / 1e6,
    }


def draw(rows, path):
    import matplotlib.pyplot as plt

    cells = list(dict.fromkeys(row["cell"] for row in rows))
    figure, axes = plt.subplots(
        1, len(cells), figsize=(11, 3.8), sharex=True, sharey=True, squeeze=False, layout="tight"
    )
    for ax, cell in zip(axes[0], cells):
        own = [row for row in rows if row["cell"] == cell]
        y = np.arange(len(own))
        for shift, peer, label in [(-0.2, "JAX", "best JAX peer"), (0.2, "torch", "torch")]:
            ax.barh(y + shift, [row[peer] - 1 for row in own], 0.38, left=1, label=label)
        ax.axvline(1, color="black", linewidth=0.8)
        ax.set(xscale="log", title=cell, xlabel="times as fast as the peer")
        ax.set_xticks([0.5, 1, 2, 5, 10, 30], ["0.5", "1", "2", "5", "10", "30"])
        ax.set_yticks(y, [str(row["shape"]) for row in own])
    axes[0, 0].invert_yaxis()
    axes[0, 0].set_ylabel("(steps, batch, units)")
    axes[0, -1].legend(loc="lower right")
    figure.suptitle(f"Loss and gradient, {timing.hardware()}")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cells", nargs="+", choices=GATES, default=list(GATES))
    parser.add_argument("--split", action="store_true", help="split the batch over all devices")
    parser.add_argument("--chart", help="where to save a chart")
    parser.add_argument("--brief", action="store_true", help="one tiny shape")
    args = parser.parse_args()

    rate = timing.product_rate()
    print(f"{timing.hardware()}, {rate:.0f} GFLOP/s in a large product\n")
    ratios = "best JAX peer", "flax", "torch"
    rest = "Floats, ours / flax", "Compile time / flax's", "Share of product rate"
    print_row("Cell", "Shape", "ms", *(f"Speed / {r}" for r in ratios), *rest, header=True)
    rows = []
    for kind, shape in itertools.product(args.cells, timing.BRIEF if args.brief else timing.GRID):
        rows.append(measure(kind, shape, args.split))
        *cells, achieved = rows[-1].values()
        print_row(*cells, f"{achieved / rate:.0%}")
    print()
    for cells in [[cell] for cell in args.cells] + [args.cells]:
        own = [row for row in rows if row["cell"] in cells]
        means = {peer: geometric_mean(row[peer] for row in own) for peer in ("JAX", "torch")}
        print(
            f"{', '.join(cells)}: {means['JAX']:.2f} times the best JAX peer "
            f"(least {min(row['JAX'] for row in own):.2f}), {means['torch']:.2f} times torch"
        )
    compile_times = [row["compile"] for row in rows]
    print(
        f"Compile time: {geometric_mean(compile_times):.2f} of flax's "
        f"(most {max(compile_times):.2f})"
    )
    if args.chart:
        draw(rows, args.chart)


if __name__ == "__main__":
    main()
