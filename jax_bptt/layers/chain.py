"""Layers that hold other layers, and the one that applies them in order."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jax_bptt.engine.precision import cast_floats
from jax_bptt.layers.contexts import Params, Sequences, State, Step, pick
from jax_bptt.layers.protocol import Kind, Layer, Part, Size


@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Container(Layer):
    """Its weights are a tuple with one entry per layer, and its state with one per state."""

    layers: tuple[Layer, ...]

    def __init__(self, *layers: Layer) -> None:
        name = type(self).__name__
        if not layers and type(self) is not Chain:
            raise ValueError(f"A {name} needs at least one layer, as in {name}(GRU(8), Dense(8)).")
        for layer in layers:
            require_layer(self, layer)
        object.__setattr__(self, "layers", layers)
        self.input_kind("features")

    @property
    def is_causal(self) -> bool:
        return all(layer.is_causal for layer in self.layers)

    @property
    def ends_time(self) -> bool:
        return any(layer.ends_time for layer in self.layers)

    @property
    def has_state(self) -> bool:
        return any(layer.has_state for layer in self.layers)

    def init_state(self, params: Params, input_size: Size) -> State:
        parts = self.parts(params, input_size)
        return tuple(layer.init_state(p, size) for layer, p, size in parts if layer.has_state)

    def states_before(self, position: int) -> int:
        """The entries of the state that belong to the layers before this position."""
        return sum(layer.has_state for layer in self.layers[:position])

    def rounded(self, state: State, dtype: Any) -> State:
        """The state in the dtype of the weights, except where it pools: in 16 bits, sums stall."""
        owners = (layer for layer in self.layers if layer.has_state)
        return tuple(
            x if layer.ends_time else cast_floats(x, dtype) for layer, x in zip(owners, state)
        )

    def _call(self, i: int, params: Params, state: State, inputs: Any, context: Any) -> Any:
        """The outputs of layer i, and its entries of the next state."""
        layer = self.layers[i]
        entry = self.states_before(i) if layer.has_state else None
        given = layer, params[i], pick(state, entry), inputs
        kind = () if self.is_causal else (context.output_kind,)
        outputs, new = context.part(i, entry).call(*given, *kind)
        return outputs, (new,) * layer.has_state

    def __hash__(self) -> int:
        return hash(self.layers)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.layers))})"


class Chain(Container):
    """Layers applied in order. Without any, it is the identity.

    A run's draws of dropout and noise follow from the numbers that are given to `context.part`
    here. Saved checkpoints resume only while those stay as they are.
    """

    def __init__(self, *layers: Layer) -> None:
        super().__init__(*layers)
        for layer in layers[self.timed :]:
            if layer.has_state or layer.ends_time or not layer.is_causal:
                raise ValueError(
                    f"{layer} needs a time axis, so it cannot come after {layers[self.timed - 1]}."
                )

    @property
    def timed(self) -> int:
        """The number of layers that are given a time axis."""
        ending = (i + 1 for i, layer in enumerate(self.layers) if layer.ends_time)
        return next(ending, len(self.layers))

    @property
    def causal_from(self) -> int:
        """The position from which on all layers are causal."""
        return max((i + 1 for i, x in enumerate(self.layers) if not x.is_causal), default=0)

    def init(self, key: Array, input_size: Size) -> Params:
        params = []
        for layer, own_key in zip(self.layers, jax.random.split(key, len(self.layers))):
            params.append(cast_floats(layer.init(own_key, input_size), float))
            input_size = layer.output_size(params[-1], input_size)
        return tuple(params)

    def parts(self, params: Params, input_size: Size) -> list[Part]:
        parts: list[Part] = []
        for layer, weights in zip(self.layers, params):
            parts.append(Part(layer, weights, _size_after(parts, input_size)))
        return parts

    def output_size(self, params: Params, input_size: Size) -> Size:
        return _size_after(self.parts(params, input_size), input_size)

    def input_kind(self, output_kind: Kind) -> Kind:
        return self.kinds(output_kind)[0]

    def kinds(self, output_kind: Kind) -> list[Kind]:
        """What each layer takes, and then `output_kind`."""
        kinds = [output_kind]
        for layer in reversed(self.layers):
            kinds.insert(0, layer.input_kind(kinds[0]))
        return kinds

    def advance(self, params: Params, state: State, inputs: Any, context: Any) -> tuple[Any, State]:
        if not self.is_causal:
            return self._advance_by_groups(params, state, inputs, context)
        new = ()
        for i in range(self.timed):
            inputs, own = self._call(i, params, state, inputs, context)
            new += own
        return inputs, new

    def _advance_by_groups(
        self, params: Params, state: State, inputs: Any, context: Sequences
    ) -> tuple[Any, State]:
        """Causal layers that follow one another share a loop over time."""
        new, kinds, first = (), self.kinds(context.output_kind), 0
        for stop in range(1, self.timed + 1):
            if stop < self.timed and all(x.is_causal for x in self.layers[first : stop + 1]):
                continue
            if self.layers[first].is_causal:
                entries = slice(len(new), self.states_before(stop))
                group = Chain(*self.layers[first:stop]), params[first:stop], pick(state, entries)
                inputs, own = context.part(first, entries).call(*group, inputs, kinds[stop])
            else:
                wanted = context._replace(output_kind=kinds[stop])
                inputs, own = self._call(first, params, state, inputs, wanted)
            new, first = new + own, stop
        return inputs, new

    def finish(self, params: Params, outputs: Any, context: Step) -> Any:
        if not self.ends_time:
            return outputs
        # The draws are numbered from the top down, so that they are not those of any step.
        last = self.timed - 1
        outputs = self.layers[last].finish(params[last], outputs, context.part(2**31))
        for i in range(self.timed, len(self.layers)):
            own = context.part(2**32 - 1 - (i - self.causal_from))
            outputs = own.call(self.layers[i], params[i], None, outputs)[0]
        return outputs


def require_layer(owner: Layer, layer: Any) -> None:
    if not isinstance(layer, Layer):
        raise ValueError(
            f"{type(owner).__name__} takes layers such as GRU(8), one by one, but got {layer!r}."
        )
    try:
        hash(layer)
    except TypeError as error:
        raise ValueError(
            f"{type(layer).__name__} must be hashable: make it a frozen dataclass, "
            "and keep arrays among its weights."
        ) from error


def _size_after(parts: list[Part], input_size: Size) -> Size:
    if not parts:
        return input_size
    layer, params, size = parts[-1]
    return layer.output_size(params, size)
