"""The shapes of a network's weights, state and outputs, and the input size that weights are for."""

import bisect
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_bptt.layers.chain import Chain
from jax_bptt.layers.contexts import Params, State, shape_of
from jax_bptt.layers.protocol import Kind, Size, each_input, takes_tokens


class Shapes(NamedTuple):
    """Those of a network for one input size. The weights and one row's state are abstract.

    `sizes` has that of each layer's input, and then that of the outputs.
    """

    params: Params
    state: State
    sizes: list[Size]


def shapes_of(model: Chain, input_size: Size) -> Shapes:
    leaves, structure = jax.tree.flatten(input_size)
    return _shapes(model, structure, *leaves)


@functools.lru_cache(maxsize=256)
def _shapes(model: Chain, structure: Any, *leaves: int) -> Shapes:
    size, sizes = structure.unflatten(leaves), []

    def arrays(key: Array) -> tuple[Params, State]:
        params = Chain.init(model, key, size)
        sizes.extend(
            [*(x.input_size for x in model.parts(params, size)), model.output_size(params, size)]
        )
        return params, model.init_state(params, size)

    params, state = jax.eval_shape(arrays, jax.eval_shape(jax.random.key, 0))
    return Shapes(params, state, sizes)


@functools.lru_cache(maxsize=256)
def kind_of(model: Chain) -> Kind:
    return model.input_kind("features")


def size_of(inputs: Any) -> Size:
    """That of checked inputs."""
    return (
        jax.tree.map(lambda x: x.shape[-1], inputs)
        if isinstance(inputs, dict)
        else inputs.shape[-1]
    )


def output_shape(model: Chain, inputs: Any) -> tuple[int, ...]:
    return *shape_of(inputs)[: 1 if model.ends_time else 2], shapes_of(
        model, size_of(inputs)
    ).sizes[-1]


def has_shapes(tree: Any, like: Any, rows: tuple[int, ...] = ()) -> bool:
    """Whether the leaves have the same paths, and the same shapes after `rows`."""
    (leaves, structure), (expected, own) = jax.tree.flatten(tree), jax.tree.flatten(like)
    same_paths = structure == own or _by_path(tree).keys() == _by_path(like).keys()
    return same_paths and all(np.shape(x) == rows + y.shape for x, y in zip(leaves, expected))


def input_size_of(model: Chain, params: Params, guess: Size = None) -> Size:
    """An input size that these weights are for; `guess` if that fits.

    Weights may not tell apart inputs that are joined. The size then gives the same shapes.
    """
    kinds, structure = jax.tree.flatten(kind_of(model))
    guess = structure.unflatten([1] * len(kinds)) if guess is None else guess
    given = _by_path(params)
    try:
        expected = shapes_of(model, guess).params
    except (TypeError, ValueError):  # A layer may refuse this size.
        expected = None
    if expected is not None and has_shapes(params, expected):
        return guess
    if (size := _search(model, tuple(given.items()))) is not None:
        return size
    expected = _by_path(shapes_of(model, guess).params)
    name = min(n for n in expected.keys() | given.keys() if expected.get(n) != given.get(n))
    raise ValueError(
        f"These params are not this network's: for an input_size of {guess}, params{name} should "
        f"be {expected.get(name, 'absent')}, but is {given.get(name, 'absent')}."
    )


@functools.lru_cache(maxsize=256)
def _search(model: Chain, paths: tuple[tuple[str, tuple[int, ...]], ...]) -> Size:
    """More features take more weights. So each input grows while the weights still fit."""
    (kinds, structure), given = jax.tree.flatten(kind_of(model)), dict(paths)
    axes = [n for shape in given.values() for n in shape]

    def found(sizes: list[int]) -> dict[str, tuple[int, ...]]:
        try:
            return _by_path(shapes_of(model, structure.unflatten(sizes)).params)
        except (TypeError, ValueError):
            return {}

    def most(sizes: list[int], i: int) -> int:
        def is_too_large(n: int) -> bool:
            shapes = found([*sizes[:i], n, *sizes[i + 1 :]]).items()
            return any(math.prod(x) > math.prod(given.get(name, ())) for name, x in shapes)

        return max(
            bisect.bisect_left(range(2 * max(axes, default=0) + 1), True, key=is_too_large) - 1, 0
        )

    if len(kinds) == 1:  # It is nearly always an axis of the first weights.
        for n in axes[:6]:
            if found([n]) == given:
                return structure.unflatten([n])
    least = [int(takes_tokens(kind)) for kind in kinds]
    narrow_first = sorted(range(len(kinds)), key=lambda i: (takes_tokens(kinds[i]), most(least, i)))
    for order in (narrow_first, narrow_first[::-1]):
        sizes = least.copy()
        for i in order:
            sizes[i] = most(sizes, i)
        if found(sizes) == given:
            return structure.unflatten(sizes)
    return None


def checked_size(model: Chain, input_size: Size) -> Size:
    """The sizes of the inputs that the network takes, as Python integers."""

    def checked(name: str, kind: Kind, size: Any) -> int:
        if not isinstance(size, int | np.integer) or size < 0:
            raise ValueError(f"{name} must be the number of features, but got {size!r}.")
        return int(size)

    return each_input(checked, kind_of(model), input_size, "input_size")


def _by_path(tree: Any) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): jnp.shape(leaf) for path, leaf in leaves}
