"""A user's function `(params, batch, key) -> loss`, in the place of a network's `Objective`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_bptt.engine.flat import is_key
from jax_bptt.engine.precision import widened
from jax_bptt.layers.contexts import Params
from jax_bptt.network.batch import Batch
from jax_bptt.network.objective import Evaluation, Totals
from jax_bptt.network.sharding import Devices, as_mesh
from jax_bptt.training.data.checker import Pair, rows_of

Function = Callable[[Params, Any, Any], Array]


class FunctionObjective:
    """The floating arrays of `params` are trained, and its other leaves are held as they are.

    Attributes:
        trained: `params`, with `None` for the leaves that are held.
    """

    def __init__(self, function: Function, params: Params, mesh: Devices) -> None:
        self.loss, self.mesh = function, as_mesh(mesh)
        leaves, self._structure = jax.tree.flatten(_with_float_arrays(params))
        self._leaves = [(None, jnp.result_type(x)) if _is_trained(x) else (x, None) for x in leaves]
        self.trained = self._structure.unflatten([x if _is_trained(x) else None for x in leaves])
        if not jax.tree.leaves(self.trained):
            raise ValueError(
                "To train an objective, fit needs the weights to start from as params=, a pytree "
                "that has floating arrays."
            )

    def whole(self, trained: Params) -> Params:
        """The weights in the form and the dtypes that the user gave."""
        arrays = iter(jax.tree.leaves(trained))
        leaves = (x if dtype is None else next(arrays).astype(dtype) for x, dtype in self._leaves)
        return self._structure.unflatten(leaves)

    def evaluate(self, params: Params, batch: Any, state: None, key: Any = None) -> Evaluation:
        return Evaluation(Totals(self._value(self.loss, params, batch, key), 1), None)

    def differentiate(self, params: Params, batch: Any, state: None, key: Array) -> Evaluation:
        value, grads = jax.value_and_grad(self._value, 1)(self.loss, params, batch, key)
        return Evaluation(Totals(value, 1), None, grads)

    def measure(
        self, metrics: Sequence[Function], params: Params, batch: Any, state: None
    ) -> tuple[list[Totals], None]:
        """The values of functions like the objective, each weighted by the batch's size."""
        count, values = _count(batch), [self._value(f, params, batch, None) for f in metrics]
        return [Totals(jnp.where(count > 0, count * x, 0), count) for x in values], None

    def _value(self, function: Function, params: Params, batch: Any, key: Any) -> Array:
        given = function, params, jax.tree.map(self._split, batch)
        try:
            value = self._call(*given, key)
        except Exception:
            if key is not None:
                raise
            value = self._call(*given, jax.random.key(0))  # It cannot do without its noise.
        if not isinstance(value, jax.Array | np.number | float) or jnp.shape(value) != ():
            raise ValueError(
                f"{getattr(function, '__name__', 'The function')} must return one number, such as "
                "the mean over the batch, but returned the shapes "
                f"{jax.tree.map(jnp.shape, value)}."
            )
        value = jnp.asarray(value)
        return widened(value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(float))

    def _call(self, function: Function, params: Params, batch: Any, key: Any) -> Any:
        """Modules such as those of flax's nnx change their own leaves, which would be lost."""
        whole = self.whole(params)
        before = jax.tree.leaves_with_path(whole)
        value = function(whole, batch, key)
        changed = [x for x, new in zip(before, jax.tree.leaves(whole)) if x[1] is not new]
        if paths := [path for path, x in changed if _is_trained(x)]:
            raise ValueError(
                f"The objective changes params{jax.tree_util.keystr(paths[0])} in place, as batch "
                "normalisation does with its statistics, and fit cannot keep such changes. Use "
                "layer normalisation, or a loop of your own."
            )
        if not changed or key is None:
            return value
        # It counts the draws from keys of its own. Those must differ from step to step.
        salt = jax.random.bits(key, dtype="uint32")
        fold = jnp.vectorize(lambda own: jax.random.fold_in(own, salt))
        fresh = jax.tree.map(lambda x: fold(x) if is_key(x) else x, self.whole(params))
        return function(fresh, batch, key)

    def _split(self, x: Array) -> Array:
        """The compiler carries this division of the rows through the function."""
        if self.mesh is None or not x.ndim:
            return x
        rows = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        return lax.with_sharding_constraint(x, rows)


def takes_three(function: Any) -> bool:
    """Whether it can be called with weights, a batch and a key."""
    try:
        inspect.signature(function).bind(None, None, None)
    except (TypeError, ValueError):
        return False
    return True


def _count(batch: Any) -> Array:
    """The steps that count if it has a target for each step, as in a `Batch`, or else the rows."""
    first = jax.tree.leaves(batch.inputs)[:1] if isinstance(batch, Batch | Pair) else []
    if (
        not first
        or first[0].ndim < 2
        or getattr(batch.targets, "shape", ())[:2] != first[0].shape[:2]
    ):
        return jnp.asarray(rows_of(batch))
    counts = jnp.ones(first[0].shape[:2], bool)
    if batch.lengths is not None:
        counts = jnp.arange(counts.shape[1])[None] < batch.lengths[:, None]
    for x in ~jnp.isnan(batch.targets), batch.weights:
        counts &= True if x is None or x.ndim < 2 else x.any(range(2, x.ndim))
    return counts.sum()


def _with_float_arrays(params: Params) -> Params:
    """A Python float is a weight, unless it is a module's setting, such as a dropout rate."""
    return jax.tree.map(
        lambda x: np.asarray(x) if type(x) is float else x,
        params,
        is_leaf=lambda x: not isinstance(x, dict | list | tuple),
    )


def _is_trained(x: Any) -> bool:
    is_array = isinstance(x, jax.Array | np.ndarray | np.generic)
    return is_array and jnp.issubdtype(x.dtype, jnp.inexact)
