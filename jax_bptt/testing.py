"""The check that every built-in cell passes, for cells of your own."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jax_bptt.engine.flat import from_vector, to_vector
from jax_bptt.engine.precision import cast_floats, in_float64
from jax_bptt.layers.cells.cell import Cell
from jax_bptt.layers.contexts import Params, State
from jax_bptt.network.model import Network

__all__ = ["check_cell"]

_LENGTHS, _RESET = (7, 0, 4), (0, 3)


def check_cell(cell: Cell, input_size: int = 3, seed: int = 0) -> None:
    """Raise an `AssertionError` that names the first thing that a cell gets wrong.

    In float64, on a ragged batch with a reset and with NaN in its padding, it compares

    - the outputs and last states with those of a plain scan over each sequence alone;
    - the adjoint's gradient by weights, inputs and state with autodiff of that scan;
    - forward mode with that gradient, and with finite differences.

    It also checks that the cell is hashable, and that float32 weights give float32 results.

    Examples:
        >>> jb.testing.check_cell(jb.Elman(4, activation=jax.nn.softplus))
    """
    model, random = Network(cell), np.random.default_rng(seed)
    lengths, resets = np.array(_LENGTHS), np.zeros((len(_LENGTHS), max(_LENGTHS)), bool)
    resets[_RESET] = True
    padding = (np.arange(max(_LENGTHS)) >= lengths[:, None])[..., None]

    with in_float64():
        params = model.init(jax.random.key(seed), input_size)
        start = params, model.initial_state(params, len(lengths))
        like = start, jnp.zeros((*resets.shape, input_size))
        flat, unravel = to_vector(like), functools.partial(from_vector, like=like)
        # Zero biases and states would hide mistakes, so everything is moved a little.
        point, direction = flat + random.uniform(0, 0.2, flat.shape), random.normal(size=flat.shape)

        def engine(point: Array) -> Array:
            (params, state), inputs = unravel(point)
            inputs = jnp.where(padding, jnp.nan, inputs)
            return _numbers(model.apply(params, inputs, state, lengths, resets))

        def plain(point: Array) -> Array:
            ((params,), (state,)), inputs = unravel(point)
            each_row = jax.vmap(functools.partial(_plain_scan, cell, params))
            return _numbers(each_row(state, inputs, ~padding[..., 0], resets))

        seeds = random.normal(size=jax.eval_shape(engine, point).shape)

        def with_gradient(function: Any) -> tuple[Array, Array]:
            values, pull_back = jax.vjp(function, point)
            return values, pull_back(seeds)[0]

        ours, theirs = jax.jit(lambda: (with_gradient(engine), with_gradient(plain)))()
        _require(cell, "outputs or states", ours[0], theirs[0], "a plain scan", 1e-10)
        _require(cell, "gradient", ours[1], theirs[1], "autodiff of a plain scan", 1e-10)

        change = jax.jit(lambda: jax.jvp(engine, (point,), (direction,))[1])()
        both = seeds @ change, ours[1] @ direction
        _require(cell, "forward-mode derivative", *both, "the gradient", 1e-10)
        ahead, behind = map(jax.jit(plain), (point + 1e-6 * direction, point - 1e-6 * direction))
        _require(cell, "derivative", change, (ahead - behind) / 2e-6, "finite differences", 1e-6)

        (single,), inputs = cast_floats((params, np.ones(input_size)), jnp.float32)
        state = cast_floats(cell.initial_state(single), jnp.float32)
        dtypes = {
            x.dtype for x in jax.tree.leaves(jax.eval_shape(cell.step, single, state, inputs))
        }
        if dtypes & {jnp.dtype("float64"), jnp.dtype("complex128")}:
            raise AssertionError(f"{cell}: step turns float32 into float64.")


def _numbers(tree: Any) -> Array:
    counts = [x for x in jax.tree.leaves(tree) if jnp.isdtype(x.dtype, ("integral", "bool"))]
    return to_vector((tree, [x.astype(float) for x in counts]))


def _plain_scan(
    cell: Cell, params: Params, state: State, inputs: Array, live: Any, resets: Any
) -> tuple[Array, State]:
    def step(state: State, now: tuple[Array, Array, Array]) -> tuple[State, Array]:
        u, counts, reset = now
        new = cell.step(params, optax.tree.where(reset, cell.initial_state(params), state), u)
        outputs = jnp.where(counts, cell.output(params, new, u), 0)
        return optax.tree.where(counts, new, state), outputs

    state, outputs = lax.scan(step, state, (inputs, live, resets))
    return outputs, state


def _require(cell: Cell, what: str, ours: Any, theirs: Any, source: str, limit: float) -> None:
    if not np.isfinite(ours).all():
        raise AssertionError(f"{cell}: there is NaN or infinity in its {what}.")
    error = np.abs(ours - theirs).max() / max(np.abs(theirs).max(), 1)
    if not error <= limit:
        raise AssertionError(f"{cell}: its {what} and {source} differ by {error:.1e}.")
