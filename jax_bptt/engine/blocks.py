"""Cutting time into blocks of steps, and scanning over the blocks."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Blocks(NamedTuple):
    """`steps` steps as whole blocks of `size`, then one shorter block if any steps remain.

    Data cut by it is a list with one pytree per block length, whose leaves have
    the shape (blocks, steps in a block, ...). Inputs are never cut: each block
    reads its steps from them in place, along `axis`.
    """

    steps: int
    size: int
    axis: int

    @property
    def groups(self) -> list[tuple[int, int, int]]:
        """For each length of block: the first step, the number of blocks, and the length."""
        count, rest = divmod(self.steps, self.size)
        both = [(0, count, self.size), (self.steps - rest, 1, rest)]
        return [(first, count, size) for first, count, size in both if count and size]

    def cut(self, tree: Any) -> list[Any]:
        def part(first: int, count: int, size: int, x: Array) -> Array:
            return x[first : first + count * size].reshape(count, size, *x.shape[1:])

        return [jax.tree.map(functools.partial(part, *group), tree) for group in self.groups]

    def join(self, parts: list[Any]) -> Any:
        return jax.tree.map(lambda *x: jnp.concatenate([lax.collapse(p, 0, 2) for p in x]), *parts)

    def scan(
        self,
        block: Callable[[int, Any, list[Array], Any], tuple[Any, Any]],
        carry: Any,
        inputs: list[Array],
        parts: list[Any] | None = None,
        reverse: bool = False,
    ) -> tuple[Any, list[Any]]:
        """`lax.scan` of `block(steps, carry, inputs, part)`. Its results come cut."""

        def step(size: int, carry: Any, now: tuple[Array, Any]) -> tuple[Any, Any]:
            first, part = now
            return block(size, carry, [self._read(x, first, size) for x in inputs], part)

        order = slice(None, None, -1 if reverse else 1)
        results = []
        for (first, count, size), part in list(zip(self.groups, parts or [None, None]))[order]:
            firsts = first + size * lax.iota(jnp.int32, count)
            body = functools.partial(step, size)
            carry, result = lax.scan(body, carry, (firsts, part), reverse=reverse)
            results.append(result)
        return carry, results[order]

    def _read(self, x: Array, first: Array, size: int) -> Array:
        steps = lax.dynamic_slice_in_dim(x, first, size, self.axis, allow_negative_indices=False)
        return jnp.moveaxis(steps, self.axis, 0)
