"""x(k), y(k) = F(w, x(k-1), u(k)) as a graph, and what its results have a derivative by."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self

from jax import Array
from jax.extend.core import Var

from jax_bptt.engine.graph import Graph, is_continuous, variables
from jax_bptt.engine.plan import Options
from jax_bptt.engine.tracing import Step

Arrays = list[Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Recurrence:
    """The step F, with the role of each of its variables. It holds no weights."""

    graph: Graph
    weights: Sequence[Var]
    state: Sequence[Var]
    inputs: Sequence[Var]
    next_state: Sequence[Var]
    outputs: Sequence[Var]
    options: Options

    @classmethod
    def of(cls, step: Step, n: int, *settings: Any) -> Self:
        """For a step whose first n inputs and results are its state."""
        inputs, outputs = step.inputs, step.outputs
        roles = list(step.fixed), inputs[:n], inputs[n:], outputs[:n], outputs[n:]
        return cls(step.graph, *roles, *settings)

    @property
    def arguments(self) -> list[Var]:
        return [*self.weights, *self.state, *self.inputs]

    @property
    def results(self) -> list[Var]:
        return [*self.next_state, *self.outputs]

    def step(self, *arguments: Any) -> Arrays:
        """F itself, from `arguments` to `results`."""
        return self.graph.run(dict(zip(self.arguments, arguments, strict=True)), self.results)

    def depending_on(self, sources: Iterable[Var]) -> set[Var]:
        """All that has a derivative by the sources, over any number of steps."""
        return _spread(sources, self._edges())

    def between(self, wrt: Iterable[Var], seeded: Iterable[int]) -> tuple[set[Var], list[int]]:
        """What takes part in an adjoint, and the leaves of the state among it.

        That is what lies between `wrt` and a result that has a seed. The rest would add
        0 times NaN.
        """
        backward = [(to, origin) for origin, to in self._edges()]
        active = self.depending_on(wrt) & _spread((self.results[i] for i in seeded), backward)
        pairs = enumerate(zip(self.state, self.next_state))
        return active, [i for i, pair in pairs if not active.isdisjoint(pair)]

    def _edges(self) -> list[tuple[Var, Var]]:
        eqns = [e for e in self.graph.eqns if e.primitive.name != "stop_gradient"]
        within = [(a, v) for e in eqns for a in variables(e.invars) for v in e.outvars]
        edges = [*within, *zip(self.next_state, self.state)]
        return [edge for edge in edges if all(map(is_continuous, edge))]


def _spread(start: Iterable[Var], edges: list[tuple[Var, Var]]) -> set[Var]:
    onward, found, todo = collections.defaultdict(list), set[Var](), list(start)
    for origin, to in edges:
        onward[origin].append(to)
    while todo:
        if (v := todo.pop()) not in found:
            found.add(v)
            todo += onward[v]
    return found
