"""A traced step as a list of equations that can be run in any grouping."""

import dataclasses
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jax_bptt.engine.products import in_bfloat16, multiply

Atom = Var | Literal
Values = Mapping[Var, Any]

COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
"""The derivative of a maximum compares its result with its operands. A product that is computed
again can differ in its last bit, so a saved result must not be compared with one."""

PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})
RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})
CALLS = RULES | {"jit", "remat2", "checkpoint", "closed_call"}
"""The primitives whose results are those of the one jaxpr that they hold."""


def variables(atoms: Iterable[Atom]) -> list[Var]:
    """The distinct variables among `atoms`, in order."""
    return list(dict.fromkeys(a for a in atoms if isinstance(a, Var)))


def read(values: Values, atom: Atom) -> Any:
    return atom.val if isinstance(atom, Literal) else values[atom]


def aval(atom: Atom) -> Any:
    """The shape and dtype of an atom."""
    return atom.aval


def size_in_bytes(atoms: Iterable[Atom]) -> int:
    return sum(math.prod(aval(v).shape) * aval(v).dtype.itemsize for v in variables(atoms))


def is_continuous(atom: Atom) -> bool:
    """Whether it has a derivative: false for integers, booleans and keys."""
    return jnp.issubdtype(aval(atom).dtype, jnp.inexact)


def is_sharded(eqn: JaxprEqn) -> bool:
    """Whether the type of an operand or a result names an axis of a mesh."""
    return any(any(aval(a).sharding.spec) for a in [*eqn.invars, *eqn.outvars])


def has_symbolic_shapes(jaxpr: Jaxpr) -> bool:
    sizes = (n for v in [*jaxpr.constvars, *jaxpr.invars] for n in aval(v).shape)
    return any(map(jax.export.is_symbolic_dim, sizes))


def walk(eqns: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """The equations, and all that are nested in them."""
    for eqn in eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from walk(inner.eqns)


def called(eqn: JaxprEqn) -> Any:
    """The jaxpr that one of `CALLS` holds."""
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def opened(jaxpr: Any) -> tuple[Jaxpr, Sequence[Any]]:
    """A jaxpr, closed or not, and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def is_callback(eqn: JaxprEqn) -> bool:
    return "callback" in eqn.primitive.name


def evaluate(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """The results of one equation."""
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def execute(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """`evaluate`, for the program that runs and not for one that is yet to be differentiated."""
    if in_bfloat16(eqn):
        return [multiply(eqn, operands[0], operands[1], eqn.params["dimension_numbers"])]
    return evaluate(eqn, operands)


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """Equations in an order in which they can run."""

    eqns: Sequence[JaxprEqn]

    def needs(self, wanted: Iterable[Atom], known: Container[Var] = ()) -> list[JaxprEqn]:
        """The equations that lead from what is known to what is wanted."""
        missing = {v for v in variables(wanted) if v not in known}
        chosen = []
        for eqn in reversed(self.eqns):
            if not missing.isdisjoint(eqn.outvars):
                chosen.append(eqn)
                missing.update(v for v in variables(eqn.invars) if v not in known)
        return chosen[::-1]

    def reads(self, wanted: Sequence[Atom], known: Container[Var]) -> list[Var]:
        """The known variables that are read on the way to what is wanted."""
        operands = [a for eqn in self.needs(wanted, known) for a in eqn.invars]
        return [v for v in variables([*operands, *wanted]) if v in known]

    def reached(self, sources: Iterable[Var]) -> set[Var]:
        """The sources and all that depends on them."""
        found = set(sources)
        for eqn in self.eqns:
            if not found.isdisjoint(variables(eqn.invars)):
                found.update(eqn.outvars)
        return found

    def run(
        self,
        known: Values,
        wanted: Sequence[Atom],
        evaluate: Callable[[JaxprEqn, list[Any]], list[Any]] = execute,
    ) -> list[Any]:
        """Compute what is wanted, and nothing else."""
        values = dict(known)
        for eqn in self.needs(wanted, known):
            results = evaluate(eqn, [read(values, a) for a in eqn.invars])
            values.update((v, r) for v, r in zip(eqn.outvars, results) if v not in known)
        return [read(values, a) for a in wanted]

    def run_block(
        self, fixed: Values, stacked: Values, wanted: Sequence[Var], steps: int
    ) -> list[Array]:
        """`run` for many steps at once. `stacked` and the results have time as their first axis."""
        missing = [v for v in variables(wanted) if v not in stacked]
        used = [v for v in self.reads(missing, {*fixed, *stacked}) if v in stacked]
        results = jax.vmap(
            lambda now: self.run({**fixed, **dict(zip(used, now))}, missing), axis_size=steps
        )([stacked[v] for v in used])
        values = {**stacked, **dict(zip(missing, results))}
        return [values[v] for v in wanted]
