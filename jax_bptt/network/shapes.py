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
    return _shapes(model, jax.enable_x64.value, structure, *leaves)


@functools.lru_cache(maxsize=256)
def _shapes(model: Chain, is_wide: bool, structure: Any, *leaves: int) -> Shapes:
    """`is_wide` is only for the cache, as the dtypes depend on whether float64 is on."""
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
    (rows, steps), size = shape_of(inputs), shapes_of(model, size_of(inputs)).sizes[-1]
    return (rows, size) if model.ends_time else (rows, steps, size)


def has_shapes(tree: Any, like: Any, rows: tuple[int, ...] = ()) -> bool:
    """Whether the leaves have the same paths, and the same shapes after `rows`."""
    (leaves, structure), (expected, own) = jax.tree.flatten(tree), jax.tree.flatten(like)
    same_paths = structure == own or _by_path(tree).keys() == _by_path(like).keys()
    return same_paths and all(np.shape(x) == rows + y.shape for x, y in zip(leaves, expected))


def input_size_of(model: Chain, params: Params, given: Size = None) -> Size:
    """The given input size if these weights are for it, or else one that they can be for."""
    if given is None and (sizes := possible_sizes(model, params)):
        return sizes[0]
    size = (
        jax.tree.map(lambda _: 1, kind_of(model)) if given is None else checked_size(model, given)
    )
    try:
        expected = shapes_of(model, size).params
    except (TypeError, ValueError) as error:
        if given is not None:
            raise
        raise ValueError(
            "The weights do not tell the size of the inputs. Give input_size=."
        ) from error
    if has_shapes(params, expected):
        return size
    expected, found = _by_path(expected), _by_path(params)
    name = min(n for n in expected.keys() | found.keys() if expected.get(n) != found.get(n))
    raise ValueError(
        f"These params are not this network's: for inputs of size {size}, params{name} should "
        f"be {expected.get(name, 'absent')}, but is {found.get(name, 'absent')}."
    )


def possible_sizes(model: Chain, params: Params) -> list[Size]:
    """Input sizes that these weights can be for. Where several can, it has the extremes."""
    return _search(model, tuple(_by_path(params).items()))


@functools.lru_cache(maxsize=256)
def _search(model: Chain, paths: tuple[tuple[str, tuple[int, ...]], ...]) -> list[Size]:
    """More features take more weights. So each input grows while the weights still fit."""
    (kinds, structure), given = jax.tree.flatten(kind_of(model)), dict(paths)
    axes = [n for shape in given.values() for n in shape]
    least = [int(takes_tokens(kind)) for kind in kinds]

    def found(sizes: list[int]) -> Any:
        try:
            return _by_path(shapes_of(model, structure.unflatten(sizes)).params)
        except (TypeError, ValueError):  # A layer may refuse a size.
            return None

    def most(sizes: list[int], i: int) -> int:
        def is_too_large(n: int) -> bool:
            shapes = (found([*sizes[:i], n, *sizes[i + 1 :]]) or {}).items()
            return any(math.prod(x) > math.prod(given.get(name, ())) for name, x in shapes)

        tried = range(1, 2 * max([1, *axes]) + 1)
        return bisect.bisect_left(tried, True, key=is_too_large)

    def grown(order: list[int]) -> list[int]:
        sizes = least.copy()
        for i in order:
            sizes[i] = most(sizes, i)
        return sizes

    ones = [1] * len(kinds)
    if len(kinds) == 1 and found(ones) != given:  # It is nearly always an axis of the weights.
        for n in axes[:6]:
            if found([n]) == given:
                return [structure.unflatten([n])]
    order = sorted(range(len(kinds)), key=lambda i: (takes_tokens(kinds[i]), most(least, i)))
    options = ones, grown(order), grown(order[::-1])
    return [structure.unflatten(sizes) for sizes in options if found(sizes) == given]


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
