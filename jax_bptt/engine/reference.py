"""The step as written, in a `lax.scan` that JAX differentiates by itself."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_bptt.engine.plan import Options


def plain_scan(
    step: Callable[..., list[Any]], x0: list[Array], u: list[Array], options: Options
) -> list[Array]:
    """The leaves of x(K), then those of y(1..K). `step` gives those of x(k) and y(k) likewise."""

    def body(x: list[Array], u: list[Array]) -> tuple[list[Array], list[Array]]:
        results = step(*x, *u)
        return results[: len(x)], results[len(x) :]

    def scan(x: list[Array], u: list[Array], steps: int) -> tuple[list[Array], list[Array]]:
        return lax.scan(body, x, u, None if u else steps, unroll=options.unroll)

    x, steps = x0, options.steps
    u = [jnp.moveaxis(a, options.axis, 0) if options.axis else a for a in u]
    if options.checkpoint is True:
        size = round(steps**0.5)
        count, rest = divmod(steps, size)
        blocks = [a[: count * size].reshape(count, size, *a.shape[1:]) for a in u]
        x, y = lax.scan(jax.checkpoint(lambda x, u: scan(x, u, size)), x, blocks, count)
        x, tail = scan(x, [a[count * size :] for a in u], rest)
        y = [jnp.concatenate([lax.collapse(a, 0, 2), b]) for a, b in zip(y, tail)]
    else:
        x, y = scan(x, u, steps)
    return [
        *x,
        *(a.sum(0, a.dtype) if options.total else jnp.moveaxis(a, 0, options.axis) for a in y),
    ]
