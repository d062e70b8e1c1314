"""A primitive that becomes native code where that can run, and portable operations elsewhere.

Only when a program is lowered is it known whether it is for this CPU, for another device,
for several, or for `jax.export`.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun, set_current_trace
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jax_bptt.engine.linear import partial_jvp

Function = Callable[..., list[Any]]
Flags = Sequence[bool]

_either = Primitive("native_or_portable")
_either.multiple_results = True
_STEP_BY_STEP = ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")


class Lowerings:
    """Two functions with the same results, of these types. Neither closes over a traced value.

    Attributes:
        native: `(needed, *operands) -> results`. A result that is not needed may be anything.
        portable: `(*operands) -> results`.
        plain: gives the first few results, or none, and is quick to trace.
    """

    can_be_split = False
    """Whether JAX may take it apart into what is known and what is not, in its portable form."""

    def __init__(
        self, native: Function, portable: Function, plain: Function, types: Sequence[Any]
    ) -> None:
        self.native, self.portable, self.plain, self.types = native, portable, plain, tuple(types)

    def __call__(self, *operands: Any) -> list[Array]:
        return _either.bind(*operands, lowerings=self, needed=(True,) * len(self.types))

    def jvp(self, operands: Sequence[Any], active: dict[int, Any]) -> Any:
        """As `partial_jvp`."""
        return partial_jvp(self.portable, operands, active)

    def mapped(self, operands: Sequence[Any], batched: Flags) -> list[Array]:
        """The results for each entry on the first axis of the `batched` operands."""

        def one(own: list[Any]) -> list[Array]:
            return self(*(x if new is None else new for x, new in zip(operands, own)))

        return lax.map(one, [x if maps else None for x, maps in zip(operands, batched)])


def pruned(function: Function, needed: Flags, *operands: Any) -> list[Any]:
    """`function(*operands)`, with `None` for the results that are not needed.

    XLA cannot drop the unused results of native code, so they are dropped here.
    """
    traced = jax.make_jaxpr(function)(*operands)
    jaxpr, used, given = pe.dce_jaxpr_consts(traced.jaxpr, needed)
    consts = [*itertools.compress(traced.consts, used)]
    results = iter(jaxpr_as_fun(ClosedJaxpr(jaxpr, consts))(*itertools.compress(operands, given)))
    return [next(results) if is_needed else None for is_needed in needed]


def _run(*operands: Any, lowerings: Lowerings, needed: Flags) -> Any:
    if any(jax.config.values[name] for name in _STEP_BY_STEP):
        return lowerings.portable(*operands)
    return jax.jit(lowerings)(*operands)


def _lower(context: Any, *operands: Any, lowerings: Lowerings, needed: Flags) -> Any:
    return mlir.lower_fun(lowerings.portable)(context, *operands)


def _lower_for_cpu(context: Any, *operands: Any, lowerings: Lowerings, needed: Flags) -> Any:
    module = context.module_context
    # XLA cannot split native code over devices, and would run all of it on each.
    if module.lowering_parameters.for_export or getattr(module.axis_context, "num_devices", 1) > 1:
        return _lower(context, *operands, lowerings=lowerings, needed=needed)

    def native(*operands: Any) -> list[Any]:
        results = zip(lowerings.native(needed, *operands), lowerings.types, needed)
        return [y if is_needed else ad.zeros_like_aval(kind) for y, kind, is_needed in results]

    return mlir.lower_fun(native)(context, *operands)


def _drop_unused(used: Flags, *rest: Any) -> Any:
    eqn = rest[-1]  # JAX 0.12 has another argument before it.
    kept = eqn.replace(params=eqn.params | {"needed": tuple(used)})
    return [any(used)] * len(eqn.invars), kept if any(used) else None


def _split(trace: Any, *tracers: Any, **params: Any) -> Any:
    """JAX does this before it transposes a linear function, which only a scan can be."""
    is_known = [trace.to_jaxpr_tracer(x).is_known() for x in tracers]
    if all(is_known) or not params["lowerings"].can_be_split:
        return trace.default_process_primitive(_either, tracers, params)
    with set_current_trace(trace):
        return params["lowerings"].portable(*tracers)


def _jvp(operands: Any, tangents: Any, lowerings: Lowerings, needed: Flags) -> Any:
    active = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    return lowerings.jvp(operands, active)


def _batch(mapped: Any, operands: Any, axes: Any, lowerings: Lowerings, needed: Flags) -> Any:
    if all(axis is None for axis in axes):
        return lowerings(*operands), [None] * len(needed)
    out_axes: list[int | None] = [0] * len(needed)

    def find_unmapped_results(*operands: Any) -> None:
        for i, y in enumerate(lowerings.plain(*operands)):
            out_axes[i] = None if getattr(y, "batch_dim", None) is None else 0

    jax.make_jaxpr(jax.vmap(find_unmapped_results, tuple(axes)))(*operands)
    if mapped.explicit_mesh_axis or not isinstance(mapped.size, int) or not mapped.size:
        each = jax.vmap(lambda *x: tuple(lowerings.portable(*x)), tuple(axes), tuple(out_axes))
        return each(*operands), out_axes
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes)]
    results = lowerings.mapped(moved, [axis is not None for axis in axes])
    return [y[0] if axis is None else y for y, axis in zip(results, out_axes)], out_axes


_either.def_impl(_run)
_either.def_abstract_eval(lambda *_, lowerings, needed: lowerings.types)
mlir.register_lowering(_either, _lower)
mlir.register_lowering(_either, _lower_for_cpu, platform="cpu")
pe.dce_rules[_either] = _drop_unused
pe.custom_partial_eval_rules[_either] = _split
ad.primitive_jvps[_either] = _jvp
batching.fancy_primitive_batchers[_either] = _batch
