"""`Network`: a stack of layers."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_bptt.cells.base import Cell, Layer, Params, State, cast_floats, float_dtype
from jax_bptt.engine.precision import widened
from jax_bptt.network import batch as checks
from jax_bptt.network import shapes
from jax_bptt.network.compiling import Compiled, is_built_in, meaning_of_layers
from jax_bptt.network.layers import Bidirectional, Embed, Last, Stateless
from jax_bptt.network.methods import BPTT, Method
from jax_bptt.network.sharding import like_inputs
from jax_bptt.network.stack import Readout, Sequences
from jax_bptt.network.unroll import is_recurrent, row_keys, unroll

_OUTPUTS = Readout(lambda params, y, states, live, now: y, lambda y, live, row: y)
_STATES = Readout(lambda params, y, states, live, now: states, lambda y, live, row: None)
_MOST_TOKENS_PER_STEP = 64
_TOKENS = " Before Embed, Network.init takes the number of tokens in one step, which is usually 1."


@dataclasses.dataclass(frozen=True, init=False)
class Network:
    """Layers applied in order. It holds no arrays, and is hashable.

    Its weights are a tuple with one entry per layer. Its state is a tuple with one
    entry per recurrent layer, whose leaves have the batch as their first axis.

    Examples:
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

    def __init_subclass__(cls) -> None:
        for name in ("apply", "states", "initial_state"):
            if getattr(cls, name) is not getattr(Network, name):
                raise TypeError(
                    f"{cls.__name__} overrides Network.{name}, but training, saving and the "
                    "analyses work on the layers and would ignore it. Put the change into a "
                    "cell, an activation or the loss, or into a function that calls the network."
                )

    def init(self, key: Array, input_size: int, dtype: Any = None) -> Params:
        """Initial weights for inputs of `input_size` features, by default in JAX's float dtype."""
        if not isinstance(input_size, int | np.integer) or input_size < 0:
            raise ValueError(f"input_size must be the number of features, but got {input_size!r}.")
        first, settings = self.layers[0], (self.layers, int(input_size), dtype)
        if isinstance(first, Embed) and input_size == first.count > _MOST_TOKENS_PER_STEP:
            raise ValueError(f"input_size is {input_size}, the size of the vocabulary.{_TOKENS}")
        if all(map(is_built_in, self.layers)):
            return _initial_weights(*settings, key)[0]
        return jax.jit(functools.partial(shapes.initial_weights, *settings))(key)[0]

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
            params: the weights. The results have their dtype.
            inputs: (batch, time, features).
            state: the state to start from, such as the last call's.
            lengths: (batch,). Later steps keep the state, output zero and have no gradient.
            resets: (batch, time). Where true, the cells' initial state comes before that step.
            key: turns on dropout and noise.
            method: how to run it, and how `jax.grad` differentiates it.
        """
        data = checked_sequences(self, params, inputs, state, lengths, resets)
        return self._run(params, data, key, method, _OUTPUTS)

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
        data = checked_sequences(self, params, inputs, state, lengths, resets)
        return self._run(params, data, key, method, _STATES)[0]

    def initial_state(self, params: Params, batch_size: int) -> State:
        """The state that `apply` starts from when it is given none."""

        def of(layer: Any, weights: Params) -> State:
            if isinstance(layer, Bidirectional):
                return tuple(of(layer.cell, side) for side in weights)
            state = cast_floats(layer.initial_state(weights), float_dtype(params))
            return jax.tree.map(lambda x: jnp.broadcast_to(x, (batch_size, *x.shape)), state)

        return tuple(of(*pair) for pair in zip(self.layers, params) if is_recurrent(pair[0]))

    def _run(
        self, params: Params, data: Sequences, key: Any, method: Method, readout: Readout
    ) -> tuple[Any, State]:
        meaning = *meaning_of_layers(self.layers, params, data.inputs.shape[2]), method, readout
        return _run((self, method, readout), meaning, params, data, key)


def checked_sequences(
    model: Network, params: Params, inputs: Any, state: State, lengths: Any, resets: Any
) -> Sequences:
    """The arguments of `apply` as arrays, or a `ValueError` that says what is wrong."""
    first = model.layers[0]
    if isinstance(first, Embed) and isinstance(inputs, np.ma.MaskedArray):
        inputs = np.where(inputs.mask, np.int8(-1), inputs.data)  # No token, except as padding.
    checks.require_one_array(inputs)
    inputs = checks.as_array("inputs", inputs)
    if isinstance(first, Embed) and jnp.ndim(inputs) == 2:
        inputs = inputs[..., None]
    if jnp.ndim(inputs) != 3:
        raise ValueError(
            f"inputs must have shape (batch, time, features), but has shape "
            f"{jnp.shape(inputs)}. inputs[None] adds a batch; inputs[..., None] a feature."
        )
    if (size := shapes.input_size_of(model.layers, params, inputs.shape[2])) != inputs.shape[2]:
        raise ValueError(
            f"These params are for inputs with {size} features, but inputs has shape "
            f"{inputs.shape}, which is (batch, time, features)."
            + _TOKENS
            * isinstance(first, Embed)
        )
    lengths, resets = checks.checked_timing(inputs.shape, lengths, resets)
    if isinstance(first, Embed):
        _check_tokens(first, inputs, lengths)
    if state is not None:
        state = _checked_state(model, params, state, inputs.shape[0])
    return Sequences(inputs, lengths, resets, state=state)


_initial_weights = jax.jit(shapes.initial_weights, static_argnums=(0, 1, 2))


@Compiled
def _run(
    settings: tuple[Network, Method, Readout], params: Params, data: Sequences, key: Any
) -> tuple[Any, State]:
    model, method, readout = settings

    def run(params: Params, data: Sequences) -> tuple[Any, State]:
        wide = widened(params)
        results = method.run(unroll(model.layers, wide, data, method, readout), wide)
        outputs = results.each_step if results.at_end is None else results.at_end
        return cast_floats((outputs, results.state), float_dtype(params))

    data = data._replace(keys=row_keys(key, data.inputs.shape[0]))
    return like_inputs(data.inputs, run, by_row=True)(params, data)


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


def _check_tokens(layer: Embed, tokens: Any, lengths: Any) -> None:
    if not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(f"Embed takes integer inputs, but they have dtype {tokens.dtype}.")
    if checks.is_concrete(tokens, lengths):
        x = np.asarray(tokens)
        wrong = ((x < 0) | (x >= layer.count)) & checks.live_steps(lengths, x.shape)
        checks.refuse("inputs", x, wrong, f"be tokens in 0..{layer.count - 1}")


def _checked_state(model: Network, params: Params, state: State, batch: int) -> State:
    expected = state_types(model, params, batch)
    if shapes.leaf_shapes(state) != shapes.leaf_shapes(expected):
        raise ValueError(
            f"state must have the shapes {jax.tree.map(jnp.shape, expected)}, one entry per "
            f"recurrent layer with the batch first, but has {jax.tree.map(jnp.shape, state)}."
        )
    pairs = zip(jax.tree.leaves(state), jax.tree.leaves(expected))
    if any(jnp.iscomplexobj(x) and not jnp.iscomplexobj(own) for x, own in pairs):
        raise ValueError("state has complex numbers where the cell's initial_state has real ones.")
    return jax.tree.unflatten(jax.tree.structure(expected), jax.tree.leaves(state))


def state_types(model: Network, params: Params, batch: int) -> State:
    """The shapes and dtypes of `model.initial_state`."""
    leaves, structure = jax.tree.flatten(params)
    return _state_types(model, structure, tuple(map(jax.typeof, leaves)), batch)


@functools.lru_cache(maxsize=256)
def _state_types(model: Network, structure: Any, types: tuple[Any, ...], batch: int) -> State:
    leaves = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types]
    return jax.eval_shape(lambda p: model.initial_state(p, batch), structure.unflatten(leaves))
