"""Tracing a step again, without nested calls and with its weight products in one layout.

The layout is (rows, inner) @ (inner, columns), with the weight on the right. Inside
a loop every other is 1.3 to 40 times slower on a CPU. The weight's transpose is
invariant, so it later moves out of the loop.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxpr_as_fun

from jax_bptt.engine.graph import (
    CALLS,
    RULES,
    Atom,
    Graph,
    aval,
    called,
    evaluate,
    is_sharded,
    opened,
)


class _Product(NamedTuple):
    rows: Array
    weight: Array
    options: dict[str, Any]

    def compute(self) -> Array:
        return lax.dot(self.rows, self.weight, **self.options)


class Value(NamedTuple):
    """An array, whether it varies between steps, and what is known of where it came from.

    `flipped` is its transpose. W @ x comes out transposed, and is soon transposed back.
    """

    array: Any
    varies: bool
    product: _Product | None = None
    flipped: Any = None


def flatten(
    jaxpr: Jaxpr, closure: Sequence[Any], inputs: Sequence[Value], split_products: bool
) -> list[Value]:
    """Evaluate a jaxpr. Whatever this makes needless is pruned later."""
    values = {v: Value(x, False) for v, x in zip(jaxpr.constvars, closure)}
    values.update(zip(jaxpr.invars, inputs))

    def look_up(atom: Atom) -> Value:
        return values[atom] if isinstance(atom, Var) else Value(atom.val, False)

    for eqn in Graph(jaxpr.eqns).needs(jaxpr.outvars):
        results = _rewrite(eqn, [look_up(a) for a in eqn.invars], split_products)
        values.update(zip(eqn.outvars, results))
    return [look_up(a) for a in jaxpr.outvars]


def inlined(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Only what the results need, without nested calls."""

    def results(*arguments: Any) -> list[Any]:
        given = [Value(x, False) for x in arguments]
        return [x.array for x in flatten(closed.jaxpr, closed.consts, given, False)]

    return jax.make_jaxpr(results)(*closed.in_avals)


def with_vectors_first(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with each W @ x as x @ W.T, where W is closed over.

    Under `vmap`, W @ x would have the batch as its last axis, and so would all that follows.
    """
    if jax.config.values["jax_disable_jit"]:
        return function(*arguments)
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    varying = Graph(traced.jaxpr.eqns).reached(traced.jaxpr.invars)

    def swapped(eqn: JaxprEqn) -> JaxprEqn:
        varies = [isinstance(a, Var) and a in varying for a in eqn.invars]
        if eqn.primitive.name != "dot_general" or varies != [False, True]:
            return eqn
        inner, batch = eqn.params["dimension_numbers"]
        is_plain = not isinstance(eqn.params["precision"], lax.DotAlgorithm)
        if batch[0] or aval(eqn.invars[1]).ndim > len(inner[1]) or not is_plain:
            return eqn
        params = {**eqn.params, "dimension_numbers": (inner[::-1], batch)}
        return eqn.replace(invars=eqn.invars[::-1], params=params)

    jaxpr = traced.jaxpr.replace(eqns=[*map(swapped, traced.jaxpr.eqns)])
    results = jaxpr_as_fun(ClosedJaxpr(jaxpr, traced.consts))(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _rewrite(eqn: JaxprEqn, operands: list[Value], split_products: bool) -> list[Value]:
    name, params = eqn.primitive.name, eqn.params
    if name in CALLS - RULES:
        return flatten(*opened(called(eqn)), operands, split_products)
    if name == "dot_general" and _has_one_weight(eqn, *operands):
        return [_lay_out_product(eqn, *operands)]
    if name == "split" and split_products and params["axis"] == 1 and operands[0].product:
        product = operands[0].product
        pieces = lax.split(product.weight, params["sizes"], 1)
        return [Value(product._replace(weight=w).compute(), True) for w in pieces]
    if all(x.flipped is not None for x in operands):
        if name == "transpose" and tuple(params["permutation"]) == (1, 0):
            return [Value(operands[0].flipped, True)]
        if name == "add":
            return [_transposed(lax.add(*(x.flipped for x in operands)))]
        if name == "split":
            pieces = lax.split(operands[0].flipped, params["sizes"], 1 - params["axis"])
            return [_transposed(x) for x in pieces]
    varies = any(x.varies for x in operands)
    return [Value(x, varies) for x in evaluate(eqn, [x.array for x in operands])]


def _transposed(x: Array) -> Value:
    return Value(x.T, True, flipped=x)


def _has_one_weight(eqn: JaxprEqn, lhs: Value, rhs: Value) -> bool:
    _, (batch_axes, _) = eqn.params["dimension_numbers"]
    return lhs.varies != rhs.varies and not batch_axes and not is_sharded(eqn)


def _lay_out_product(eqn: JaxprEqn, lhs: Value, rhs: Value) -> Value:
    operands = list(zip((lhs.array, rhs.array), eqn.params["dimension_numbers"][0]))
    (x, x_inner), (w, w_inner) = operands if lhs.varies else operands[::-1]
    x_outer = [i for i in range(jnp.ndim(x)) if i not in x_inner]
    w_outer = [i for i in range(jnp.ndim(w)) if i not in w_inner]
    options = {name: eqn.params[name] for name in ("precision", "preferred_element_type")}
    product = _Product(_as_matrix(x, x_outer, x_inner), _as_matrix(w, w_inner, w_outer), options)
    result = product.compute()
    if len(x_outer) == len(w_outer) == 1:
        return Value(result, True, product) if lhs.varies else _transposed(result)
    return Value((result if lhs.varies else result.T).reshape(aval(eqn.outvars[0]).shape), True)


def _as_matrix(x: Array, rows: Sequence[int], columns: Sequence[int]) -> Array:
    shape = [math.prod(jnp.shape(x)[i] for i in axes) for axes in (rows, columns)]
    return lax.reshape(lax.transpose(x, (*rows, *columns)), shape)
