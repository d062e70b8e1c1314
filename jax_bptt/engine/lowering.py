"""A primitive that becomes native code where that can run, and portable operations elsewhere.

Only when a program is lowered is it known whether it is for this CPU, for another device,
for several, or for `jax.export`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_bptt.engine.linear import jvp_by

Function = Callable[..., list[Any]]

_either = Primitive("native_or_portable")
_either.multiple_results = True


class Lowerings:
    """Two functions with the same results, of these types. Neither closes over a traced value."""

    def __init__(self, native: Function, portable: Function, types: Sequence[Any]) -> None:
        self.native, self.portable, self.types = native, portable, tuple(types)

    def __call__(self, *operands: Any) -> list[Array]:
        return _either.bind(*operands, lowerings=self)

    def jvp(self, operands: Sequence[Any], moving: dict[int, Any]) -> Any:
        """As `jvp_by`."""
        return jvp_by(self.portable, operands, moving)

    def mapped(self, operands: Sequence[Any], batched: Sequence[bool]) -> list[Array]:
        """The results for each entry on the first axis of the `batched` operands."""

        def one(own: list[Any]) -> list[Array]:
            return self(*(x if new is None else new for x, new in zip(operands, own)))

        return lax.map(one, [x if maps else None for x, maps in zip(operands, batched)])


def _lower_for_cpu(context: Any, *operands: Any, lowerings: Lowerings) -> Any:
    module = context.module_context
    # XLA cannot split native code over devices, and would run all of it on each.
    is_split = getattr(module.axis_context, "num_devices", 1) > 1
    portable = module.lowering_parameters.for_export or is_split
    function = lowerings.portable if portable else lowerings.native
    return mlir.lower_fun(function)(context, *operands)


def _jvp(operands: Any, tangents: Any, lowerings: Lowerings) -> Any:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    return lowerings.jvp(operands, moving)


def _batch(operands: Any, axes: Any, lowerings: Lowerings) -> Any:
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes)]
    results = lowerings.mapped(moved, [axis is not None for axis in axes])
    return results, [0] * len(results)


_either.def_impl(lambda *x, **params: jax.jit(functools.partial(_either.bind, **params))(*x))
_either.def_abstract_eval(lambda *_, lowerings: lowerings.types)
mlir.register_lowering(_either, mlir.lower_fun(lambda *x, lowerings: lowerings.portable(*x)))
mlir.register_lowering(_either, _lower_for_cpu, platform="cpu")
ad.primitive_jvps[_either] = _jvp
batching.primitive_batchers[_either] = _batch
