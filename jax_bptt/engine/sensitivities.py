"""Solving with dg/dx from the right: S(k) = dx(k)/dw, carried forward in time.

    S(k) = dF/dx S(k-1) + dF/dw
    dy(k)/dw = dy/dx S(k-1) + dy/dw

Only the first line is sequential. The Jacobians are computed for a block of steps at once.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_bptt.engine.blocks import Blocks, Series
from jax_bptt.engine.flat import from_vector, small_product, to_vector
from jax_bptt.engine.system import System

_BLOCK_ENTRIES = 2**19


def with_vectors(system: System, vector: Callable[[Any], Array] = to_vector) -> System:
    """The system as the functions below take it: its weights w and its results y are vectors."""
    like, w = system.params, to_vector(system.params)

    def step(w: Array, row: Any, x: Any, k: Array, now: Any) -> tuple[Any, Array]:
        x, result = system.step(from_vector(w, like), row, x, k, now)
        return x, vector(result).astype(w.dtype)

    def finish(w: Array, row: Any, x: Any) -> Array:
        return vector(system.finish(from_vector(w, like), row, x)).astype(w.dtype)

    def start(w: Array, row: Any) -> Any:
        return system.start(from_vector(w, like), row)

    return system._replace(start=start, step=step, finish=finish, params=w)


def begin(system: System, rows: Any, count: int) -> tuple[Any, Array]:
    """x(0) and S(0) for `count` rows."""
    w = system.params

    def first(row: Any) -> tuple[Any, Array]:
        return system.start(w, row), jax.jacrev(lambda w: to_vector(system.start(w, row)))(w)

    x, S = jax.vmap(first, axis_size=count)(rows)
    return x, S.astype(w.dtype)


def advance(
    system: System, rows: Any, x: Any, S: Array, times: Array, series: Any
) -> tuple[Any, Array, Array, Array]:
    """The next x and S, and y and dy/dw at each step. `series` and these have time first."""
    w, n = system.params, S.shape[1]

    def jacobians(row: Any, x: Any, k: Array, now: Any) -> tuple[Array, Array, Array]:
        def both(w: Array, vector: Array) -> tuple[Array, Array]:
            new, y = system.step(w, row, from_vector(vector, x), k, now)
            return jnp.concatenate([to_vector(new).astype(y.dtype), y]), y

        (by_w, by_x), y = jax.jacrev(both, (0, 1), has_aux=True)(w, to_vector(x))
        return by_w, by_x.astype(w.dtype), y

    def forward(x: Any, now: Any) -> tuple[Any, Any]:
        each_row = jax.vmap(lambda row, x, u: system.step(w, row, x, now[0], u)[0])
        return each_row(rows, x, now[1]), x

    def carry_on(S: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        return small_product(now[1], S) + now[0], S

    x, before = lax.scan(forward, x, (times, series))
    everywhere = jax.vmap(jax.vmap(jacobians, (0, 0, None, 0)), (None, 0, 0, 0))
    by_w, by_x, y = everywhere(rows, before, times, series)
    S, earlier = lax.scan(carry_on, S, (by_w[:, :, :n], by_x[:, :, :n]))
    return x, S, y, small_product(by_x[:, :, n:], earlier) + by_w[:, :, n:]


def total(system: System, summary: Callable[[Array, Array], Any]) -> Any:
    """The sum of `summary(y, dy/dw)` over all results, in memory that does not grow with them.

    `summary` gets some of the results as (entries, len(y)) and (entries, len(y), len(w)).
    """
    w, rows, series, (batch, steps) = system.params, system.rows, system.series, system.shape
    per_row = jax.eval_shape(lambda: begin(system, rows, batch)[1]).size // max(batch, 1)
    fitting = max(_BLOCK_ENTRIES // (per_row + len(w)), 1)
    # Enough results at a time for the summary to be an efficient product.
    entries = max(fitting, min(len(w) // 4, 64 * fitting))
    groups = _evenly(batch, min(entries, 64))
    blocks = _evenly(steps, max(entries // groups.size, 1))

    def add(sums: Any, y: Array, J: Array) -> Any:
        y, J = lax.collapse(y, 0, -1), lax.collapse(J, 0, -2)
        return jax.tree.map(jnp.add, sums, summary(y, J)) if y.size else sums

    def group(count: int, first: Any, sums: Any) -> Any:
        own = jax.tree.map(lambda a: Series(a, first).block(count), rows)

        def read(a: Array, start: Any, size: int) -> Array:
            corner = [first, start, *[0] * (a.ndim - 2)]
            return lax.dynamic_slice(a, corner, (count, size, *a.shape[2:])).swapaxes(0, 1)

        def block(size: int, start: Any, carry: Any) -> Any:
            times = jnp.arange(size, dtype=jnp.int32) + jnp.int32(start)
            now = jax.tree.map(lambda a: read(a, start, size), series)
            x, S, y, J = advance(system, own, carry[0], carry[1], times, now)
            return x, S, add(carry[2], y, J)

        x, S, sums = blocks.fold(block, (*begin(system, own, count), sums))
        return add(sums, *jax.vmap(functools.partial(_at_end, system))(own, x, S))

    width = jax.eval_shape(lambda: _width(system)).shape[0]
    zeros = summary(jnp.zeros((0, width), w.dtype), jnp.zeros((0, width, len(w)), w.dtype))
    return groups.fold(group, zeros)


def _at_end(system: System, row: Any, x: Any, S: Array) -> tuple[Array, Array]:
    w = system.params

    def finish(w: Array, vector: Array) -> Array:
        return system.finish(w, row, from_vector(vector, x))

    by_w, by_x = jax.jacrev(finish, (0, 1))(w, to_vector(x))
    return finish(w, to_vector(x)), by_x.astype(w.dtype) @ S + by_w


def _width(system: System) -> Array:
    """As long as the longer of a step's result and the last one. The other may be empty."""
    w, rows, series = system.params, system.rows, system.series
    row = jax.tree.map(lambda a: jnp.zeros_like(a, shape=a.shape[1:]), rows)
    now = jax.tree.map(lambda a: jnp.zeros_like(a, shape=a.shape[2:]), series)
    x, y = system.step(w, row, system.start(w, row), jnp.int32(0), now)
    return max(y, system.finish(w, row, x), key=len)


def _evenly(count: int, most: int) -> Blocks:
    """Blocks of up to `most`, with no remainder if a size near it allows."""
    sizes = range(max(min(count, most), 1), min(count, most) // 2, -1)
    return Blocks(count, next((size for size in sizes if count % size == 0), sizes[0]))
