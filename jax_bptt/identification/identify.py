"""`identify`: recordings in, a `Plant` out."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_bptt.identification import excitation, judging, recordings
from jax_bptt.identification.evidence import LENIENT, has_structure, rms, shows_gain
from jax_bptt.identification.excitation import FEW_MOVES, Excitation
from jax_bptt.identification.judging import Trial
from jax_bptt.identification.linear_search import LinearChoice, search_linear
from jax_bptt.identification.members import Members
from jax_bptt.identification.plant import Plant, Scores, replay
from jax_bptt.identification.recordings import Scaling, Stretch
from jax_bptt.identification.search import Search
from jax_bptt.training.job import progress_bar
from jax_bptt.training.run import Interrupted

LEAST_SAMPLES, MOST_SAMPLES = 40, 2**17
MOST_INPUTS, MOST_OUTPUTS = 32, 8
_TOO_LARGE = (
    "The linear model leaves more than noise, but with so many columns no nonlinear one was tried. "
    "Fit fewer outputs at a time."
)


class Caution(UserWarning):
    """Something that the recordings did not show."""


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
    data, interrupted, notes = _Data(inputs, outputs), False, list[str]()
    with progress_bar(progress, unit=" fits") as bar:
        bar.set_description("linear models")
        try:
            linear = search_linear(data.parts, data.inputs, 4 if quick else 8, bar)
        except KeyboardInterrupt:
            raise Interrupted("there is no model yet") from None
        search = Search(data.parts, linear, data.moves, seed, bar)
        try:
            signals = judging.signals(data.parts, linear.trial.base)
            if data.could_show_nonlinearity and has_structure(linear.trial.misses, signals):
                bar.set_description("nonlinear models")
                notes += [] if search.run(quick) else [_TOO_LARGE]
                search.finish()
        except KeyboardInterrupt:
            interrupted = True
        plant = data.plant(linear, *_chosen(linear, search, data), notes)
    if interrupted:
        raise Interrupted("this exception's .plant is the best so far", plant=plant)
    for caution in plant.cautions:
        warnings.warn(caution, Caution, stacklevel=2)
    return plant


class _Data:
    """The recordings, checked and scaled, and what their inputs did."""

    def __init__(self, inputs: Any, outputs: Any) -> None:
        self._recordings, self._period = recordings.paired(inputs, outputs)
        self._names = [recordings.names_of(recordings.listed(x)[0]) for x in (inputs, outputs)]
        self._flat = np.ndim(recordings.listed(outputs)[0]) == 1
        self._labels = [
            names
            or [
                f"{side} {i}" if x.shape[1] > 1 else f"The {side.lower()}"
                for i in range(x.shape[1])
            ]
            for names, side, x in zip(self._names, ("Input", "Output"), self._recordings[0])
        ]
        _require_few_columns(*map(len, self._labels))
        whole = [part for own in self._recordings for part in recordings.stretches(own)]
        parts = recordings.sampled(whole, MOST_SAMPLES)
        _require_enough(parts, self._labels[1])
        u, y = (np.concatenate(side) for side in list(zip(*whole))[:2])
        self._range, self._scalings = np.stack([u.min(0), u.max(0)]), (Scaling.of(u), Scaling.of(y))
        scaled = [(self._scalings[0].to_unit(u), self._scalings[1].to_unit(y)) for u, y, _ in parts]
        self.parts = [Stretch(u, y, recordings.starts_steady(u, y)) for u, y in scaled]
        self.inputs = [Excitation.of([u[:, i] for u, _ in scaled]) for i in range(u.shape[1])]
        self.moves = sum(own.moves for own in self.inputs)

    @property
    def could_show_nonlinearity(self) -> bool:
        """One step or one sine is one path through the states, which any network can learn."""
        return any(own.moves > FEW_MOVES and own.frequencies != 1 for own in self.inputs)

    def plant(
        self, linear: LinearChoice, trials: Sequence[Trial], held_out: np.ndarray, notes: list[str]
    ) -> Plant:
        members, base = Members.joined([trial.members for trial in trials]), trials[0].base
        taps = base.taps
        misses = trials[0].misses if len(trials) == 1 else judging.replay(self.parts, members, taps)
        scores = self._scores(held_out, misses)
        cautions = [*excitation.cautions(self.parts, self.inputs, self._labels[0], base.slowest)]
        if members.shape[1] and not judging.settles(members, base, self.parts):
            cautions.append(
                "For some constant inputs within the recorded range, the model does not come to "
                "one rest near the recorded outputs. Record steps that are held until the "
                "output has settled."
            )
        plant = Plant(
            members,
            taps,
            *self._scalings,
            input_range=self._range,
            held_out=scores,
            linear_held_out=self._scores(linear.held_out, linear.trial.misses),
            replays=scores,
            cautions=(
                *cautions,
                *self._idle_inputs(linear, trials),
                *self._poor_fits(scores),
                *notes,
            ),
            input_names=self._names[0],
            output_names=self._names[1],
            period=self._period,
        )
        each = [replay(plant, r, judging.warmup_of(len(r.u), taps)) for r in self._recordings]
        replays = Scores(*np.stack(each, 1))
        return dataclasses.replace(plant, replays=replays, flat=self._flat)

    def _scores(self, held_out: np.ndarray, replayed: np.ndarray) -> Scores:
        """The worse of the two errors, against the deviation of the whole recording."""
        both = np.array([[rms(column) for column in x.T] for x in (held_out, replayed)])
        errors = np.fmax(*np.where(both < np.inf, both, np.nan))
        deviation = self._scalings[1].deviation
        return Scores(errors * deviation, np.where(deviation > 0, 100 * (1 - errors), np.nan))

    def _idle_inputs(self, linear: LinearChoice, trials: Sequence[Trial]) -> Iterator[str]:
        """Those of a linear model that move, if only by noise, but do next to nothing."""
        if len(self.inputs) == 1 or trials[0].members.shape[1]:
            return
        model, part = linear.trial.base, max(self.parts, key=lambda part: len(part.u))
        errors = np.array([rms(column) for column in linear.trial.misses.T])
        for name, alone in zip(self._labels[0], np.eye(len(self.inputs))):
            if np.ptp(part.u @ alone):
                states = model.states([part._replace(u=part.u * alone)])[0]
                if ((states @ model.C.T).std(0) < 0.15 * errors).all():
                    yield f"{name} has no clear effect, so its gain is a guess. Move it further."

    def _poor_fits(self, scores: Scores) -> Iterator[str]:
        for name, fit in zip(self._labels[1], scores.fit):
            if fit < 50:
                yield (
                    f"{name} is hardly explained by the inputs, with a fit of {fit:.0f}%. It may "
                    "be mostly noise, or have a cause that was not recorded."
                )


def _chosen(linear: LinearChoice, search: Search, data: _Data) -> tuple[list[Trial], np.ndarray]:
    """The members and their held-out misses. Nonlinear ones must beat the linear model clearly."""
    if found := search.best():
        trials, held_out = found
        # The fewer the moves, the more a network can learn by heart.
        risk = float(np.median([trial.risk for trial in trials]))
        share = (0.97 if excitation.is_rich(data.inputs) else 0.5) / risk
        if shows_gain(linear.held_out, held_out, LENIENT, share):
            return trials, held_out
    return [linear.trial], linear.held_out


def _require_few_columns(inputs: int, outputs: int) -> None:
    if inputs > MOST_INPUTS or outputs > MOST_OUTPUTS:
        raise ValueError(
            f"identify takes up to {MOST_INPUTS} inputs and {MOST_OUTPUTS} outputs, but got "
            f"{inputs} and {outputs}. Arrays are (time, columns)."
        )


def _require_enough(parts: Sequence[Stretch], outputs: Sequence[str]) -> None:
    lengths = [len(part.u) for part in parts]
    if 2 * sum(n for n in lengths if n < 8) > sum(lengths) >= LEAST_SAMPLES:
        raise ValueError("Gaps in the inputs leave most samples in stretches shorter than 8.")
    for column, name in enumerate(outputs):
        if (count := sum((~np.isnan(part.y[:, column])).sum() for part in parts)) < LEAST_SAMPLES:
            raise ValueError(
                f"{name} has {count} samples with all inputs present, "
                f"but at least {LEAST_SAMPLES} are needed."
            )
