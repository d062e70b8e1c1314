"""Matrix products in bfloat16, spelled out, because a CPU ignores JAX's setting for them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn


def in_bfloat16(eqn: JaxprEqn) -> bool:
    wanted = lax.DotAlgorithmPreset.BF16_BF16_F32
    return eqn.primitive.name == "dot_general" and eqn.params["precision"] is wanted


def to_bfloat16(x: Array) -> Array:
    """Before JAX 0.12 a CPU fails on some layouts in bfloat16, so there it is only rounded."""
    if jnp.iscomplexobj(x):
        return x  # There is no complex bfloat16.
    if jax.default_backend() == "cpu" and jax.__version_info__ < (0, 12):
        return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    return x.astype(jnp.bfloat16)


def multiply(eqn: JaxprEqn, lhs: Array, rhs: Array, dimensions: Any) -> Array:
    """A product with the precision and the result dtype of `eqn`."""
    precision, result = eqn.params["precision"], eqn.outvars[0].aval
    if in_bfloat16(eqn):
        lhs, rhs, precision = to_bfloat16(lhs), to_bfloat16(rhs), lax.Precision.DEFAULT
        if jnp.iscomplexobj(lhs) or jnp.iscomplexobj(rhs):
            lhs, rhs = (
                x.astype(jnp.complex64) if x.dtype == jnp.bfloat16 else x for x in (lhs, rhs)
            )
    return lax.dot_general(lhs, rhs, dimensions, precision, getattr(result, "dtype", None))
