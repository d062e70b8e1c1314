"""The primitives that the kernel understands, and what those that only move entries do."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jax_bptt.engine.graph import aval
from jax_bptt.engine.kernel import matrices
from jax_bptt.engine.kernel.matrices import Matrix
from jax_bptt.engine.kernel.nodes import Nodes, Unsupported

DTYPES = ("float32", "int32", "bool")

ELEMENTWISE = {
    name: dtypes
    for dtypes, names in {
        DTYPES: "eq ne select_n convert_element_type",
        ("float32", "int32"): "add add_any sub mul neg abs sign max min clamp lt le gt ge",
        ("int32", "bool"): "and or xor not",
        ("float32",): "div square one_minus_square integer_pow pow sqrt rsqrt floor ceil "
        "is_finite exp exp2 expm1 log log1p tanh logistic erf erfc sin cos",
    }.items()
    for name in names.split()
}
"""The dtypes that each one's last operand may have."""

REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "and",
    "reduce_or": "or",
}
IDENTITIES = frozenset({"copy", "stop_gradient", "pvary", "name"})

_Layout = tuple[Sequence[int], list[Callable[..., np.ndarray]]]


def _boxes(eqn: JaxprEqn) -> list[list[slice]]:
    """The part of the operand that each result of a `slice` or a `split` is."""
    params, shape = eqn.params, aval(eqn.invars[0]).shape
    if eqn.primitive.name == "slice":
        strides = params["strides"] or [1] * len(shape)
        return [[*map(slice, params["start_indices"], params["limit_indices"], strides)]]
    edges = itertools.pairwise(itertools.accumulate(params["sizes"], initial=0))
    return [
        [slice(*edge, 1) if i == params["axis"] else slice(0, n, 1) for i, n in enumerate(shape)]
        for edge in edges
    ]


def _cut(eqn: JaxprEqn) -> _Layout:
    shape, boxes = aval(eqn.invars[0]).shape, _boxes(eqn)
    axes = [i for box in boxes for i, n in enumerate(shape) if box[i] != slice(0, n, 1)]
    return axes, [lambda x, box=box: x[tuple(box)] for box in boxes]


def _transpose(eqn: JaxprEqn) -> _Layout:
    order = eqn.params["permutation"]
    return [i for i, axis in enumerate(order) if i != axis], [lambda x: x.transpose(order)]


def _concatenate(eqn: JaxprEqn) -> _Layout:
    axis = eqn.params["dimension"]
    return [axis], [lambda *xs: np.concatenate(xs, axis)]


def _stack(eqn: JaxprEqn) -> _Layout:
    axis = eqn.params["axis"]
    return [axis], [lambda *xs: np.stack(xs, axis)]


def _unstack(eqn: JaxprEqn) -> _Layout:
    axis = eqn.params["axis"]
    return [axis], [lambda x, i=i: np.asarray(x.take(i, axis)) for i in range(len(eqn.outvars))]


def _reverse(eqn: JaxprEqn) -> _Layout:
    axes = tuple(eqn.params["dimensions"])
    return axes, [lambda x: np.flip(x, axes)]


def _margins(eqn: JaxprEqn) -> list[tuple[int, int]]:
    config = eqn.params["padding_config"]
    if any(between or min(low, high) < 0 for low, high, between in config):
        raise Unsupported("it has no rule for interior or negative padding")
    return [(low, high) for low, high, _ in config]


def _pad(eqn: JaxprEqn) -> _Layout:
    margins = _margins(eqn)
    axes = [i for i, margin in enumerate(margins) if any(margin)]
    return axes, [lambda x, fill: np.pad(x, margins, constant_values=fill) if margins else x]


LAYOUT_RULES: dict[str, Callable[[JaxprEqn], _Layout]] = {
    "slice": _cut,
    "split": _cut,
    "transpose": _transpose,
    "concatenate": _concatenate,
    "stack": _stack,
    "unstack": _unstack,
    "rev": _reverse,
    "pad": _pad,
}
"""The axes that each one changes, and a NumPy function for each of its results."""


def _cut_matrix(nodes: Nodes, eqn: JaxprEqn, matrix: Matrix) -> list[Matrix]:
    boxes = _boxes(eqn)
    if any(side.step != 1 for box in boxes for side in box):
        raise Unsupported("it has no rule for a strided slice of a matrix")
    return [matrices.part(nodes, matrix, (a.start, b.start), (a.stop, b.stop)) for a, b in boxes]


def _join_matrices(nodes: Nodes, eqn: JaxprEqn, *parts: Matrix) -> list[Matrix]:
    axis = eqn.params["dimension"]
    starts = itertools.accumulate((aval(a).shape[axis] for a in eqn.invars), initial=0)
    moved = (matrices.shifted(m, *((0, at) if axis else (at, 0))) for m, at in zip(parts, starts))
    return [sum(moved, ())]


def _transpose_matrix(nodes: Nodes, eqn: JaxprEqn, matrix: Matrix) -> list[Matrix]:
    return [matrices.transposed(matrix) if eqn.params["permutation"][0] else matrix]


def _pad_matrix(nodes: Nodes, eqn: JaxprEqn, matrix: Matrix, zero: Any) -> list[Matrix]:
    return [matrices.shifted(matrix, *(low for low, _ in _margins(eqn)))]


MATRIX_LAYOUT_RULES: dict[str, Callable[..., list[Matrix]]] = {
    "slice": _cut_matrix,
    "split": _cut_matrix,
    "transpose": _transpose_matrix,
    "concatenate": _join_matrices,
    "pad": _pad_matrix,
}
