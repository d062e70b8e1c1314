"""From a traced step function to a `Graph` whose loop-invariant work is already done."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_bptt.engine.graph import Graph, aval, is_sharded
from jax_bptt.engine.layout import Value, flatten

_PLAIN_PRODUCT = ((1,), (0,)), ((), ())


class Step(NamedTuple):
    """A step, with the values of all that is the same at every step in `fixed`."""

    graph: Graph
    fixed: dict[Var, Any]
    inputs: list[Var]
    outputs: list[Var]


def prepare(
    jaxpr: Jaxpr,
    closure: Sequence[Any],
    carried: int = 0,
    unchanged: Mapping[int, Array] | None = None,
    backward: bool = False,
    stays: Callable[[Graph, set[Var]], set[Var]] | None = None,
) -> Step:
    """Flatten a step, and compute now whatever depends only on what it closes over.

    Its first `carried` results are distinct variables. What is carried `unchanged`, by
    position, counts as closed over, and leaves its inputs and results. In a `backward`
    step, a product that is at once split into columns becomes one product per piece, so
    that the loop computes only the pieces that it needs. `stays` may pick what is left in
    the step after all, given the graph and its inputs.
    """
    same = unchanged or {}

    def flat_step(*inputs: Array) -> list[Array]:
        given = [Value(x, True) for x in inputs]
        for i in sorted(same):
            given.insert(i, Value(same[i], False))
        results: list[Array] = []
        for i, (x, varies, *_) in enumerate(flatten(jaxpr, closure, given, backward)):
            # A copy gives a result an equation inside the step, and a variable of its own.
            repeated = i < carried and any(x is y for y in [*inputs, *results])
            if i not in same:
                results.append(x if varies and not repeated else _copy(x))
        return results

    types = [aval(v) for i, v in enumerate(jaxpr.invars) if i not in same]
    flat = jax.make_jaxpr(flat_step)(*types)
    graph, inputs, outputs = Graph(flat.jaxpr.eqns), flat.jaxpr.invars, flat.jaxpr.outvars
    constants = dict(zip(flat.jaxpr.constvars, flat.consts))
    invariant = graph.reached(constants) - graph.reached(inputs) - set(outputs)
    if stays:
        kept = stays(graph, set(inputs))
        everything = {*constants, *(v for eqn in graph.eqns for v in eqn.outvars)}
        invariant = everything - graph.reached(inputs) - set(outputs) - kept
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


def _copy(x: Any) -> Array:
    """`jnp.copy` would leave a constant scalar as it is."""
    return lax.squeeze(lax.broadcast(x, [1]), [0]) if jnp.ndim(x) == 0 else jnp.copy(x)
