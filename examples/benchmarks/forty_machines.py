"""`jb.identify` with its defaults on 40 generated machines, each judged on a fresh recording.

    python examples/benchmarks/forty_machines.py --seed 1

A model fails if its error is over 1.5 times that of the best linear model of low order, or if it
is over 3 times the reported error and there was no warning.
"""

import argparse
import time
import warnings

import linear_peer
import machines
import numpy as np

import jax_bptt as jb


def judge(case):
    """Seconds, the plant, and its worst error over the peer's and over the reported one."""
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        plant = jb.identify(*case.recording, progress=False)
    seconds, (u, y) = time.perf_counter() - began, case.fresh
    warmup = max(50, 2 * int(case.delays.max()) + 2)
    error = np.sqrt(np.mean((plant.simulate(u, y, warmup) - y)[warmup:] ** 2, 0))
    peer = linear_peer.least_errors(case.recording, case.fresh, case.delays, warmup)
    return seconds, plant, (error / peer).max(), (error / plant.held_out.rmse).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0, help="which 40 machines")
    parser.add_argument("--only", type=int, nargs="+", default=range(40), help="their numbers")
    parser.add_argument("--brief", action="store_true", help="only the first")
    args = parser.parse_args()
    print(f"{'':50}{'rows':>6}{'seconds':>8}{'model':>10}{'/ linear':>9}{'/ reported':>11}")
    failures = 0
    for number in [0] if args.brief else args.only:
        case = machines.case(number, args.seed)
        seconds, plant, over_peer, over_reported = judge(case)
        fails = over_peer > 1.5 or (over_reported > 3 and not plant.cautions)
        failures += fails
        kind = "linear" if plant.is_linear else "nonlinear"
        print(
            f"{number:2} {case.name:47}{len(case.fresh[0]):6}{seconds:8.0f}"
            f"{kind:>10}{over_peer:9.2f}{over_reported:11.2f}",
            *["warned"] * bool(plant.cautions),
            *["FAILS"] * int(fails),
            flush=True,
        )
    print(f"{failures} failed.")


if __name__ == "__main__":
    main()
