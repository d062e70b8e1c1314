"""The same loss and gradient without this library, from the same weights.

Each peer gets its data time-major, and its weights in the layout that suits it.
Each function returns the contender, and a way to read dE/dW from its result.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import sigmoid
from timing import Compiled


def mean_loss(outputs, targets):
    return 0.5 * ((outputs - targets) ** 2).sum() / (targets.shape[0] * targets.shape[1])


def elman_gates(z, state):
    return (jnp.tanh(z),)


def lstm_gates(z, state):
    i, f, g, o = jnp.split(z, 4, -1)
    c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(c), c


def gru_gates(recalled, drive, b_hn, state):
    (r_h, z_h, n_h), (r_u, z_u, n_u) = jnp.split(recalled, 3, -1), jnp.split(drive, 3, -1)
    n = jnp.tanh(n_u + sigmoid(r_h + r_u) * (n_h + b_hn))
    return (n + sigmoid(z_h + z_u) * (state[0] - n),)


def hand_written(kind, params, inputs, targets, before):
    """`jax.grad` of a `lax.scan`, with the input product inside the loop or before it."""
    weights = {name: value.T for name, value in params.items()}
    size, joined = targets.shape[-1], not before and kind != "GRU"
    if joined:
        weights["W"] = jnp.concatenate([weights["W"], weights.pop("U")])
    gates = lstm_gates if kind == "LSTM" else elman_gates

    def loss(w, inputs, targets):
        def step(state, u):
            if joined:
                state = gates(jnp.concatenate([state[0], u], -1) @ w["W"] + w["b"], state)
            elif kind == "GRU":
                drive = u if before else u @ w["U"] + w["b"]
                state = gru_gates(state[0] @ w["W"], drive, w["b_hn"], state)
            else:
                state = gates(state[0] @ w["W"] + u, state)
            return state, state[0]

        start = (jnp.zeros_like(targets[0]),) * (2 if kind == "LSTM" else 1)
        outputs = lax.scan(step, start, inputs @ w["U"] + w["b"] if before else inputs)[1]
        return mean_loss(outputs, targets)

    run = Compiled(jax.value_and_grad(loss), weights, inputs, targets)
    return run, lambda result: result[1]["W"][:size].T


def flax_cell(kind, params):
    """A flax cell, its weights, and the names of its recurrent kernels in our order."""
    size = params["W"].shape[1]
    cell, gates, biased = {
        "Elman": (nn.SimpleCell, [""], "i"),
        "GRU": (nn.GRUCell, "rzn", "i"),
        "LSTM": (nn.OptimizedLSTMCell, "ifgo", "h"),
    }[kind]
    weights = {}
    for gate, W, U, b in zip(gates, *(jnp.split(params[name], len(gates)) for name in "WUb")):
        weights["h" + gate], weights["i" + gate] = {"kernel": W.T}, {"kernel": U.T}
        weights[biased + gate]["bias"] = b
    if kind == "GRU":
        weights["hn"]["bias"] = params["b_hn"]
    return cell(size), weights, ["h" + gate for gate in gates]


def flax_rnn(kind, params, inputs, targets):
    cell, weights, kernels = flax_cell(kind, params)
    model = nn.RNN(cell, time_major=True)

    def loss(weights, inputs, targets):
        return mean_loss(model.apply({"params": {"cell": weights}}, inputs), targets)

    run = Compiled(jax.value_and_grad(loss), weights, inputs, targets)
    return run, lambda result: jnp.concatenate([result[1][k]["kernel"].T for k in kernels])


def torch_model(kind, params, *arrays):
    """oneDNN's fused LSTM on a CPU, and cuDNN when JAX is on a GPU.

    It comes with a function that waits for the device, and with the arrays as tensors.
    """
    import torch

    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    size = params["W"].shape[1]
    model = getattr(torch.nn, "RNN" if kind == "Elman" else kind)(params["U"].shape[1], size)
    hidden_bias = np.zeros_like(params["b"])
    hidden_bias[-size:] = params.get("b_hn", 0)
    given = params["U"], params["W"], params["b"], hidden_bias
    for parameter, value in zip(model.parameters(), given):
        parameter.data = torch.tensor(np.array(value))
    tensors = (torch.tensor(np.array(x), device=device) for x in arrays)
    return model.to(device), getattr(torch, device).synchronize, *tensors


def torch_rnn(kind, params, inputs, targets):
    model, wait, u, d = torch_model(kind, params, inputs, targets)

    def run():
        model.zero_grad()
        mean_loss(model(u)[0], d).backward()
        wait()
        return model.weight_hh_l0.grad

    return run, lambda gradient: gradient.cpu().numpy()


def torch_forward(kind, params, inputs):
    import torch

    model, wait, u = torch_model(kind, params, inputs)
    return torch.no_grad()(lambda: (model(u), wait()))
