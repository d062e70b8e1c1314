"""Which steps the engine must leave to `lax.scan`."""

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jax_bptt.engine.graph import Graph, aval, is_sharded, size_in_bytes, variables, walk


def must_run_stepwise(jaxpr: Jaxpr, carried: int) -> bool:
    """Whether running a step twice, or for a block at once, would change what it does or costs."""
    eqns = list(walk(jaxpr.eqns))
    return (
        bool(jaxpr.effects)
        or any(map(_changes_under_vmap, eqns))
        or _has_rule_for_weights(jaxpr)
        or _writes_into_buffer(eqns, {aval(v).shape for v in jaxpr.invars[:carried]})
        or _mixes_kinds_of_axes(eqns)
    )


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
