"""`jb.identify` with its defaults, on two records from nonlinearbenchmark.org.

    python examples/benchmarks/identification.py tanks cascaded_tanks.csv
    python examples/benchmarks/identification.py silverbox silverbox.csv

Cascaded Tanks is by Schoukens, Mattsson, Wigren and Noël (doi:10.4121/12960104), and
Silverbox by Wigren and Schoukens (2013). Each test is a free simulation, whose first 50
measured outputs set the state and are not scored.
"""

import argparse
import time

import numpy as np
import pandas as pd

import jax_bptt as jb


def tanks(table):
    return (table.uEst, table.yEst), {"test": (table.uVal, table.yVal)}, (1, "V"), 5


def silverbox(table):
    def rows(first, stop):
        return table.V1[first:stop], table.V2[first:stop]

    tests = {
        "multisine": rows(105712, 127400),
        "arrow": rows(100, 40575),
        "no extrapolation": rows(100, 32100),
    }
    return rows(40650, 105712), tests, (1000, "mV"), 1


def main():
    records = {"tanks": tanks, "silverbox": silverbox}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("record", choices=records)
    parser.add_argument("data", help="its CSV file")
    parser.add_argument("--brief", action="store_true", help="one quick fit to 300 samples")
    parser.add_argument("--repeat", type=int, default=1, help="fit so many copies, for timing")
    args = parser.parse_args()
    train, tests, (scale, unit), seeds = records[args.record](pd.read_csv(args.data))
    errors = {name: [] for name in tests}
    for seed in range(1 if args.brief else seeds):
        began = time.perf_counter()
        copies = ([x[:300] if args.brief else x] * args.repeat for x in train)
        plant = jb.identify(*copies, seed, quick=args.brief)
        print(f"Seed {seed}: fitted in {time.perf_counter() - began:.0f} s", end="")
        for name, (u, y) in tests.items():
            errors[name].append(scale * np.sqrt(np.mean((plant.simulate(u, y, 50) - y)[50:] ** 2)))
            print(f"; {name} {errors[name][-1]:.3f} {unit}", end="")
        print(flush=True)
    print("Median:", "; ".join(f"{name} {np.median(x):.3f} {unit}" for name, x in errors.items()))


if __name__ == "__main__":
    main()
