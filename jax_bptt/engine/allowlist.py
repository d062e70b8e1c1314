"""Which steps the engine may reschedule. Any other is left to `lax.scan` and plain autodiff.

The engine runs an equation early, late, twice, or for a block of steps at once, and it sums
cotangents in an order of its own. An equation is known to be safe only if it is listed here.
"""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jax_bptt.engine.fingerprint import has_same_results
from jax_bptt.engine.graph import (
    CALLS,
    RULES,
    aval,
    has_symbolic_shapes,
    is_sharded,
    size_in_bytes,
    walk,
)
from jax_bptt.engine.rules import is_linear, trace_rule

_GROUPS = {
    "entry by entry": """
        abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
        bitcast_convert_type cbrt ceil clamp clz complex conj convert_element_type cos cosh digamma
        div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le lgamma log
        log1p log2 logistic lt max min mul ne neg not one_minus_square or polygamma population_count
        pow real reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic
        shift_right_logical sign sin sinh sqrt square sub tan tanh xor""",
    "products and reductions": """
        dot_general conv_general_dilated fft argmax argmin cumlogsumexp cummax cummin cumprod cumsum
        reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor
        reduce_window_max reduce_window_min reduce_window_sum""",
    "moving entries": """
        broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather iota pad reshape rev
        scatter scatter-add slice split squeeze stack tile top_k transpose unstack""",
    "random numbers": """
        random_bits random_clone random_fold_in random_seed random_split random_unwrap random_wrap
        threefry2x32""",
    "identities": "copy name pvary reshard sharding_constraint stop_gradient",
}
_SAFE = CALLS.union(*map(str.split, _GROUPS.values()))
"""Pure, with a derivative and a rule for `vmap`. What a call holds must be safe too."""


def why_not_allowed(jaxpr: Jaxpr, carried: int) -> str | None:
    """Why a step whose first `carried` inputs are its state is not known to be safe."""
    return next(_objections(jaxpr, carried), None)


def _objections(jaxpr: Jaxpr, carried: int) -> Iterator[str]:
    eqns = list(walk(jaxpr.eqns))
    if has_symbolic_shapes(jaxpr):
        yield "the shapes are symbolic"
    if jaxpr.effects:
        yield "the step has side effects"
    yield from _unknown(eqns)
    yield from _unsafe_rules(eqns, orders=2)
    if buffers(jaxpr, carried):
        yield "the step makes small writes to a large carry"
    # A value from a part with automatic mesh axes cannot be stored among explicit ones.
    meshes = {aval(v).sharding.mesh for e in eqns for v in e.outvars}
    if len({m.axis_types for m in meshes if m.explicit_axes or m.auto_axes}) > 1:
        yield "the step mixes kinds of mesh axes"


def _unknown(eqns: Sequence[JaxprEqn]) -> Iterator[str]:
    """Only threefry keys draw the same under `vmap`, and a sharded lookup has no gradient there."""
    for eqn in eqns:
        name, dtypes = eqn.primitive.name, [aval(v).dtype for v in [*eqn.invars, *eqn.outvars]]
        extended = {str(t) for t in dtypes if jnp.issubdtype(t, jax.dtypes.extended)}
        if name not in _SAFE or extended - {"key<fry>"} or (name == "gather" and is_sharded(eqn)):
            yield f"the step's {name} must run one step at a time"


def _unsafe_rules(eqns: Sequence[JaxprEqn], orders: int) -> Iterator[str]:
    """The rules that a rule calls give second derivatives. One that calls itself has no end."""
    for eqn in (eqn for eqn in eqns if orders and eqn.primitive.name in RULES):
        rule, name = trace_rule(eqn), eqn.primitive.name.removesuffix("_call")
        if rule is None or rule.effects or any(_unknown(inner := list(walk(rule.jaxpr.eqns)))):
            yield f"the rule of a {name} must run one step at a time"
        elif is_linear(eqn, rule) and has_same_results(eqn, rule):
            yield from _unsafe_rules(inner, orders - 1)
        else:
            yield f"the rule of a {name} is not linear, or has results of its own"


def buffers(jaxpr: Jaxpr, carried: int) -> list[int]:
    """The leaves of the carry that only take small writes. To save one is to copy it whole."""
    written, computed = set(), set()
    for eqn in walk(jaxpr.eqns):
        in_place = eqn.primitive.name.startswith(("dynamic_update_slice", "scatter"))
        if in_place and size_in_bytes(eqn.outvars) > 16 * size_in_bytes(eqn.invars[1:]):
            written.add(aval(eqn.outvars[0]).shape)
        elif not list(jaxprs_in_params(eqn.params)):
            computed.update(getattr(v.aval, "shape", None) for v in eqn.outvars)
    return [i for i in range(carried) if aval(jaxpr.invars[i]).shape in written - computed]
