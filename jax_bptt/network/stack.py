"""Layers that run forward in time, as one `System`, with lengths, resets and truncation."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_bptt.cells.base import Cell, Layer, Params, State, cast_floats
from jax_bptt.network.layers import Embed, Last, Stateless
from jax_bptt.network.system import System


class Sequences(NamedTuple):
    """What goes into layers, with the batch first on every leaf.

    `state` and `nudges` have one entry per recurrent layer. A nudge is a zero that
    is added to the state at each step: the gradient by it is -delta.
    """

    inputs: Array
    lengths: Array | None = None
    resets: Array | None = None
    keys: Array | None = None
    state: Sequence[State] | None = None
    nudges: Sequence[State] | None = None


class Readout(NamedTuple):
    """What to make of one row's outputs.

    Attributes:
        each_step: `(params, output, states, live, now) -> result`. The output is
            `None` in a network with `Last`.
        at_end: `(output, live, row) -> result`, for the output of a network with `Last`.
        series: where `now` comes from; leaves (batch, time, ...).
        rows: where `row` comes from; leaves (batch, ...).
        holds_state: whether states must keep their value past a row's length.
    """

    each_step: Callable[[Params, Array | None, tuple[State, ...], Any, Any], Any]
    at_end: Callable[[Array, Any, Any], Any]
    series: Any = None
    rows: Any = None
    holds_state: bool = True


class _Row(NamedTuple):
    length: Array | None
    key: Array | None
    state: Sequence[State] | None
    filler: Array | None
    extra: Any


class _Carry(NamedTuple):
    states: tuple[State, ...]
    held: tuple[State, ...] | None
    last: Array | None


@dataclasses.dataclass(frozen=True)
class Stack:
    """Cells, stateless layers and at most one `Last`.

    Past its length a row does not stand still: it repeats its first input from the
    initial state. That is as finite as its first step, and keeps masks off the cell's results, so
    the adjoint can reuse them. `held` follows the state only while the row is live.

    Attributes:
        layers: the layers.
        select: picks their weights from the whole network's.
        dtype: the floating dtype to compute in.
        truncate: cut the gradient every so many steps.
    """

    layers: tuple[Layer, ...]
    select: Callable[[Params], Sequence[Params]]
    dtype: Any
    truncate: int | None

    def system(self, data: Sequences, readout: Readout) -> System:
        padded = data.lengths is not None and data.inputs.shape[1] > 0
        filler = jax.vmap(self._filler)(data.inputs[:, 0], data.lengths) if padded else None
        rows = _Row(data.lengths, data.keys, data.state, filler, readout.rows)
        features = jax.ShapeDtypeStruct(data.inputs.shape[2:], data.inputs.dtype)
        return System(
            lambda params, row: self._start(params, row, features, readout),
            lambda *arguments: self._step(readout, *arguments),
            lambda params, row, carry: self._finish(readout, params, row, carry, data),
            lambda carry: carry.states if carry.held is None else carry.held,
            rows,
            (data.inputs, data.resets, data.nudges, readout.series),
        )

    @property
    def _last(self) -> int:
        """The position of `Last`, or the number of layers."""
        found = (i for i, layer in enumerate(self.layers) if isinstance(layer, Last))
        return next(found, len(self.layers))

    def _filler(self, first: Array, length: Any) -> Array:
        """An empty row has no first input. Ones are safe to divide by; zero is always a token."""
        harmless = jnp.full_like(first, not _takes_tokens(self.layers))
        return jnp.where(length > 0, first, harmless)

    def _initial(self, params: Params) -> tuple[State, ...]:
        pairs = zip(self.layers, self.select(params))
        states = tuple(cell.initial_state(p) for cell, p in pairs if isinstance(cell, Cell))
        return cast_floats(states, self.dtype)

    def _start(self, params: Params, row: _Row, features: Any, readout: Readout) -> _Carry:
        states = self._initial(params)
        if row.state is not None:
            states = jax.tree.map(lambda own, given: given.astype(own.dtype), states, row.state)
        last = None
        if self._last < len(self.layers):
            size = features.shape[0]
            for layer, weights in zip(self.layers[: self._last], self.select(params)):
                size = layer.output_size(weights, size)
            last = jnp.zeros(size, self.dtype)
        holds = readout.holds_state and row.length is not None
        return _Carry(states, states if holds else None, last)

    def _step(
        self, readout: Readout, params: Params, row: _Row, carry: _Carry, k: Array, now: Any
    ) -> tuple[_Carry, Any]:
        inputs, reset, nudges, extra = now
        states, live = carry.states, None if row.length is None else k < row.length
        if self.truncate is not None:
            states = _where((k % self.truncate == 0) & (k > 0), lax.stop_gradient(states), states)
        if live is not None:
            inputs = _where(live, inputs, inputs if row.filler is None else row.filler)
            reset = ~live if reset is None else reset | ~live
        if reset is not None:
            states = _where(reset, self._initial(params), states)
        key = None if row.key is None else jax.random.fold_in(row.key, k)
        output, states = self.advance(params, states, inputs, key, nudges)
        output = _real(output, self.dtype)

        held = None if carry.held is None else _where(live, states, carry.held)
        last = None if carry.last is None else _where(live, output, carry.last)
        output = _where(live, output, jnp.zeros_like(output)) if last is None else None
        result = readout.each_step(params, output, states if held is None else held, live, extra)
        return _Carry(states, held, last), result

    def advance(
        self, params: Params, states: Sequence[State], x: Array, key: Any = None, nudges: Any = None
    ) -> tuple[Array, tuple[State, ...]]:
        """One step of every layer before `Last`."""
        new: list[State] = []
        x = x if _takes_tokens(self.layers) else x.astype(self.dtype)
        for i, (layer, weights) in enumerate(zip(self.layers[: self._last], self.select(params))):
            own_key = None if key is None else jax.random.fold_in(key, i)
            if isinstance(layer, Stateless):
                x = layer.apply(weights, x, own_key)
            elif isinstance(layer, Cell):
                state = _same_kind(
                    layer, states[len(new)], layer.step(weights, states[len(new)], x)
                )
                state = state if own_key is None else layer.add_noise(weights, state, own_key)
                if nudges is not None:
                    state = jax.tree.map(_nudge, state, nudges[len(new)])
                new.append(cast_floats(state, self.dtype))
                x = layer.output(weights, new[-1], x)
        return x, tuple(new)

    def _finish(
        self, readout: Readout, params: Params, row: _Row, carry: _Carry, data: Sequences
    ) -> Any:
        if (x := carry.last) is None:
            return None
        for i, (layer, weights) in enumerate(zip(self.layers, self.select(params))):
            if i > self._last and isinstance(layer, Stateless):
                # Counted down from the top, so that these draws are not those of any step.
                key = row.key if row.key is None else jax.random.fold_in(row.key, 2**32 - 1 - i)
                x = layer.apply(weights, x, key)
        live = jnp.asarray(data.inputs.shape[1] > 0) if row.length is None else row.length > 0
        x = _real(x, self.dtype)
        return readout.at_end(_where(live, x, jnp.zeros_like(x)), live, row.extra)


def _takes_tokens(layers: Sequence[Layer]) -> bool:
    return bool(layers) and isinstance(layers[0], Embed)


def _where(condition: Array | None, yes: Any, no: Any) -> Any:
    """`yes` where the condition holds, or everywhere if there is none."""
    if condition is None:
        return yes
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def _real(output: Array, dtype: Any) -> Array:
    if jnp.iscomplexobj(output):
        raise ValueError(
            "The network's outputs are complex, and must be real. Give the cell an `output` "
            "method that returns real numbers, such as the state's real and imaginary parts."
        )
    return output.astype(dtype)


def _nudge(x: Array, nudge: Array) -> Array:
    return x + nudge if jnp.issubdtype(x.dtype, jnp.inexact) else x


def _same_kind(cell: Cell, old: State, new: State) -> State:
    before, after = (jax.tree.map(jnp.shape, state) for state in (old, new))
    if before != after:
        raise ValueError(
            f"{type(cell).__name__}.step must return only the new state, with the shapes "
            f"{before} of initial_state, but returned {after}."
        )
    return new
