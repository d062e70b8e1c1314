"""From a traced step function to a `Graph` whose loop-invariant work is already done."""

import math
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jax_bptt.engine.graph import Atom, Graph, aval, evaluate, is_continuous, read, variables

# Running these for a block of steps at once, or twice, would change what they do or cost.
_STEPWISE = {"cond", "pure_callback", "ffi_call"}
_PLAIN_PRODUCT = ((1,), (0,)), ((), ())


class Step(NamedTuple):
    """A step, with the values of all that is the same at every step in `fixed`."""

    graph: Graph
    fixed: dict[Var, Any]
    inputs: list[Var]
    outputs: list[Atom]


def prepare(jaxpr: Jaxpr, closure: Sequence[Any], split_products: bool = False) -> Step:
    """Flatten a step, and compute now whatever depends only on what it closes over.

    With `split_products`, a product that is at once split into columns becomes
    one product per piece, so that a loop computes only the pieces it needs.
    """

    def flat_step(*inputs: Array) -> list[Array]:
        results = _inline(jaxpr, closure, [_Value(x, True) for x in inputs], split_products)
        # The copy gives a result that is merely a weight an equation inside the step.
        return [x if varies or not _is_inexact(x) else jnp.copy(x) for x, varies, _ in results]

    flat = jax.make_jaxpr(flat_step)(*map(aval, jaxpr.invars))
    graph, inputs, outputs = Graph(flat.jaxpr.eqns), flat.jaxpr.invars, flat.jaxpr.outvars
    constants = dict(zip(flat.jaxpr.constvars, flat.consts))
    results = {v for v in variables(outputs) if is_continuous(v)}
    invariant = graph.reached(constants) - graph.reached(inputs) - results
    fixed = graph.reads(outputs, invariant)
    values = dict(zip(fixed, graph.run(constants, fixed)))
    return Step(Graph(graph.needs(outputs, invariant)), values, list(inputs), list(outputs))


def is_weight_product(eqn: JaxprEqn, weights: Container[Var]) -> bool:
    """Whether the equation is v @ W, in the layout that `prepare` gives it."""
    if eqn.primitive.name != "dot_general" or eqn.params["dimension_numbers"] != _PLAIN_PRODUCT:
        return False
    is_weight = [isinstance(a, Var) and a in weights for a in eqn.invars]
    kinds = {(aval(a).dtype, aval(a).ndim) for a in [*eqn.invars, *eqn.outvars]}
    return is_weight == [False, True] and len(kinds) == 1 and not eqn.params.get("out_sharding")


def must_run_stepwise(jaxpr: Jaxpr) -> bool:
    """Whether a step has side effects, branches, or draws whose bits change under `vmap`."""
    return bool(jaxpr.effects) or any(
        eqn.primitive.name in _STEPWISE or any("rbg" in str(aval(a).dtype) for a in eqn.invars)
        for eqn in _walk(jaxpr)
    )


def _walk(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _walk(inner)


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


class _Product(NamedTuple):
    """(rows, inner) @ (inner, columns), with the weight on the right.

    Inside a loop every other layout is 1.3 to 40 times slower on a CPU. The
    weight's transpose is invariant, so `prepare` moves it out of the loop.
    """

    rows: Array
    weight: Array
    options: dict[str, Any]

    def compute(self) -> Array:
        return lax.dot(self.rows, self.weight, **self.options)


class _Value(NamedTuple):
    array: Any
    varies: bool
    product: _Product | None = None


def _inline(
    jaxpr: Jaxpr, closure: Sequence[Any], inputs: Sequence[_Value], split_products: bool
) -> list[_Value]:
    """Evaluate through nested `jit`s, with each product by a weight as a `_Product`."""
    values = {v: _Value(x, False) for v, x in zip(jaxpr.constvars, closure)}
    values.update(zip(jaxpr.invars, inputs))

    def look_up(atom: Atom) -> _Value:
        return values[atom] if isinstance(atom, Var) else _Value(read({}, atom), False)

    for eqn in Graph(jaxpr.eqns).needs(jaxpr.outvars):
        name, operands = eqn.primitive.name, [look_up(a) for a in eqn.invars]
        product = operands[0].product if operands and split_products else None
        if name == "jit":
            inner = eqn.params["jaxpr"]
            results = _inline(inner.jaxpr, inner.consts, operands, split_products)
        elif name == "dot_general" and _has_one_weight(eqn, *operands):
            results = [_lay_out_product(eqn, *operands)]
        elif name == "split" and product and eqn.params["axis"] == 1:
            pieces = lax.split(product.weight, eqn.params["sizes"], 1)
            results = [_Value(product._replace(weight=w).compute(), True) for w in pieces]
        else:
            varies = any(x.varies for x in operands)
            results = [_Value(x, varies) for x in evaluate(eqn, [x.array for x in operands])]
        values.update(zip(eqn.outvars, results))
    return [look_up(a) for a in jaxpr.outvars]


def _has_one_weight(eqn: JaxprEqn, lhs: _Value, rhs: _Value) -> bool:
    _, (batch_axes, _) = eqn.params["dimension_numbers"]
    return lhs.varies != rhs.varies and not batch_axes and not eqn.params.get("out_sharding")


def _lay_out_product(eqn: JaxprEqn, lhs: _Value, rhs: _Value) -> _Value:
    operands = list(zip((lhs.array, rhs.array), eqn.params["dimension_numbers"][0]))
    (x, x_inner), (w, w_inner) = operands if lhs.varies else operands[::-1]
    x_outer = [i for i in range(jnp.ndim(x)) if i not in x_inner]
    w_outer = [i for i in range(jnp.ndim(w)) if i not in w_inner]
    options = {name: eqn.params[name] for name in ("precision", "preferred_element_type")}
    product = _Product(_as_matrix(x, x_outer, x_inner), _as_matrix(w, w_inner, w_outer), options)
    result = product.compute()
    if lhs.varies and len(x_outer) == len(w_outer) == 1:
        return _Value(result, True, product)
    return _Value((result if lhs.varies else result.T).reshape(aval(eqn.outvars[0]).shape), True)


def _as_matrix(x: Array, rows: Sequence[int], columns: Sequence[int]) -> Array:
    shape = [math.prod(jnp.shape(x)[i] for i in axes) for axes in (rows, columns)]
    return lax.reshape(lax.transpose(x, (*rows, *columns)), shape)
