"""`Network`: a stack of layers."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_bptt.cells.base import Cell, Layer, Params, State, float_dtype
from jax_bptt.network import batch as checks
from jax_bptt.network.layers import Bidirectional, Embed, Last, Stateless
from jax_bptt.network.methods import BPTT, Method
from jax_bptt.network.stack import Readout, Sequences
from jax_bptt.network.unroll import is_recurrent, row_keys, unroll

_OUTPUTS = Readout(lambda params, y, states, live, now: y, lambda y, live, row: y)
_STATES = Readout(lambda params, y, states, live, now: states, lambda y, live, row: None)


@dataclasses.dataclass(frozen=True, init=False)
class Network:
    """Layers applied in order. It holds no arrays, and is hashable.

    Its weights are a tuple with one entry per layer. Its state is a tuple with one
    entry per recurrent layer, whose leaves have the batch as their first axis.

    Example:
        >>> model = jb.Network(jb.GRU(8), jb.Dense(1))
        >>> params = model.init(jax.random.key(0), 3)
        >>> outputs, state = model.apply(params, jnp.ones((2, 5, 3)))
        >>> outputs.shape, state[0].shape
        ((2, 5, 1), (2, 8))
    """

    layers: tuple[Layer, ...]

    def __init__(self, *layers: Layer) -> None:
        _check_layers(layers)
        object.__setattr__(self, "layers", layers)

    def init(self, key: Array, input_size: int, dtype: Any = None) -> Params:
        """Initial weights for inputs of `input_size` features, by default in JAX's float dtype."""
        if not isinstance(input_size, int | np.integer) or input_size < 0:
            raise ValueError(f"input_size must be the number of features, but got {input_size!r}.")
        return _init(self, key, int(input_size), dtype)[0]

    def apply(
        self,
        params: Params,
        inputs: Any,
        state: State = None,
        lengths: Any = None,
        resets: Any = None,
        key: Array | None = None,
        method: Method = BPTT(),
    ) -> tuple[Array, State]:
        """The outputs (batch, time, features), and the state after each row's last step.

        Args:
            params: the weights. The network computes in their dtype.
            inputs: (batch, time, features).
            state: the state to start from, such as the last call's.
            lengths: (batch,). Later steps keep the state, output zero and have no gradient.
            resets: (batch, time). Where true, the cells' initial state comes before that step.
            key: turns on dropout and noise.
            method: how to run it, and how `jax.grad` differentiates it.
        """
        data = self.checked(params, inputs, state, lengths, resets)
        return _run(self, params, data, key, method, _OUTPUTS)

    def states(
        self,
        params: Params,
        inputs: Any,
        state: State = None,
        lengths: Any = None,
        resets: Any = None,
        key: Array | None = None,
        method: Method = BPTT(),
    ) -> tuple[State, ...]:
        """Each recurrent layer's state after each step, with leaves (batch, time, ...).

        The arguments are those of `apply`.
        """
        data = self.checked(params, inputs, state, lengths, resets)
        return _run(self, params, data, key, method, _STATES)[0]

    def initial_state(self, params: Params, batch_size: int) -> State:
        """The state that `apply` starts from when it is given none."""

        def of(layer: Any, weights: Params) -> State:
            if isinstance(layer, Bidirectional):
                return tuple(of(layer.cell, side) for side in weights)
            return jax.tree.map(for_each_row, layer.initial_state(weights))

        def for_each_row(x: Any) -> Array:
            floating = jnp.issubdtype(jnp.result_type(x), jnp.floating)
            x = jnp.asarray(x, float_dtype(params) if floating else None)
            return jnp.broadcast_to(x, (batch_size, *x.shape))

        return tuple(of(*pair) for pair in zip(self.layers, params) if is_recurrent(pair[0]))

    def output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the outputs, for inputs of shape (batch, time, features)."""
        batch, steps, features = input_shape
        size = _signature(self, features)[1]
        return (batch, size) if Last() in self.layers else (batch, steps, size)

    def checked(
        self, params: Params, inputs: Any, state: State, lengths: Any, resets: Any
    ) -> Sequences:
        """The arguments of `apply` as arrays, or a `ValueError` that says what is wrong."""
        inputs, first = checks.as_array("inputs", inputs), self.layers[0]
        if isinstance(first, Embed) and jnp.ndim(inputs) == 2:
            inputs = inputs[..., None]
        if jnp.ndim(inputs) != 3:
            raise ValueError(
                f"inputs must have shape (batch, time, features), but has shape "
                f"{jnp.shape(inputs)}. inputs[None] adds a batch; inputs[..., None] a feature."
            )
        _check_params(self, params, inputs.shape)
        lengths, resets = checks.checked_timing(inputs.shape, lengths, resets)
        if isinstance(first, Embed):
            _check_tokens(first, inputs, lengths)
        if state is not None:
            state = _checked_state(self, params, state, len(inputs))
        return Sequences(inputs, lengths, resets, state=state)


@functools.partial(jax.jit, static_argnums=(0, 4, 5))
def _run(
    model: Network, params: Params, data: Sequences, key: Any, method: Method, readout: Readout
) -> tuple[Any, State]:
    data = data._replace(keys=row_keys(key, len(data.inputs)))
    results = method.run(unroll(model.layers, params, data, method, readout), params)
    return results.each_step if results.at_end is None else results.at_end, results.state


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _init(model: Network, key: Array, size: int, dtype: Any) -> tuple[Params, Array]:
    """The weights, and an empty array whose last axis has the size of the outputs."""

    def cast(x: Any) -> Array:
        floating = jnp.issubdtype(jnp.result_type(x), jnp.floating)
        return jnp.asarray(x, (dtype or float) if floating else jnp.result_type(x))

    params = []
    for layer, own_key in zip(model.layers, jax.random.split(key, len(model.layers))):
        params.append(jax.tree.map(cast, layer.init(own_key, size)))
        size = layer.output_size(params[-1], size)
    return tuple(params), jnp.zeros((0, size))


@functools.lru_cache(maxsize=256)
def _signature(model: Network, input_size: int) -> tuple[dict[str, tuple[int, ...]], int]:
    """The shape of each weight, and the number of outputs."""
    params, outputs = jax.eval_shape(lambda: _init(model, jax.random.key(0), input_size, None))
    return _shapes(params), outputs.shape[1]


def _shapes(tree: Any) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): jnp.shape(leaf) for path, leaf in leaves}


def _check_layers(layers: tuple[Any, ...]) -> None:
    if not layers:
        raise ValueError("A Network needs at least one layer, as in Network(GRU(8), Dense(1)).")
    for i, layer in enumerate(layers):
        if not isinstance(layer, Cell | Stateless | Bidirectional | Last):
            raise ValueError(f"Network takes layers such as GRU(8), one by one, but got {layer!r}.")
        if isinstance(layer, Embed) and i > 0:
            raise ValueError("Embed takes integer tokens, so it must be the first layer.")
        if Last() in layers[:i] and not isinstance(layer, Stateless):
            raise ValueError(f"{layer} needs a time axis, so it cannot come after Last().")
        try:
            hash(layer)
        except TypeError as error:
            raise ValueError(
                f"{type(layer).__name__} must be hashable: make it a frozen dataclass, "
                "and keep arrays among its weights."
            ) from error


def _check_params(model: Network, params: Params, input_shape: tuple[int, ...]) -> None:
    features = input_shape[2]
    expected, given = _signature(model, features)[0], _shapes(params)
    if given == expected:
        return
    # If an axis grows with the features, it tells how many these weights were made for.
    wider = _signature(model, features + 1)[0]
    for name in expected.keys() & given.keys():
        for has, needs, more in zip(given[name], expected[name], wider[name]):
            size = features + (has - needs) // (more - needs) if more != needs else -1
            if size >= 0 and _signature(model, size)[0] == given:
                raise ValueError(
                    f"These params are for inputs with {size} features, but inputs has shape "
                    f"{input_shape}, which is (batch, time, features)."
                )
    name = min(n for n in expected.keys() | given.keys() if expected.get(n) != given.get(n))
    raise ValueError(
        f"These params are not this network's: params{name} should be "
        f"{expected.get(name, 'absent')}, but is {given.get(name, 'absent')}."
    )


def _check_tokens(layer: Embed, tokens: Any, lengths: Any) -> None:
    if not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(f"Embed takes integer inputs, but they have dtype {tokens.dtype}.")
    if checks.is_concrete(tokens, lengths):
        x = np.asarray(tokens)
        wrong = ((x < 0) | (x >= layer.count)) & checks.live_steps(lengths, x.shape)
        checks.refuse("inputs", x, wrong, f"be tokens in 0..{layer.count - 1}")


def _checked_state(model: Network, params: Params, state: State, batch: int) -> State:
    expected = _state_types(model, params, batch)
    if _shapes(state) != _shapes(expected):
        raise ValueError(
            f"state must have the shapes {jax.tree.map(jnp.shape, expected)}, one entry per "
            f"recurrent layer with the batch first, but has {jax.tree.map(jnp.shape, state)}."
        )
    return jax.tree.unflatten(jax.tree.structure(expected), jax.tree.leaves(state))


_state_types = jax.jit(Network.initial_state, static_argnums=(0, 2)).eval_shape
