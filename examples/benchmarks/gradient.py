"""One float32 loss and gradient, against hand-written scans, flax and torch.

    python examples/benchmarks/gradient.py [--chart speed.png]
    python examples/benchmarks/gradient.py --random 1

Needs flax. torch is timed if it is installed.
"""

import argparse
import functools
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
TICKS = [1, 2, 5, 10, 30, 100]


def problem(kind, steps, batch, units):
    model = jb.Network(getattr(jb, kind)(units))
    params = model.init(jax.random.key(0), INPUTS)
    return model, params, jb.Batch(normal(1, batch, steps, INPUTS), normal(2, batch, steps, units))


def measure(kind, shape):
    model, params, data = problem(kind, *shape)
    given = kind, params[0], data.inputs.swapaxes(0, 1), data.targets.swapaxes(0, 1)
    ours, scans = (
        Compiled(functools.partial(jb.value_and_grad, model, method=method), params, data)
        for method in (jb.BPTT(), jb.BPTT(kernel=False))
    )
    others = {
        "scan": peers.hand_written(*given, before=False),
        "scan, inputs first": peers.hand_written(*given, before=True),
        "flax": peers.flax_rnn(*given),
    }
    if importlib.util.find_spec("torch"):
        others["torch"] = peers.torch_rnn(*given)
    for name, (run, gradient) in others.items():
        timing.require_agreement(name, gradient(run()), np.asarray(ours()[1][0]["W"]))
    runs = {"ours": ours, "no kernel": scans, **{name: run for name, (run, _) in others.items()}}
    runs["product"], product_flop = timing.large_product()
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
        "torch": ms.get("torch", np.nan) / ms["ours"],
        "no kernel": ms["no kernel"] / ms["ours"],
        "floats": " / ".join(f"{x.temporary_bytes / floats:.1f}" for x in (ours, scans, flax)),
        "compile": ours.compile_seconds - scans.compile_seconds,
        "rate": f"{flop / ms['ours'] / 1e6:.0f} / {product_flop / ms['product'] / 1e6:.0f}",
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
        ax.set_xticks(TICKS, map(str, TICKS))
        ax.set_yticks(y, [str(row["shape"]) for row in own])
    axes[0, 0].invert_yaxis()
    axes[0, 0].set_ylabel("(steps, batch, units)")
    axes[0, -1].legend(loc="lower right")
    figure.suptitle(f"Loss and gradient, {timing.hardware()}")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cells", nargs="+", choices=GATES, default=list(GATES))
    parser.add_argument("--random", type=int, metavar="SEED", help="odd shapes, not the grid")
    parser.add_argument("--chart", help="where to save a chart")
    parser.add_argument("--brief", action="store_true", help="one tiny shape")
    args = parser.parse_args()

    print(timing.hardware(), "\n")
    ratios = "Over best JAX peer", "Over torch", "Over kernel=False"
    rest = (
        "Floats, ours / kernel=False / flax",
        "Extra s to compile",
        "GFLOP/s, ours / a large product",
    )
    print_row("Cell", "Shape", "ms", *ratios, *rest, header=True)
    shapes = timing.GRID if args.random is None else timing.odd_shapes(args.random)
    rows = []
    for kind, shape in itertools.product(args.cells, timing.BRIEF if args.brief else shapes):
        rows.append(measure(kind, shape))
        print_row(*rows[-1].values())
    print()
    for cells in [[cell] for cell in args.cells] + [args.cells]:
        own = [row for row in rows if row["cell"] in cells]
        for peer in ("JAX", "torch", "no kernel"):
            speeds = [row[peer] for row in own]
            mean, least = geometric_mean(speeds), min(speeds)
            print(f"{', '.join(cells)} over {peer}: {mean:.2f} (least {least:.2f})")
    extra = [row["compile"] for row in rows]
    print(f"The kernel takes {np.mean(extra):.2f} s more to compile (most {max(extra):.2f})")
    if args.chart:
        draw(rows, args.chart)


if __name__ == "__main__":
    main()
