"""A network joined with its loss and penalty: what every trainer minimises."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jax_bptt.engine.method import Method
from jax_bptt.engine.precision import cast_floats, float_dtype, widened, working_dtype
from jax_bptt.engine.system import System
from jax_bptt.layers.contexts import Params, State, shape_of
from jax_bptt.losses import squared_error
from jax_bptt.network import scoring, shapes
from jax_bptt.network.batch import Batch, as_batch
from jax_bptt.network.compiling import meaning_of_model, user_code
from jax_bptt.network.forward import as_system, row_keys
from jax_bptt.network.inputs import checked_inputs
from jax_bptt.network.model import Network, checked_method
from jax_bptt.network.scoring import Loss
from jax_bptt.network.sharding import Devices, as_mesh, like_inputs, over_rows, reachable

Penalty = Callable[[Params, tuple[State, ...]], Array]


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
    method: Method = Method()
    penalty: Penalty | None = None
    mesh: Devices = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, Network):
            raise ValueError(f"model must be a Network(...), but got {self.model!r}.")
        checked_method(self.method).require(self.model.is_causal)
        object.__setattr__(self, "mesh", as_mesh(self.mesh))

    def checked(self, params: Params, batch: Batch, state: State = None) -> tuple[Batch, State]:
        """The batch and the state as arrays, or a `ValueError` that says what is wrong."""
        own, state = checked_inputs(self.model, params, batch := as_batch(batch), state)
        shape = shapes.output_shape(self.model, own.inputs)
        given = batch.targets, batch.weights, own.lengths
        targets, weights = scoring.target_check(self.loss)(shape, *given)
        return reachable(self.mesh, (own._replace(targets=targets, weights=weights), state))

    def meaning(self, params: Params, batch: Batch) -> tuple[Any, ...]:
        """What it computes now on such a batch: the loss, the penalty, then the rest."""
        *steps, outputs = shapes.output_shape(self.model, batch.inputs)
        output = jax.ShapeDtypeStruct((outputs,), working_dtype(params))
        dtype = jax.dtypes.canonicalize_dtype(batch.targets.dtype)
        target = jax.ShapeDtypeStruct(batch.targets.shape[len(steps) :], dtype)
        loss, penalty = scoring.meaning_of_loss(self.loss, output, target), None
        if self.penalty is not None:
            state = shapes.shapes_of(self.model, shapes.size_of(batch.inputs)).state
            penalty = user_code(self.penalty, _of_one_row, params, state)
        layers = meaning_of_model(self.model, params, batch.inputs)
        return loss, penalty, *layers, self.method, self.mesh

    def evaluate(
        self,
        params: Params,
        batch: Batch,
        state: State,
        key: Array | None = None,
        perturbation: State = None,
    ) -> Evaluation:
        """The forward pass alone."""

        def local(params: Params, rows: Any, total: Callable[[Any], Any]) -> Evaluation:
            state, *results = self.method.run(self._system(rows, params), total=True)
            return Evaluation(total(_add_up(results)), state)

        return self._on_devices(local, params, batch, state, key, perturbation)

    def measure(
        self, metrics: Sequence[Loss], params: Params, batch: Batch, state: State
    ) -> tuple[list[Totals], State]:
        """The totals of each metric from one forward pass, and the last state as in `evaluate`."""

        def read(*given: Any) -> list[Totals]:
            return [Totals(*scoring.measure(metric, *given), None, None) for metric in metrics]

        def local(params: Params, rows: Any, total: Callable[[Any], Any]) -> Evaluation:
            state, *results = self.method.run(self._system(rows, params, read=read), total=True)
            each = jax.tree.leaves(results, lambda x: isinstance(x, Totals))
            return Evaluation(total([*map(_add_up, each)]), state)

        found: Any = self._on_devices(local, params, batch, state, None, None)
        return found.totals, found.state

    def differentiate(self, params: Params, batch: Batch, state: State, key: Any) -> Evaluation:
        """The forward pass, and the gradient of the mean by the weights."""

        def local(params: Params, rows: Any, total: Callable[[Any], Any]) -> Evaluation:
            # With a penalty there are two means, whose counts over all devices must come first.
            # Otherwise the devices weight their own means by their counts, and meet only once.
            meets_once = self.mesh is not None and self.penalty is None
            grads, (sums, state) = self.method.gradient(
                functools.partial(self._system, rows),
                params,
                lambda results: _add_up(results) if meets_once else total(_add_up(results)),
                lambda results, whole: _add_up(results).per(whole),
            )
            if not meets_once:
                return Evaluation(sums, state, total(grads))
            count = sums.count.astype(sums.loss.dtype)
            loss, count, weighted = total((sums.loss, count, _scaled(count, grads)))
            return Evaluation(Totals(loss, count), state, _scaled(1 / count.clip(1), weighted))

        found = self._on_devices(local, params, batch, state, key, None)
        return found._replace(grads=optax.tree.cast_like(found.grads, params))

    def _system(
        self, rows: Any, params: Params, holds_state: bool = True, read: Any = None
    ) -> System:
        """The network with its loss, as a system whose results are `Totals`."""
        batch, state, keys, perturbation = rows

        def score(*given: Any) -> Totals:
            return Totals(*scoring.score(self.loss, *given), None, None)

        system = as_system(
            *(self.model, params, batch, state, keys, self.method),
            read=read or score,
            watch=self.penalty and functools.partial(_penalise, self.penalty),
            perturbation=perturbation,
            holds_state=holds_state and state is not None,
        )
        return system._replace(state=lambda _: None) if state is None else system

    def _on_devices(
        self,
        local: Callable[..., Evaluation],
        params: Params,
        batch: Batch,
        state: State,
        key: Any,
        perturbation: State,
    ) -> Evaluation:
        (count, steps), params = shape_of(batch.inputs), widened(params)
        if self.mesh is not None and batch.lengths is None and count % self.mesh.size:
            # The rows that are added to fill the devices get the length zero.
            batch = batch._replace(lengths=jnp.full(count, steps, "int32"))
        rows = batch, state, row_keys(key, count), perturbation
        if self.mesh is None:
            return like_inputs(batch.inputs, lambda *x: local(*x, lambda y: y), False)(params, rows)
        by_row = Evaluation(False, True, False)  # pyright: ignore[reportArgumentType]
        return over_rows(self.mesh, local, by_row, params, rows)


def _penalise(penalty: Penalty, params: Params, state: State, live: Any) -> Totals:
    live = jnp.asarray(True if live is None else live)
    # Past its length, a row's state must not reach the gradient, even as 0 times NaN.
    state = jax.tree.map(lambda x: jnp.where(live, x, jax.lax.stop_gradient(x)), state)
    value = jnp.where(live, jnp.sum(penalty(params, state)), 0).astype(float_dtype(params))
    return Totals(None, None, value, live.astype(jnp.int32))


def _of_one_row(penalty: Penalty, params: Params, state: State) -> Array:
    return penalty(widened(params), cast_floats(state, working_dtype(params)))


def _scaled(factor: Array, tree: Any) -> Any:
    return jax.tree.map(lambda x: factor.astype(x.dtype) * x, tree)


def _add_up(results: Any) -> Totals:
    """The sum of all entries of all the `Totals` in a pytree. Some of their fields are `None`."""
    fields = zip(Totals(), *jax.tree.leaves(results, lambda x: isinstance(x, Totals)))
    return Totals(*(sum((x.sum() for x in xs if x is not None), zero) for zero, *xs in fields))
