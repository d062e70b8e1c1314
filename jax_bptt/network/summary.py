"""A network's layers as a table."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax

from jax_bptt.layers.chain import Chain
from jax_bptt.layers.contexts import Params
from jax_bptt.layers.protocol import Part, Size


def summary(model: Chain, params: Params, input_size: Size, shows_sizes: bool) -> str:
    """A row for each layer, with the parts of a container indented under it."""
    rows = [row for part in model.parts(params, input_size) for row in _rows(part, 0)]
    rows = [("Layer", "Outputs", "Weights", "Shapes"), *rows, ("Total", "", _count(params), "")]
    a, b, c = (max(len(row[i]) for row in rows) for i in range(3))
    lines = (f"{r[0]:{a}}  {f'{r[1]:>{b}}  ' * shows_sizes}{r[2]:>{c}}  {r[3]}" for r in rows)
    return "\n".join(line.rstrip() for line in lines)


def _rows(part: Part, depth: int) -> Iterator[tuple[str, str, str, str]]:
    layer, params, size = part
    inner = layer.parts(params, size)
    leaves = [] if inner else jax.tree.leaves_with_path(params)
    names = (jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves)
    shapes = ", ".join(f"{name} {jnp.shape(x)}" for name, (_, x) in zip(names, leaves))
    label = "  " * depth + type(layer).__name__
    yield label, str(layer.output_size(params, size)), _count(params), shapes
    for own in inner:
        yield from _rows(own, depth + 1)


def _count(params: Params) -> str:
    return f"{optax.tree.size(params):,}"
