"""What `fit` says about the model that it has made."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jax_bptt.identification.linearization import Linearization
from jax_bptt.identification.plant import Plant

_MOST_PRINTED_STATES = 12
_ONE = {"samples": "sample", "time units": "time unit"}


def describe(plant: Plant, recordings: Sequence[str], unit: str) -> str:
    """What was chosen, how it behaves, how it did, and what it cannot know. Times are in `unit`."""
    linear = plant.linearize(plant.input_range.mean(0))
    parts = _kind(plant), _dynamics(plant, linear, unit), _matrices(linear, unit)
    return "\n".join(itertools.chain(*parts, _scores(plant, recordings), cautions(plant)))


def score(rmse: float, fit: float) -> str:
    if np.isnan(rmse):
        return "nothing to score"
    return f"RMSE {rmse:.4g}" + ("" if np.isnan(fit) else f", fit {fit:.1f}%")


def cautions(plant: Plant) -> list[str]:
    return [f"Warning: {caution}" for caution in plant.cautions]


def _kind(plant: Plant) -> Iterator[str]:
    count, (size, hidden) = len(plant.members.noise), plant.members.shape
    if plant.is_linear:
        yield f"Kept a linear model of order {size}."
    else:
        kind = f"the median of {count} nonlinear models" if count > 1 else "a nonlinear model"
        yield f"Kept {kind} of up to {size} states and {hidden} hidden units."


def _dynamics(plant: Plant, linear: Linearization, unit: str) -> Iterator[str]:
    point = zip((*plant.input_names, *plant.output_names), (*linear.inputs, *linear.outputs))
    yield f"In the middle of the inputs' range ({', '.join(f'{n} = {x:.5g}' for n, x in point)}):"
    ends = [] if plant.is_linear else [plant.linearize(u).gain for u in plant.input_range]
    for (o, output), (i, name) in itertools.product(
        enumerate(plant.output_names), enumerate(plant.input_names)
    ):
        effect = f"gain {linear.gain[o, i]:.4g}"
        if linear.ramp[o, i]:
            effect = f"integrates with gain {linear.ramp[o, i]:.4g} per {_ONE.get(unit, unit)}"
        elif ends:
            effect += (
                f" ({ends[0][o, i]:.3g} at the least inputs, {ends[1][o, i]:.3g} at the greatest)"
            )
        yield f"  {name} to {output}: {effect}, delay {linear.dead_times[o, i]:.4g} {unit}"
    modes = list(zip(linear.poles, linear.time_constants))
    # What dies away within a fraction of a sample is no lag.
    lags = [t for pole, t in modes if not pole.imag and 0.2 * linear.dt < abs(t) < np.inf]
    yield f"  time constants: {', '.join(f'{t:.4g} {unit}' for t in lags) or 'none'}"
    for rate in (np.log(pole) / linear.dt for pole, _ in modes if pole.imag > 0):
        yield (
            f"  oscillation: period {2 * np.pi / rate.imag:.4g} {unit}, damping ratio "
            f"{-rate.real / abs(rate):.3g}, time constant {-1 / rate.real:.4g} {unit}"
        )


def _matrices(linear: Linearization, unit: str) -> Iterator[str]:
    if len(linear.undelayed[0]) > _MOST_PRINTED_STATES:
        yield "  A, B, C and D are too large to print. plant.linearize gives them."
        return
    late = ", with u after its delay" * bool(linear.dead_times.min(0).any())
    period = _ONE[unit] if linear.dt == 1 and unit in _ONE else f"{linear.dt:.6g} {unit}"
    yield f"  x(k+1) = A x + B u and y = C x + D u, every {period}{late}:"
    for name, matrix in zip("ABCD", linear.undelayed):
        yield f"    {name} = {[[float(f'{x:.12g}') for x in row] for row in matrix]}"


def _scores(plant: Plant, recordings: Sequence[str]) -> Iterator[str]:
    yield "Free simulation of rows that were held out:"
    for name, *scores in zip(plant.output_names, *plant.held_out, *plant.linear_held_out):
        other = "" if plant.is_linear else f"   (linear model: {score(*scores[2:])})"
        yield f"  {name}: {score(*scores[:2])}{other}"
    for recording, *own in zip(recordings, *plant.replays):
        yield f"Replay of {recording} by this model:"
        yield from (
            f"  {name}: {score(*scores)}" for name, *scores in zip(plant.output_names, *own)
        )
