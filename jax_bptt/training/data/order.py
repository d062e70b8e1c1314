"""The order in which the rows of a data set are trained on."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

_MOST_LISTED = 2**20


class Order:
    """Every row once per pass, in a new order. A pass's last batch is filled from its first.

    Args:
        total: the rows of the data.
        rows: those of a batch, or `None` for all.
        key: seeds the order.
        is_lean: whether a list of all the rows may be larger than the data, as it is for
            overlapping windows. Many rows are then shuffled without one.
    """

    def __init__(self, total: int, rows: int | None, key: Array, is_lean: bool = False) -> None:
        self.size, self._total = min(rows or total, total), total
        self.per_pass = -(-total // self.size)
        seed = np.asarray(jax.random.key_data(key)).tolist()
        shuffle = _computed if is_lean and total > _MOST_LISTED else _listed
        self._of_pass = functools.lru_cache(1)(
            lambda number: shuffle(total, np.random.default_rng([*seed, number]))
        )

    def rows(self, step: int, count: int) -> np.ndarray:
        """Those of so many steps, as (count, size)."""
        parts, end = [], step + count
        while step < end:
            number, first = divmod(step, self.per_pass)
            last = min(self.per_pass, first + end - step)
            places = np.arange(first * self.size, last * self.size) % self._total
            parts.append(self._of_pass(number)(places))
            step += last - first
        return np.concatenate(parts).reshape(count, self.size)


def _listed(total: int, random: np.random.Generator) -> Callable[[np.ndarray], np.ndarray]:
    order = np.arange(total, dtype=np.int32 if total < 2**31 else np.int64)
    random.shuffle(order)
    return order.take


def _computed(total: int, random: np.random.Generator) -> Callable[[np.ndarray], np.ndarray]:
    """A permutation of the numbers below a power of two, repeated until it gives a row."""
    bits = (total - 1).bit_length()
    rounds = random.integers(2**bits, size=(4, 2), dtype=np.uint64)

    def permuted(places: np.ndarray) -> np.ndarray:
        x = places.astype(np.uint64)
        for factor, term in rounds:  # An odd factor can be undone, and so can the shifted xor.
            x = (x * (factor | 1) + term) % 2**bits
            x ^= x >> bits // 2
        if (outside := x >= total).any():
            x[outside] = permuted(x[outside])
        return x.astype(np.int64)

    return permuted
