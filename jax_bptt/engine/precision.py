"""Where a computation needs more precision than its arrays or its device would give it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp


def is_narrow(x: Any) -> bool:
    """Whether it holds floats of under 32 bits, in which long sums stall and means underflow."""
    dtype = jnp.result_type(x)
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def widened(tree: Any) -> Any:
    """The tree, with its narrow floats in float32."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32) if is_narrow(x) else x, tree)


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
