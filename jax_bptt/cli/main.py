"""The `jax-bptt` command."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. An error is one line, and a non-zero result."""
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"Note: {message}")
            if options.command == "demo":
                from jax_bptt.cli.demo import demo

                return demo()
            from jax_bptt.cli import commands

            return commands.fit(options) if options.command == "fit" else commands.simulate(options)
    except (ValueError, OSError) as error:
        print("jax-bptt:", " ".join(str(error).splitlines()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jax-bptt: interrupted.", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jax-bptt", description="Recurrent networks, trained by the adjoint.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="check the gradient, train a network and identify a machine")
    fit = commands.add_parser("fit", help="identify a machine from CSV recordings")
    simulate = commands.add_parser("simulate", help="run an identified machine on a CSV's inputs")
    simulate.add_argument("model", type=Path, help="a file from `fit`")
    simulate.add_argument("data", type=Path, help="a CSV file with one row per sample")
    fit.add_argument("data", type=Path, nargs="+", help="a CSV file for each recording")
    for command in (fit, simulate):
        add = command.add_argument
        for side in ("inputs", "outputs"):
            meaning = "the columns' names, or their numbers from 1"
            add(f"--{side}", nargs="+", metavar="NAME", required=command is fit, help=meaning)
        add(
            "--rows",
            type=_rows,
            default=slice(None),
            metavar="A:B",
            help="data rows from 0, B excluded",
        )
        add("--missing", metavar="VALUE", help="a value that stands for no measurement")
        add(
            "--decimal",
            choices=[".", ","],
            metavar="MARK",
            help="the decimal mark, if it is in doubt",
        )
        add("--no-stamps", action="store_true", help="take the rows as evenly spaced")
        add("--plot", type=Path, metavar="FILE", help="draw measured against simulated")
        add("--force", action="store_true", help="replace files that this command did not write")
    fit.add_argument("--model", type=Path, required=True, metavar="FILE", help="where to save it")
    fit.add_argument("--seed", type=int, default=0, help="the same seed gives the same model")
    fit.add_argument("--quick", action="store_true", help="try fewer models")
    warmup = "rows whose measured outputs set the initial state (50, or twice the delay)"
    simulate.add_argument("--warmup", type=int, metavar="N", help=warmup)
    simulate.add_argument("--to", type=Path, metavar="FILE", help="write times and outputs as CSV")
    return parser


def _rows(text: str) -> slice:
    first, colon, stop = text.partition(":")
    if not colon or not all(end.isdecimal() for end in (first, stop) if end):
        raise argparse.ArgumentTypeError(f"expected A:B, such as 0:1000 or 500:, but got {text!r}")
    return slice(int(first) if first else None, int(stop) if stop else None)
