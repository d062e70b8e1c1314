"""Networks as ONNX graphs of ONNX's own recurrent operators."""

import json
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_bptt.files.archive import PathLike, replacing
from jax_bptt.layers.cells.elman import Elman
from jax_bptt.layers.cells.gru import GRU
from jax_bptt.layers.cells.learned_state import LearnedState
from jax_bptt.layers.cells.lstm import LSTM
from jax_bptt.layers.contexts import Params
from jax_bptt.layers.stateless import Dense, Dropout
from jax_bptt.network import shapes
from jax_bptt.network.model import Network

_OPSET = 17
_ACTIVATIONS = {jnp.tanh: "Tanh", jax.nn.relu: "Relu", jax.nn.sigmoid: "Sigmoid"}
# Our gates r, z, n and i, f, g, o, in ONNX's order z, r, n and i, o, f, g.
_OPERATORS = {Elman: ("RNN", [0]), GRU: ("GRU", [1, 0, 2]), LSTM: ("LSTM", [0, 3, 1, 2])}


def to_onnx(model: Network, params: Params, path: PathLike | None = None) -> Any:
    """A network of `Elman`, `GRU`, `LSTM` and `Dense` as an `onnx.ModelProto`, in float32.

    The graph takes `inputs` (batch, time, features) and `state_0`, `state_1`, ..., which are
    the leaves of the network's state, each (batch, size). It gives `outputs` and
    `next_state_0`, .... Batch and time are free. The metadata hold the row to start each
    state from, as JSON under its name. `Dropout` is left out. With a `path`, the graph is
    also written there.
    """
    import onnx
    from onnx import helper

    features = shapes.input_size_of(model, params)
    if not features:
        raise ValueError("ONNX's recurrent operators need at least one input feature.")
    graph = _Graph()
    x = graph.node("Transpose", ["inputs"], perm=[1, 0, 2])
    for layer, weights in _in_order(model, jax.device_get(params)):
        if type(layer) is LearnedState:  # The state is an input of the graph.
            layer, weights = layer.cell, weights["cell"]
        if type(layer) in _OPERATORS:
            x = graph.cell(layer, weights, x)
        elif type(layer) is Dense:
            x = graph.dense(layer, weights, x)
        elif type(layer) is not Dropout:
            raise ValueError(
                f"to_onnx takes Elman, GRU, LSTM and Dense, not {type(layer).__name__}."
            )
    graph.node("Transpose", [x], ["outputs"], perm=[1, 0, 2])

    def ports(sequence: str, size: int, state: str) -> list[Any]:
        sizes = {f"{state}_{i}": ["batch", n] for i, n in enumerate(graph.state_sizes)}
        sizes = {sequence: ["batch", "time", size], **sizes}
        return [
            helper.make_tensor_value_info(k, onnx.TensorProto.FLOAT, v) for k, v in sizes.items()
        ]

    ins = ports("inputs", features, "state")
    outs = ports("outputs", shapes.shapes_of(model, features).sizes[-1], "next_state")
    result = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "jax_bptt", ins, outs, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="jax_bptt",
    )
    starts = enumerate(jax.tree.leaves(model.initial_state(params, 1)))
    helper.set_model_props(result, {f"state_{i}": json.dumps(x[0].tolist()) for i, x in starts})
    if path is not None:
        with replacing(path) as file:
            file.write(result.SerializeToString())
    return result


def _in_order(model: Network, params: Params) -> Iterator[tuple[Any, Params]]:
    """The layers and their weights, with nested networks opened."""
    for layer, weights in zip(model.layers, params):
        yield from _in_order(layer, weights) if type(layer) is Network else [(layer, weights)]


class _Graph:
    """Nodes on arrays that have time first, which is the only layout that onnxruntime runs."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.state_sizes: list[int] = []

    def node(
        self, kind: str, ins: list[str], outs: list[str] | None = None, **settings: Any
    ) -> str:
        from onnx import helper

        outs = outs or [f"{kind}_{len(self.nodes)}"]
        self.nodes.append(helper.make_node(kind, ins, outs, **settings))
        return outs[0]

    def constant(self, value: Any, dtype: Any = np.float32) -> str:
        from onnx import numpy_helper

        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def dense(self, layer: Dense, weights: Params, x: str) -> str:
        x = self.node("MatMul", [x, self.constant(weights["W"].T)])
        x = self.node("Add", [x, self.constant(weights["b"])]) if layer.bias else x
        return self.node(_activation(layer), [x]) if layer.activation else x

    def cell(self, layer: Any, weights: Params, x: str) -> str:
        (kind, order), n = _OPERATORS[type(layer)], layer.size

        def reordered(gates: np.ndarray) -> np.ndarray:
            return np.concatenate([gates[i * n : (i + 1) * n] for i in order])[None]

        zeros = np.zeros(n * len(order))
        hidden_bias = np.append(zeros[n:], weights.get("b_hn", zeros[:n]))
        biases = np.hstack([reordered(weights.get("b", zeros)), reordered(hidden_bias)])
        arrays = [
            self.constant(a) for a in (reordered(weights["U"]), reordered(weights["W"]), biases)
        ]
        settings: dict[str, Any] = {"linear_before_reset": 1} if kind == "GRU" else {}
        if kind == "RNN":
            settings["activations"] = [_activation(layer)]

        first = len(self.state_sizes)
        self.state_sizes += [n, n] if kind == "LSTM" else [n]
        leaves, axis_0 = range(first, len(self.state_sizes)), self.constant([0], np.int64)
        starts = [self.node("Unsqueeze", [f"state_{i}", axis_0]) for i in leaves]
        results = [f"sequence_{first}", *(f"last_{i}" for i in leaves)]
        y = self.node(kind, [x, *arrays, "", *starts], results, hidden_size=n, **settings)
        for i in leaves:
            self.node("Squeeze", [f"last_{i}", axis_0], [f"next_state_{i}"])
        return self.node("Squeeze", [y, self.constant([1], np.int64)])


def _activation(layer: Any) -> str:
    if layer.activation not in _ACTIVATIONS:
        name = getattr(layer.activation, "__name__", layer.activation)
        raise ValueError(f"to_onnx takes the activations tanh, relu and sigmoid, not {name}.")
    return _ACTIVATIONS[layer.activation]
