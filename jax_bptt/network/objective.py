"""A network joined with its loss and penalty: what every trainer minimises."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jax_bptt.cells.base import Params, State, float_dtype, working_dtype
from jax_bptt.engine.precision import widened
from jax_bptt.losses import squared_error
from jax_bptt.network import rtrl, scoring
from jax_bptt.network.batch import Batch
from jax_bptt.network.compiling import meaning_of_layers, own
from jax_bptt.network.layers import Last
from jax_bptt.network.methods import BPTT, Method
from jax_bptt.network.model import Network, checked_sequences, state_types
from jax_bptt.network.scoring import Loss
from jax_bptt.network.shapes import output_shape
from jax_bptt.network.sharding import Devices, as_mesh, like_inputs, over_rows, reachable
from jax_bptt.network.stack import Readout, Sequences
from jax_bptt.network.system import System
from jax_bptt.network.unroll import row_keys, unroll

Penalty = Callable[[Params, tuple[State, ...]], Array]


class Examples(NamedTuple):
    """A batch that has been checked, with the batch first on every leaf."""

    sequences: Sequences
    targets: Array
    weights: Array | None

    def system(self, model: Network, params: Params, method: Method, readout: Readout) -> System:
        """The network on these sequences. The readout is given the targets and weights."""
        place = "rows" if Last() in model.layers else "series"
        readout = readout._replace(**{place: (self.targets, self.weights)})
        return unroll(model.layers, params, self.sequences, method, readout)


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
        timing = batch.lengths, batch.resets
        data = checked_sequences(self.model, params, batch.inputs, state, *timing)
        shape = output_shape(self.model.layers, data.inputs.shape)
        given = batch.targets, batch.weights, data.lengths
        examples = Examples(data, *scoring.checked_targets(self.loss, shape, *given))
        return reachable(self.mesh, examples)

    def meaning(self, params: Params, examples: Examples) -> tuple[Any, ...]:
        """What it computes now on such examples: the loss, the penalty, then the rest."""
        layers, inputs, targets = self.model.layers, examples.sequences.inputs, examples.targets
        *steps, size = output_shape(layers, inputs.shape)
        output = jax.ShapeDtypeStruct((size,), working_dtype(params))
        dtype = jax.dtypes.canonicalize_dtype(targets.dtype)
        target = jax.ShapeDtypeStruct(targets.shape[len(steps) :], dtype)
        loss, penalty = scoring.meaning_of_loss(self.loss, output, target), None
        if self.penalty is not None:
            penalty = own(self.penalty, _of_one_row, params, state_types(self.model, params, 1))
        meanings = meaning_of_layers(layers, params, inputs.shape[2])
        return loss, penalty, *meanings, self.method, self.mesh

    def evaluate(self, params: Params, examples: Examples, key: Array | None = None) -> Evaluation:
        """The forward pass alone."""

        def local(params: Params, examples: Examples, total: Callable[[Any], Any]) -> Evaluation:
            totals, state = self._totals(params, examples)
            return Evaluation(total(totals), state)

        return self._on_devices(local, params, examples, key)

    def differentiate(self, params: Params, examples: Examples, key: Array | None) -> Evaluation:
        """The forward pass, and the gradient of the mean by the weights."""

        def local(params: Params, examples: Examples, total: Callable[[Any], Any]) -> Evaluation:
            if self.mesh is None or self.penalty is not None:
                # With two sums, their two counts over all devices are needed beforehand.
                whole, state, grads = self._gradient(params, examples, total)
                return Evaluation(whole, state, total(grads))
            # Devices that weight their own means by their counts need meet only once.
            own, state, grads = self._gradient(params, examples, lambda own: own)
            count = own.count.astype(own.loss.dtype)
            loss, count, weighted = total((own.loss, count, _scaled(count, grads)))
            return Evaluation(Totals(loss, count), state, _scaled(1 / count.clip(1), weighted))

        found = self._on_devices(local, params, examples, key)
        return found._replace(grads=optax.tree.cast_like(found.grads, params))

    def _gradient(
        self, params: Params, examples: Examples, total: Callable[[Totals], Totals]
    ) -> Evaluation:
        """The gradient of these examples' share in the mean over `total` of their totals."""

        def share(params: Params) -> tuple[Array, Any]:
            totals, state = self._totals(params, examples)
            whole = total(totals)
            return totals.per(whole), (whole, state)

        if not isinstance(self.method, rtrl.RTRL):
            grads, (whole, state) = jax.grad(share, has_aux=True)(params)
            return Evaluation(whole, state, grads)
        whole, state = share(params)[1]
        system = self._system(params, examples, holds_state=False)
        grads = rtrl.gradient(system, params, lambda part: add_up(part).per(whole))
        return Evaluation(whole, state, grads)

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
            value = value.astype(dtype)
            return totals._replace(penalty=value, live=live.astype(jnp.int32))

        readout = Readout(each_step, score, holds_state=holds_state)
        return examples.system(self.model, params, self.method, readout)

    def _totals(self, params: Params, examples: Examples) -> tuple[Totals, State]:
        has_state = examples.sequences.state is not None
        results = self.method.run(self._system(params, examples, has_state), params, total=True)
        return add_up(results.each_step, results.at_end), results.state if has_state else None

    def _on_devices(
        self, local: Callable[..., Evaluation], params: Params, examples: Examples, key: Any
    ) -> Evaluation:
        data, params = examples.sequences, widened(params)
        data = data._replace(keys=row_keys(key, len(data.inputs)))
        if self.mesh is None:
            alone = like_inputs(data.inputs, lambda *given: local(*given, lambda x: x), False)
            return alone(params, examples._replace(sequences=data))
        if data.lengths is None and len(data.inputs) % self.mesh.size:
            # The rows that are added to fill the devices get the length zero.
            data = data._replace(lengths=jnp.full(len(data.inputs), data.inputs.shape[1], "int32"))
        by_row = Evaluation(False, True, False)  # pyright: ignore[reportArgumentType]
        return over_rows(self.mesh, local, by_row, params, examples._replace(sequences=data))


def _of_one_row(penalty: Penalty, params: Params, states: State) -> Array:
    return penalty(*widened((params, jax.tree.map(lambda x: x[0], states))))


def _scaled(factor: Array, tree: Any) -> Any:
    return jax.tree.map(lambda x: factor.astype(x.dtype) * x, tree)


def add_up(*parts: Totals | None) -> Totals:
    """The sum of all entries of all parts. A part, or a field of it, may be `None`."""
    fields = zip(Totals(), *(part for part in parts if part is not None))
    return Totals(*(sum((x.sum() for x in xs if x is not None), zero) for zero, *xs in fields))
