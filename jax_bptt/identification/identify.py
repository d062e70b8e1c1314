"""`identify`: recordings in, a `Plant` out."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from jax_bptt.identification import cautions, excitation, judging
from jax_bptt.identification.dataset import Dataset
from jax_bptt.identification.evidence import LENIENT, has_structure, rms, shows_gain
from jax_bptt.identification.judging import Trial
from jax_bptt.identification.linear_search import LinearChoice, search_linear
from jax_bptt.identification.plant import Plant, Scores, replay
from jax_bptt.identification.search import Search
from jax_bptt.training.job import progress_bar
from jax_bptt.training.run import Interrupted


def identify(
    inputs: Any, outputs: Any, seed: int = 0, *, quick: bool = False, progress: bool = True
) -> Plant:
    """A model that simulates a machine, from recordings of its inputs and outputs.

    It starts from the simplest linear models, and adds states, delays and nonlinearity only
    where the data show a gain. Each model is judged by what `Plant.simulate` does with it. A
    warning, which is also kept in `plant.cautions`, names what the recordings did not excite.

    Args:
        inputs: (time,) or (time, inputs), evenly sampled and in any units; or a list of such
            arrays for several recordings. A NaN is a gap, and so is a jump in a pandas
            index. A short gap is bridged, and a long one splits the recording.
            Column names are kept, and matched in later calls.
        outputs: likewise. A NaN is a missing measurement.
        seed: the same seed gives the same model on the same machine.
        quick: try only low orders, and one nonlinear size.
        progress: show a progress bar, in a terminal or a notebook.

    Raises:
        Interrupted: on Ctrl-C. Its `plant` is the best so far, if there is one.
    """
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**31:
        raise ValueError(f"seed must be a whole number from 0 to {2**31 - 1}, but got {seed!r}.")
    data, interrupted, notes = Dataset(inputs, outputs), False, list[str]()
    with progress_bar(progress, unit=" fits") as bar:
        bar.set_description("linear models")
        try:
            linear = search_linear(data.parts, data.inputs, 4 if quick else 8, bar)
        except KeyboardInterrupt:
            raise Interrupted("there is no model yet") from None
        search = Search(data.parts, linear, data.moves, seed, bar)
        try:
            if data.could_show_nonlinearity and has_structure(
                linear.trial.residuals, judging.signals(data.parts, linear.trial.base)
            ):
                bar.set_description("nonlinear models")
                notes += [] if search.run(quick) else [cautions.TOO_LARGE]
                search.finish()
        except KeyboardInterrupt:
            interrupted = True
        plant = _plant(data, linear, *_chosen(data, linear, search), notes)
    if interrupted:
        raise Interrupted("this exception's .plant is the best so far", plant=plant)
    for caution in plant.cautions:
        warnings.warn(caution, cautions.Caution, stacklevel=2)
    return plant


def _chosen(data: Dataset, linear: LinearChoice, search: Search) -> tuple[Trial, np.ndarray]:
    """The model and its held-out residuals. A nonlinear one must beat the linear one clearly."""
    if found := search.best():
        model, held_out = found
        # The fewer the moves, the more a network can learn by heart.
        share = (0.97 if excitation.is_rich(data.inputs) else 0.5) / model.risk
        if shows_gain(linear.held_out, held_out, LENIENT, share):
            return model, held_out
    return linear.trial, linear.held_out


def _plant(
    data: Dataset, linear: LinearChoice, model: Trial, held_out: np.ndarray, notes: list[str]
) -> Plant:
    taps, scores = model.base.taps, _scores(data, held_out, model.residuals)
    plant = Plant(
        model.members,
        taps,
        *data.scalings,
        input_range=data.ranges[0],
        held_out=scores,
        linear_held_out=_scores(data, linear.held_out, linear.trial.residuals),
        replays=scores,
        cautions=(*cautions.about(data, model, scores.fit), *notes),
        input_names=data.names[0],
        output_names=data.names[1],
        period=data.period,
    )
    each = [replay(plant, own, judging.warmup_of(len(own.u), taps)) for own in data.recordings]
    return dataclasses.replace(plant, replays=Scores(*np.stack(each, 1)), flat=data.flat)


def _scores(data: Dataset, held_out: np.ndarray, replayed: np.ndarray) -> Scores:
    """The worse of the two errors, against the deviation of the whole recording."""
    both = np.array([[rms(column) for column in x.T] for x in (held_out, replayed)])
    errors = np.fmax(*np.where(both < np.inf, both, np.nan))
    deviation = data.scalings[1].deviation
    return Scores(errors * deviation, np.where(deviation > 0, 100 * (1 - errors), np.nan))
