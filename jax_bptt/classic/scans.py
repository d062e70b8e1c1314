"""The forward pass, the adjoint and the gradient. No autodiff runs through time here."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jax_bptt.classic import terms
from jax_bptt.classic.terms import Elementwise, Nodes


def forward(W: ArrayLike, x0: ArrayLike, steps: int, f: Elementwise = jnp.tanh) -> Array:
    """The states x(k) = f(W x(k-1)) for k = 1..steps, with shape (steps, N).

    Examples:
        >>> print(jb.classic.forward([[0.5]], [8.0], 3, f=lambda z: z).ravel())
        [4. 2. 1.]
    """
    weights, start = terms.network(W, x0)
    if steps < 0:
        raise ValueError(f"steps must be zero or more, but got {steps}.")
    return _forward(weights, start, steps=int(steps), f=f)


@terms.compiled("steps")
def _forward(W: Array, x0: Array, steps: int, f: Elementwise) -> Array:
    def step(x: Array, _: None) -> tuple[Array, Array]:
        x = f(W @ x)
        return x, x

    return lax.scan(step, x0, length=steps)[1]


def loss(states: ArrayLike, targets: ArrayLike, observed: Nodes) -> Array:
    """E = 1/2 sum_k sum_{i in observed} (x_i(k) - d_i(k))^2.

    `targets` has shape (K, len(observed)). A NaN in it is a missing target.
    """
    return jnp.sum(terms.errors(states, targets, observed) ** 2) / 2


def adjoint(
    W: ArrayLike,
    x0: ArrayLike,
    states: ArrayLike,
    targets: ArrayLike,
    observed: Nodes,
    f: Elementwise = jnp.tanh,
) -> Array:
    """delta(1..K), with shape (K, N): minus the total derivative of E by x(k).

        delta(k) = delta(k+1) D(k) W - e(k),    delta(K+1) = 0

    Examples:
        >>> half, same = [[0.5]], lambda z: z
        >>> states = jb.classic.forward(half, [8.0], 3, same)
        >>> print(jb.classic.adjoint(half, [8.0], states, [[4], [2], [0]], [0], same).ravel())
        [-0.25 -0.5  -1.  ]
    """
    weights, start = terms.network(W, x0)
    x, nodes = terms.trajectory(states, start), terms.indices(observed, len(start))
    return _adjoint(weights, start, x, jnp.asarray(targets), observed=nodes, f=f)


@terms.compiled("observed")
def _adjoint(
    W: Array, x0: Array, x: Array, targets: Array, observed: Nodes, f: Elementwise
) -> Array:
    e, D = terms.errors(x, targets, observed), terms.slopes(W, terms.previous(x0, x), f)

    def step(from_later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        e_k, D_before = now
        delta = from_later - e_k
        return (delta * D_before) @ W, delta

    return lax.scan(step, jnp.zeros_like(x0), (e, D), reverse=True)[1]


def gradient(
    W: ArrayLike, x0: ArrayLike, targets: ArrayLike, observed: Nodes, f: Elementwise = jnp.tanh
) -> Array:
    """dE/dW = -sum_k D(k-1) delta(k)^T x(k-1)^T, as one matrix product."""
    return _loss_and_gradient(W, x0, targets, observed, f)[1]


def _loss_and_gradient(
    W: ArrayLike, x0: ArrayLike, targets: ArrayLike, observed: Nodes, f: Elementwise
) -> tuple[Array, Array]:
    weights, start = terms.network(W, x0)
    targets, nodes = jnp.atleast_1d(jnp.asarray(targets)), terms.indices(observed, len(start))
    return _both_passes(weights, start, targets, observed=nodes, f=f)


@terms.compiled("observed")
def _both_passes(
    W: Array, x0: Array, targets: Array, observed: Nodes, f: Elementwise
) -> tuple[Array, Array]:
    states = forward(W, x0, len(targets), f)
    delta, before = adjoint(W, x0, states, targets, observed, f), terms.previous(x0, states)
    chex.assert_equal_shape([delta, before])
    return loss(states, targets, observed), -(terms.slopes(W, before, f) * delta).T @ before


def train_step(
    optimizer: optax.GradientTransformation, observed: Nodes, f: Elementwise = jnp.tanh
) -> Callable[..., tuple[Array, Any, Array]]:
    """A jitted `step(W, opt_state, x0, targets) -> (W, opt_state, E)`, with E before the update.

    Examples:
        >>> optimizer, W = optax.sgd(0.1), jnp.array([[0.5]])
        >>> step = jb.classic.train_step(optimizer, observed=[0], f=lambda z: z)
        >>> W, _, E = step(W, optimizer.init(W), jnp.ones(1), jnp.zeros((1, 1)))
        >>> print(W, E)
        [[0.45]] 0.125
    """
    update = optax.with_extra_args_support(optimizer).update

    @jax.jit
    def step(W: Array, opt_state: Any, x0: Array, targets: Array) -> tuple[Array, Any, Array]:
        @jax.custom_jvp
        def E(W: Array) -> Array:
            return loss(forward(W, x0, len(targets), f), targets, observed)

        # Line searches, as in optax.lbfgs, differentiate E. They get the adjoint too.
        E.defjvps(lambda dW, _, W: jnp.sum(gradient(W, x0, targets, observed, f) * dW))
        value, grad = _loss_and_gradient(W, x0, targets, observed, f)
        updates, opt_state = update(grad, opt_state, W, value=value, grad=grad, value_fn=E)
        return jnp.asarray(optax.apply_updates(W, updates)), opt_state, value

    return step
