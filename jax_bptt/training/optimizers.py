"""What the trainers need to know about optax."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jax_bptt.cells.base import Params, cast_floats


class Optimizer:
    """An optax optimizer whose updates are taken only if they are finite."""

    def __init__(self, optimizer: Any) -> None:
        if isinstance(optimizer, optax.MultiSteps):
            # Its own `gradient_transformation` would drop the loss that is passed in.
            update: Any = optimizer.update
            optimizer = optax.GradientTransformationExtraArgs(optimizer.init, update)
        if not isinstance(optimizer, optax.GradientTransformation):
            raise ValueError(f"optimizer must be one such as optax.adam(1e-3), not {optimizer!r}.")
        self._optimizer = optax.with_extra_args_support(optimizer)

    def init(self, params: Params) -> Any:
        state = self._optimizer.init(params)
        if _parts(state, optax.LookaheadState):
            raise ValueError("optax.lookahead needs two sets of weights, and a trainer holds one.")
        return state

    def step(
        self, params: Params, state: Any, grads: Params, loss: Array, wanted: Array, **extra: Any
    ) -> tuple[Params, Any, Array, Array]:
        """The next weights and state, the gradient's norm, and whether all was finite.

        Unless it was, and the update is `wanted`, the weights and the state stay as they are.
        """
        updates, new_state = self._optimizer.update(
            grads, state, params, value=loss, grad=grads, **extra
        )
        new = optax.apply_updates(params, updates)
        norm = optax.tree.norm(cast_floats(grads, loss.dtype))
        # In float16, moments overflow long before the norm does, and then freeze their weights.
        pairs = zip(jax.tree.leaves(state), jax.tree.leaves(new_state))
        moments = [jnp.where(jnp.isfinite(a), b, 0) for a, b in pairs if a.dtype == jnp.float16]
        finite = all_finite((loss, norm, new, moments))
        return *select(finite & wanted, (new, new_state), (params, state)), norm, finite

    def program(self, params: Params) -> str:
        """The start and an update as text, with every setting and schedule in it."""

        def value_fn(params: Params) -> Array:
            return optax.tree.norm(cast_floats(params, float))

        def update(params: Params, state: Any) -> Any:
            extra = {"value": value_fn(params), "grad": params, "value_fn": value_fn}
            return self.init(params), self._optimizer.update(params, state, params, **extra)

        return jax.jit(update).lower(params, self.init(params)).as_text()


def weights_for_use(params: Params, state: Any) -> Params:
    """A schedule-free optimizer takes gradients at other weights than those it has learned."""

    def learned(part: Any, y: Array, z: Any) -> Array:
        if isinstance(z, optax.MaskedNode):
            return y
        return jnp.asarray(optax.contrib.schedule_free_eval_params(part._replace(z=z), y), y.dtype)

    for part in _parts(state, optax.contrib.ScheduleFreeState):
        params = jax.tree.map(functools.partial(learned, part), params, part.z)
    return params


def all_finite(tree: Any) -> Array:
    return functools.reduce(jnp.logical_and, (jnp.isfinite(x).all() for x in jax.tree.leaves(tree)))


def select(condition: Array, yes: Any, no: Any) -> Any:
    """One pytree or the other, in the dtypes of `no`."""
    return jax.tree.map(lambda a, b: jnp.where(condition, jnp.asarray(a, b.dtype), b), yes, no)


def _parts(state: Any, kind: type) -> list[Any]:
    return [x for x in jax.tree.leaves(state, lambda x: isinstance(x, kind)) if isinstance(x, kind)]
