"""Sentences on what the recordings did not show, and so what the model cannot know."""

from collections.abc import Iterator

import numpy as np

from jax_bptt.identification import judging
from jax_bptt.identification.dataset import Dataset
from jax_bptt.identification.evidence import rms
from jax_bptt.identification.excitation import FEW_MOVES, MANY_MOVES, MOVE
from jax_bptt.identification.judging import Trial
from jax_bptt.identification.recordings import joined

TOO_LARGE = (
    "The linear model leaves more than noise, but with so many columns no nonlinear one was tried. "
    "Fit fewer outputs at a time."
)


class Caution(UserWarning):
    """Something that the recordings did not show."""


def about(data: Dataset, model: Trial, fits: np.ndarray) -> Iterator[str]:
    """For the chosen model, whose outputs have these fits in %."""
    yield from _excitation(data, model.base.slowest)
    yield from _length(data, model.base.slowest)
    if not model.members.shape[1]:
        yield from _idle_inputs(data, model)
    elif model.base.slowest < np.inf:
        yield from _steady_levels(data, model)
        yield from _disagreements(data, model, 1 - fits / 100)
    yield from _poor_fits(data, fits)
    yield from _spikes(data)


def _excitation(data: Dataset, slowest: float) -> Iterator[str]:
    parts, names, u = data.parts, data.labels[0], joined(data.parts)[0]
    quick = int(np.clip(slowest / 2, 1, max(len(part.u) for part in parts) / 20 + 1))
    for i, (name, own) in enumerate(zip(names, data.inputs)):
        x, span = u[:, i], np.ptp(u[:, i])
        between = np.mean(abs(x - (x.max() + x.min()) / 2) < 0.4 * span)
        jumps = [abs(part.u[quick:, i] - part.u[:-quick, i]).max(initial=0) for part in parts]
        if not span:
            yield (
                f"{name} never moves, so the model ignores it. Record a step in it, with at least "
                "one sample from before the step."
            )
        elif not own.moves:
            yield f"{name} differs only between recordings, so its dynamics are unknown."
        elif own.period and own.frequencies <= 12:
            which = "one frequency" if own.frequencies == 1 else f"{own.frequencies} frequencies"
            yield (
                f"{name} is periodic, and excites only {which}. The response to any other, and "
                "so the gain and the step response, are guesses. Record some steps."
            )
        elif own.moves <= FEW_MOVES or between < 0.01:
            yield (
                f"{name} takes few steps or levels, so the model cannot know whether the machine "
                "behaves alike at other levels, or in the other direction."
            )
        elif own.moves < MANY_MOVES or own.period:
            how = "repeats one pattern" if own.period else f"makes only {own.moves} moves"
            yield f"{name} {how}, so errors on other inputs may be larger than those reported."
        elif max(jumps) < MOVE * span:
            yield f"{name} only moves slowly, so the response to a quick change is a guess."
    if together := [name for name, x in zip(names, _unexplained(u)) if x < 0.02]:
        yield f"{' and '.join(together)} move together, so their effects cannot be told apart."


def _length(data: Dataset, slowest: float) -> Iterator[str]:
    length = max(len(part.u) for part in data.parts)
    if slowest > length:
        yield (
            "The machine integrates, or settles too slowly for this recording to show it. No "
            "steady level is known, and the error of a simulation grows with its length."
        )
    elif slowest > length / 3:
        yield (
            "The recording is shorter than three time constants, so the gain is extrapolated. "
            "Record until the output has settled."
        )


def _steady_levels(data: Dataset, model: Trial) -> Iterator[str]:
    """A nonlinear model is known only where the machine has been."""
    if not judging.settles(model.members, model.base, data.parts):
        yield (
            "For some constant inputs within the recorded range, the model does not come to "
            "one rest near the recorded outputs. Record steps that are held until the "
            "output has settled."
        )
    else:
        u, y = joined(data.parts)
        reach = abs(model.base.gain) @ np.ptp(u, axis=0)[model.base.taps.inputs]
        covered = np.nanmax(y, 0) - np.nanmin(y, 0)
        for i in np.flatnonzero(covered < 0.6 * reach):
            least, most = data.ranges[1][:, i]
            yield (
                f"{data.labels[1][i]} only went from {least:.4g} to {most:.4g}, though inputs "
                "held within their recorded range would take it further. The machine is "
                "nonlinear, so the model is a guess beyond those values."
            )


def _disagreements(data: Dataset, model: Trial, errors: np.ndarray) -> Iterator[str]:
    spreads = judging.disagreement(model, data.parts)
    for i in np.flatnonzero(spreads > 1.5 * errors):
        yield (
            f"{data.labels[1][i]} may be off by {spreads[i] * data.scalings[1].deviation[i]:.2g} "
            "or more on other inputs in the same range, since models that fit the recording "
            "equally well differ by that much there. It shows only a part of the machine's "
            "nonlinear behaviour, so record more moves."
        )


def _idle_inputs(data: Dataset, model: Trial) -> Iterator[str]:
    """Those of a linear model that move, if only by noise, but do next to nothing."""
    if len(data.inputs) == 1:
        return
    part = max(data.parts, key=lambda part: len(part.u))
    errors = np.array([rms(column) for column in model.residuals.T])
    for name, alone in zip(data.labels[0], np.eye(len(data.inputs))):
        if np.ptp(part.u @ alone):
            states = model.base.states([part._replace(u=part.u * alone)])[0]
            if ((states @ model.base.C.T).std(0) < 0.15 * errors).all():
                yield f"{name} has no clear effect, so its gain is a guess. Move it further."


def _poor_fits(data: Dataset, fits: np.ndarray) -> Iterator[str]:
    delay = max(own.most_delay for own in data.inputs)
    for name, fit in zip(data.labels[1], fits):
        if fit < 50:
            yield (
                f"{name} is hardly explained by the inputs, with a fit of {fit:.0f}%. It may be "
                "mostly noise, or have a cause that was not recorded"
                + (f", or a delay of more than {delay} samples." if delay else ".")
            )


def _spikes(data: Dataset) -> Iterator[str]:
    for i, name in enumerate(data.labels[1]):
        if places := [spike[:2] for spike in data.spikes if spike[2] == i]:
            number, row = places[0]
            which = f" of recording {number}" * (len(data.recordings) > 1)
            more = f", and {len(places) - 1} more" * (len(places) > 1)
            yield (
                f"{name} has a spike {row} samples after the start{which}{more}. Spikes are left "
                "out of the fit and of the held-out error, but they count in a replay."
            )


def _unexplained(u: np.ndarray) -> np.ndarray:
    """The share of each scaled input's variance that the others do not explain."""
    covariance = np.atleast_2d(np.cov(u.T))
    covariance += np.diag(np.where(covariance.diagonal() > 0, 1e-9, 1))
    return 1 / (np.linalg.inv(covariance).diagonal() * covariance.diagonal())
