"""The dtypes to compute in, and where they must be more precise than the arrays or the device."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def is_narrow(x: Any) -> bool:
    """Whether it holds floats of under 32 bits, in which long sums stall and means underflow."""
    dtype = jnp.result_type(x)
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def widened(tree: Any) -> Any:
    """The tree, with its narrow floats in float32."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32) if is_narrow(x) else x, tree)


def float_dtype(tree: Any) -> Any:
    """The real dtype of these weights, which is that of the network's results."""
    given = {getattr(x, "dtype", type(x)) for x in jax.tree.leaves(tree)}
    dtypes = sorted(map(jax.dtypes.canonicalize_dtype, given), key=str)
    floats = [jnp.finfo(dtype).dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    return max(floats, key=lambda dtype: dtype.itemsize, default=jnp.result_type(float))


def working_dtype(tree: Any) -> Any:
    """The dtype that a network with these weights computes in: float32 or better."""
    return max(jnp.dtype("float32"), float_dtype(tree), key=lambda dtype: dtype.itemsize)


def cast_floats(tree: Any, dtype: Any) -> Any:
    """The tree as arrays, with the floating ones in `dtype` and the complex ones as precise."""

    def cast(x: Any) -> Array:
        x = jnp.asarray(x)
        if jnp.iscomplexobj(x):
            is_double = jax.dtypes.canonicalize_dtype(dtype).itemsize > 4
            return x.astype(jnp.complex128 if is_double else jnp.complex64)
        return x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return jax.tree.map(cast, tree)


def full_precision() -> Any:
    """A context for solvers. Accelerators would round float32 products to three digits or so."""
    return jax.default_matmul_precision("highest")


def rounds_products() -> bool:
    """Whether a float32 product is rounded like that now."""
    x = jnp.full((64, 64), 1 + 2**-16, jnp.float32)
    return bool((x @ x)[0, 0] == 64)


def devices_for_float64() -> list[Any] | None:
    """The host, if the default device is a TPU, which has no float64."""
    return jax.local_devices(backend="cpu")[:1] if jax.default_backend() == "tpu" else None


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Turn float64 on, on a device that has it."""
    devices = devices_for_float64()
    with (
        jax.enable_x64(True),
        jax.default_device(devices[0]) if devices else contextlib.nullcontext(),
    ):
        yield
