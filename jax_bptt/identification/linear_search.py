"""The simplest linear model that the recordings support."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from jax_bptt.identification import judging
from jax_bptt.identification.evidence import EXACT, LENIENT, STRICT, rms
from jax_bptt.identification.excitation import Excitation
from jax_bptt.identification.judging import Trial
from jax_bptt.identification.linear import Linear
from jax_bptt.identification.orders import Orders
from jax_bptt.identification.recordings import Segment
from jax_bptt.identification.transfer import Signals, Transfer

_ROWS = 20_000


class LinearChoice(NamedTuple):
    """What the linear search found.

    Attributes:
        trial: the chosen model, fitted to all the samples.
        folds: each sample's fold.
        held_out: the residuals when the model is fitted again without each fold in turn.
        bases: models of growing order, for nonlinear ones to start from.
        rests: whether the segments that look steady do start at rest.
    """

    trial: Trial
    folds: np.ndarray
    held_out: np.ndarray
    bases: list[Linear]
    rests: bool


def search_linear(
    parts: Sequence[Segment], inputs: Sequence[Excitation], most_order: int, bar: tqdm
) -> LinearChoice:
    """Each output gets its own order and delays."""
    outputs = [
        [part._replace(y=part.y[:, [i]]) for part in parts] for i in range(len(parts[0].y.T))
    ]
    # The time grows with the pairs of an input and an output, so with many the search is shorter.
    pairs = len(inputs) * len(outputs)
    is_thorough = len(inputs) <= 4 and pairs <= 8
    searches = [Orders(Signals(alone), inputs, is_thorough) for alone in outputs]
    for orders in searches:
        orders.grow(min(most_order, max(400 // pairs, 2)))
        bar.update()
    sequences = [orders.nested_fits(STRICT) for orders in searches]
    guide = Linear.of([nested_fits[-1] for nested_fits in sequences])
    folds = judging.folds_of(parts, guide, sum(own.moves for own in inputs))
    chosen, held_out = zip(*(_choose(*pair, folds) for pair in zip(sequences, outputs)))

    errors = np.array([max(fit.error, EXACT) for fit in chosen])
    longest = max(parts, key=lambda part: len(part.u))
    trial = _trial(Linear.of(chosen).reduced(longest, 0.15 * errors), chosen, parts)
    # High orders can mimic nonlinear harmonics, so under a periodic input rough fits count.
    limits = np.maximum(1.6 * errors, 0.5 * any(own.period for own in inputs))
    low_orders = _low_orders(searches, limits, len(longest.u))
    bases = [Linear.of(fits).reduced(longest, 0.4 * errors) for fits in low_orders]
    rests = all(fit.form.rests for fit in chosen)
    return LinearChoice(trial, folds, np.hstack(held_out), bases, rests)


def _choose(
    nested_fits: Sequence[Transfer], parts: Sequence[Segment], folds: np.ndarray
) -> tuple[Transfer, np.ndarray]:
    """The simplest fit that simulates about as well as any, and its held-out residuals.

    A fit sees all the samples and chooses each initial state to suit them, which may hide a wrong
    model. A replay has only the warm-up, and is judged on a fold that the fit did not see.
    """
    found, least = [], np.inf
    for fit in reversed(nested_fits):
        if fit.error > 1.05 * least:
            break
        fit, trials = _fitted_again(fit, parts), []
        for fold in range(judging.FOLDS):
            other = _fitted_again(fit, judging.without(parts, folds == fold))
            trials.append(_trial(Linear.of([other]), [other], parts)._replace(fold=fold))
        held_out, replayed = (
            judging.out_of_fold(trials, folds),
            _trial(Linear.of([fit]), [fit], parts),
        )
        found.append((max(rms(held_out), rms(replayed.residuals[folds >= 0])), fit, held_out))
        least = min(least, found[-1][0])
    return next((fit, residuals) for cost, fit, residuals in found[::-1] if cost <= 1.005 * least)


def _fitted_again(fit: Transfer, parts: Sequence[Segment]) -> Transfer:
    """The same form on these samples, if there are enough of them."""
    if sum((~np.isnan(part.y)).sum() for part in parts) < 10:
        return fit
    return Signals(parts, _ROWS).fit(fit.form, max(fit.error, EXACT))


def _trial(model: Linear, fits: Sequence[Transfer], parts: Sequence[Segment]) -> Trial:
    member = judging.linear_member(model, parts, [fit.residuals for fit in fits])
    return Trial(member, model, judging.replay(parts, member, model.taps))


def _low_orders(
    searches: Sequence[Orders], limits: np.ndarray, length: int
) -> list[list[Transfer]]:
    """For a few orders from the lowest that is within the limit, each output's best fit."""
    found = []
    for orders, limit in zip(searches, limits):
        nested_fits = orders.nested_fits(LENIENT)
        near = [fit for fit in nested_fits if fit.error <= limit] or nested_fits[-1:]
        if near[-1].form.integrates or near[-1].form.slowest > length:
            # Further poles and slow leaks stand in for friction, so a plain integrator comes first.
            plain = [fit for fit in nested_fits if fit.form.integrates and fit.form.order <= 2]
            near = plain[-1:] + [fit for fit in near if fit.form.slowest < length] or near
        lowest = min(fit.form.order for fit in near)
        found.append([[f for f in near if f.form.order <= lowest + more][-1] for more in range(4)])
    return [list(fits) for fits in zip(*found)]
