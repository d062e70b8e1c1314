"""`lax.scan`, differentiated by the adjoint."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, mapped_aval

from jax_bptt.engine.allowlist import why_not_allowed
from jax_bptt.engine.autodiff import run_with_autodiff
from jax_bptt.engine.dispatch import run_traced
from jax_bptt.engine.plan import Choice, Options, do_without
from jax_bptt.engine.recurrence import Arrays

Carry = TypeVar("Carry")


class _Prepared(NamedTuple):
    objection: str | None
    rescheduled: Callable[..., Arrays]


# Outside `jit`, a step that JAX has traced before is not compiled again.
_known: weakref.WeakKeyDictionary[Jaxpr, _Prepared] = weakref.WeakKeyDictionary()


def scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    checkpoint: Choice = "auto",
    kernel: Choice = "auto",
) -> tuple[Carry, Any]:
    """`jax.lax.scan`, whose gradient comes from the adjoint.

    The arguments and results are those of `lax.scan`. The gradient is the same
    too, but the weights that `f` closes over get theirs from one product per
    block of steps, and less is saved for the backward pass.

    Only a step that is known to be safe is rescheduled. Any other, such as one with side
    effects, branches or loops of its own, runs in `lax.scan` itself.

    Args:
        f: `f(carry, x) -> (carry, y)`.
        init: the first carry.
        xs: a pytree whose leaves have time as their first axis, or `None`.
        length: the number of steps, needed if there are no `xs`.
        reverse: run from the last step to the first.
        unroll: steps per iteration of the compiled loops.
        checkpoint: `True` keeps memory of order sqrt(steps) and runs the
            forward pass twice. `"auto"` does so once the states get large. A step whose
            results come from a ref or a callback cannot run twice, and saves all it needs.
        kernel: whether to compile the loop to native code. `"auto"` does so where it can and
            where that is faster. `False` never does. `True` does, or raises a `ValueError`
            that names the obstacle.

    Examples:
        >>> def total(decay):
        ...     return jb.scan(lambda x, u: (decay * x + u, None), 0.0, jnp.ones(3))[0]
        >>> print(jax.grad(total)(0.5))
        2.0
    """
    if any(isinstance(x, jax.Ref) for x in jax.tree.leaves(xs)):
        do_without(kernel, "its inputs are refs")
        return lax.scan(f, init, xs, length, reverse, unroll)
    if not reverse:
        return scan_along(0, f, init, xs, length, unroll, checkpoint, kernel)
    flip = functools.partial(jax.tree.map, lambda x: jnp.flip(x, 0) if jnp.ndim(x) else x)
    carry, ys = scan_along(0, f, init, flip(xs), length, unroll, checkpoint, kernel)
    return carry, flip(ys)


def scan_along(
    axis: int,
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any,
    length: int | None = None,
    unroll: int | bool = 1,
    checkpoint: Choice = "auto",
    kernel: Choice = "auto",
    total: bool = False,
) -> tuple[Carry, Any]:
    """`scan` over inputs that have time on `axis`, without copying them.

    The outputs have time there too, or with `total` are summed over it.
    """
    check_choices(checkpoint=checkpoint, kernel=kernel)
    steps = _count_steps(xs, length, axis)

    def finished(ys: Any) -> Any:
        return jax.tree.map(lambda y: y.sum(0) if total else jnp.moveaxis(y, 0, axis), ys)

    if jax.config.values["jax_disable_jit"]:
        do_without(kernel, "jit is disabled")
        carry, ys = lax.scan(f, init, jax.tree.map(lambda u: jnp.moveaxis(u, axis, 0), xs), steps)
        return carry, finished(ys)
    x = jax.tree.map(lambda u: mapped_aval(steps, axis, jax.typeof(u)), xs)
    step, shapes = jax.make_jaxpr(f, return_shape=True)(init, x)
    if steps == 0 or not _keeps_its_types(init, shapes, step.out_avals):
        # `lax.scan` promotes a Python scalar in the carry, and explains any other mismatch.
        none = jax.tree.map(lambda t: jnp.zeros((0, *t.shape), t.dtype), x)
        init, ys = lax.scan(f, init, none, 0)
        if steps == 0:
            return init, finished(ys)
        step, shapes = jax.make_jaxpr(f, return_shape=True)(init, x)
    x0, u = jax.tree.leaves(init), jax.tree.leaves(xs)
    unroll = steps if unroll is True or (unroll == 0 and unroll is not False) else unroll or 1
    options = Options(steps, axis, unroll, checkpoint, total, kernel)
    run = _prepared(step.jaxpr, len(x0))
    if reason := "the length is symbolic" if jax.export.is_symbolic_dim(steps) else run.objection:
        do_without(kernel, reason)
        results = run_with_autodiff(step, x0, u, options)
    else:
        results = run.rescheduled(step.consts, x0, u, options)
    carry, ys = jax.tree.unflatten(jax.tree.structure(shapes), results)
    return carry, ys


def check_choices(**choices: object) -> None:
    for name, choice in choices.items():
        if not isinstance(choice, bool) and choice != "auto":
            raise ValueError(f'{name} must be True, False or "auto", but got {choice!r}.')


def _count_steps(xs: Any, length: int | None, axis: int) -> int:
    shapes = [jnp.shape(x) for x in jax.tree.leaves(xs)]
    counts = {shape[axis] if shape else None for shape in shapes}
    counts |= set() if length is None else {int(length)}
    count = counts.pop() if len(counts) == 1 else None
    if count is None or count < 0:
        raise ValueError(
            "scan needs xs whose leaves share a leading axis, or a length, or both in agreement, "
            f"but got xs of shapes {shapes} and length={length}."
        )
    return count


def _keeps_its_types(init: Any, results: Any, result_types: list[Any]) -> bool:
    if not isinstance(results, tuple | list) or len(results) != 2:
        return False
    types = zip(map(jax.typeof, jax.tree.leaves(init)), result_types)
    same = all(a.shape == b.shape and a.dtype == b.dtype for a, b in types)
    return same and jax.tree.structure(init) == jax.tree.structure(results[0])


def _prepared(jaxpr: Jaxpr, carried: int) -> _Prepared:
    if jaxpr not in _known:
        # It gets a copy, or else the entry would keep its own key alive.
        run = jax.jit(functools.partial(run_traced, jaxpr.replace()), static_argnums=3, inline=True)
        _known[jaxpr] = _Prepared(why_not_allowed(jaxpr, carried), run)
    return _known[jaxpr]
