"""What the trainers need to know about optax."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jax_bptt.engine.fingerprint import digest_of_arrays, fingerprint
from jax_bptt.engine.precision import cast_floats, is_narrow, widened
from jax_bptt.layers.contexts import Params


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
        # The gradient of `jax.grad` is conjugate to the direction of steepest ascent.
        grads = optax.tree.conj(grads)
        updates, new_state = self._optimizer.update(
            grads, state, params, value=loss, grad=grads, **extra
        )
        new = optax.apply_updates(params, updates)
        norm = optax.tree.norm(grads).astype(loss.dtype)
        finite = all_finite((loss, norm, new))
        return *select(finite & wanted, (new, new_state), (params, state)), norm, finite

    def digests(self, params: Params) -> tuple[str, str]:
        """Of the start and an update, lowered and traced. Only the second sees large tables."""

        def update(params: Params, state: Any) -> Any:
            return self.init(params), self._trial(params, state, params)

        state = jax.eval_shape(self.init, params)
        traced = fingerprint(lambda *x: jax.tree.leaves(update(*x)), params, state)
        return digest_of_arrays(jax.jit(update).lower(params, state).as_text()), traced.digest

    def needs_gradient(self, params: Params) -> bool:
        """Whether a gradient, and nothing else, would move weights of zero in a hundred steps.

        That is not so at a learning rate of zero, or with noise.
        """
        zeros = optax.tree.zeros_like(params)

        @jax.jit
        def movement(grads: Params) -> Array:
            def step(state: Any, _: None) -> tuple[Any, Array]:
                updates, new = self._trial(zeros, state, grads)
                return select(jnp.asarray(True), new, state), optax.tree.norm(updates)

            return lax.scan(step, self.init(zeros), length=100)[1].sum()

        return bool(movement(optax.tree.ones_like(params)) != 0) and not movement(zeros) > 0

    def _trial(self, params: Params, state: Any, grads: Params) -> Any:
        def value_fn(params: Params) -> Array:
            return optax.tree.norm(cast_floats(params, float))

        extra = {"value": value_fn(params), "grad": grads, "value_fn": value_fn}
        return self._optimizer.update(grads, state, params, **extra)


def no_remainder(params: Params) -> Params:
    """The first `remainder` for `with_exact_weights`, or `None` if no weights are narrow."""
    has_narrow = any(map(is_narrow, jax.tree.leaves(params)))
    return optax.tree.zeros_like(widened(params)) if has_narrow else None


def with_exact_weights(update: Callable[[Any], tuple[Any, Any]], old: Any) -> tuple[Any, Any]:
    """`update(state) -> (state, info)`, where the state's `params` may be narrow.

    Most updates are too small to change a 16-bit weight. So the state's `remainder` keeps what
    rounding has cut off, and the two add up to the weights in float32.
    """
    if old.remainder is None:
        return update(old)
    new, info = update(old._replace(params=optax.tree.add(widened(old.params), old.remainder)))
    # Without the barrier, XLA would take a rounded number for the number itself.
    params = lax.optimization_barrier(optax.tree.cast_like(new.params, old.params))
    fits, remainder = all_finite(params), optax.tree.sub(new.params, widened(params))
    params, remainder = select(fits, (params, remainder), (old.params, old.remainder))
    info = info._replace(finite=info.finite & fits)
    return new._replace(params=params, remainder=remainder), info


def weights_for_use(params: Params, state: Any) -> Params:
    """A schedule-free optimizer takes gradients at other weights than those it has learned."""

    def learned(part: Any, y: Array, z: Any) -> Array:
        if isinstance(z, optax.MaskedNode):
            return y
        exact = optax.contrib.schedule_free_eval_params(part._replace(z=z), widened(y))
        return jnp.asarray(exact, y.dtype)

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
