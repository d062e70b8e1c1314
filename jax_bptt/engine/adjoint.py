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
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from jax_bptt.engine.blocks import Series, allocate, zeros
from jax_bptt.engine.forward import Planned, Saved
from jax_bptt.engine.graph import (
    COMPARISONS,
    Graph,
    Values,
    aval,
    evaluate,
    is_continuous,
    variables,
    walk,
)
from jax_bptt.engine.precision import widened
from jax_bptt.engine.products import multiply
from jax_bptt.engine.recurrence import Arrays
from jax_bptt.engine.sweep import Sweep
from jax_bptt.engine.tracing import Step, is_weight_product, prepare


class _Taps(NamedTuple):
    """The equations that read a differentiated weight, their other operands and their results."""

    eqns: list[JaxprEqn]
    operands: list[Var]
    results: list[Var]


def backward(
    recurrence: Planned,
    w: Arrays,
    u: Arrays,
    saved: Saved,
    wrt: Sequence[Var],
    seeds: dict[int, Array],
) -> Arrays:
    """dE/dw, dE/dx(0) and dE/du, from dE/dx(K) and dE/dy.

    Args:
        recurrence: the step.
        w: the weights.
        u: the inputs.
        saved: what the forward pass saved.
        wrt: the weights, leaves of the state and inputs to differentiate by.
        seeds: dE/dx(K) and dE/dy(1..K) where they are not zero, by position among the results.
    """
    blocks, plan, options = recurrence.blocks, recurrence.plan, recurrence.options
    weights, n = dict(zip(recurrence.weights, w)), len(recurrence.state)
    wrt_weights, wrt_inputs = ([v for v in vs if v in wrt] for vs in (weights, recurrence.inputs))
    dy = {i - n: seed for i, seed in seeds.items() if i >= n}
    active, leaves = recurrence.between(wrt, seeds)
    taps = _find_taps(recurrence, wrt_weights, active)
    step, inputs, outputs = _trace_adjoint_step(recurrence, weights, taps, leaves, wrt_inputs, dy)
    state_in, inputs_in, dx_in, dy_in = inputs
    saved_out, operands_out, (dx_out, du_out, dz_out) = outputs
    wanted, tree = jax.tree.flatten((operands_out, dz_out, du_out))
    known = [*saved_out, *state_in, *inputs_in, *dy_in]
    again = _compared(step).intersection(saved_out[:n]).difference(state_in, inputs_in)
    read = [v for v in known if v not in again]
    sweep = Sweep(step.graph, step.fixed, read, dx_in, dx_out, wanted)

    def block(steps: int, first: Any, carry: Any) -> Any:
        dx, scratch, dw, du = carry
        source, offset = saved, first
        if plan.checkpoint:
            start = [Series(x).at(first // blocks.size) for x in saved.states]
            source, offset = recurrence.recompute(w, start, u, first, steps), 0
        series = [
            *(Series(x, offset + 1) for x in source.states),
            *(Series(x, offset) for x in [*source.values, *source.states]),
            *recurrence.inputs_from(u, first),
            *(Series(seed, first) for seed in dy.values()),
        ]
        records = {v: Series(x) for v, x in zip(sweep.kept, scratch)}
        given = {v: x for v, x in zip(known, series) if v not in again}
        dx, filled, results = sweep.run(dx, given, records, steps, True, options.unroll)

        operands, dz, du_here = jax.tree.unflatten(tree, results)
        operands, dz = dict(zip(taps.operands, operands)), dict(zip(taps.results, dz))
        shares = [_weight_gradient(e, weights, wrt_weights, operands, dz, steps) for e in taps.eqns]
        dw = [sum((widened(s[v]) for s in shares if v in s), x) for v, x in zip(wrt_weights, dw)]
        du = [Series(x, first, options.axis).with_block(part) for x, part in zip(du, du_here)]
        return dx, [filled[v] for v in sweep.kept], dw, du

    dw = [widened(zeros(v)) for v in wrt_weights]
    du = [allocate(v, blocks.steps, options.axis) for v in wrt_inputs]
    scratch = [allocate(v, blocks.size) for v in sweep.kept]
    dx = [seeds[i] if i in seeds else zeros(recurrence.state[i]) for i in leaves]
    dx, _, dw, du = blocks.fold(block, (dx, scratch, dw, du), reverse=True)
    dw = [total.astype(aval(v).dtype) for v, total in zip(wrt_weights, dw)]
    state = [recurrence.state[i] for i in leaves]
    gradient = dict(zip([*wrt_weights, *state, *wrt_inputs], [*dw, *dx, *du]))
    return [gradient[v] if v in gradient else zeros(v) for v in wrt]


def _compared(step: Step) -> set[Var]:
    """All that leads to a comparison of two changing floats, which must be computed again."""
    changing = step.graph.reached(step.inputs)

    def compares(eqn: JaxprEqn) -> bool:
        floats = [v for v in variables(eqn.invars) if v in changing and is_continuous(v)]
        return len(floats) > 1 and any(e.primitive.name in COMPARISONS for e in walk([eqn]))

    operands = [a for eqn in filter(compares, step.graph.eqns) for a in eqn.invars]
    return {v for eqn in step.graph.needs(operands) for v in eqn.outvars}


def _find_taps(recurrence: Planned, wrt_weights: Sequence[Var], active: set[Var]) -> _Taps:
    weights, eqns = set(wrt_weights), recurrence.graph.eqns
    eqns = [e for e in eqns if weights & {*variables(e.invars)} and active & {*e.outvars}]
    operands = variables(a for e in eqns for a in e.invars)
    return _Taps(
        eqns,
        [v for v in operands if v not in recurrence.weights],
        [v for e in eqns for v in e.outvars if v in active],
    )


def _trace_adjoint_step(
    recurrence: Planned,
    weights: Values,
    taps: _Taps,
    leaves: Sequence[int],
    wrt_inputs: Sequence[Var],
    seeds: dict[int, Array],
) -> tuple[Step, Any, Any]:
    """One step back in time: `jax.vjp` of F by the state's `leaves`, the inputs and the taps.

    Its inputs and outputs are also returned in the groups that `adjoint_step` has them in.
    The seed of a total is the same at every step, so it is not among the inputs.
    """
    state = [recurrence.state[i] for i in leaves]
    next_state = [recurrence.next_state[i] for i in leaves]
    outputs = [recurrence.outputs[i] for i in seeds]
    saved = [*recurrence.next_state, *recurrence.plan.saved]
    wanted, tree = jax.tree.flatten(((next_state, outputs), (saved, taps.operands)))

    def adjoint_step(x: Arrays, u: Arrays, dx: Arrays, dy: Arrays) -> Any:
        known = {**weights, **dict(zip([*recurrence.state, *recurrence.inputs], [*x, *u]))}

        def tapped_step(x: Arrays, u: Arrays, perturbations: Arrays) -> Any:
            perturbation = dict(zip(taps.results, perturbations))

            def evaluate_perturbed(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
                results = zip(eqn.outvars, evaluate(eqn, operands))
                return [z + perturbation[v] if v in perturbation else z for v, z in results]

            varied = dict(zip([*state, *wrt_inputs], [*x, *u]))
            results = recurrence.graph.run({**known, **varied}, wanted, evaluate_perturbed)
            return jax.tree.unflatten(tree, results)

        at = [known[v] for v in state], [known[v] for v in wrt_inputs], [*map(zeros, taps.results)]
        _, pull_back, (saved, operands) = jax.vjp(tapped_step, *at, has_aux=True)
        return (
            saved,
            operands,
            pull_back((dx, list(seeds.values()) if recurrence.options.total else dy)),
        )

    groups = recurrence.state, recurrence.inputs, state, [] if recurrence.options.total else outputs
    types = [[aval(a) for a in group] for group in groups]
    traced, shapes = jax.make_jaxpr(adjoint_step, return_shape=True)(*types)
    step = prepare(traced.jaxpr, traced.consts, backward=True)
    inputs = jax.tree.unflatten(jax.tree.structure(types), step.inputs)
    return step, inputs, jax.tree.unflatten(jax.tree.structure(shapes), step.outputs)


def _weight_gradient(
    eqn: JaxprEqn, weights: Values, wrt: Sequence[Var], operands: Values, dz: Values, steps: int
) -> dict[Var, Array]:
    """A block's share of dE/dw through one tapped equation, for all its steps at once."""
    reads = variables(eqn.invars)
    own, results = [v for v in reads if v in wrt], [v for v in eqn.outvars if v in dz]
    if results and is_weight_product(eqn, weights):
        over_steps_and_rows = ((0, 1), (0, 1)), ((), ())
        total = multiply(eqn, operands[reads[0]], dz[results[0]], over_steps_and_rows)
        # The barrier keeps a later transpose out of the product, which would take a slow kernel.
        return {own[0]: lax.optimization_barrier(total)}

    def tapped(w: Arrays) -> Arrays:
        stacked = {v: operands[v] for v in reads if v in operands}
        return Graph([eqn]).run_block({**weights, **dict(zip(own, w))}, stacked, results, steps)

    _, pull_back = jax.vjp(tapped, [weights[v] for v in own])
    return dict(zip(own, pull_back([dz[v] for v in results])[0]))
