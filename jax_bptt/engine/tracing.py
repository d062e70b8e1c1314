"""From a traced step function to a `Graph` whose loop-invariant work is already done."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_bptt.engine.graph import Graph, aval, is_sharded, variables, walk
from jax_bptt.engine.layout import Value, flatten

# Running these for a block of steps at once, or twice, would change what they do or cost.
_STEPWISE = {"cond", "pure_callback", "ffi_call"}
_PLAIN_PRODUCT = ((1,), (0,)), ((), ())


class Step(NamedTuple):
    """A step, with the values of all that is the same at every step in `fixed`."""

    graph: Graph
    fixed: dict[Var, Any]
    inputs: list[Var]
    outputs: list[Var]


def prepare(jaxpr: Jaxpr, closure: Sequence[Any], carried: int = 0, backward: bool = False) -> Step:
    """Flatten a step, and compute now whatever depends only on what it closes over.

    Its first `carried` results are distinct variables. In a `backward` step, a product
    that is at once split into columns becomes one product per piece, so that the loop
    computes only the pieces that it needs.
    """

    def flat_step(*inputs: Array) -> list[Array]:
        results: list[Array] = []
        for x, varies, *_ in flatten(jaxpr, closure, [Value(x, True) for x in inputs], backward):
            # A copy gives a result an equation inside the step, and a variable of its own.
            repeated = len(results) < carried and any(x is y for y in [*inputs, *results])
            results.append(x if varies and not repeated else _copy(x))
        return results

    flat = jax.make_jaxpr(flat_step)(*map(aval, jaxpr.invars))
    graph, inputs, outputs = Graph(flat.jaxpr.eqns), flat.jaxpr.invars, flat.jaxpr.outvars
    constants = dict(zip(flat.jaxpr.constvars, flat.consts))
    invariant = graph.reached(constants) - graph.reached(inputs) - set(outputs)
    fixed = graph.reads(outputs, invariant)
    values = dict(zip(fixed, graph.run(constants, fixed)))
    return Step(
        Graph(graph.needs(outputs, invariant)), values, list(inputs), cast(list[Var], outputs)
    )


def is_weight_product(eqn: JaxprEqn, weights: Container[Var]) -> bool:
    """Whether the equation is v @ W, in the layout that `prepare` gives it."""
    if eqn.primitive.name != "dot_general" or eqn.params["dimension_numbers"] != _PLAIN_PRODUCT:
        return False
    is_weight = [isinstance(a, Var) and a in weights for a in eqn.invars]
    types = [aval(a) for a in [*eqn.invars, *eqn.outvars]]
    alike = all(t.ndim == 2 and t.dtype == types[0].dtype for t in types)
    return is_weight == [False, True] and alike and not is_sharded(eqn)


def must_run_stepwise(jaxpr: Jaxpr) -> bool:
    """Whether a step has side effects, branches, or draws whose bits change under `vmap`.

    So must one with a `custom_vjp` of weights alone: moved out of the loop, its rule
    would see the sum of the cotangents and not each one.
    """
    varying = Graph(jaxpr.eqns).reached(jaxpr.invars)

    def has_rule_for_weights(eqn: JaxprEqn) -> bool:
        fixed = [v not in varying for v in variables(eqn.invars)]
        has_rule = [e.primitive.name == "custom_vjp_call" for e in walk([eqn])]
        return all(fixed) if has_rule[0] else any(has_rule) and any(fixed)

    def is_stepwise(eqn: JaxprEqn) -> bool:
        has_rbg = any("rbg" in str(aval(a).dtype) for a in eqn.invars)
        return has_rbg or eqn.primitive.name in _STEPWISE

    stepwise = any(map(is_stepwise, walk(jaxpr.eqns)))
    return bool(jaxpr.effects) or stepwise or any(map(has_rule_for_weights, jaxpr.eqns))


def _copy(x: Any) -> Array:
    """`jnp.copy` would leave a constant scalar as it is."""
    return lax.squeeze(lax.broadcast(x, [1]), [0]) if jnp.ndim(x) == 0 else jnp.copy(x)
