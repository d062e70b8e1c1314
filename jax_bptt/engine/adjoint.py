"""The backward pass: a reverse scan for the adjoint, and the weight gradient outside it.

The recursion is linear, so it runs on JAX's cotangent dE/dx(k), which is -delta(k):

    dE/dx(k-1) = dE/dx(k) dF/dx + dE/dy(k) dy/dx

An equation of the step that reads a weight, z = v W say, is *tapped*: the scan
records dE/dz there, and after each block dE/dW += sum_k v(k)^T dE/dz(k) is one
matrix product.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import ad

from jax_bptt.engine.graph import Graph, Values, aval, evaluate, is_continuous, variables
from jax_bptt.engine.products import multiply
from jax_bptt.engine.recurrence import Arrays, Recurrence
from jax_bptt.engine.sweep import Loop
from jax_bptt.engine.tracing import Step, is_weight_product, prepare


class _Taps(NamedTuple):
    """The equations that read a differentiated weight, their other operands and their results."""

    eqns: list[JaxprEqn]
    operands: list[Var]
    results: list[Var]


def backward(
    recurrence: Recurrence,
    primals: tuple[Arrays, Arrays, list[Any]],
    by_weights: Sequence[Var],
    by_inputs: Sequence[Var],
    dx_last: Arrays,
    dy: dict[int, Array],
) -> tuple[Arrays, Arrays, Arrays]:
    """dE/dw, dE/dx(0) and dE/du, from dE/dx(K) and dE/dy.

    Args:
        recurrence: the step.
        primals: the weights, the inputs, and what the forward pass saved.
        by_weights: the weights to differentiate by.
        by_inputs: the inputs to differentiate by.
        dx_last: dE/dx(K), for the continuous leaves of the state.
        dy: dE/dy(1..K) by the output's position, where it is not zero.
    """
    w, u, saved = primals
    weights, blocks, plan = dict(zip(recurrence.weights, w)), recurrence.blocks, recurrence.plan
    taps = _find_taps(recurrence, by_weights)
    step, inputs, outputs = _trace_adjoint_step(recurrence, weights, taps, by_inputs, dy)
    state_in, inputs_in, dx_in, dy_in = inputs
    saved_out, operands_out, (dx_out, du_out, dz_out) = outputs
    wanted, tree = jax.tree.flatten((operands_out, dz_out, du_out))
    loop = Loop(step.graph, dx_in, dx_out, True, plan.ahead_backward, recurrence.unroll)

    def block(steps: int, carry: Any, u: Arrays, part: Any) -> tuple[Any, Arrays]:
        (dx, dw), ((start, values), seeds) = carry, part
        if plan.checkpoint:
            _, values = recurrence.block(w, start, u, recurrence.saved, steps)
        states = _states_before(recurrence, start, values, steps)
        known = zip([*saved_out, *state_in, *inputs_in, *dy_in], [*values, *states, *u, *seeds])
        stacked = {v: x for v, x in known if isinstance(v, Var) and v not in step.fixed}
        dx, results = loop.sweep(dx, step.fixed, stacked, wanted, steps)
        operands, dz, du = jax.tree.unflatten(tree, results)
        operands, dz = dict(zip(taps.operands, operands)), dict(zip(taps.results, dz))
        shares = [_weight_gradient(e, weights, by_weights, operands, dz, steps) for e in taps.eqns]
        dw = [sum((s[v] for s in shares if v in s), total) for v, total in zip(by_weights, dw)]
        return (dx, dw), du

    parts = list(zip(saved, blocks.cut([] if recurrence.total else list(dy.values()))))
    zeros = [ad.zeros_like_aval(aval(v)) for v in by_weights]
    (dx0, dw), du = blocks.scan(block, (dx_last, zeros), u, parts, reverse=True)
    return dw, dx0, [jnp.moveaxis(x, 0, blocks.axis) for x in blocks.join(du)]


def _find_taps(recurrence: Recurrence, by_weights: Sequence[Var]) -> _Taps:
    weights = set(by_weights)
    eqns = [e for e in recurrence.graph.eqns if not weights.isdisjoint(variables(e.invars))]
    operands = variables(a for e in eqns for a in e.invars)
    return _Taps(
        eqns,
        [v for v in operands if v not in recurrence.weights],
        [v for e in eqns for v in e.outvars if is_continuous(v)],
    )


def _trace_adjoint_step(
    recurrence: Recurrence,
    weights: Values,
    taps: _Taps,
    by_inputs: Sequence[Var],
    seeds: dict[int, Array],
) -> tuple[Step, Any, Any]:
    """One step back in time: `jax.vjp` of F by the state, the inputs and the taps.

    Its inputs and outputs are also returned in the groups that `adjoint_step` has them in.
    The seed of a total is the same at every step, so it is not among the inputs.
    """
    state = [v for v in recurrence.state if is_continuous(v)]
    next_state = [a for a in recurrence.next_state if is_continuous(a)]
    outputs = [recurrence.outputs[i] for i in seeds]
    wanted, tree = jax.tree.flatten(((next_state, outputs), (recurrence.saved, taps.operands)))

    def adjoint_step(x: Arrays, u: Arrays, dx: Arrays, dy: Arrays) -> Any:
        known = {**weights, **dict(zip([*recurrence.state, *recurrence.inputs], [*x, *u]))}

        def tapped_step(x: Arrays, u: Arrays, nudges: Arrays) -> Any:
            nudge = dict(zip(taps.results, nudges))

            def evaluate_nudged(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
                results = zip(eqn.outvars, evaluate(eqn, operands))
                return [z + nudge[v] if v in nudge else z for v, z in results]

            varied = dict(zip([*state, *by_inputs], [*x, *u]))
            results = recurrence.graph.run({**known, **varied}, wanted, evaluate_nudged)
            return jax.tree.unflatten(tree, results)

        zeros = [ad.zeros_like_aval(aval(v)) for v in taps.results]
        at = [known[v] for v in state], [known[v] for v in by_inputs], zeros
        _, pull_back, (saved, operands) = jax.vjp(tapped_step, *at, has_aux=True)
        return saved, operands, pull_back((dx, list(seeds.values()) if recurrence.total else dy))

    groups = recurrence.state, recurrence.inputs, state, [] if recurrence.total else outputs
    types = [[aval(a) for a in group] for group in groups]
    traced, shapes = jax.make_jaxpr(adjoint_step, return_shape=True)(*types)
    step = prepare(traced.jaxpr, traced.consts, split_products=True)
    inputs = jax.tree.unflatten(jax.tree.structure(types), step.inputs)
    return step, inputs, jax.tree.unflatten(jax.tree.structure(shapes), step.outputs)


def _states_before(recurrence: Recurrence, start: Arrays, values: Arrays, steps: int) -> Arrays:
    """x(k-1) for each step of a block, from its first state and the saved x(k)."""
    stacked = dict(zip(recurrence.saved, values))
    after = recurrence.graph.run_block({}, stacked, recurrence.next_state, steps)
    return [jnp.concatenate([first[None], x[:-1]]) for first, x in zip(start, after)]


def _weight_gradient(
    eqn: JaxprEqn, weights: Values, by: Sequence[Var], operands: Values, dz: Values, steps: int
) -> dict[Var, Array]:
    """A block's share of dE/dw through one tapped equation, for all its steps at once."""
    reads = variables(eqn.invars)
    own, results = [v for v in reads if v in by], [v for v in eqn.outvars if v in dz]
    if results and is_weight_product(eqn, weights):
        return {own[0]: _sum_of_outer_products(eqn, operands[reads[0]], dz[results[0]])}

    def tapped(w: Arrays) -> Arrays:
        stacked = {v: operands[v] for v in reads if v in operands}
        return Graph([eqn]).run_block({**weights, **dict(zip(own, w))}, stacked, results, steps)

    _, pull_back = jax.vjp(tapped, [weights[v] for v in own])
    return dict(zip(own, pull_back([dz[v] for v in results])[0]))


def _sum_of_outer_products(eqn: JaxprEqn, v: Array, dz: Array) -> Array:
    """sum_k v(k)^T dz(k). XLA copies the left operand, so a much wider one goes right."""
    over_steps_and_rows = ((0, 1), (0, 1)), ((), ())
    if v.shape[-1] <= 2 * dz.shape[-1]:
        return multiply(eqn, v, dz, over_steps_and_rows)
    return multiply(eqn, dz, v, over_steps_and_rows).T
