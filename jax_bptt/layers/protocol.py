"""`Layer`: the one protocol that every part of a network meets."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_bptt.engine.method import Method
from jax_bptt.engine.precision import cast_floats, widened, working_dtype
from jax_bptt.engine.system import System
from jax_bptt.layers.contexts import Params, Sequences, State, Step, shape_of

Size = Any
"""The number of features, or a dict of such numbers."""

Kind = Any
"""What a layer takes. It is one of these:

- `"features"`: real numbers.
- `"ends"`: the same, but only the end of the sequence will be used.
- A number: integer tokens below it.
- A dict of kinds, for a dict of inputs.
"""


class Layer(abc.ABC):
    """A part of a network. It holds settings only, so it is hashable and has no arrays.

    `Cell` and `Stateless` are the two easy ways to write a layer. To meet the protocol directly,
    write `advance`, with `init` if the layer has weights and `init_state` if it has a state.
    Lengths, resets, streaming and every derivative then come from the library.

    Examples:
        >>> class Difference(jb.Layer):
        ...     def init_state(self, params, input_size):
        ...         return jnp.zeros(input_size)
        ...
        ...     def advance(self, params, state, inputs, context):
        ...         return inputs - state, inputs
        >>> print(jb.Network(Difference()).apply(({},), [[[1.0], [3.0], [6.0]]])[0].ravel())
        [1. 2. 3.]
    """

    def init(self, key: Array, input_size: Size) -> Params:
        """Initial weights for inputs of `input_size` features."""
        return {}

    def init_state(self, params: Params, input_size: Size) -> State:
        """One sequence's state before its first step, and after a reset. Any pytree will do."""
        return None

    @abc.abstractmethod
    def advance(self, params: Params, state: State, inputs: Any, context: Any) -> tuple[Any, State]:
        """The outputs and the next state.

        A causal layer is given one step of one sequence, so `inputs` is (features,) and `context`
        is a `Step`. Any other is given all sequences whole, so `inputs` is (batch, time, features)
        and `context` is a `Sequences`. Either way, `context.call` runs a layer inside this one.
        """

    @property
    def is_causal(self) -> bool:
        """Whether the outputs of a step depend only on that step and on earlier ones."""
        return True

    @property
    def ends_time(self) -> bool:
        """Whether only the outputs of each sequence's last step are kept, as after `Mean`."""
        return False

    @property
    def has_state(self) -> bool:
        """Whether it has an entry in a network's state. It does if it overrides `init_state`."""
        return type(self).init_state is not Layer.init_state

    def input_kind(self, output_kind: Kind) -> Kind:
        """What it takes, given what the next layer takes. For tokens, return how many there are."""
        if not isinstance(output_kind, str):
            later = (
                "Select takes a dict"
                if isinstance(output_kind, dict)
                else "Embed takes integer tokens"
            )
            raise ValueError(
                f"{later}, so it must be the first layer or follow a Select, but it follows {self}."
            )
        return "features"

    def output_size(self, params: Params, input_size: Size) -> Size:
        """The number of output features. By default it is found by tracing `advance`."""
        inputs = input_types(self, input_size, working_dtype(params))
        outputs = jax.eval_shape(lambda *x: trial(self, *x), params, inputs)[0]
        if len(shape := getattr(outputs, "shape", ())) != 1:
            raise ValueError(f"{self} must output a vector, but its output has shape {shape}.")
        return shape[0]

    def finish(self, params: Params, outputs: Any, context: Step) -> Any:
        """If it ends the time axis: the work that is done once, on the last step's outputs."""
        return outputs

    def parts(self, params: Params, input_size: Size) -> list["Part"]:
        """The layers inside this one."""
        return []

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class Part(NamedTuple):
    """A layer in its place."""

    layer: Layer
    params: Params
    input_size: Size


def each_input(function: Callable[[str, Kind, Any], Any], kind: Kind, given: Any, name: str) -> Any:
    """`function(name, kind, value)` for each input. Entries that nothing selects are left out."""
    if not isinstance(kind, dict):
        if isinstance(given, Mapping):
            raise ValueError(
                f"{name} is a dict of several, but the network takes one array there. Pick each "
                "entry with jb.Select(name), and join the branches with jb.Concat."
            )
        return function(name, kind, given)
    if not isinstance(given, Mapping) or not kind.keys() <= given.keys():
        found = f"has only {list(given)}" if isinstance(given, Mapping) else "is not a dict"
        raise ValueError(f"{name} must be a dict with the entries {list(kind)}, but {found}.")
    return {k: each_input(function, kind[k], given[k], f"{name}[{k!r}]") for k in kind}


def takes_tokens(kind: Kind) -> bool:
    return isinstance(kind, int)


def input_types(
    layer: Layer,
    size: Size,
    dtype: Any,
    output_kind: Kind = "features",
    shape: tuple[int, int] = (1, 64),
) -> Any:
    """Those that `advance` is given. `shape` is (batch, time), for a layer that is not causal."""

    def of(name: str, kind: Kind, size: int) -> jax.ShapeDtypeStruct:
        own = (size,) if layer.is_causal else (*shape, size)
        return jax.ShapeDtypeStruct(own, "int32" if takes_tokens(kind) else dtype)

    return each_input(of, layer.input_kind(output_kind), size, "input_size")


def trial(layer: Layer, params: Params, inputs: Any, is_training: bool = False) -> Any:
    """One step's outputs, the next state and the first, to be traced and not run.

    `is_training` adds a key, lengths and resets.
    """
    params, dtype, key = widened(params), working_dtype(params), None
    if is_training:
        key = jax.random.key(0)
    first = cast_floats(
        layer.init_state(params, jax.tree.map(lambda x: x.shape[-1], inputs)), dtype
    )
    if layer.is_causal:
        any_state = lax.optimization_barrier(first)
        outputs, state = Step(dtype, key).call(layer, params, any_state, inputs)
    else:
        context, shape = Sequences(dtype, _Unchained()), shape_of(inputs)
        if key is not None:
            timing = lax.optimization_barrier((jnp.ones(shape[0], "int32"), jnp.ones(shape, bool)))
            keys = jax.random.split(key, shape[0])
            context = context._replace(lengths=timing[0], resets=timing[1], keys=keys)
        outputs, state = context.call(layer, params, None, inputs)
        outputs = jax.tree.map(lambda y: y.sum((0, 1), y.dtype), outputs)
    return layer.finish(params, outputs, Step(dtype, key)), state, first


class _Unchained(Method):
    """Each step starts from the first state, which spares a trial the engine."""

    def scan(self, system: System, start: Any, total: bool) -> tuple[Any, Any]:
        def step(row: Any, carry: Any, series: Any) -> Any:
            def at(k: Array, now: Any) -> Any:
                return system.step(system.params, row, carry, k, now)

            return jax.vmap(at)(system.times, series)

        carries, results = system.each_row(step, start, system.series)
        return jax.tree.map(lambda x: x.sum(1).astype(x.dtype), carries), results
