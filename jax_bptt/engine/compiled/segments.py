"""The kernel with XLA's work before and after it, over all steps or a segment at a time."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Var

from jax_bptt.engine import plan
from jax_bptt.engine.blocks import Blocks, Series, allocate, zeros
from jax_bptt.engine.compiled.division import divide
from jax_bptt.engine.compiled.native import Native, Translated
from jax_bptt.engine.compiled.totals import totals
from jax_bptt.engine.derivative import Passes, Solver, solve
from jax_bptt.engine.graph import size_in_bytes
from jax_bptt.engine.kernel.machine import Machine
from jax_bptt.engine.kernel.nodes import Unsupported
from jax_bptt.engine.plan import Options
from jax_bptt.engine.recurrence import Arrays, Recurrence
from jax_bptt.engine.tracing import Step


def solve_by_kernel(
    machine: Machine, for_gradient: bool, step: Step, x0: Arrays, u: Arrays, options: Options
) -> Arrays:
    """The leaves of x(K), then those of y(1..K), or else it raises `Unsupported`."""
    whole, w = Recurrence.of(step, len(x0), options), list(step.fixed.values())
    translated = Translated(divide(whole), machine)
    widest = max((node.width for node in translated.forward.nodes()), default=1)
    if options.kernel == "auto" and plan.scan_is_faster(translated.forward.rows, widest):
        raise Unsupported("a scan is faster")
    state_bytes, outer_bytes = size_in_bytes(whole.state), translated.division.outer_bytes
    size = plan.segment(options, state_bytes, outer_bytes, for_gradient)
    if size >= options.steps:
        return _run(whole, translated, options.steps, w, x0, u)
    whole = Recurrence.of(step, len(x0), options._replace(checkpoint=True))
    return solve(_Segments(whole, translated, Blocks(options.steps, size)), w, x0, u)


def _run(
    whole: Recurrence, translated: Translated, steps: int, w: Arrays, x0: Arrays, u: Arrays
) -> Arrays:
    """So many steps. XLA's parts take them all at once, and JAX differentiates those itself."""
    (inner, _, _, axes, _), options = translated.division, whole.options
    fixed, given = dict(zip(whole.weights, w)), dict(zip(whole.inputs, u))
    stacked = {v: jnp.moveaxis(x, options.axis, 0) for v, x in given.items()}
    ahead = [v for v in inner.inputs if v not in given]
    stacked.update(zip(ahead, whole.graph.run_block(fixed, stacked, ahead, steps)))
    inputs = [given[v] if v in given else stacked[v] for v in inner.inputs]
    results = solve(Native(translated, steps), [fixed[v] for v in inner.weights], x0, inputs)

    outputs = list(zip(inner.outputs, results[len(x0) :], axes))
    done = {v: y for v, y, axis in outputs if axis == (None if options.total else options.axis)}
    stacked |= {v: y for v, y, axis in outputs if axis == 0}
    after = [v for v in whole.outputs if v not in done]
    if options.total:
        done.update(zip(after, totals(whole.graph, fixed, stacked, after, steps)))
    else:
        later = whole.graph.run_block(fixed, stacked, after, steps)
        done.update((v, jnp.moveaxis(y, 0, options.axis)) for v, y in zip(after, later))
    return [*results[: len(x0)], *(done[v] for v in whole.outputs)]


