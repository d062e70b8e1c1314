"""Initial weights for a stack of layers, and what their shapes tell."""

import bisect
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_bptt.cells.base import Layer, Params, cast_floats
from jax_bptt.network.layers import Last

Layers = tuple[Layer, ...]


def initial_weights(layers: Layers, size: int, dtype: Any, key: Array) -> tuple[Params, Any]:
    """The weights, and empty arrays as wide as the inputs and as each layer's outputs."""
    params, sizes = [], [size]
    for layer, own_key in zip(layers, jax.random.split(key, len(layers))):
        params.append(cast_floats(layer.init(own_key, sizes[-1]), dtype or float))
        sizes.append(layer.output_size(params[-1], sizes[-1]))
    return tuple(params), [jnp.zeros((0, size)) for size in sizes]


@functools.lru_cache(maxsize=256)
def _signature(layers: Layers, input_size: int) -> tuple[Params, dict[str, Any], list[int]]:
    key = jax.eval_shape(jax.random.key, 0)
    params, sizes = jax.eval_shape(lambda key: initial_weights(layers, input_size, None, key), key)
    return params, leaf_shapes(params), [x.shape[1] for x in sizes]


def params_like(layers: Layers, input_size: int) -> Params:
    """The shapes of the weights, as a pytree."""
    return _signature(layers, input_size)[0]


def input_sizes(layers: Layers, input_size: int) -> list[int]:
    return _signature(layers, input_size)[2][:-1]


def output_size(layers: Layers, input_size: int) -> int:
    return _signature(layers, input_size)[2][-1]


def output_shape(layers: Layers, input_shape: tuple[int, ...]) -> tuple[int, ...]:
    batch, steps, features = input_shape
    size = output_size(layers, features)
    return (batch, size) if Last() in layers else (batch, steps, size)


def leaf_shapes(tree: Any) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): jnp.shape(leaf) for path, leaf in leaves}


def input_size_of(layers: Layers, params: Params, guess: int = 1) -> int:
    """The number of features that these weights are for; `guess` if that fits."""
    expected, given = _signature(layers, guess)[1], leaf_shapes(params)
    if given == expected:
        return guess

    def count(shapes: dict[str, tuple[int, ...]]) -> int:
        return sum(map(math.prod, shapes.values()))

    # More features take more weights, and some axis is at least as long as there are features.
    sizes = range(max((n for shape in given.values() for n in shape), default=0))
    size = bisect.bisect_left(sizes, count(given), key=lambda n: count(_signature(layers, n)[1]))
    if _signature(layers, size)[1] == given:
        return size
    name = min(n for n in expected.keys() | given.keys() if expected.get(n) != given.get(n))
    raise ValueError(
        f"These params are not this network's: params{name} should be "
        f"{expected.get(name, 'absent')}, but is {given.get(name, 'absent')}."
    )
