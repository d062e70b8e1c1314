"""What a layer is told besides its inputs, and how it calls other layers.

A causal layer gets a `Step`. Any other gets `Sequences`, whose `call` runs a causal layer over
time. That is the one place where lengths and resets are applied.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jax_bptt.engine.flat import is_inexact
from jax_bptt.engine.method import Method
from jax_bptt.engine.precision import cast_floats
from jax_bptt.engine.system import System

if TYPE_CHECKING:
    from jax_bptt.layers.protocol import Layer

Params = Any
State = Any
Entry = int | slice | None


class Step(NamedTuple):
    """The context of one step of one sequence.

    Attributes:
        dtype: the floating dtype to compute in.
        key: for dropout and noise. It is `None` in a call without a key.
        truncates: whether no gradient may flow into the state from before this step.
        perturbation: zeros like the layer's state. The gradient by them is -delta.
    """

    dtype: Any
    key: Array | None = None
    truncates: Array | None = None
    perturbation: State = None

    def call(self, layer: "Layer", params: Params, state: State, inputs: Any) -> tuple[Any, State]:
        """A causal layer's outputs and next state."""
        context, name = self, type(layer).__name__
        if not layer.is_causal:
            raise ValueError(
                f"{layer} needs whole sequences, so the layer that calls it must set "
                "is_causal = False."
            )
        if self.truncates is not None and not layer.ends_time:  # A mean is not truncated.
            state = where(self.truncates, lax.stop_gradient(state), state)
            context = self._replace(truncates=None)
        outputs, new = _pair(layer, layer.advance(params, state, inputs, context))
        if layer.has_state or jax.tree.leaves(new):
            require_same_shapes(state, new, f"{name}.advance must return the state of init_state")
        return outputs, new

    def part(self, number: int, entry: Entry = None) -> Self:
        """The context for one of several inner layers, which has this entry of the state."""
        key = None if self.key is None else jax.random.fold_in(self.key, number)
        return self._replace(key=key, perturbation=pick(self.perturbation, entry))

    def perturbed(self, state: State) -> State:
        """The new state as the outputs must see it, for delta to include their gradient."""
        if self.perturbation is None:
            return state
        if jax.tree.structure(state) != jax.tree.structure(self.perturbation):
            raise ValueError(
                "A layer that gives an inner layer one entry of its state must call it as "
                "context.part(number, entry).call(layer, params, state[entry], inputs)."
            )
        return jax.tree.map(lambda x, z: x + z if is_inexact(x) else x, state, self.perturbation)


class _Carry(NamedTuple):
    """`held` and `last` are the state and the outputs of the latest step that was not padding."""

    state: State
    held: State
    last: Any


