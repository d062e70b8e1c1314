"""Which steps the engine must leave to `lax.scan`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jax_bptt.engine.graph import Graph, aval, is_sharded, size_in_bytes, variables, walk


def why_stepwise(jaxpr: Jaxpr, arrays: Sequence[Any], carried: int, steps: Any) -> str | None:
    """Why running a step twice, or for a block at once, would change what it does or costs."""
    if any(map(jax.export.is_symbolic_dim, [steps, *(n for a in arrays for n in jnp.shape(a))])):
        return "the shapes are symbolic"
    eqns = list(walk(jaxpr.eqns))
    if jaxpr.effects:
        return "the step has side effects"
    if eqn := next(filter(_changes_under_vmap, eqns), None):
        return f"the step's {eqn.primitive.name} must run one step at a time"
    if _has_rule_for_weights(jaxpr):
        return "the step has a custom_vjp of its weights"
    if _writes_into_buffer(eqns, {aval(v).shape for v in jaxpr.invars[:carried]}):
        return "the step makes small writes to a large carry"
    return "the step mixes kinds of mesh axes" if _mixes_kinds_of_axes(eqns) else None


def _changes_under_vmap(eqn: JaxprEqn) -> bool:
    """A branch takes both sides, `rbg` draws other bits, and a sharded lookup has no gradient."""
    name, has_rbg = eqn.primitive.name, any("rbg" in str(aval(a).dtype) for a in eqn.invars)
    split_lookup = name == "gather" and is_sharded(eqn)
    return name in ("cond", "pure_callback", "ffi_call") or has_rbg or split_lookup


def _has_rule_for_weights(jaxpr: Jaxpr) -> bool:
    """Out of the loop, a `custom_vjp` of weights alone would see only the cotangents' sum."""
    varying = Graph(jaxpr.eqns).reached(jaxpr.invars)

    def leaves_loop(eqn: JaxprEqn) -> bool:
        fixed = [v not in varying for v in variables(eqn.invars)]
        has_rule = [e.primitive.name == "custom_vjp_call" for e in walk([eqn])]
        return all(fixed) if has_rule[0] else any(has_rule) and any(fixed)

    return any(map(leaves_loop, jaxpr.eqns))


def _writes_into_buffer(eqns: list[JaxprEqn], carried: set[tuple[int, ...]]) -> bool:
    """A carry that only takes small writes would be copied whole at each step, to be saved."""
    written, computed = set(), set()
    for eqn in eqns:
        in_place = eqn.primitive.name.startswith(("dynamic_update_slice", "scatter"))
        if in_place and size_in_bytes(eqn.outvars) > 16 * size_in_bytes(eqn.invars[1:]):
            written.add(aval(eqn.outvars[0]).shape)
        elif not list(jaxprs_in_params(eqn.params)):
            computed.update(aval(v).shape for v in eqn.outvars)
    return not carried.isdisjoint(written - computed)


def _mixes_kinds_of_axes(eqns: list[JaxprEqn]) -> bool:
    """A value from a part with automatic mesh axes cannot be stored among explicit ones."""
    meshes = {aval(v).sharding.mesh for e in eqns for v in e.outvars}
    return len({m.axis_types for m in meshes if m.explicit_axes or m.auto_axes}) > 1
