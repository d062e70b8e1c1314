"""`Network`: layers in order, with the methods that users call."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_bptt.engine.method import Method
from jax_bptt.engine.precision import cast_floats, float_dtype, widened, working_dtype
from jax_bptt.layers.chain import Chain
from jax_bptt.layers.contexts import Params, State, shape_of
from jax_bptt.layers.protocol import Size, each_input, input_types, trial
from jax_bptt.network import shapes
from jax_bptt.network.batch import Batch, is_traced
from jax_bptt.network.compiling import Compiled, is_all_built_in, meaning_of_model
from jax_bptt.network.forward import as_system, row_keys
from jax_bptt.network.inputs import ABOUT_TOKENS, checked_shapes, checked_values
from jax_bptt.network.sharding import like_inputs
from jax_bptt.network.summary import summary

_MOST_TOKENS_PER_STEP = 64


class Network(Chain):
    """Layers applied in order. It holds no arrays, is hashable, and is a layer itself.

    Its weights are a tuple with one entry per layer, so a layer that is used twice has two sets.
    Its state is a tuple with one entry per layer that has a state, and its leaves have the batch
    as their first axis.

    Examples:
        >>> model = jb.Network(jb.GRU(8), jb.Dense(1))
        >>> params = model.init(jax.random.key(0), 3)
        >>> outputs, state = model.apply(params, jnp.ones((2, 5, 3)))
        >>> outputs.shape, state[0].shape
        ((2, 5, 1), (2, 8))
    """

    def __init_subclass__(cls) -> None:
        for name in ("apply", "states", "initial_state", "advance", "finish", "init_state"):
            if getattr(cls, name) is not getattr(Network, name):
                raise TypeError(
                    f"{cls.__name__} overrides Network.{name}, but training, saving and the "
                    "analyses work on the layers and would ignore it. Put the change into a "
                    "layer, an activation or the loss, or into a function that calls the network."
                )

    def init(self, key: Array, input_size: Size, dtype: Any = None) -> Params:
        """Initial weights for inputs of `input_size` features, by default in JAX's float dtype.

        With `Select`, `input_size` is a dict of such numbers.
        """
        size = shapes.checked_size(self, input_size)
        if is_traced(key):  # It is a part of another network, which checks the whole.
            return cast_floats(super().init(key, size), dtype or float)
        each_input(_require_few_tokens, shapes.kind_of(self), size, "input_size")
        leaves, structure = jax.tree.flatten(size)
        settings = self, structure, tuple(leaves), dtype
        if is_all_built_in(self):
            return _jitted_init(*settings, key)
        return jax.jit(functools.partial(_init, *settings))(key)

    def apply(
        self,
        params: Params,
        inputs: Any,
        state: State = None,
        lengths: Any = None,
        resets: Any = None,
        key: Array | None = None,
        method: Method | None = None,
    ) -> tuple[Array, State]:
        """The outputs (batch, time, features), and the state after each row's last step.

        Args:
            params: the weights. The results have their dtype.
            inputs: (batch, time, features), or a dict of such arrays.
            state: the state to start from, such as the last call's.
            lengths: (batch,). Later steps keep the state, output zero and have no gradient.
            resets: (batch, time). Where true, the cells' initial state comes before that step.
            key: turns on dropout and noise.
            method: how to run it, and how `jax.grad` differentiates it. By default `BPTT()`.
        """
        return self._run(params, Batch(inputs, None, lengths, resets), state, key, method, False)

    def states(
        self,
        params: Params,
        inputs: Any,
        state: State = None,
        lengths: Any = None,
        resets: Any = None,
        key: Array | None = None,
        method: Method | None = None,
    ) -> tuple[State, ...]:
        """Each recurrent layer's state after each step, with leaves (batch, time, ...).

        The arguments are those of `apply`.
        """
        return self._run(params, Batch(inputs, None, lengths, resets), state, key, method, True)[0]

    def initial_state(self, params: Params, batch_size: int, input_size: Size = None) -> State:
        """The state that `apply` starts from when it is given none.

        `input_size` is needed only if the weights do not tell it.
        """
        size = shapes.input_size_of(self, params, input_size)
        state = self.init_state(params, size)
        for other in shapes.possible_sizes(self, params) if input_size is None else ():
            if other != size and not shapes.has_shapes(state, shapes.shapes_of(self, other).state):
                raise ValueError(
                    "The state depends on the size of the inputs, which the weights do not tell. "
                    "Give input_size=, as to Network.init."
                )
        state = self.rounded(cast_floats(state, working_dtype(params)), float_dtype(params))
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (batch_size, *x.shape)), state)

    def summary(self, params: Params, input_size: Size = None) -> str:
        """A table of the layers, with their output sizes and their weights.

        If the weights do not tell the size of the inputs, the output sizes need `input_size`.

        Examples:
            >>> model = jb.Network(jb.Dense(4), jb.Residual(jb.MinGRU(4)), jb.Last())
            >>> print(model.summary(model.init(jax.random.key(0), 2)))
            Layer     Outputs  Weights  Shapes
            Dense           4       12  W (4, 2), b (4,)
            Residual        4       40
              MinGRU        4       40  U (8, 4), b (8,)
            Last            4        0
            Total                   52
        """
        size = shapes.input_size_of(self, params, input_size)
        others = shapes.possible_sizes(self, params) if input_size is None else []
        return summary(self, params, size, all(other == size for other in others))

    def _run(
        self, params: Params, batch: Batch, state: State, key: Any, method: Any, all_states: bool
    ) -> tuple[Any, State]:
        batch = checked_values(self, batch)
        if not is_all_built_in(self):  # The user's own functions are about to see the weights.
            checked_shapes(self, params, batch.inputs, None)
        meaning = *meaning_of_model(self, params, batch.inputs), method, all_states
        return _run((self, method, all_states), meaning, params, batch, state, key)


def _require_few_tokens(name: str, kind: Any, size: int) -> None:
    if size == kind > _MOST_TOKENS_PER_STEP:
        raise ValueError(f"{name} is {size}, the size of the vocabulary.{ABOUT_TOKENS}")


def _init(
    model: Network, structure: Any, leaves: tuple[int, ...], dtype: Any, key: Array
) -> Params:
    """The trial makes layers whose sizes do not fit together say so now."""
    size = structure.unflatten(leaves)
    params = cast_floats(Chain.init(model, key, size), dtype or float)
    inputs = input_types(model, size, working_dtype(params))
    jax.eval_shape(lambda *given: trial(model, *given), params, inputs)
    return params


_jitted_init = jax.jit(_init, static_argnums=(0, 1, 2, 3))


@Compiled
def _run(
    settings: tuple[Network, Any, bool], params: Params, batch: Batch, state: State, key: Any
) -> tuple[Any, State]:
    model, method, all_states = settings[0], checked_method(settings[1] or Method()), settings[2]
    watch = (lambda params, state, live: state) if all_states else None

    def run(params: Params, batch: Batch, state: State, keys: Any) -> tuple[Any, State]:
        system = as_system(model, widened(params), batch, state, keys, method, watch=watch)
        state, (outputs, states), at_end = method.run(system)
        result = states if all_states else at_end if model.ends_time else outputs
        return cast_floats(result, float_dtype(params)), model.rounded(state, float_dtype(params))

    state = checked_shapes(model, params, batch.inputs, state)
    keys = row_keys(key, shape_of(batch.inputs)[0])
    return like_inputs(batch.inputs, run, by_row=True)(params, batch, state, keys)


def checked_method(method: Any) -> Method:
    if not isinstance(method, Method):
        raise ValueError(f"method must be one such as BPTT(), but got {method!r}.")
    return method
