"""`identify`: recordings in, a `Plant` out."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_bptt.engine.precision import full_precision
from jax_bptt.identification import recordings
from jax_bptt.identification.plant import Members, Plant, Scores
from jax_bptt.identification.problem import Candidate, Problem
from jax_bptt.identification.recordings import Scaling, Stretch
from jax_bptt.identification.search import Search
from jax_bptt.layers.cells.state_space import StateSpace
from jax_bptt.layers.stateless import Dense
from jax_bptt.network.model import Network
from jax_bptt.training.job import progress_bar
from jax_bptt.training.run import Interrupted

SEARCH_SAMPLES = 2**16
LEAST_SAMPLES = 40
MOST_INPUTS, MOST_OUTPUTS = 32, 8


def identify(
    inputs: Any, outputs: Any, seed: int = 0, *, quick: bool = False, progress: bool = True
) -> Plant:
    """A model that simulates a machine, from recordings of its inputs and outputs.

    It holds out about a quarter of the samples. It fits linear models to the rest, then
    nonlinear ones that start from those, and chooses by free simulation of what was held
    out. The chosen ones then take a few more steps on all the samples.

    Args:
        inputs: (time,) or (time, inputs), evenly sampled and in any units; or a list of such
            arrays for several recordings. A NaN is a gap, which splits the recording, and so
            is a jump in a pandas index. Column names are kept, and matched in later calls.
        outputs: likewise. A NaN is a missing measurement.
        seed: the same seed gives the same model on the same machine.
        quick: try only one nonlinear size, with two starts.
        progress: show a progress bar, in a terminal or a notebook.

    Raises:
        Interrupted: on Ctrl-C. Its `plant` is the best so far, if there is one.
    """
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**31:
        raise ValueError(f"seed must be a whole number from 0 to {2**31 - 1}, but got {seed!r}.")
    pairs, period = recordings.paired(inputs, outputs)
    whole = recordings.stretches(pairs)
    parts = recordings.with_held_out(recordings.sampled(whole, SEARCH_SAMPLES)) if whole else []
    names = [recordings.names_of(recordings.listed(x)[0]) for x in (inputs, outputs)]
    _require_enough(parts, pairs[0][0].shape[1], names[1] or range(pairs[0][1].shape[1]))
    u, y, _ = zip(*(part.training for part in parts))
    scalings = Scaling.of(np.concatenate(u)), Scaling.of(np.concatenate(y))

    def scaled(parts: Sequence[Stretch]) -> list[Stretch]:
        return [Stretch(scalings[0].to_unit(u), scalings[1].to_unit(y), n) for u, y, n in parts]

    def plant(chosen: Sequence[Candidate], problem: Problem, members: Sequence[Candidate]) -> Plant:
        seen = np.concatenate([part.u for part in whole])
        return Plant(
            *_ensemble(problem, members),
            *scalings,
            delays=search.delays,
            input_range=np.stack([seen.min(0), seen.max(0)]),
            held_out=_scores(search.problem, chosen, scalings[1]),
            linear_held_out=_scores(search.problem, [search.best_linear], scalings[1]),
            input_names=names[0],
            output_names=names[1],
            period=period,
            flat=np.ndim(recordings.listed(outputs)[0]) == 1,
        )

    # Short recordings leave more to chance, and are quick to fit again.
    starts = 2 if quick or sum(len(part.u) for part in parts) > 5000 else 4
    with progress_bar(progress, unit=" fits") as bar, full_precision():
        search = Search(scaled(parts), jax.random.key(seed), bar)
        try:
            search.fit_linear(quick)
            search.fit_nonlinear(starts, quick)
            chosen = search.chosen()
            return plant(chosen, *search.refit(chosen, scaled(whole)))
        except KeyboardInterrupt:
            chosen = search.chosen() if search.linear else []
            best = plant(chosen, search.problem, chosen) if chosen else None
            raise Interrupted("this exception's .plant is the best so far", plant=best) from None


def _require_enough(parts: Sequence[Stretch], inputs: int, outputs: Sequence[Any]) -> None:
    if inputs > MOST_INPUTS or len(outputs) > MOST_OUTPUTS:
        raise ValueError(
            f"identify takes up to {MOST_INPUTS} inputs and {MOST_OUTPUTS} outputs, but got "
            f"{inputs} and {len(outputs)}. Arrays are (time, columns)."
        )
    lengths = [len(part.u) for part in parts]
    if 2 * sum(n for n in lengths if n < 8) > sum(lengths) >= LEAST_SAMPLES:
        raise ValueError("Gaps in the inputs leave most samples in stretches shorter than 8.")
    for column, name in enumerate(outputs):
        everything = _measured([part.y[:, column] for part in parts])
        training = _measured([part.y[: part.split, column] for part in parts])
        if len(everything) < LEAST_SAMPLES:
            raise ValueError(
                f"Output {name!r} has {len(everything)} samples with all inputs present, "
                f"but at least {LEAST_SAMPLES} are needed."
            )
        if not 0.05 <= len(training) / len(everything) <= 0.98:
            raise ValueError(
                f"Output {name!r} has {len(training)} of its {len(everything)} samples in the part "
                "that is not held out. Use only the rows over which it was measured."
            )
        if Scaling.of(everything).deviation and not Scaling.of(training).deviation:
            raise ValueError(
                f"Output {name!r} varies only in the last part, which is held out. "
                "Leave out the rows before it starts to move."
            )


def _measured(columns: list[np.ndarray]) -> np.ndarray:
    values = np.concatenate([[], *columns])
    return values[~np.isnan(values)]


def _scores(problem: Problem, members: Sequence[Candidate], scaling: Scaling) -> Scores:
    median = np.median([problem.simulate(member.params) for member in members], 0)
    return Scores.of(*(scaling.from_unit(y[problem.held_out]) for y in (median, problem.y)))


def _ensemble(problem: Problem, members: Sequence[Candidate]) -> tuple[Network, Members]:
    """Members of different sizes as one network, padded with units that stay zero."""

    def stacked(*arrays: Any) -> np.ndarray:
        shape = np.max([np.shape(x) for x in arrays], 0)
        padded = [np.pad(x, [(0, n - m) for n, m in zip(shape, np.shape(x))]) for x in arrays]
        return np.array(padded, np.float32)

    def one(member: Candidate) -> Members:
        cell, dense = member.params
        noise = problem.errors(problem.simulate(member.params), held_out=False).clip(1e-4, 1e4)
        return Members(
            ({k: v for k, v in cell.items() if k != "starts"}, dense), member.speeds, noise
        )

    params, speeds, noise = jax.tree.map(stacked, *map(one, members))
    model = Network(StateSpace(*params[0]["V"].shape[1:]), Dense(noise.shape[1]))
    return model, Members(params, np.where(speeds > 0, speeds, 1), noise)
