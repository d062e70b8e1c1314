"""Going through time in blocks of steps, reading and writing whole-sequence arrays in place."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Var, unmapped_aval
from jax.interpreters import ad

_INDEXING: dict[str, Any] = {"allow_negative_indices": False}


def zeros(variable: Var) -> Array:
    return ad.zeros_like_aval(variable.aval)


def allocate(variable: Var, steps: int, axis: int = 0) -> Array:
    """Zeros, for a variable's values at so many steps."""
    kind: Any = unmapped_aval(steps, axis, variable.aval)
    if not jnp.issubdtype(kind.dtype, jax.dtypes.prng_key):
        return ad.zeros_like_aval(kind)  # Unlike jnp.zeros, it keeps the sharding.
    bits = ad.zeros_like_aval(jax.make_jaxpr(jax.random.key_data)(kind).out_avals[0])
    return jax.random.wrap_key_data(bits, dtype=kind.dtype)


class Series(NamedTuple):
    """The steps of `array` from `first` on, with time on `axis`."""

    array: Array
    first: Any = 0
    axis: int = 0

    def at(self, k: Array) -> Array:
        return lax.dynamic_index_in_dim(self.array, self.first + k, self.axis, False, **_INDEXING)

    def block(self, steps: int) -> Array:
        """So many steps, with time first."""
        part = lax.dynamic_slice_in_dim(self.array, self.first, steps, self.axis, **_INDEXING)
        return jnp.moveaxis(part, self.axis, 0)

    def with_block(self, values: Array, k: Any = 0) -> Array:
        """The array, with `values` (time first) from step k on."""
        values, start = jnp.moveaxis(values, 0, self.axis), self.first + k
        return lax.dynamic_update_slice_in_dim(self.array, values, start, self.axis, **_INDEXING)


class Blocks(NamedTuple):
    """`steps` steps as whole blocks of `size`, then one shorter block if any steps remain."""

    steps: int
    size: int

    @property
    def number(self) -> int:
        return -(-self.steps // self.size)

    def fold(self, block: Callable[[int, Any, Any], Any], carry: Any, reverse: bool = False) -> Any:
        """`carry = block(steps, first, carry)` for each block, which starts at step `first`."""
        rest = self.steps % self.size
        whole, full = range(0, self.steps - rest, self.size), functools.partial(block, self.size)
        if reverse and rest:
            carry = block(rest, whole.stop, carry)
        carry = repeat(whole, full, carry, reverse)
        return block(rest, whole.stop, carry) if rest and not reverse else carry


def repeat(
    ks: range, body: Callable[[Any, Any], Any], carry: Any, reverse: bool, unroll: int = 1
) -> Any:
    """`carry = body(k, carry)` for each k, as a `lax.scan`."""
    if len(ks) <= 1:
        return body(ks.start, carry) if ks else carry
    times = jnp.arange(ks.start, ks.stop, ks.step)
    # With a weakly typed index, an array that is written to keeps its own type.
    weak = {"new_dtype": times.dtype, "weak_type": True, "sharding": None}
    times = lax.convert_element_type_p.bind(times, **weak)
    return lax.scan(lambda x, k: (body(k, x), None), carry, times, None, reverse, unroll)[0]
