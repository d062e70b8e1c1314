"""A recurrence that the kernel wholly understands: one native call forward, and one for δ.

One step of the adjoint is `jax.vjp` of the step. The kernel gets it as just another loop,
whose state is the cotangent, and which sums the weights' gradients over rows and steps.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var, unmapped_aval
from jax.interpreters import ad

from jax_bptt.engine import plan
from jax_bptt.engine.compiled.division import Division
from jax_bptt.engine.derivative import Passes, Solver
from jax_bptt.engine.graph import Graph, aval, evaluate
from jax_bptt.engine.kernel import saving
from jax_bptt.engine.kernel.loop import Loop, Result, Saved
from jax_bptt.engine.kernel.machine import Machine
from jax_bptt.engine.kernel.memory import saved_words
from jax_bptt.engine.kernel.nodes import Unsupported
from jax_bptt.engine.kernel.sharing import share
from jax_bptt.engine.kernel.translate import Translator
from jax_bptt.engine.lowering import Flags, Lowerings
from jax_bptt.engine.recurrence import Arrays
from jax_bptt.engine.reference import plain_scan
from jax_bptt.engine.scans import solve_by_scans
from jax_bptt.engine.tracing import prepare


class _Adjoint(NamedTuple):
    """The reverse loop, its gradients by variable, and the leaves of the state that it reads."""

    loop: Loop
    gradients: dict[Var, Result]
    reads: list[int]


class Translated:
    """The loops of one recurrence. They do not depend on the number of steps."""

    def __init__(self, division: Division, machine: Machine) -> None:
        self.division, inner = division, division.inner
        self.translator = translator = Translator(division.rows)
        self.names = {v: f"argument {i}" for i, v in enumerate(inner.arguments)}
        self.axes = dict(zip(inner.inputs, division.input_axes))
        self.arguments = {
            v: translator.read(self.names[v], v, self.axes.get(v)) for v in self.names
        }
        first = {v: self.arguments[v] for v in inner.state}
        self.arguments |= {v: translator.state(self.names[v], v) for v in inner.state}
        values = translator.run(inner.graph.eqns, dict(self.arguments), inner.results)

        self.forward = loop = Loop(translator)
        states = zip(inner.state, inner.next_state, values)
        self.results = [loop.carry(end, self.arguments[v], first[v], x) for v, end, x in states]
        for v, x, axis in zip(inner.outputs, values[len(first) :], division.output_axes):
            self.results.append(loop.total(v, x) if axis is None else loop.output(v, x, axis))
        loop.require_quick_to_compile()
        self.sharing = share(loop, machine)
        self._traced = functools.cache(self._trace_adjoint_step)

    def adjoint(self, wrt: Sequence[Var], seeded: Sequence[int]) -> _Adjoint | None:
        """The loop that takes the seeds of these results back to `wrt`, if the kernel has one."""
        try:
            return self._adjoint(wrt, seeded)
        except Unsupported as obstacle:
            plan.do_without(self.division.inner.options.kernel, f"in its derivative, {obstacle}")
            return None

    def _adjoint(self, wrt: Sequence[Var], seeded: Sequence[int]) -> _Adjoint:
        inner, translator, n = self.division.inner, self.translator, len(self.division.inner.state)
        active, leaves = inner.between(wrt, seeded)
        varied = [inner.state[i] for i in leaves]
        varied += [v for v in [*inner.weights, *inner.inputs] if v in wrt and v in active]
        outputs = [i for i in seeded if i >= n]
        step = self._traced(tuple(varied), (*leaves, *outputs))

        carried = [translator.state(f"seed {i}", inner.state[i]) for i in leaves]
        axes = [None] * n + [*self.division.output_axes]
        seeds = {i: translator.read(f"seed {i}", inner.results[i], axes[i]) for i in seeded}
        given = [*self.arguments.values(), *carried, *(seeds[i] for i in outputs)]
        values = translator.run(step.eqns, dict(zip(step.invars, given, strict=True)), step.outvars)

        loop, gradients = Loop(translator, reverse=True), {}
        for i, v, state, x in zip(leaves, varied, carried, values):
            gradients[v] = loop.carry(v, state, seeds.get(i), x)
        for v, x in list(zip(varied, values))[len(leaves) :]:
            gradients[v] = loop.output(v, x, self.axes[v]) if v in self.axes else loop.total(v, x)
        loop.require_quick_to_compile()
        read, first = Graph(step.eqns).reads(step.outvars, step.invars), len(inner.weights)
        return _Adjoint(loop, gradients, [i for i in range(n) if step.invars[first + i] in read])

    def _trace_adjoint_step(self, varied: Sequence[Var], seeded: Sequence[int]) -> Any:
        inner = self.division.inner
        results = [inner.results[i] for i in seeded]

        def adjoint_step(arguments: Arrays, cotangents: Arrays) -> Any:
            known = dict(zip(inner.arguments, arguments))

            def step(*values: Array) -> Arrays:
                return inner.graph.run(known | dict(zip(varied, values)), results, evaluate)

            return jax.vjp(step, *(known[v] for v in varied))[1](cotangents)

        traced = jax.make_jaxpr(adjoint_step)([*map(aval, inner.arguments)], [*map(aval, results)])
        if traced.consts:
            raise Unsupported("a custom rule closes over arrays")
        return traced.jaxpr


class Native(Solver):
    """So many steps of a translated recurrence."""

    def __init__(self, translated: Translated, steps: int) -> None:
        super().__init__(translated.division.inner)
        self._translated, self._steps = translated, steps
        division = translated.division
        self._axes = [*(None for _ in division.inner.state), *division.output_axes]

    def run(self, w: Arrays, x0: Arrays, u: Arrays) -> Arrays:
        return self._forward([], w, x0, u)[0]

    def run_plainly(self, w: Arrays, x0: Arrays, u: Arrays) -> Arrays:
        return self._time_first(functools.partial(plain_scan, self._step(w)), x0, u)

    def passes(self, wrt: Sequence[Var]) -> Passes:
        dependent = self.recurrence.depending_on(wrt)
        differentiable = [i for i, v in enumerate(self.recurrence.results) if v in dependent]
        adjoint = self._translated.adjoint(wrt, differentiable)
        saves = self._worth_saving(adjoint) if adjoint else None
        backward = functools.partial(self._backward, wrt, saves)
        return Passes(functools.partial(self._forward, saves or []), backward)

    def _worth_saving(self, adjoint: _Adjoint) -> list[Saved]:
        """The states, and as many products as fit."""
        translated, forward = self._translated, self._translated.forward
        read = [translated.arguments[self.recurrence.state[i]].pieces for i in adjoint.reads]
        saves = saving.states([c for c in forward.carries if [c.state] in read], adjoint.loop)
        states = sum(saved.node.width for saved in saves)
        values = saving.values(forward, dataclasses.replace(adjoint.loop, given=saves))
        products = [node.base for node in forward.nodes() if node.base.op == "product"]
        inner = max((sum(x.width for x in node.args) for node in products), default=0)
        wanted, lines = sum(saved.node.width for saved in values), self._steps * forward.rows
        budget = plan.saved_width(states, wanted, lines, inner, self.recurrence.options)
        for saved in values:
            if saved.node.width <= budget:
                saves, budget = [*saves, saved], budget - saved.node.width
        return saves

    def _forward(
        self, saves: list[Saved], w: Arrays, x0: Arrays, u: Arrays
    ) -> tuple[Arrays, Arrays]:
        translated, machine = self._translated, self._translated.sharing.machine
        loop = dataclasses.replace(translated.forward, saves=saves)
        sizes = [saved_words(saved, machine, loop.rows, self._steps) for saved in saves]
        types = [*map(self._type, self.recurrence.results, self._axes)]
        types += [jax.typeof(jax.ShapeDtypeStruct((size,), jnp.int32)) for size in sizes]
        results = [*translated.results, *(Result(saved.name) for saved in saves)]

        def portable(*arguments: Array) -> Arrays:
            """The portable adjoint reads nothing that is saved. As floats, these words are NaN."""
            return [*self._by_scans(*arguments), *(jnp.full(size, -1, "int32") for size in sizes)]

        def plain(*arguments: Array) -> Arrays:
            return self.run_plainly(*self._groups(arguments))

        native = functools.partial(self._call, loop, [*translated.names.values()], results)
        arrays = Lowerings(native, portable, plain, types)(*w, *x0, *u)
        return arrays[: len(self._axes)], arrays[len(self._axes) :]

    def _backward(
        self,
        wrt: Sequence[Var],
        saves: list[Saved] | None,
        w: Arrays,
        x0: Arrays,
        u: Arrays,
        saved: Arrays,
        seeds: dict[int, Array],
    ) -> Arrays:
        """`saves` is `None` if the adjoint is already known to be the scans'."""
        arguments, seeded = self.recurrence.arguments, list(seeds)
        given = dict(zip(arguments, [*w, *x0, *u]))
        operands = [*given.values(), *saved, *seeds.values()]

        def portable(*operands: Array) -> Arrays:
            """Scans save other things, so they have a forward pass of their own."""
            known = dict(zip(arguments, operands))

            def with_seeds(*values: Array) -> Arrays:
                results = self._by_scans(*(known | dict(zip(wrt, values))).values())
                return [results[i] for i in seeded]

            pull_back = jax.vjp(with_seeds, *(known[v] for v in wrt))[1]
            return list(pull_back(list(operands[len(operands) - len(seeded) :])))

        if saves is None or not (adjoint := self._translated.adjoint(wrt, seeded)):
            return portable(*operands)
        names = [*self._translated.names.values(), *(s.name for s in saves)]
        names += [f"seed {i}" for i in seeded]
        types = [jax.typeof(given[v]).to_tangent_aval() for v in wrt]
        zeros = [Result(shaped=lambda x, steps, t=t: ad.zeros_like_aval(t)) for t in types]
        results = [*map(adjoint.gradients.get, wrt, zeros)]
        loop = dataclasses.replace(adjoint.loop, given=saves)
        native = functools.partial(self._call, loop, names, results)
        return Lowerings(native, portable, lambda *_: [], types)(*operands)

    def _call(
        self, loop: Loop, names: list[str], results: list[Result], needed: Flags, *operands: Array
    ) -> list[Array | None]:
        from jax_bptt.engine.kernel.call import call  # It needs llvmlite.

        loop = loop.only({result.name for result in itertools.compress(results, needed)})
        arrays = call(loop, self._translated.sharing, self._steps, dict(zip(names, operands)))
        return [
            result.shaped(arrays.get(result.name), self._steps) if is_needed else None
            for result, is_needed in zip(results, needed)
        ]

    def _groups(self, arguments: Sequence[Array]) -> tuple[Arrays, Arrays, Arrays]:
        first, stop = itertools.accumulate(
            map(len, (self.recurrence.weights, self.recurrence.state))
        )
        return [*arguments[:first]], [*arguments[first:stop]], [*arguments[stop:]]

    def _type(self, v: Var, axis: int | None) -> Any:
        return v.aval if axis is None else unmapped_aval(self._steps, axis, v.aval)

    def _step(self, w: Sequence[Array]) -> Any:
        return functools.partial(self.recurrence.step, *w)

    def _by_scans(self, *arguments: Array) -> Arrays:
        inner, (w, x0, u) = self.recurrence, self._groups(arguments)
        traced = jax.make_jaxpr(self._step(w))(*map(aval, [*inner.state, *inner.inputs]))
        step = prepare(traced.jaxpr, traced.consts, len(x0))
        return self._time_first(functools.partial(solve_by_scans, step), x0, u)

    def _time_first(self, scan: Any, x0: Arrays, u: Arrays) -> Arrays:
        """`scan(x0, u, options)`, whose inputs and outputs all have time first."""
        axes = self._translated.division.output_axes
        total = bool(axes) and all(axis is None for axis in axes)
        options = self.recurrence.options._replace(
            steps=self._steps, axis=0, checkpoint=False, total=total
        )
        u = [jnp.moveaxis(x, axis, 0) for x, axis in zip(u, self._translated.division.input_axes)]
        results = scan(x0, u, options)
        x, y = results[: len(x0)], results[len(x0) :]
        if not total:
            y = [a.sum(0, a.dtype) if i is None else jnp.moveaxis(a, 0, i) for a, i in zip(y, axes)]
        return [*x, *y]
