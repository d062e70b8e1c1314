"""The pieces that the scans and the dense matrices share, and the checks of their arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

Elementwise = Callable[[Array], Array]
Nodes = Sequence[int] | np.ndarray | Array


def compiled(*settings: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit`, for a function whose keyword arguments are `f` and these other settings.

    It applies only if `f` is one of JAX's own functions. Any other may read a value that has
    changed since the last call, so it is traced again.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        jitted = jax.jit(function, static_argnames=("f", *settings))

        def call(*arrays: Any, f: Elementwise, **others: Any) -> Any:
            is_fixed = any(getattr(x, getattr(f, "__name__", ""), None) is f for x in (jnp, jax.nn))
            return (jitted if is_fixed else function)(*arrays, f=f, **others)

        return call

    return decorate


def network(W: ArrayLike, x0: ArrayLike) -> tuple[Array, Array]:
    """W and x(0), checked, in W's floating dtype."""
    W, x0 = jnp.asarray(W), jnp.asarray(x0)
    if W.ndim != 2 or W.shape[0] != W.shape[1]:
        raise ValueError(f"W must be square, (N, N), but has shape {W.shape}.")
    if x0.shape != W.shape[:1]:
        raise ValueError(
            f"x0 must have shape {W.shape[:1]} to match W, but has shape {x0.shape}. "
            "Use jax.vmap for a batch."
        )
    dtype = jnp.result_type(W, float)
    return W.astype(dtype), x0.astype(dtype)


def trajectory(states: ArrayLike, x0: Array) -> Array:
    """x(1..K), checked against x(0)."""
    states = jnp.asarray(states, x0.dtype)
    if states.shape[1:] != x0.shape:
        raise ValueError(f"states must have shape (K, {len(x0)}), but has shape {states.shape}.")
    return states


def errors(states: ArrayLike, targets: ArrayLike, observed: Nodes) -> Array:
    """e(1..K): x_i(k) - d_i(k) at the observed nodes, and zero at the others."""
    states = jnp.asarray(states)
    if states.ndim != 2:
        raise ValueError(f"states must have shape (K, N), but has shape {states.shape}.")
    states = states.astype(jnp.result_type(states, float))
    nodes = np.array(indices(observed, states.shape[1]), int)
    targets = jnp.asarray(targets, states.dtype)
    if targets.shape != (len(states), len(nodes)):
        raise ValueError(
            f"targets must have shape (K, len(observed)) = {(len(states), len(nodes))}, "
            f"but has shape {targets.shape}."
        )
    differences = jnp.where(jnp.isnan(targets), 0, states[:, nodes] - targets)
    return jnp.zeros_like(states).at[:, nodes].set(differences)


def previous(x0: Array, states: Array) -> Array:
    """x(0..K-1)."""
    return jnp.concatenate([x0[None], states])[:-1]


def slopes(W: Array, states: Array, f: Elementwise) -> Array:
    """The diagonal of D(k) = diag f'(W x(k)), for each of the given states."""
    z = states @ W.T
    return jax.jvp(jax.vmap(f), (z,), (jnp.ones_like(z),))[1]


def indices(observed: Nodes, size: int) -> tuple[int, ...]:
    """The observed nodes of a network of this size, checked."""
    if isinstance(observed, Tracer):
        raise ValueError(
            "observed must be known when tracing, so that it can be checked. "
            "Close over it, or pass it as a static tuple."
        )
    nodes = np.asarray(sorted(observed) if isinstance(observed, set | frozenset) else observed)
    if nodes.ndim != 1 or (nodes.size and nodes.dtype.kind not in "iu"):
        raise ValueError(f"observed must be a sequence of node indices, but got {observed!r}.")
    if ((nodes < 0) | (nodes >= size)).any():
        raise ValueError(f"observed must lie in 0..{size - 1}, but got {nodes.tolist()}.")
    if len(set(nodes.tolist())) < len(nodes):
        raise ValueError(f"observed must name each node once, but got {nodes.tolist()}.")
    return tuple(nodes.tolist())
