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
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jax_bptt import losses, metrics
from jax_bptt.engine.fingerprint import Fingerprint, fingerprint
from jax_bptt.engine.precision import working_dtype
from jax_bptt.layers.chain import Chain
from jax_bptt.layers.contexts import Params, shape_of
from jax_bptt.layers.protocol import Layer, Size, input_types, trial
from jax_bptt.network import shapes
from jax_bptt.network.snapshots import cached_by_snapshot

_MOST_PROGRAMS = 32


class UserCode(NamedTuple):
    """A function or a layer that the user wrote, with what it computes now."""

    thing: Any
    fingerprint: Fingerprint

    @property
    def key(self) -> Hashable:
        """Callbacks are told apart by their owner, which the cache keeps alive."""
        return (
            _outline(self.thing),
            self.fingerprint.digest,
            self.fingerprint.calls_out and id(self.thing),
        )


@dataclasses.dataclass(frozen=True)
class _Settings:
    value: Any = dataclasses.field(compare=False)
    key: Hashable


class Compiled:
    """`function(settings, *arrays)`, jitted for each meaning that its settings have had of late."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._cached = functools.lru_cache(_MOST_PROGRAMS)(functools.partial(_jitted, function))

    def __call__(
        self, settings: Any, meaning: tuple[Hashable | UserCode, ...], *arrays: Any
    ) -> Any:
        """`meaning` is all that the code depends on besides the arrays."""
        if not (users := [part for part in meaning if isinstance(part, UserCode)]):
            return self._cached(())(_Settings(settings, meaning), *arrays)
        if any(part.fingerprint.is_traced for part in users):
            return jax.jit(functools.partial(self._function, settings))(*arrays)
        key = tuple(part.key if isinstance(part, UserCode) else part for part in meaning)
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
    if isinstance(thing, tuple):
        return all(map(is_built_in, thing))
    name = getattr(thing, "__name__", "")
    return not callable(thing) or any(
        getattr(x, name, None) is thing for x in (losses, metrics, jax.nn, jnp)
    )


def user_code(thing: Any, use: Callable[..., Any], *arguments: Any) -> UserCode:
    """The thing, known by what `use(thing, *arguments)` computes for arguments of these types."""
    leaves, structure = jax.tree.flatten(arguments)
    types = tuple((jnp.shape(x), jax.typeof(x).dtype) for x in leaves)
    return UserCode(thing, _fingerprint(thing, use, structure, types))


@cached_by_snapshot
def _fingerprint(thing: Any, use: Callable[..., Any], structure: Any, types: Any) -> Fingerprint:
    arguments = structure.unflatten([jax.ShapeDtypeStruct(*kind) for kind in types])
    return fingerprint(functools.partial(use, thing), *arguments)


def meaning_of_model(model: Chain, params: Params, inputs: Any) -> tuple[Any, ...]:
    """What each layer computes now, in a call with these checked inputs."""
    if is_all_built_in(model):
        return (model,)

    def of(layer: Layer, weights: Params, kind: Any, size: Size) -> Hashable | UserCode:
        types = input_types(layer, size, working_dtype(params), kind, shape_of(inputs))
        return layer if is_built_in(layer) else user_code(layer, _all_uses, weights, types)

    sizes = shapes.shapes_of(model, shapes.size_of(inputs)).sizes
    return tuple(map(of, model.layers, params, model.kinds("features")[1:], sizes))


@functools.lru_cache(maxsize=256)
def is_all_built_in(model: Chain) -> bool:
    return is_built_in(model.layers)


def _all_uses(layer: Layer, weights: Params, inputs: Any) -> Any:
    return trial(layer, weights, inputs), trial(layer, weights, inputs, is_training=True)


def _outline(thing: Any) -> Hashable:
    """What a layer says of itself and of its parts, which a trace of one step does not show."""
    if isinstance(thing, Layer):
        said = thing.is_causal, thing.ends_time, repr(thing.input_kind("ends"))
        return type(thing), said, *map(_outline, vars(thing).values())
    return tuple(filter(None, map(_outline, thing))) if isinstance(thing, tuple) else None
