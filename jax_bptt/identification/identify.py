"""`identify`: recordings in, a `Plant` out."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_bptt.cells import StateSpace
from jax_bptt.identification import recordings
from jax_bptt.identification.plant import Members, Plant, Scores
from jax_bptt.identification.problem import Candidate, Problem
from jax_bptt.identification.recordings import Scaling, Stretch
from jax_bptt.identification.search import Search
from jax_bptt.network.layers import Dense
from jax_bptt.network.model import Network
from jax_bptt.training.job import Interrupted, progress_bar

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
            arrays for several recordings. A NaN is a gap, which splits the recording.
        outputs: likewise. A NaN is a missing measurement.
        seed: the same seed gives the same model on the same machine.
        quick: try only one nonlinear size, with two starts.
        progress: show a progress bar, in a terminal or a notebook.

    Raises:
        Interrupted: on Ctrl-C. Its `plant` is the best so far, if there is one.
    """
    pairs = recordings.paired(inputs, outputs)
    whole = recordings.stretches(pairs)
    parts = recordings.with_held_out(recordings.sampled(whole, SEARCH_SAMPLES)) if whole else []
    _require_enough(parts, *(x.shape[1] for x in pairs[0]))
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
            flat=np.ndim(recordings.listed(outputs)[0]) == 1,
        )

    # Short recordings leave more to chance, and are quick to fit again.
    starts = 2 if quick or sum(len(part.u) for part in parts) > 5000 else 4
    with progress_bar(progress, unit=" fits") as bar:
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


def _require_enough(parts: Sequence[Stretch], inputs: int, outputs: int) -> None:
    if inputs > MOST_INPUTS or outputs > MOST_OUTPUTS:
        raise ValueError(
            f"identify takes up to {MOST_INPUTS} inputs and {MOST_OUTPUTS} outputs, but got "
            f"{inputs} and {outputs}. Arrays are (time, columns)."
        )
    for column in range(outputs):
        known = [~np.isnan(part.y[:, column]) for part in parts]
        total, training = (
            sum(map(sum, known)),
            sum(x[: p.split].sum() for x, p in zip(known, parts)),
        )
        if total < LEAST_SAMPLES:
            raise ValueError(
                f"Output {column} has {total} samples with all inputs present, "
                f"but at least {LEAST_SAMPLES} are needed."
            )
        if not 0.05 * total <= training <= 0.98 * total:
            raise ValueError(
                f"Output {column} has {training} samples to fit, {total - training} to hold out. "
                "Its samples must be spread over the recording, in stretches of four or more."
            )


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
