"""The loss of a network on a batch, its gradient, and its adjoint."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_bptt.cells.base import Params, State, float_dtype
from jax_bptt.losses import squared_error
from jax_bptt.network import rtrl, scoring
from jax_bptt.network.batch import Batch
from jax_bptt.network.layers import Last
from jax_bptt.network.methods import BPTT, Method
from jax_bptt.network.model import Network
from jax_bptt.network.scoring import Loss
from jax_bptt.network.sharding import Devices, as_mesh, over_rows
from jax_bptt.network.stack import Readout, Sequences
from jax_bptt.network.system import System
from jax_bptt.network.unroll import row_keys, unroll

Penalty = Callable[[Params, tuple[State, ...]], Array]


class Examples(NamedTuple):
    """A batch that has been checked, with the batch first on every leaf."""

    sequences: Sequences
    targets: Array
    weights: Array | None


class Totals(NamedTuple):
    """Sums of the loss and the penalty, and the number of steps that each is averaged over."""

    loss: Any = 0.0
    count: Any = 0
    penalty: Any = 0.0
    live: Any = 0

    def mean(self) -> Array:
        return self.per(self)

    def per(self, whole: "Totals") -> Array:
        """This part's share of the mean over `whole`."""
        dtype = jnp.result_type(whole.loss, whole.penalty)
        count, live = (jnp.maximum(n, 1).astype(dtype) for n in (whole.count, whole.live))
        return self.loss / count + self.penalty / live


class Evaluation(NamedTuple):
    """`state` is the network's last state, if it was given a first one."""

    totals: Totals
    state: State
    grads: Params = None


@dataclasses.dataclass(frozen=True)
class Objective:
    """What to minimise, and how to get its gradient."""

    model: Network
    loss: Loss = squared_error
    method: Method = BPTT()
    penalty: Penalty | None = None
    mesh: Devices = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, Network):
            raise ValueError(f"model must be a Network(...), but got {self.model!r}.")
        if not isinstance(self.method, Method):
            raise ValueError(f"method must be one such as BPTT(), but got {self.method!r}.")
        if isinstance(self.method, rtrl.RTRL):
            rtrl.require_causal(self.model.layers)
        object.__setattr__(self, "mesh", as_mesh(self.mesh))

    def checked(self, params: Params, batch: Batch, state: State = None) -> Examples:
        """The batch as arrays, or a `ValueError` that says what is wrong."""
        if not isinstance(batch, Batch):
            raise ValueError(f"Expected a Batch(inputs, targets), but got {type(batch).__name__}.")
        data = self.model.checked(params, batch.inputs, state, batch.lengths, batch.resets)
        shape = self.model.output_shape(data.inputs.shape)
        given = batch.targets, batch.weights, data.lengths
        return Examples(data, *scoring.checked_targets(self.loss, shape, *given))

    def evaluate(self, params: Params, examples: Examples, key: Array | None = None) -> Evaluation:
        """The forward pass alone."""

        def local(params: Params, examples: Examples, total: Callable[[Any], Any]) -> Evaluation:
            totals, state = self._totals(params, examples)
            return Evaluation(total(totals), state)

        return self._on_devices(local, params, examples, key)

    def differentiate(self, params: Params, examples: Examples, key: Array | None) -> Evaluation:
        """The forward pass, and the gradient of the mean by the weights."""

        def local(params: Params, examples: Examples, total: Callable[[Any], Any]) -> Evaluation:
            def share(params: Params) -> tuple[Array, Any]:
                totals, state = self._totals(params, examples)
                # Each device divides by the count over all devices.
                whole = total(jax.lax.stop_gradient(totals))
                return totals.per(whole), (whole, state)

            if isinstance(self.method, rtrl.RTRL):
                whole, state = share(params)[1]
                system = self._system(params, examples, holds_state=False)
                grads = rtrl.gradient(system, params, lambda part: add_up(part).per(whole))
            else:
                grads, (whole, state) = jax.grad(share, has_aux=True)(params)
            return Evaluation(whole, state, total(grads))

        return self._on_devices(local, params, examples, key)

    def _system(self, params: Params, examples: Examples, holds_state: bool) -> System:
        """The network with its loss, as a system whose results are `Totals`."""
        dtype = float_dtype(params)

        def score(output: Array, live: Any, given: Any) -> Totals:
            return Totals(*scoring.score(self.loss, output, live, given), None, None)

        def each_step(params: Params, output: Any, states: Any, live: Any, given: Any) -> Totals:
            totals = (
                Totals(None, None, None, None) if output is None else score(output, live, given)
            )
            if self.penalty is None:
                return totals
            live = jnp.asarray(True if live is None else live)
            # Past its length, a row's states must not reach the gradient, even as 0 times NaN.
            states = jax.tree.map(lambda x: jnp.where(live, x, jax.lax.stop_gradient(x)), states)
            value = jnp.where(live, jnp.sum(self.penalty(params, states)), 0)
            value = value.astype(scoring.sum_dtype(dtype))
            return totals._replace(penalty=value, live=live.astype(jnp.int32))

        given = examples.targets, examples.weights
        series, rows = (None, given) if Last() in self.model.layers else (given, None)
        readout = Readout(each_step, score, series, rows, holds_state)
        return unroll(self.model.layers, params, examples.sequences, self.method, readout)

    def _totals(self, params: Params, examples: Examples) -> tuple[Totals, State]:
        has_state = examples.sequences.state is not None
        results = self.method.run(self._system(params, examples, has_state), params, total=True)
        return add_up(results.each_step, results.at_end), results.state if has_state else None

    def _on_devices(
        self, local: Callable[..., Evaluation], params: Params, examples: Examples, key: Any
    ) -> Evaluation:
        data = examples.sequences
        data = data._replace(keys=row_keys(key, len(data.inputs)))
        if self.mesh is None:
            return local(params, examples._replace(sequences=data), lambda x: x)
        if data.lengths is None and len(data.inputs) % self.mesh.size:
            # The rows that are added to fill the devices get the length zero.
            data = data._replace(lengths=jnp.full(len(data.inputs), data.inputs.shape[1], "int32"))
        by_row = Evaluation(False, True, False)  # pyright: ignore[reportArgumentType]
        return over_rows(self.mesh, local, by_row, params, examples._replace(sequences=data))


