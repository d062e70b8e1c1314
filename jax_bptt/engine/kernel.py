"""Compiling a small loop to one CPU kernel, on jaxlib 0.10.

Later versions do this by themselves. In 0.10 each operation of each step is
dispatched alone, which is most of the time of a narrow network, unless the
call around the loop carries an attribute. XLA cannot compile every operation
that way, so only loops of the kinds listed here get it, and they lose it again
under `vmap` or differentiation, which change what is in them.
"""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

from jax_bptt.engine.graph import aval, size_in_bytes, walk
from jax_bptt.engine.tracing import is_weight_product

_NEEDED = jaxlib.__version__.startswith("0.10.")
_LARGEST, _LARGEST_PRODUCT_BYTES = 4096, 2**19
_DTYPES = jnp.float32, jnp.float64, jnp.int32, jnp.int64, jnp.bool_
_SIMPLE = (
    "abs add add_any and broadcast_in_dim concatenate convert_element_type copy custom_jvp_call "
    "div eq exp ge gt integer_pow jit le log log1p logistic lt max min mul ne neg not or rem "
    "reshape select_n sign slice split sqrt square squeeze stop_gradient sub tanh transpose"
)


def fits_one_kernel(eqns: Sequence[JaxprEqn], weights: Container[Var]) -> bool:
    """Whether a loop has only small elementwise operations and matrix-vector products."""

    def fits(eqn: JaxprEqn) -> bool:
        types = [aval(v) for v in eqn.outvars]
        if not all(t.dtype in _DTYPES and 0 < math.prod(t.shape) <= _LARGEST for t in types):
            return False
        if is_weight_product(eqn, weights):
            in_cache = size_in_bytes(eqn.invars) <= _LARGEST_PRODUCT_BYTES
            return types[0].shape[0] == 1 and in_cache and eqn.params["precision"] is None
        return eqn.primitive.name in _SIMPLE.split()

    return _NEEDED and all(map(fits, walk(eqns)))


def in_one_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`. Each result is marked, because any of them may be pruned."""
    return jax.tree.map(_mark.bind, jax.jit(function)(*arguments))


def _lower(context: mlir.LoweringRuleContext, result: Any) -> list[Any]:
    call = result.owner
    if tuple(context.module_context.platforms) == ("cpu",) and _is_call(call):
        flags = {"xla_cpu_small_call": "true", "inlineable": "false"}
        attributes: dict[str, Any] = {name: ir.StringAttr.get(x) for name, x in flags.items()}
        call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(attributes)
    return [result]


def _is_call(owner: Any) -> bool:
    return hasattr(owner, "operation") and owner.operation.name == "func.call"


_mark = Primitive("one_kernel")
_mark.def_impl(lambda x: x)
_mark.def_abstract_eval(lambda x: x)
mlir.register_lowering(_mark, _lower, cacheable=False)
ad.primitive_jvps[_mark] = lambda primals, tangents: (primals[0], tangents[0])
batching.primitive_batchers[_mark] = lambda operands, axes: (operands[0], axes[0])