class Sequences(NamedTuple):
    """The context of a batch of whole sequences. Its arrays have the batch first.

    Attributes:
        dtype: the floating dtype to compute in.
        method: how to run a causal layer over time.
        lengths: as in `Batch`, or `None`. The inputs are finite past them.
        resets: as in `Batch`, or `None`.
        keys: one for each row, or `None` in a call without a key.
        perturbation: that of each `Step`, with leaves (batch, time, ...).
        output_kind: what is wanted of this layer's outputs; see `Kind`.
        all_states: whether `call` gives the state after each step, in place of the last.
    """

    dtype: Any
    method: Method
    lengths: Array | None = None
    resets: Array | None = None
    keys: Array | None = None
    perturbation: State = None
    output_kind: Any = "features"
    all_states: bool = False

    def call(
        self,
        layer: "Layer",
        params: Params,
        state: State,
        inputs: Any,
        output_kind: Any = "features",
    ) -> tuple[Any, State]:
        """Any layer's outputs and last state. With `None` it starts from its initial state."""
        own = self._replace(output_kind=output_kind)
        if not layer.is_causal:
            return _pair(layer, layer.advance(params, state, inputs, own))

        def each_step(params: Params, outputs: Any, state: State, live: Any, _: None) -> Any:
            return outputs, state if self.all_states else None

        system = own.system(layer, params, state, inputs, each_step)
        last, (outputs, states), _ = self.method.run(system)
        return outputs, states if self.all_states else last

    def part(self, number: int, entry: Entry = None) -> Self:
        """The context for one of several inner layers, which has this entry of the state."""
        fold = jax.vmap(lambda key: jax.random.fold_in(key, number))
        keys = None if self.keys is None else fold(self.keys)
        return self._replace(keys=keys, perturbation=pick(self.perturbation, entry))

    def system(
        self,
        layer: "Layer",
        params: Params,
        state: State,
        inputs: Any,
        each_step: Callable[..., Any],
        at_end: Callable[..., Any] | None = None,
        series: Any = None,
        rows: Any = None,
        holds_state: bool = True,
    ) -> System:
        """A causal layer over these sequences.

        Past its length a row does not stand still: it repeats its first input from the initial
        state. That is as finite as its first step, and keeps masks off the layer's results, so
        that the adjoint can reuse them.

        Args:
            layer: the layer.
            params: its weights.
            state: its first state, or `None`.
            inputs: leaves (batch, time, features).
            each_step: `(params, outputs, state, live, now) -> result`, for one row.
            at_end: `(params, outputs, context, live, row) -> result`, for one row's last step.
            series: where `now` comes from; leaves (batch, time, ...).
            rows: where `row` comes from; leaves (batch, ...).
            holds_state: whether the state must keep its value past a row's length.
        """
        dtype, every, steps = self.dtype, self.method.cut_every, shape_of(inputs)[1]
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), inputs)
        fillers = None
        if self.lengths is not None and steps > 0:
            fillers = jax.vmap(_filler)(jax.tree.map(lambda x: x[:, 0], inputs), self.lengths)

        def initial(params: Params) -> State:
            return cast_floats(layer.init_state(params, jax.tree.map(len, types)), dtype)

        def start(params: Params, row: Any) -> _Carry:
            length, _, given, *_ = row
            state, last = initial(params), None
            if given is not None:
                state = jax.tree.map(_like, state, given)
            if at_end:
                outputs = jax.eval_shape(
                    lambda u: Step(dtype).call(layer, params, state, u)[0], types
                )
                last = jax.tree.map(lambda y: jnp.zeros(y.shape, dtype), outputs)
            return _Carry(state, state if holds_state and length is not None else None, last)

        def step(params: Params, row: Any, carry: _Carry, k: Array, now: Any) -> tuple[_Carry, Any]:
            (length, key, _, filler, _), (inputs, reset, perturbation, extra) = row, now
            state, live = carry.state, None if length is None else k < length
            truncates = None if every is None else (k % every == 0) & (k > 0)
            if live is not None:
                inputs = inputs if filler is None else where(live, inputs, filler)
                reset = ~live if reset is None else reset | ~live
            if reset is not None:
                state = where(reset, initial(params), state)
                truncates = None if truncates is None else truncates & ~reset
            key = None if key is None else jax.random.fold_in(key, k)
            context = Step(dtype, key, truncates, perturbation)
            outputs, state = context.call(layer, params, state, inputs)
            outputs = as_real(outputs, dtype) if isinstance(self.output_kind, str) else outputs
            state = context.perturbed(cast_floats(state, dtype))

            held = None if carry.held is None else where(live, state, carry.held)
            last = None if carry.last is None else where(live, outputs, carry.last)
            outputs = None if at_end else zero_unless(live, outputs)
            result = each_step(params, outputs, state if held is None else held, live, extra)
            return _Carry(state, held, last), result

        def finish(params: Params, row: Any, carry: _Carry) -> Any:
            length, key, _, _, extra = row
            live = jnp.asarray(steps > 0) if length is None else length > 0
            return at_end and at_end(params, carry.last, Step(dtype, key), live, extra)

        return System(
            start,
            step,
            finish,
            lambda carry: carry.state if carry.held is None else carry.held,
            params,
            (self.lengths, self.keys, state, fillers, rows),
            (inputs, self.resets, self.perturbation, series),
        )


def shape_of(inputs: Any) -> tuple[int, int]:
    """(batch, time), for an array or a dict of them."""
    return jax.tree.leaves(inputs)[0].shape[:2]


def pick(state: State, entry: Entry) -> State:
    return None if state is None or entry is None else state[entry]


def where(condition: Array | None, yes: Any, no: Any) -> Any:
    """`yes` where the condition holds, or everywhere if there is none."""
    return yes if condition is None else optax.tree.where(condition, yes, no)


def zero_unless(condition: Array | None, tree: Any) -> Any:
    return where(condition, tree, optax.tree.zeros_like(tree))


def as_real(outputs: Any, dtype: Any) -> Any:
    if any(map(jnp.iscomplexobj, jax.tree.leaves(outputs))):
        raise ValueError(
            "The network's outputs are complex, and must be real. Give the cell an `output` "
            "method that returns real numbers, such as the state's real and imaginary parts."
        )
    return jax.tree.map(lambda y: y.astype(dtype), outputs)


def require_same_shapes(old: State, new: State, demand: str) -> None:
    before, after = (jax.tree.map(jnp.shape, state) for state in (old, new))
    if before != after:
        raise ValueError(
            f"{demand}, with the shapes {before} of the initial one, but returned {after}."
        )


def _pair(layer: "Layer", result: Any) -> tuple[Any, State]:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise ValueError(f"{type(layer).__name__}.advance must return a pair (outputs, state).")
    return result


def _like(own: Array, given: Array) -> Array:
    if jnp.iscomplexobj(given) and not jnp.iscomplexobj(own):
        raise ValueError("state has complex numbers where the cell's initial_state has real ones.")
    return given.astype(own.dtype)


def _filler(first: Any, length: Any) -> Any:
    """An empty row has no first input. Ones are safe to divide by; zero is always a token."""
    return where(length > 0, first, jax.tree.map(lambda x: jnp.full_like(x, is_inexact(x)), first))