def add_up(*parts: Totals | None) -> Totals:
    """The sum of all entries of all parts. A part, or a field of it, may be `None`."""
    fields = zip(Totals(), *(part for part in parts if part is not None))
    return Totals(*(sum((x.sum() for x in xs if x is not None), zero) for zero, *xs in fields))


def value_and_grad(
    model: Network,
    params: Params,
    batch: Batch,
    loss: Loss = squared_error,
    method: Method = BPTT(),
    *,
    state: State = None,
    key: Array | None = None,
    penalty: Penalty | None = None,
    mesh: Devices = None,
) -> tuple[Array, Params]:
    """The loss, summed over outputs and averaged over the steps that count, and its gradient.

    Args:
        model: the network.
        params: its weights.
        batch: the sequences and their targets.
        loss: a function of one step's output and target; see `losses`.
        method: how to get the gradient.
        state: the state to start from.
        key: turns on dropout and noise.
        penalty: `penalty(params, states)`, for one step of one sequence, with one entry
            of `states` per recurrent layer. Its mean over the steps is added to the loss.
        mesh: a `jax.sharding.Mesh` or a list of devices, to split the batch over.

    Examples:
        >>> model = jb.Network(jb.Elman(1, activation=lambda z: z, bias=False))
        >>> params = ({"W": jnp.zeros((1, 1)), "U": jnp.ones((1, 1))},)
        >>> batch = jb.Batch(inputs=[[[1.0], [2.0]]], targets=[[[1.0], [0.0]]])
        >>> value, grads = jb.value_and_grad(model, params, batch)
        >>> print(value, grads[0]["W"])
        1.0 [[1.]]
    """
    objective = Objective(model, loss, method, penalty, mesh)
    return _value_and_grad(objective, params, objective.checked(params, batch, state), key)


@functools.partial(jax.jit, static_argnums=0)
def _value_and_grad(
    objective: Objective, params: Params, examples: Examples, key: Array | None
) -> tuple[Array, Params]:
    evaluation = objective.differentiate(params, examples, key)
    return evaluation.totals.mean(), evaluation.grads


def evaluate(
    model: Network,
    params: Params,
    batch: Batch,
    loss: Loss = squared_error,
    *,
    state: State = None,
    key: Array | None = None,
) -> Array:
    """The value of `value_and_grad` alone, from a forward pass that keeps no outputs."""
    objective = Objective(model, loss)
    return _evaluate(objective, params, objective.checked(params, batch, state), key)


@functools.partial(jax.jit, static_argnums=0)
def _evaluate(objective: Objective, params: Params, examples: Examples, key: Any) -> Array:
    return objective.evaluate(params, examples, key).totals.mean()


def adjoint(
    model: Network,
    params: Params,
    batch: Batch,
    loss: Loss = squared_error,
    method: Method = BPTT(),
    *,
    state: State = None,
    key: Array | None = None,
) -> tuple[State, ...]:
    """delta(k): minus the total derivative of the loss by the state after step k.

    There is one entry per recurrent layer, shaped like its state, with leaves
    (batch, time, ...). The arguments are those of `value_and_grad`.

    Examples:
        >>> model = jb.Network(jb.Elman(1, activation=lambda z: z, bias=False), jb.Last())
        >>> params = ({"W": jnp.full((1, 1), 0.5), "U": jnp.zeros((1, 0))}, {})
        >>> batch = jb.Batch(jnp.zeros((1, 3, 0)), jnp.zeros((1, 1)))
        >>> print(jb.adjoint(model, params, batch, lambda y, _: y)[0].ravel())
        [-0.25 -0.5  -1.  ]
    """
    objective = Objective(model, loss, method)
    return _adjoint(objective, params, objective.checked(params, batch, state), key)


@functools.partial(jax.jit, static_argnums=0)
def _adjoint(objective: Objective, params: Params, examples: Examples, key: Any) -> Any:
    def minus_loss(nudges: Any) -> Array:
        nudged = examples._replace(sequences=examples.sequences._replace(nudges=nudges))
        return -objective.evaluate(params, nudged, key).totals.mean()

    batch, steps, _ = examples.sequences.inputs.shape
    state, dtype = objective.model.initial_state(params, batch), float_dtype(params)
    zeros = jax.tree.map(lambda x: jnp.zeros((batch, steps, *x.shape[1:]), dtype), state)
    return jax.grad(minus_loss)(zeros)
