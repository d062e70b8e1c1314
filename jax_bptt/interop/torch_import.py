"""torch's recurrent modules as networks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_bptt.layers.bidirectional import Bidirectional
from jax_bptt.layers.cells.cell import Cell
from jax_bptt.layers.cells.elman import Elman
from jax_bptt.layers.cells.gru import GRU
from jax_bptt.layers.cells.lstm import LSTM
from jax_bptt.layers.contexts import Params
from jax_bptt.layers.protocol import Layer
from jax_bptt.layers.stateless import Dropout
from jax_bptt.network.model import Network


def from_torch(module: Any) -> tuple[Network, Params]:
    """An `nn.RNN`, `nn.GRU` or `nn.LSTM` as a network, with a copy of its weights.

    The network takes (batch, time, features), whatever `batch_first` was. Dropout between
    layers becomes `Dropout`. torch's two biases only ever act as their sum, which is `b`;
    the exception is the GRU's candidate, whose hidden bias is `b_hn`.
    """
    cell, layers, params = _cell(module), list[Layer](), []
    for depth in range(module.num_layers):
        if depth and module.dropout:
            layers.append(Dropout(module.dropout))
            params.append({})
        if module.bidirectional:
            layers.append(Bidirectional(cell))
            params.append(tuple(_weights(module, f"_l{depth}{end}") for end in ("", "_reverse")))
        else:
            layers.append(cell)
            params.append(_weights(module, f"_l{depth}"))
    return Network(*layers), tuple(params)


def _cell(module: Any) -> Cell:
    from torch import nn

    kind = next((k for k in (nn.RNN, nn.GRU, nn.LSTM) if isinstance(module, k)), None)
    name = type(module).__name__
    if kind is None:
        raise ValueError(f"from_torch takes nn.RNN, nn.GRU or nn.LSTM, but got {name}.")
    if type(module).forward is not kind.forward or "forward" in vars(module):
        raise ValueError(f"{name} has its own forward method, which from_torch cannot follow.")
    if module._forward_hooks or module._forward_pre_hooks:
        raise ValueError(f"{name} has forward hooks, which from_torch cannot follow. Remove them.")
    if module.proj_size:
        raise ValueError(f"from_torch does not support proj_size, which is {module.proj_size}.")
    if kind is nn.RNN:
        activation = {"tanh": jnp.tanh, "relu": jax.nn.relu}[str(module.nonlinearity)]
        return Elman(module.hidden_size, activation, bool(module.bias))
    return (GRU if kind is nn.GRU else LSTM)(module.hidden_size, bool(module.bias))


def _weights(module: Any, suffix: str) -> Params:
    def array(name: str) -> np.ndarray:
        tensor = getattr(module, name + suffix).detach().cpu()
        # NumPy cannot take bfloat16 from torch directly.
        return tensor.double().numpy().astype(jnp.dtype(str(tensor.dtype).removeprefix("torch.")))

    params = {"W": array("weight_hh"), "U": array("weight_ih")}
    if not module.bias:
        return params
    hidden = array("bias_hh")
    if module.mode == "GRU":
        params["b_hn"] = hidden[-module.hidden_size :].copy()
        hidden[-module.hidden_size :] = 0
    return {**params, "b": array("bias_ih") + hidden}
