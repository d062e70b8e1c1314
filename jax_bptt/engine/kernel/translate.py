"""From a step's equations to nodes. What has no rule here is `Unsupported`."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jax_bptt.engine.graph import CALLS, Atom, Graph, aval, called, is_sharded, opened
from jax_bptt.engine.kernel import matrices
from jax_bptt.engine.kernel.matrices import Matrix
from jax_bptt.engine.kernel.nodes import Array, Node, Nodes, Unsupported, is_zero
from jax_bptt.engine.kernel.primitives import (
    DTYPES,
    ELEMENTWISE,
    IDENTITIES,
    LAYOUT_RULES,
    MATRIX_LAYOUT_RULES,
    REDUCTIONS,
)
from jax_bptt.engine.kernel.values import MOST_PIECES, Kind, Shape, Value, broadcast, rearranged

Known = dict[Var, Value | Matrix]
_MOST_PRODUCTS = 8


class Translator:
    """Translates equations whose arrays have `rows` independent rows on their first axis.

    With one row no axis is special, so a step without a batch is translated too.
    """

    def __init__(self, rows: int) -> None:
        self.rows, self.nodes = rows, Nodes()

    def read(self, name: str, variable: Var, axis: int | None = None) -> Value:
        """An operand of the loop, which has time on `axis` if it has any."""
        shape, kind = self._layout(variable)
        if axis == 1 and shape[0] != 1:
            raise Unsupported("the inputs do not have the state's rows")
        array = Array(name, math.prod(shape), _dtype(variable), kind is Kind.ROWS, axis)
        weights = name if axis is None and len(shape) == 2 and array.dtype == "float32" else None
        return Value([self.nodes.read(array)] if array.width else [], shape, kind, weights)

    def state(self, name: str, variable: Var) -> Value:
        """A value that the loop carries."""
        shape, kind = self._layout(variable)
        node = self.nodes.make("state", (), math.prod(shape), _dtype(variable), name)
        return Value([node] if node.width else [], shape, kind)

    def run(self, eqns: Sequence[JaxprEqn], known: Known, wanted: Sequence[Atom]) -> list[Any]:
        """The values of what is wanted. `known` is filled in on the way."""
        for eqn in Graph(eqns).needs(wanted, known):
            known.update(zip(eqn.outvars, self.equation(eqn, known)))
        return [self._look_up(known, atom) for atom in wanted]

    def equation(self, eqn: JaxprEqn, known: Known) -> list[Any]:
        for atom in [*eqn.invars, *eqn.outvars]:
            _dtype(atom)
        name, operands = eqn.primitive.name, [self._look_up(known, a) for a in eqn.invars]
        if is_sharded(eqn):
            raise Unsupported("the step's arrays are sharded in their types")
        if name in IDENTITIES:
            return operands
        if name in CALLS:
            return self._call(eqn, operands)
        if name == "dot_general":
            return [self._product(eqn, *operands)]
        if name in MATRIX_LAYOUT_RULES and _are_matrices(operands):
            return self._rearrange_matrices(eqn, operands)
        if not all(isinstance(x, Value) for x in operands):
            return [self._add_matrices(eqn, operands)]
        if name in ELEMENTWISE:
            return [self._elementwise(eqn, operands)]
        if name in REDUCTIONS:
            return [self._reduce(eqn, *operands)]
        if name == "broadcast_in_dim":
            return [self._broadcast(eqn, *operands)]
        if name == "squeeze" or (name == "reshape" and eqn.params["dimensions"] is None):
            return [self._reshape(eqn, *operands)]
        if name in LAYOUT_RULES:
            return self._rearrange(eqn, operands)
        raise Unsupported(f"it has no rule for {name}")

    def _layout(self, variable: Var) -> tuple[Shape, Kind]:
        shape = aval(variable).shape
        if self.rows == 1:
            return shape, Kind.ROWS
        return ((1, *shape[1:]), Kind.ROWS) if shape[:1] == (self.rows,) else (shape, Kind.SAME)

    def _look_up(self, known: Known, atom: Atom) -> Any:
        if not isinstance(atom, Literal):
            if atom not in known:
                raise Unsupported(f"the step reads {aval(atom).str_short()}, which it cannot hold")
            return known[atom]
        if aval(atom).shape:
            raise Unsupported("the step has an array as a literal")
        kind = Kind.ROWS if self.rows == 1 else Kind.SAME
        return Value([self.nodes.constant(atom.val, _dtype(atom))], (), kind)

    def _has_row_axis(self, value: Value) -> bool:
        return value.kind is Kind.ROWS and self.rows > 1

    def _call(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        jaxpr, consts = opened(called(eqn))
        if len(consts):
            raise Unsupported(f"a {eqn.primitive.name} in the step closes over arrays")
        return self.run(jaxpr.eqns, dict(zip(jaxpr.invars, operands, strict=True)), jaxpr.outvars)

    def _elementwise(self, eqn: JaxprEqn, operands: list[Value]) -> Value:
        name, dtype, given = eqn.primitive.name, _dtype(eqn.outvars[0]), _dtype(eqn.invars[-1])
        if given not in ELEMENTWISE[name]:
            raise Unsupported(f"it has no rule for {name} of {given}")
        if name == "convert_element_type" and dtype == given:
            return operands[0]
        if name == "select_n" and (len(operands), _dtype(eqn.invars[0])) != (3, "bool"):
            raise Unsupported("it has no rule for select_n by an integer")
        kind = self._common_kind(name, operands)
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        vectors = [broadcast(self.nodes, x, shape).pieces for x in operands]
        op, detail = name.replace("add_any", "add"), eqn.params.get("y")
        pieces = [self.nodes.elementwise(op, a, dtype, detail) for a in self.nodes.aligned(vectors)]
        return Value(pieces, shape, kind)

    def _common_kind(self, name: str, operands: list[Value]) -> Kind:
        kinds = [x.kind for x in operands]
        if Kind.SUMMED in kinds:
            # A sum over the rows may be put off only through what is linear in it.
            adds = name in ("add", "add_any", "sub", "neg") and {*kinds} == {Kind.SUMMED}
            scales = name in ("mul", "div") and kinds == [Kind.SUMMED, Kind.SAME]
            if adds or scales or (name == "mul" and kinds == [Kind.SAME, Kind.SUMMED]):
                return Kind.SUMMED
        elif Kind.ROWS not in kinds:
            return Kind.SAME
        elif all(x.kind is Kind.ROWS or x.shape[:1] in ((), (1,)) for x in operands):
            return Kind.ROWS
        raise _mixes_rows(name)

    def _broadcast(self, eqn: JaxprEqn, x: Value) -> Value:
        shape, axes = aval(eqn.outvars[0]).shape, eqn.params["broadcast_dimensions"]
        spaced = tuple(dict(zip(axes, x.shape)).get(i, 1) for i in range(len(shape)))
        x = Value(x.pieces, spaced, x.kind)
        if self._has_row_axis(x):
            if axes[0] != 0:
                raise _mixes_rows("broadcast_in_dim")
            shape = (spaced[0], *shape[1:])
        elif x.kind is Kind.SAME and shape[:1] == (self.rows,) and spaced[0] == 1:
            x, shape = x._replace(kind=Kind.ROWS), (1, *shape[1:])
        return broadcast(self.nodes, x, shape)

    def _reshape(self, eqn: JaxprEqn, x: Value) -> Value:
        shape = aval(eqn.outvars[0]).shape
        if self._has_row_axis(x):
            if not shape or shape[0] % self.rows:
                raise _mixes_rows("reshape")
            shape = (shape[0] // self.rows, *shape[1:])
        return Value(x.pieces, shape, x.kind)

    def _rearrange(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        name, kind = eqn.primitive.name, operands[0].kind
        axes, rearrangements = LAYOUT_RULES[name](eqn)

        def fits(x: Value) -> bool:
            """A number to pad with is of another kind, but a sum takes none but zero."""
            is_padding = name == "pad" and x.kind is Kind.SAME
            return x.kind is kind or (is_padding and (kind is Kind.ROWS or is_zero(x.pieces)))

        if not all(map(fits, operands)) or (self._has_row_axis(operands[0]) and 0 in axes):
            raise _mixes_rows(name)
        return [rearranged(self.nodes, operands, rearrange, kind) for rearrange in rearrangements]

    def _reduce(self, eqn: JaxprEqn, x: Value) -> Value:
        name, dtype, axes = eqn.primitive.name, _dtype(eqn.invars[0]), list(eqn.params["axes"])
        op, kind = REDUCTIONS[name], x.kind
        if self._has_row_axis(x) and 0 in axes:
            kind = Kind.SUMMED
        if kind is Kind.SUMMED and op != "add":
            raise _mixes_rows(name)
        kept = [i for i in range(len(x.shape)) if i not in axes]
        shape, size = tuple(x.shape[i] for i in kept), math.prod(x.shape[i] for i in axes)
        count = math.prod(shape)
        if op == "add" and not size:
            return broadcast(self.nodes, Value([self.nodes.constant(0, dtype)], (), kind), shape)
        if dtype not in ELEMENTWISE[op] or not size or min(count, size) > MOST_PIECES:
            raise Unsupported(f"it has no rule for {name} of {aval(eqn.invars[0]).str_short()}")

        def combine(parts: Sequence[Node]) -> Node:
            return functools.reduce(lambda a, b: self.nodes.elementwise(op, [a, b], dtype), parts)

        def lines(order: list[int], number: int, length: int) -> list[list[Node]]:
            pieces = rearranged(self.nodes, [x], lambda a: a.transpose(order), kind).pieces
            return [self.nodes.between(pieces, i * length, (i + 1) * length) for i in range(number)]

        def total(piece: Node) -> Node:
            return piece if piece.width == 1 else self.nodes.make("reduce", [piece], 1, dtype, op)

        if count == 1 or (size > 1 and max(axes) == len(x.shape) - 1):
            pieces = [combine([*map(total, line)]) for line in lines([*kept, *axes], count, size)]
        else:
            pieces = [*map(combine, self.nodes.aligned(lines([*axes, *kept], size, count)))]
        return Value(pieces, shape, kind)

    def _product(self, eqn: JaxprEqn, lhs: Any, rhs: Any) -> Value | Matrix:
        (left, right), batch = eqn.params["dimension_numbers"]
        types = [aval(a) for a in [*eqn.invars, *eqn.outvars]]
        if isinstance(eqn.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
            raise Unsupported(f"it has no products of precision {eqn.params['precision']}")
        plain = not batch[0] and all(t.ndim == 2 and t.dtype == np.float32 for t in types)
        if plain and isinstance(lhs, Value) and lhs.kind is Kind.ROWS:
            if left[0] == 1 and _are_matrices([rhs]):
                matrix, width = _as_matrix(rhs, eqn.invars[1]), types[2].shape[1]
                matrix = matrices.transposed(matrix) if right[0] else matrix
                each = (matrices.multiply(self.nodes, v, matrix, width) for v in self._lines(lhs))
                return Value([*itertools.chain(*each)], (lhs.shape[0], width), Kind.ROWS)
            if left[0] == right[0] == 0 and isinstance(rhs, Value) and rhs.kind is Kind.ROWS:
                return sum(map(matrices.outer, self._lines(lhs), self._lines(rhs)), ())
        raise Unsupported("the step has a product that is not of its rows with a matrix of weights")

    def _lines(self, x: Value) -> list[list[Node]]:
        """The vectors that one row has of a matrix."""
        count, width = x.shape
        if count > _MOST_PRODUCTS:
            raise Unsupported(f"the step multiplies more than {_MOST_PRODUCTS} vectors of one row")
        return [self.nodes.between(x.pieces, i * width, (i + 1) * width) for i in range(count)]

    def _add_matrices(self, eqn: JaxprEqn, operands: list[Any]) -> Matrix:
        if eqn.primitive.name not in ("add", "add_any") or not _are_matrices(operands):
            raise Unsupported(f"it has no rule for {eqn.primitive.name} of a matrix")
        if len({aval(a).shape for a in eqn.invars}) > 1:
            raise Unsupported("it has no rule for broadcasting a matrix")
        return sum(map(_as_matrix, operands, eqn.invars), ())

    def _rearrange_matrices(self, eqn: JaxprEqn, operands: list[Any]) -> list[Matrix]:
        rule: Callable[..., list[Matrix]] = MATRIX_LAYOUT_RULES[eqn.primitive.name]
        return rule(self.nodes, eqn, *map(_as_matrix, operands, eqn.invars))


def _are_matrices(operands: Sequence[Any]) -> bool:
    """Whether they are all matrices or zeros, and not all zeros."""
    others = [x for x in operands if isinstance(x, Value) and x.weights is None]
    return len(others) < len(operands) and all(is_zero(x.pieces) for x in others)


def _as_matrix(x: Value | Matrix, atom: Atom) -> Matrix:
    if not isinstance(x, Value):
        return x
    return matrices.of_weights(x.weights, *aval(atom).shape) if x.weights else ()


def _dtype(atom: Atom) -> str:
    if (name := str(aval(atom).dtype)) not in DTYPES:
        raise Unsupported(f"it computes in float32, int32 and bool, and the step has {name}")
    return name


def _mixes_rows(name: str) -> Unsupported:
    return Unsupported(f"the step's {name} mixes the rows of the batch")
