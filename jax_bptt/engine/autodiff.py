"""A step that is not rescheduled: `lax.scan` and JAX's own derivative, with checkpointing."""

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jax_bptt.engine import plan
from jax_bptt.engine.allowlist import buffers
from jax_bptt.engine.graph import RULES, has_symbolic_shapes, is_callback, size_in_bytes, walk
from jax_bptt.engine.layout import inlined
from jax_bptt.engine.plan import Options
from jax_bptt.engine.recurrence import Arrays
from jax_bptt.engine.reference import plain_scan
from jax_bptt.engine.rules import trace_rule


def run_with_autodiff(step: ClosedJaxpr, x0: Arrays, u: Arrays, options: Options) -> Arrays:
    """The leaves of x(K), then those of y(1..K). Side effects happen once for each step."""
    once, twice = (options._replace(checkpoint=choice) for choice in (False, True))
    if not _wants_checkpoints(step, len(x0), options):
        return plain_scan(jaxpr_as_fun(step), x0, u, once)
    if _can_run_twice(step):
        return plain_scan(jaxpr_as_fun(step), x0, u, twice)
    has_refs = any(isinstance(x, jax.Ref) for x in step.consts)
    if has_refs or not _can_run_twice(silent := inlined(step)):
        return plain_scan(jaxpr_as_fun(step), x0, u, once)
    # No result depends on the side effects, so they get a pass of their own.
    consts, start, inputs = lax.stop_gradient((step.consts, x0, u))
    plain_scan(jaxpr_as_fun(ClosedJaxpr(step.jaxpr, consts)), start, inputs, once)
    return plain_scan(jaxpr_as_fun(silent), x0, u, twice)


def _wants_checkpoints(step: ClosedJaxpr, carried: int, options: Options) -> bool:
    if options.checkpoint is False or jax.export.is_symbolic_dim(options.steps):
        return False
    if options.checkpoint is True:
        return True
    jaxpr = step.jaxpr
    state = [v for v, new in zip(jaxpr.invars[:carried], jaxpr.outvars) if v is not new]
    if has_symbolic_shapes(jaxpr):
        return False
    is_large = options.steps * size_in_bytes(state) > plan.platform().checkpoint_bytes
    return is_large and not buffers(jaxpr, carried)


def _can_run_twice(step: ClosedJaxpr) -> bool:
    rules = [trace_rule(eqn) for eqn in walk(step.jaxpr.eqns) if eqn.primitive.name in RULES]
    parts = [part.jaxpr for part in [step, *rules] if part is not None]
    return not any(part.effects or any(map(is_callback, walk(part.eqns))) for part in parts)
