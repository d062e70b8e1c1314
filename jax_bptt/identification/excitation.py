"""How richly the inputs of a recording moved."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from jax_bptt.identification.evidence import lagged_products

MOST_DELAY = 2000
FEW_MOVES, MANY_MOVES = 3, 20
MOVE = 0.15  # Of an input's range.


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
        """From the input's samples in each segment."""
        longest, span = max(columns, key=len), np.ptp(np.concatenate(columns))
        if not span:
            return Excitation(0, 0, 0, 0)
        moves, period = sum(_count_moves(x, MOVE * span) for x in columns), _period(longest)
        # A step test may be mostly waiting. Among many moves, so long a delay would be luck.
        most_delay = min(len(longest) // (2 if moves <= FEW_MOVES else 4), MOST_DELAY)
        if not period or 2 * len(longest) < sum(map(len, columns)):
            return Excitation(moves, 0, 0, most_delay)
        # Two periods undo a change of sign. A delay of a whole period looks like none.
        cycle = longest[: 2 * period]
        power = np.sort(abs(np.fft.rfft(cycle - cycle.mean())) ** 2)[::-1]
        frequencies = int((power.cumsum() < 0.99 * power.sum()).sum()) + 1
        moves = -(-_count_moves(cycle, MOVE * span) // 2)
        return Excitation(moves, period, frequencies, min(most_delay, 3 * period // 4))


def is_rich(inputs: Sequence[Excitation]) -> bool:
    """Whether a model that fits this recording is likely to fit others."""
    few = any(0 < own.moves <= FEW_MOVES for own in inputs)
    return not few and sum(own.moves for own in inputs if not own.period) >= MANY_MOVES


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
