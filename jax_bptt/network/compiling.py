"""Compiled code that is found again by what the user's functions compute, not by their identity.

`jax.jit` knows a function by its identity. It would keep an old value of a setting that the
function reads, and compile again for every fresh lambda. So a user's function is known by
its fingerprint at the time of the call.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jax_bptt import losses
from jax_bptt.cells.base import Cell, Layer, Params, cast_floats, working_dtype
from jax_bptt.engine.fingerprint import Fingerprint, fingerprint
from jax_bptt.engine.precision import widened
from jax_bptt.network import shapes
from jax_bptt.network.layers import Bidirectional, Embed, Stateless
from jax_bptt.network.snapshots import cached_by_snapshot

_MOST_PROGRAMS = 32


class Own(NamedTuple):
    """A function or a layer that the user wrote, with what it computes now."""

    thing: Any
    fingerprint: Fingerprint

    @property
    def key(self) -> Hashable:
        """Callbacks are told apart by their owner, which the cache keeps alive."""
        kind = type(self.thing) if isinstance(self.thing, Layer) else None
        return kind, self.fingerprint.digest, self.fingerprint.calls_out and id(self.thing)


@dataclasses.dataclass(frozen=True)
class _Settings:
    value: Any = dataclasses.field(compare=False)
    key: Hashable


class Compiled:
    """`function(settings, *arrays)`, jitted for each meaning that its settings have had of late."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._cached = functools.lru_cache(_MOST_PROGRAMS)(functools.partial(_jitted, function))

    def __call__(self, settings: Any, meaning: tuple[Hashable | Own, ...], *arrays: Any) -> Any:
        """`meaning` is all that the code depends on besides the arrays."""
        users = [part for part in meaning if isinstance(part, Own)]
        if any(part.fingerprint.is_traced for part in users):
            return jax.jit(functools.partial(self._function, settings))(*arrays)
        key = tuple(part.key if isinstance(part, Own) else part for part in meaning)
        return self._cached(tuple(part.key for part in users))(_Settings(settings, key), *arrays)


def _jitted(function: Callable[..., Any], users: tuple[Hashable, ...]) -> Callable[..., Any]:
    def run(settings: _Settings, *arrays: Any) -> Any:
        call = functools.partial(function, settings.value)
        return _with_copied_constants(call, *arrays) if users else call(*arrays)

    return jax.jit(run, static_argnums=0)


def _with_copied_constants(function: Callable[..., Any], *arrays: Any) -> Any:
    """While a program holds a NumPy array, JAX does not see changes that are made in place."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arrays)
    consts = [x if isinstance(x, jax.Array | jax.Ref) else np.array(x) for x in traced.consts]
    results = jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, consts))(*jax.tree.leaves(arrays))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def is_built_in(thing: Any) -> bool:
    """Whether it is a plain setting, or a layer or a function that reads nothing else."""
    if isinstance(thing, Layer):
        is_ours = type(thing).__module__.startswith("jax_bptt.")
        return is_ours and all(map(is_built_in, vars(thing).values()))
    name = getattr(thing, "__name__", "")
    return not callable(thing) or any(
        getattr(x, name, None) is thing for x in (losses, jax.nn, jnp)
    )


def own(thing: Any, use: Callable[..., Any], *arguments: Any) -> Own:
    """The thing, known by what `use(thing, *arguments)` computes for arguments of these types."""
    leaves, structure = jax.tree.flatten(arguments)
    types = tuple((jnp.shape(x), jax.typeof(x).dtype) for x in leaves)
    return Own(thing, _fingerprint(thing, use, structure, types))


@cached_by_snapshot
def _fingerprint(thing: Any, use: Callable[..., Any], structure: Any, types: Any) -> Fingerprint:
    arguments = structure.unflatten([jax.ShapeDtypeStruct(*kind) for kind in types])
    return fingerprint(functools.partial(use, thing), *arguments)


def meaning_of_layers(layers: shapes.Layers, params: Params, features: int) -> tuple[Any, ...]:
    def of(layer: Layer, weights: Params, size: int) -> Hashable | Own:
        if is_built_in(layer):
            return layer
        is_tokens = isinstance(layer, Embed)
        inputs = jax.ShapeDtypeStruct((size,), "int32" if is_tokens else working_dtype(params))
        return own(layer, _all_uses, weights, inputs)

    return tuple(map(of, layers, params, shapes.input_sizes(layers, features)))


def _all_uses(layer: Layer, weights: Params, inputs: Any) -> Any:
    weights, key = widened(weights), jax.random.key(0)
    if isinstance(layer, Bidirectional):
        return _all_uses(layer.cell, weights[0], inputs)
    if isinstance(layer, Stateless):
        return layer.apply(weights, inputs, None), layer.apply(weights, inputs, key)
    if not isinstance(layer, Cell):
        return None
    first = cast_floats(layer.initial_state(weights), inputs.dtype)
    state = lax.optimization_barrier(first)  # It stands for any state.
    uses = layer.step(weights, state, inputs), layer.output(weights, state, inputs)
    return first, uses, layer.add_noise(weights, state, key)
