"""What the rule of a `jax.custom_jvp` or `jax.custom_vjp` does."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jax_bptt.engine.graph import PRODUCTS, aval, evaluate, is_continuous
from jax_bptt.engine.layout import inlined
from jax_bptt.engine.linear import partial_jvp

_SUMS = """
    add add_any sub neg reduce_sum cumsum broadcast_in_dim reshape squeeze transpose rev slice split
    concatenate pad stack unstack copy convert_element_type real imag conj complex pvary reshard
""".split()  # noqa: SIM905
_BILINEAR = PRODUCTS | {"mul"}
_LINEAR_IN_FIRST = frozenset({"div", "gather", "dynamic_slice"})


def trace_rule(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """From the operands and some vectors, to the results and what the rule makes of the vectors.

    The vectors are tangents for a `custom_jvp`, and cotangents for a `custom_vjp`. It is `None`
    if the rule raises an error, which matters only if someone asks for that derivative.
    """
    ins, outs = (
        [i for i, v in enumerate(vs) if is_continuous(v)] for vs in (eqn.invars, eqn.outvars)
    )
    ins = [i for i in ins if i >= eqn.params["num_consts"]]

    def forward(operands: list[Any], tangents: list[Any]) -> Any:
        results, changes = partial_jvp(
            lambda *x: evaluate(eqn, x), operands, dict(zip(ins, tangents))
        )
        return results, [changes[i] for i in outs]

    def reverse(operands: list[Any], cotangents: list[Any]) -> Any:
        def varied(*values: Any) -> Any:
            new = dict(zip(ins, values))
            results = evaluate(eqn, [new.get(i, x) for i, x in enumerate(operands)])
            return [results[i] for i in outs], results

        _, pull_back, results = jax.vjp(varied, *(operands[i] for i in ins), has_aux=True)
        return results, pull_back(cotangents)

    is_forward = eqn.primitive.name == "custom_jvp_call"
    vectors = [eqn.invars[i] for i in ins] if is_forward else [eqn.outvars[i] for i in outs]
    types = [*map(aval, eqn.invars)], [aval(v).to_tangent_aval() for v in vectors]
    try:
        return jax.make_jaxpr(forward if is_forward else reverse)(*types)
    except Exception:
        return None


def is_linear(eqn: JaxprEqn, rule: ClosedJaxpr) -> bool:
    """Whether the rule is known to be linear in its vectors, as a true derivative is.

    Only then is it all the same whether cotangents are summed before the rule or after it.
    """
    jaxpr = inlined(rule).jaxpr
    linear, zeros = set(jaxpr.invars[len(eqn.invars) :]), set[Var]()

    def kind(atom: Any) -> str:
        if not isinstance(atom, Var):
            return "constant" if np.any(atom.val) else "zero"
        return "linear" if atom in linear else "zero" if atom in zeros else "constant"

    for inner in jaxpr.eqns:
        name, kinds = inner.primitive.name, [*map(kind, inner.invars)]
        if "linear" not in kinds:
            zeros.update(inner.outvars if name in _SUMS and {*kinds} == {"zero"} else ())
        elif _stays_linear(name, kinds) and all(map(is_continuous, inner.outvars)):
            linear.update(inner.outvars)
        else:
            return False
    return "constant" not in map(kind, jaxpr.outvars[len(eqn.outvars) :])


def _stays_linear(name: str, kinds: list[str]) -> bool:
    if name in _SUMS or name == "select_n":
        return "constant" not in kinds[name == "select_n" :]
    is_once = kinds.count("linear") == 1
    return is_once and (name in _BILINEAR or (name in _LINEAR_IN_FIRST and kinds[0] == "linear"))
