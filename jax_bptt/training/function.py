"""A user's function `(params, batch, key) -> loss`, in the place of a network's `Objective`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_bptt.engine.precision import widened
from jax_bptt.layers.contexts import Params
from jax_bptt.network.objective import Evaluation, Totals
from jax_bptt.network.sharding import Devices, as_mesh
from jax_bptt.training.data.intake import rows_of

Function = Callable[[Params, Any, Any], Array]


class FunctionObjective:
    """The floating arrays of `params` are trained, and its other leaves are held as they are.

    Attributes:
        trained: `params`, with `None` for the leaves that are held.
    """

    def __init__(self, function: Function, params: Params, mesh: Devices) -> None:
        self.loss, self.mesh = function, as_mesh(mesh)
        leaves, self._structure = jax.tree.flatten(_with_float_arrays(params))
        dtypes = [jnp.result_type(x) if _is_trained(x) else None for x in leaves]
        if all(dtype is None for dtype in dtypes):
            raise ValueError(
                "To train an objective, fit needs the weights to start from as params=, a pytree "
                "that has floating arrays."
            )
        self._leaves = [(None, t) if t is not None else (x, None) for x, t in zip(leaves, dtypes)]
        self.trained = self._structure.unflatten([x if _is_trained(x) else None for x in leaves])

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
        """The values of functions like the objective, each weighted by the batch's rows."""
        rows = rows_of(batch)
        return [Totals(rows * self._value(f, params, batch, None), rows) for f in metrics], None

    def _value(self, function: Function, params: Params, batch: Any, key: Any) -> Array:
        given = self.whole(params), jax.tree.map(self._split, batch)
        try:
            value = function(*given, key)
        except Exception:
            if key is not None:
                raise
            value = function(*given, jax.random.key(0))  # It cannot do without its noise.
        if not isinstance(value, jax.Array | np.number | float) or jnp.shape(value) != ():
            raise ValueError(
                f"{getattr(function, '__name__', 'The function')} must return one number, such as "
                "the mean over the batch, but returned the shapes "
                f"{jax.tree.map(jnp.shape, value)}."
            )
        value = jnp.asarray(value)
        return widened(value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(float))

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
