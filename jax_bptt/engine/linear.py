"""A linear map that is given together with its transpose.

`jax.custom_vjp` takes a backward pass but forbids forward mode. A `jax.custom_jvp`
rule that ends in this primitive gives both: `jax.jvp` applies the map, and
`jax.grad` calls the transpose. Neither is traced unless it is used.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

Map = Callable[[list[Any], list[Any]], list[Any]]

_linear_map = Primitive("linear_map")
_linear_map.multiple_results = True


def linear_map(
    apply: Map, transpose: Map, point: Sequence[Any], vectors: Sequence[Any], types: Sequence[Any]
) -> list[Array]:
    """`apply(point, vectors)`, which is linear in `vectors` and has results of the given types.

    `transpose(point, cotangents)` gets `None` for a cotangent that is zero.
    Neither function may close over a traced value.
    """
    return _linear_map.bind(
        *point, *vectors, apply=apply, transpose=transpose, count=len(point), types=tuple(types)
    )


def _apply(*operands: Any, apply: Map, count: int, **_: Any) -> list[Any]:
    return apply(list(operands[:count]), list(operands[count:]))


def partial_jvp(
    function: Callable[..., Any], arguments: Sequence[Any], active: dict[int, Any]
) -> Any:
    """`jax.jvp` by some of the arguments: `active` has their tangents by position."""

    def of_active(*values: Any) -> Any:
        new = dict(zip(active, values))
        return function(*(new.get(i, x) for i, x in enumerate(arguments)))

    return jax.jvp(of_active, [arguments[i] for i in active], list(active.values()))


def _jvp(operands: Any, tangents: Any, **params: Any) -> Any:
    active = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    return partial_jvp(functools.partial(_apply, **params), operands, active)


def _transpose(cotangents: Any, *operands: Any, transpose: Map, count: int, **_: Any) -> Any:
    given = [None if isinstance(c, ad.Zero) else c for c in cotangents]
    results = zip(operands[count:], transpose(list(operands[:count]), given))
    return [None] * count + [c if ad.is_undefined_primal(v) else None for v, c in results]


def _batch(
    mapped: Any, operands: Any, axes: Any, apply: Map, transpose: Map, count: int, types: Any
) -> Any:
    if all(axis is None for axis in axes):
        results = linear_map(apply, transpose, operands[:count], operands[count:], types)
        return results, [None] * len(results)
    size, mesh_axis = mapped.size, mapped.explicit_mesh_axis
    point_axes, vector_axes = list(axes[:count]), list(axes[count:])

    def transpose_each(point: list[Any], cotangents: list[Any]) -> list[Any]:
        each = jax.vmap(transpose, (point_axes, 0), axis_size=size)(point, cotangents)
        return [
            c.sum(0) if axis is None else jnp.moveaxis(c, 0, axis)
            for c, axis in zip(each, vector_axes)
        ]

    results = linear_map(
        jax.vmap(apply, (point_axes, vector_axes)),
        transpose_each,
        operands[:count],
        operands[count:],
        [unmapped_aval(size, 0, t, mesh_axis) for t in types],
    )
    return results, [0] * len(results)


_linear_map.def_impl(_apply)
_linear_map.def_abstract_eval(lambda *_, types, **__: types)
mlir.register_lowering(_linear_map, mlir.lower_fun(_apply))
ad.primitive_jvps[_linear_map] = _jvp
ad.primitive_transposes[_linear_map] = _transpose
batching.fancy_primitive_batchers[_linear_map] = _batch
