"""What a function computes, as a digest of its traced equations, constants and derivative rules.

Each value gets a digest of the operation and the operands that give it. So names, nested
`jit`s, unused work and the order of the equations or of a sum's terms make no difference.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jax_bptt.engine.flat import is_key
from jax_bptt.engine.graph import CALLS, RULES, aval, called, is_callback, opened
from jax_bptt.engine.rules import trace_rule


class Fingerprint(NamedTuple):
    """Functions with equal digests have equal results and derivatives, in any process.

    Attributes:
        digest: it holds for one version of JAX.
        calls_out: whether the function has callbacks or refs, which the digest cannot see into.
        is_traced: whether it closes over traced values, which have no digest either.
    """

    digest: str
    calls_out: bool
    is_traced: bool


def fingerprint(function: Callable[..., Any], *arguments: Any) -> Fingerprint:
    """That of the function as it is now, for arguments of these types."""
    # JAX would answer from its cache for a function that it has seen.
    fresh, digests = jax.make_jaxpr(lambda *x: function(*x), return_shape=True), _Digests()
    with jax.default_matmul_precision(None):
        traced, shapes = fresh(*arguments)
        whole = _hash(digests.results(traced), digests.effects, jax.tree.structure(shapes))
    return Fingerprint(whole, digests.calls_out, digests.is_traced)


def has_same_results(eqn: JaxprEqn, rule: ClosedJaxpr) -> bool:
    """Whether a custom rule's own results are those of the function that it is for."""
    digests = _Digests(follows_rules=False)
    own = digests.results(called(eqn))
    return digests.results(rule)[: len(own)] == own


class _Digests:
    def __init__(self, follows_rules: bool = True) -> None:
        self._follows_rules, self.effects = follows_rules, list[str]()
        self.calls_out = self.is_traced = False

    def results(self, closed: Any, operands: Sequence[str] | None = None) -> list[str]:
        jaxpr, consts = opened(closed)
        if operands is None:
            operands = [_hash(i, aval(v).shape, aval(v).dtype) for i, v in enumerate(jaxpr.invars)]
        known = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*map(self._constant, consts), *operands])
        )

        def look_up(atom: Any) -> str:
            if isinstance(atom, Var):
                return known[atom]
            return self._constant(np.asarray(atom.val, atom.aval.dtype))

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self._equation(eqn, [*map(look_up, eqn.invars)])))
        return [*map(look_up, jaxpr.outvars)]

    def _equation(self, eqn: JaxprEqn, operands: list[str]) -> list[str]:
        name = eqn.primitive.name
        if name in RULES and self._follows_rules and (rule := trace_rule(eqn)):
            # A rule often calls its own function, so rules inside it are not followed.
            self._follows_rules = False
            derivative = _hash(self.results(rule), operands)
            self._follows_rules = True
            return [_hash(x, derivative) for x in self.results(called(eqn), operands)]
        if name in CALLS:
            return self.results(called(eqn), operands)
        if name == "add":
            return [f"{sum(int(x, 16) for x in operands) % 2**256:x}"]
        self.calls_out |= is_callback(eqn)
        settings = {key: self._setting(x) for key, x in sorted(eqn.params.items())}
        digest = _hash(name, settings, operands)
        self.effects += [digest] * bool(eqn.effects)
        return [_hash(digest, i) for i in range(len(eqn.outvars))]

    def _setting(self, x: Any) -> Any:
        if isinstance(x, Jaxpr | ClosedJaxpr):
            return self.results(x)
        if isinstance(x, tuple | list):
            return [*map(self._setting, x)]
        if isinstance(x, np.ndarray):
            return self._constant(x)
        return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(x))

    def _constant(self, x: Any) -> str:
        is_traced = isinstance(x, Tracer)
        if is_traced or isinstance(x, jax.Ref) or not getattr(x, "is_fully_addressable", True):
            self.is_traced, self.calls_out = self.is_traced | is_traced, True
            return "0"
        if is_key(x):
            with jax.ensure_compile_time_eval():
                x = jax.random.key_data(x)
        return digest_of_arrays(x)


def digest_of_arrays(tree: Any) -> str:
    """A hash of the arrays of a pytree."""
    result = hashlib.sha256()
    for x in map(np.ascontiguousarray, jax.tree.leaves(tree, is_leaf=lambda x: x is None)):
        result.update(f"{x.dtype.name}{x.shape}".encode())
        result.update(b"" if x.dtype == object else x.reshape(-1).view(np.uint8).data)
    return result.hexdigest()


def _hash(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
