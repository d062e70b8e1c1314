"""What one would write without jax_bptt, for an `Elman` cell with a `Dense` read-out."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from jax.flatten_util import ravel_pytree


def step(cell, x, u):
    return jnp.tanh(x @ cell["W"].T + u @ cell["U"].T + cell["b"])


def residuals(params, batch, scan=jax.lax.scan, added=None):
    (cell, dense), inputs = params, batch.inputs.swapaxes(0, 1)

    def advance(x, now):
        x = step(cell, x, now[0]) + (0 if now[1] is None else now[1])
        return x, x

    states = scan(advance, jnp.zeros((inputs.shape[1], len(cell["b"]))), (inputs, added))[1]
    return states @ dense["W"].T + dense["b"] - batch.targets.swapaxes(0, 1)


def loss(*given):
    return jnp.mean(residuals(*given) ** 2) / 2


@jax.jit
@jax.grad
def classic(W, x0, targets):
    states = jax.lax.scan(lambda x, _: (jnp.tanh(W @ x),) * 2, x0, length=len(targets))[1]
    return jnp.sum((states[:, :2] - targets) ** 2) / 2


def gradient_by(scan):
    return jax.jit(jax.grad(lambda params, batch: loss(params, batch, scan)))


forward_mode = jax.jit(jax.jacfwd(loss))


def by_states(function, params, batch):
    zeros = jnp.zeros((*batch.inputs.shape[1::-1], len(params[0]["b"])))
    return jax.grad(lambda added: function(residuals(params, batch, added=added)))(zeros)


@jax.jit
def adjoint(params, batch):
    return by_states(lambda r: -jnp.mean(r**2) / 2, params, batch)


@jax.jit
def reach(params, batch):
    delta = by_states(lambda r: -jnp.sum(r[-1] ** 2) / 2, params, batch)
    return jnp.sqrt((delta**2).sum(2).mean(1))[::-1]


@jax.jit
def gauss_newton(params, batch):
    """One damped step, and the loss after it."""
    w, unravel = ravel_pytree(params)
    J, r = jax.jacfwd(lambda w: (residuals(unravel(w), batch).ravel(),) * 2, has_aux=True)(w)
    new = unravel(w - jnp.linalg.solve(J.T @ J / len(r) + 0.01 * jnp.eye(len(w)), r @ J / len(r)))
    return new, loss(new, batch)


@jax.jit
def online(params, batch):
    (w, unravel), optimizer = ravel_pytree(params), optax.adam(1e-3)

    def both(w, x, u, target):
        cell, dense = unravel(w)
        x = step(cell, x, u)
        return jnp.append(x, jnp.sum((dense["W"] @ x + dense["b"] - target) ** 2) / 2), x

    def sample(carry, now):
        w, opt_state, x, S = carry
        (by_w, by_x), x = jax.jacrev(both, (0, 1), has_aux=True)(w, x, *now)
        total = by_x @ S + by_w
        updates, opt_state = optimizer.update(total[-1], opt_state)
        return (w + updates, opt_state, x, total[:-1]), None

    x = jnp.zeros_like(params[0]["b"])
    start = w, optimizer.init(w), x, jnp.zeros((len(x), len(w)))
    return jax.lax.scan(sample, start, (batch.inputs[0], batch.targets[0]))[0]


def fixed_points(cell, u, starts):
    W, drive = np.float64(cell["W"]), np.float64(cell["U"]) @ u + np.float64(cell["b"])

    def movement(x):
        new = np.tanh(W @ x + drive)
        return new - x, (1 - new[:, None] ** 2) * W - np.eye(len(x))

    return [scipy.optimize.root(movement, x, jac=True, method="lm").x for x in starts]


def lyapunov_spectrum(cell, inputs):
    W, U, b = (np.float64(cell[name]) for name in "WUb")
    x, frame, total = np.zeros(len(W)), np.eye(len(W)), 0
    for u in inputs:
        x = np.tanh(W @ x + U @ u + b)
        frame, R = np.linalg.qr((1 - x[:, None] ** 2) * W @ frame)
        total += np.log(abs(R.diagonal()))
    return total / len(inputs)
