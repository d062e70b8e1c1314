"""The check that training data have no NaN or infinity where these would ruin the weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_bptt.engine.flat import is_inexact, to_vector
from jax_bptt.layers.contexts import Params
from jax_bptt.layers.protocol import input_types, trial
from jax_bptt.network import batch as checks
from jax_bptt.network.batch import Batch
from jax_bptt.network.model import Network
from jax_bptt.network.scoring import counted
from jax_bptt.network.shapes import size_of
from jax_bptt.training.optimizers import all_finite


def require_finite(model: Network, largest: float, batch: Batch, name: str, has_time: bool) -> None:
    """For a checked, concrete batch, which is computed in a dtype with this largest number."""
    if not all(_is_within(largest, x) for x in jax.tree.leaves(batch.inputs)):
        _require_finite_inputs(model, largest, batch, name)
    if not _is_within(largest, d := np.asarray(batch.targets)):
        wrong = counted(d, batch.weights, batch.lengths, has_time) & (
            np.abs(d) > np.float64(largest)
        )
        checks.refuse(f"{name}.targets", d, wrong, "be finite, or NaN")


def require_targets(batch: Batch, name: str, has_time: bool) -> None:
    """Something in a whole data set must count."""
    if checks.is_concrete(*jax.tree.leaves(batch)):
        d = np.asarray(batch.targets)
        if not (counted(d, batch.weights, batch.lengths, has_time) & (d == d)).any():
            raise no_targets(name)


def no_targets(name: str) -> ValueError:
    return ValueError(f"No target in {name} counts: all are padding, NaN or weighted zero.")


def _is_within(largest: float, x: Any) -> bool:
    """The quick test that most batches pass."""
    x = np.asarray(x)
    return (
        x.dtype.kind in "iub"
        or not x.size
        or -largest <= float(x.min()) <= float(x.max()) <= largest
    )


def _require_finite_inputs(model: Network, largest: float, batch: Batch, name: str) -> None:
    sizes, structure = jax.tree.flatten(size_of(batch.inputs))
    for leaf, (path, x) in enumerate(jax.tree.leaves_with_path(batch.inputs)):
        u, own = np.asarray(x), f"{name}.inputs{jax.tree_util.keystr(path)}"
        wrong = ~(np.abs(u) <= np.float64(largest)) & checks.live_steps(batch.lengths, u.shape)
        for feature in np.flatnonzero((wrong & (u != u)).any((0, 1))) if wrong.any() else ():
            if not _nan_test(model, structure, *sizes)(leaf, int(feature)):
                break
            wrong[..., feature] &= ~np.isnan(u[..., feature])
        checks.refuse(own, u, wrong, "be finite at every step that is not padding")


@functools.lru_cache(maxsize=8)
def _nan_test(model: Network, structure: Any, *sizes: int) -> Callable[[int, int], bool]:
    """Whether a NaN in a feature of an input does no harm, as where `Feedback` replaces it."""
    size = structure.unflatten(sizes)
    types = jax.tree.leaves(input_types(model, size, jnp.result_type(float)))

    @jax.jit
    def is_finite(inputs: Any) -> Any:
        def total(params: Params) -> Any:
            outputs, state, _ = trial(model, params, inputs)
            return to_vector((outputs, state)).sum()

        return all_finite(jax.value_and_grad(total)(model.init(jax.random.key(0), size)))

    @functools.cache
    def is_harmless(leaf: int, feature: int) -> bool:
        inputs = [np.full(x.shape, is_inexact(x), x.dtype) for x in types]
        inputs[leaf][..., feature] = np.nan
        return bool(is_finite(structure.unflatten(inputs)))

    return is_harmless