class _Segments(Solver):
    """Only the first state of each segment is saved. The adjoint runs the segment again."""

    def __init__(self, whole: Recurrence, translated: Translated, blocks: Blocks) -> None:
        super().__init__(whole)
        self._blocks, self._run = blocks, functools.partial(_run, whole, translated)

    def run(self, w: Arrays, x0: Arrays, u: Arrays) -> Arrays:
        return self._forward([], w, x0, u)[0]

    def passes(self, wrt: Sequence[Var]) -> Passes:
        forward = functools.partial(self._forward, self.recurrence.state)
        return Passes(forward, functools.partial(self._backward, wrt))

    def _forward(
        self, saved: Sequence[Var], w: Arrays, x0: Arrays, u: Arrays
    ) -> tuple[Arrays, Arrays]:
        blocks, options = self._blocks, self.recurrence.options

        def block(steps: int, first: Any, carry: Any) -> Any:
            x, y, starts = carry
            results = self._run(steps, w, x, [self._part(a, first, steps) for a in u])
            index = first // blocks.size
            starts = [Series(a, index).with_block(now[None]) for a, now in zip(starts, x)]
            parts = zip(y, results[len(x) :])
            y = [a + b if options.total else self._with_part(a, b, first) for a, b in parts]
            return results[: len(x)], y, starts

        outputs = self.recurrence.outputs
        y = [
            zeros(v) if options.total else allocate(v, blocks.steps, options.axis) for v in outputs
        ]
        x, y, starts = blocks.fold(block, (x0, y, [allocate(v, blocks.number) for v in saved]))
        return [*x, *y], starts

    def _backward(
        self,
        wrt: Sequence[Var],
        w: Arrays,
        x0: Arrays,
        u: Arrays,
        starts: Arrays,
        seeds: dict[int, Array],
    ) -> Arrays:
        whole, blocks, options = self.recurrence, self._blocks, self.recurrence.options
        varied, dy = self._varied(wrt, seeds), {i: s for i, s in seeds.items() if i >= len(x0)}
        leaves = [i for i, v in enumerate(whole.state) if v in varied]
        given = dict(zip(whole.arguments, [*w, *x0, *u]))

        def block(steps: int, first: Any, gradient: Arrays) -> Arrays:
            now = given | {v: self._part(given[v], first, steps) for v in whole.inputs}
            now |= {v: Series(a).at(first // blocks.size) for v, a in zip(whole.state, starts)}
            run = self._segment(steps, now, varied, [*leaves, *dy])
            _, pull_back = jax.vjp(run, *(now[v] for v in varied))
            own = [s if options.total else self._part(s, first, steps) for s in dy.values()]

            def updated(v: Var, so_far: Array, share: Array) -> Array:
                if v in whole.inputs:
                    return self._with_part(so_far, share, first)
                return share if v in whole.state else so_far + share

            return [*map(updated, varied, gradient, pull_back([*gradient[: len(leaves)], *own]))]

        last = {whole.state[i]: seed for i, seed in seeds.items() if i < len(x0)}
        gradient = [last[v] if v in last else jnp.zeros_like(given[v]) for v in varied]
        found = dict(zip(varied, blocks.fold(block, gradient, reverse=True)))
        return [found[v] if v in found else jnp.zeros_like(given[v]) for v in wrt]

    def _varied(self, wrt: Sequence[Var], seeded: Iterable[int]) -> list[Var]:
        """What a segment is differentiated by, with the leaves of the state first."""
        whole = self.recurrence
        active, leaves = whole.between(wrt, seeded)
        others = [v for v in wrt if v in active and v not in whole.state]
        return [*(whole.state[i] for i in leaves), *others]

    def _segment(
        self, steps: int, given: dict[Var, Array], varied: Sequence[Var], wanted: Sequence[int]
    ) -> Any:
        """Some results of one segment, as a function of what is varied."""
        whole = self.recurrence

        def run(*values: Array) -> Arrays:
            known = given | dict(zip(varied, values))
            groups = whole.weights, whole.state, whole.inputs
            results = self._run(steps, *([known[v] for v in group] for group in groups))
            return [results[i] for i in wanted]

        return run

    def _part(self, series: Array, first: Any, steps: int) -> Array:
        return lax.dynamic_slice_in_dim(series, first, steps, self.recurrence.options.axis)

    def _with_part(self, series: Array, part: Array, first: Any) -> Array:
        return lax.dynamic_update_slice_in_dim(series, part, first, self.recurrence.options.axis)
