"""Which leaves of a state must be solved for together, and whether their recurrence is diagonal."""

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jax_bptt.engine.graph import Atom, Graph, aval, is_continuous

# Each entry of the result is linear in the same entry of the operands, or of one at a time.
_SUMS = {"add", "add_any", "sub", "neg", "select_n", "copy", "convert_element_type"}
_SUMS |= {"real", "imag", "complex", "conj"}


class Group(NamedTuple):
    """Leaves of the state that all depend on one another, over some steps.

    Attributes:
        leaves: their positions in the state.
        is_diagonal: whether their next values are linear in them, plus a drive, and each entry
            depends only on the same entry of these leaves.
    """

    leaves: list[int]
    is_diagonal: bool


def groups(graph: Graph, state: Sequence[Var], next_state: Sequence[Atom]) -> list[Group]:
    """The groups, each after all that it depends on. Stacked layers have their own."""
    needs = [{i, *map(state.index, graph.reads([v], state))} for i, v in enumerate(next_state)]
    for k, through in enumerate(needs):
        for own in needs:
            own.update(through if k in own else ())
    order = sorted(range(len(state)), key=lambda i: len(needs[i]))
    members = dict.fromkeys(tuple(j for j in sorted(needs[i]) if i in needs[j]) for i in order)
    return [
        Group([*own], _is_diagonal(graph, [state[i] for i in own], [next_state[i] for i in own]))
        for own in members
    ]


def _is_diagonal(graph: Graph, leaves: list[Var], results: list[Atom]) -> bool:
    dependent = graph.reached(leaves)

    def is_linear(eqn: JaxprEqn) -> bool:
        name, depends = (
            eqn.primitive.name,
            [isinstance(a, Var) and a in dependent for a in eqn.invars],
        )
        scales = (name == "mul" and sum(depends) == 1) or (name == "div" and not depends[1])
        return (name in _SUMS or scales) and all(map(is_continuous, eqn.outvars))

    eqns = [eqn for eqn in graph.needs(results) if not dependent.isdisjoint(eqn.outvars)]
    shapes = {aval(v).shape for v in [*leaves, *(v for eqn in eqns for v in eqn.outvars)]}
    return len(shapes) == 1 and all(map(is_linear, eqns))
