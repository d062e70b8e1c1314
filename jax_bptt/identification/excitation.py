"""What the inputs of a recording did, and so what a model of it cannot know."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from jax_bptt.identification.evidence import lagged_products
from jax_bptt.identification.recordings import Stretch

MOST_DELAY = 2000
FEW_MOVES, MANY_MOVES = 3, 20
_MOVE = 0.15  # Of an input's range.


class Excitation(NamedTuple):
    """One scaled input.

    Attributes:
        moves: how often it moved by a good share of its range. Of a periodic one, in a period.
        period: after how many samples it repeats itself or its negative; 0 if it does not.
        frequencies: how many hold nearly all the power of a periodic one.
        most_delay: the longest delay that it could show.
    """

    moves: int
    period: int
    frequencies: int
    most_delay: int

    @staticmethod
    def of(columns: Sequence[np.ndarray]) -> "Excitation":
        """From the input's samples in each stretch."""
        longest, span = max(columns, key=len), np.ptp(np.concatenate(columns))
        if not span:
            return Excitation(0, 0, 0, 0)
        moves, period = sum(_count_moves(x, _MOVE * span) for x in columns), _period(longest)
        # A step test may be mostly waiting. Among many moves, so long a delay would be luck.
        most_delay = min(len(longest) // (2 if moves <= FEW_MOVES else 4), MOST_DELAY)
        if not period or 2 * len(longest) < sum(map(len, columns)):
            return Excitation(moves, 0, 0, most_delay)
        # Two periods undo a change of sign. A delay of a whole period looks like none.
        cycle = longest[: 2 * period]
        power = np.sort(abs(np.fft.rfft(cycle - cycle.mean())) ** 2)[::-1]
        frequencies = int((power.cumsum() < 0.99 * power.sum()).sum()) + 1
        moves = -(-_count_moves(cycle, _MOVE * span) // 2)
        return Excitation(moves, period, frequencies, min(most_delay, 3 * period // 4))


def is_rich(inputs: Sequence[Excitation]) -> bool:
    """Whether a model that fits this recording is likely to fit others."""
    few = any(0 < own.moves <= FEW_MOVES for own in inputs)
    return not few and sum(own.moves for own in inputs if not own.period) >= MANY_MOVES


def cautions(
    parts: Sequence[Stretch], inputs: Sequence[Excitation], names: Sequence[str], slowest: float
) -> Iterator[str]:
    """Sentences on what was not excited, for a machine with this longest time constant."""
    u, length = np.concatenate([part.u for part in parts]), max(len(part.u) for part in parts)
    quick = int(np.clip(slowest / 2, 1, length / 20 + 1))
    for i, (name, own) in enumerate(zip(names, inputs)):
        x, span = u[:, i], np.ptp(u[:, i])
        between = np.mean(abs(x - (x.max() + x.min()) / 2) < 0.4 * span)
        jumps = [abs(part.u[quick:, i] - part.u[:-quick, i]).max(initial=0) for part in parts]
        if not span:
            yield f"{name} never moves, so the model ignores it. Record a step in it."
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
        elif max(jumps) < _MOVE * span:
            yield f"{name} only moves slowly, so the response to a quick change is a guess."
    if together := [name for name, x in zip(names, _unexplained(u)) if x < 0.02]:
        yield f"{' and '.join(together)} move together, so their effects cannot be told apart."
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


def _count_moves(x: np.ndarray, size: float) -> int:
    """A step is one move, however high. A ramp is one for each `size` that it covers."""
    count, level = 0, x[0]
    for value in x[:: -(-len(x) // 50_000)].tolist():
        if abs(value - level) > size:
            count, level = count + 1, value
    return count


def _period(x: np.ndarray) -> int:
    """The first lag at which the correlation is perfect again, after it has fallen."""
    x = x - x.mean()
    lags = np.arange(len(x) // 2 + 1)
    products = lagged_products(x)[lags]
    early, late = (np.cumsum(side**2)[len(x) - 1 - lags] for side in (x, x[::-1]))
    likeness = abs(2 * products / (early + late + 1e-30))
    found = scipy.signal.find_peaks(np.append(likeness, 0), 0.97, prominence=0.5)[0]
    # One step in the middle is its own negative half a recording later, and no repetition.
    return next((int(lag) for lag in found if products[lag] > 0 or 3 * lag < len(x)), 0)


def _unexplained(u: np.ndarray) -> np.ndarray:
    """The share of each scaled input's variance that the others do not explain."""
    covariance = np.atleast_2d(np.cov(u.T))
    covariance += np.diag(np.where(covariance.diagonal() > 0, 1e-9, 1))
    return 1 / (np.linalg.inv(covariance).diagonal() * covariance.diagonal())
