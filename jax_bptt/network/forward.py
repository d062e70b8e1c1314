"""A network on a batch, as the `System` that every method works on.

The layers after the last one that looks at the future share one loop over time with the loss.
So their outputs are never held, and a causal network is a single step function.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_bptt.engine.method import Method
from jax_bptt.engine.precision import float_dtype
from jax_bptt.engine.system import System
from jax_bptt.layers.chain import Chain
from jax_bptt.layers.contexts import (
    Params,
    Sequences,
    State,
    Step,
    as_real,
    pick,
    shape_of,
    zero_unless,
)
from jax_bptt.layers.protocol import each_input, takes_tokens
from jax_bptt.network.batch import Batch


def as_system(
    model: Chain,
    params: Params,
    batch: Batch,
    state: State,
    keys: Array | None,
    method: Method,
    *,
    read: Callable[..., Any] = lambda outputs, *_: outputs,
    watch: Callable[[Params, State, Any], Any] | None = None,
    perturbation: State = None,
    holds_state: bool = True,
) -> System:
    """A system whose steps give the pair of what is read and what is watched.

    Args:
        model: the network.
        params: its weights, in float32 or better.
        batch: a checked batch. It need not have targets.
        state: the state to start from, or `None`.
        keys: those of `row_keys`.
        method: it runs the layers before the system's own.
        read: `(outputs, live, target, weight) -> result`, for one row. If the network ends the
            time axis, it is the system's `finish` that gives this.
        watch: `(params, state, live) -> result`, for one step of one row.
        perturbation: as in `Sequences`.
        holds_state: whether the state must keep its value past a row's length.
    """
    dtype, first = float_dtype(params), model.causal_from
    front, n = Chain(*model.layers[:first]), model.states_before(first)
    rest = Chain() if front.ends_time else Chain(*model.layers[first:])
    context = Sequences(dtype, method, batch.lengths, batch.resets, keys, perturbation)
    inputs, final, history = in_dtype(model, batch.inputs, dtype), (), ()
    if first:
        given = front, params[:first], state, _without_padding(inputs, batch.lengths)
        kind = rest.input_kind("features")
        inputs, final = context.call(*given, kind)
        if watch:
            inputs, history = context._replace(all_states=True).call(*given, kind)

    def whole(own: Params) -> Params:
        return *params[:first], *own, *params[first + len(own) :]

    def each_step(own: Params, outputs: Any, state: State, live: Any, now: Any) -> Any:
        result = None if model.ends_time else read(outputs, live, *now[1])
        return result, watch and watch(whole(own), now[0] + state, live)

    def at_end(own: Params, outputs: Any, context: Step, live: Any, row: Any) -> Any:
        outputs = as_real(model.finish(whole(own), outputs, context), dtype)
        return read(zero_unless(live, outputs), live, *row)

    later, goals = slice(n, None), (batch.targets, batch.weights)
    ending = {"at_end": at_end, "rows": goals} if model.ends_time else {}
    system = context.part(first, later).system(
        rest,
        tuple(params[first : first + len(rest.layers)]),
        pick(state, later),
        inputs,
        each_step,
        series=(history, None if model.ends_time else goals),
        holds_state=holds_state,
        **ending,
    )
    return system._replace(state=lambda carry: final + system.state(carry))


def _without_padding(inputs: Any, lengths: Array | None) -> Any:
    if lengths is None:
        return inputs
    k = jnp.arange(shape_of(inputs)[1], dtype="int32")
    return zero_unless(k[None, :, None] < lengths[:, None, None], inputs)


def in_dtype(model: Chain, inputs: Any, dtype: Any) -> Any:
    """The inputs, with all but tokens in this dtype."""

    def cast(name: str, kind: Any, x: Array) -> Array:
        return x if takes_tokens(kind) else x.astype(dtype)

    return each_input(cast, model.input_kind("features"), inputs, "inputs")


def row_keys(key: Array | None, batch: int) -> Array | None:
    """A key for each row, which does not depend on how many rows there are."""
    if key is None:
        return None
    seed = key
    if jax.random.key_impl(key) != "threefry2x32":
        # What other kinds draw changes under `vmap`, and so with the method and the mesh.
        seed = jax.random.wrap_key_data(jax.random.bits(key, (2,), "uint32"), impl="threefry2x32")
    return jax.vmap(jax.random.fold_in, (None, 0))(seed, jnp.arange(batch, dtype=jnp.uint32))
