"""Outputs and scores for data of any size, a batch at a time."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_bptt.layers.contexts import Params, State
from jax_bptt.layers.protocol import takes_tokens
from jax_bptt.network import shapes
from jax_bptt.network.batch import Batch
from jax_bptt.network.compiling import Compiled
from jax_bptt.network.model import Network
from jax_bptt.network.objective import Objective
from jax_bptt.network.scoring import Loss
from jax_bptt.training.data import sources
from jax_bptt.training.data.checker import NetworkChecker
from jax_bptt.training.data.finite import no_targets
from jax_bptt.training.data.parts import Parts
from jax_bptt.training.function import FunctionObjective


def predict(
    model: Network,
    params: Params,
    inputs: Any,
    batch_size: int | None = None,
    *,
    lengths: Any = None,
    resets: Any = None,
    state: State = None,
) -> np.ndarray:
    """The outputs of `model.apply` as one NumPy array, computed a batch at a time.

    Args:
        model: the network.
        params: its weights.
        inputs: as in `model.apply`, a pair, or a `Batch`, whose lengths and resets then apply.
            The arrays may be memory-mapped. It may also be a loader of any of these, and the
            outputs are then in the loader's order, and zero past the end of each batch.
        batch_size: the rows to take at a time. By default a layer's outputs take about 16 MiB.
        lengths: as in `model.apply`.
        resets: as in `model.apply`.
        state: as in `fit`.

    Examples:
        >>> model = jb.Network(jb.GRU(8), jb.Last(), jb.Dense(3))
        >>> params = model.init(jax.random.key(0), 2)
        >>> jb.predict(model, params, np.ones((1000, 20, 2)), batch_size=64).shape
        (1000, 3)
    """
    checker = NetworkChecker(Objective(model).model, params, state, {})
    data = _without_targets(model, inputs, lengths=lengths, resets=resets)
    parts, params = Parts(checker, data, "inputs", batch_size), jax.tree.map(jnp.asarray, params)

    def outputs(batch: Batch, state: State) -> Any:
        return model.apply(params, batch.inputs, state, batch.lengths, batch.resets)

    results = (
        (part.where, found[tuple(slice(x.stop - x.start) for x in part.where[: found.ndim - 1])])
        for part, found in parts.results(outputs, params)
    )
    if parts.shape is None:  # A loader's size is known only at its end.
        results = list(results)
    shape = parts.shape or tuple(max(index[i].stop for index, _ in results) for i in (0, 1))
    whole: Any = None
    for index, found in results:
        if whole is None:
            whole = np.zeros((*shape[: found.ndim - 1], found.shape[-1]), found.dtype)
        whole[index[: found.ndim - 1]] = found
    return whole


def _without_targets(model: Network, inputs: Any, **timing: Any) -> Any:
    """A `Batch`, or a loader of them."""

    def is_batch(x: Any) -> bool:
        """Whether it has the inputs of several rows. A list may also hold single rows."""
        shape = getattr(x, "shape", ())
        has_tokens = takes_tokens(shapes.kind_of(model)) and len(shape) == 2 and shape[1] > 1
        return isinstance(x, Mapping) or len(shape) > 2 or has_tokens

    def as_inputs(x: Any) -> Batch:
        if isinstance(x, Batch):
            return x._replace(targets=None, weights=None)
        is_pair = isinstance(x, tuple | list) and len(x) in (1, 2) and is_batch(x[0])
        return Batch(x[0] if is_pair else x, None)

    is_loader = sources.is_loader(inputs, is_for_network=True)
    if type(inputs) is list and inputs:
        first = inputs[0]
        is_loader = (
            isinstance(first, tuple) or is_batch(first) or as_inputs(first).inputs is not first
        )
    given = {name: x for name, x in timing.items() if x is not None}
    if is_loader and given:
        raise ValueError("A loader gives its own lengths and resets, as fields of its Batches.")
    return map(as_inputs, inputs) if is_loader else as_inputs(inputs)._replace(**given)


def score(
    model: Network,
    params: Params,
    data: Any,
    metrics: Mapping[str, Loss],
    batch_size: int | None = None,
    *,
    state: State = None,
) -> dict[str, float]:
    """The mean of each metric over all the steps of the data that count.

    How the data are divided into batches makes no difference, beyond rounding.

    Args:
        model: the network.
        params: its weights.
        data: a `Batch` or a pair `(inputs, targets)`, which may be memory-mapped, or a loader.
        metrics: functions of one step's output and target, by name; see `metrics`.
        batch_size: as in `predict`.
        state: as in `fit`.

    Examples:
        >>> model = jb.Network(jb.Dense(1, bias=False))
        >>> data = jb.Batch(inputs=[[[1.0], [2.0]]], targets=[[[1.0], [0.0]]])
        >>> jb.score(model, ({"W": np.ones((1, 1))},), data, {"error": jb.metrics.absolute_error})
        {'error': 1.0}
    """
    if not checked_metrics(metrics):
        raise ValueError("score needs at least one metric.")
    objective = Objective(model)
    checker = NetworkChecker(model, params, state, readers_of(metrics))
    parts = Parts(checker, data, "data", batch_size)
    means = Scorer(objective, [*metrics.values()], parts)(jax.tree.map(jnp.asarray, params))
    return dict(zip(metrics, means.tolist()))


def checked_metrics(metrics: Any) -> dict[str, Any]:
    is_dict = isinstance(metrics, Mapping)
    if not is_dict or not all(isinstance(k, str) and callable(f) for k, f in metrics.items()):
        raise ValueError(
            'metrics must be a dict of functions by name, such as {"accuracy": '
            f"jb.metrics.accuracy}}, but got {metrics!r}."
        )
    return dict(metrics)


def readers_of(metrics: Mapping[str, Loss]) -> dict[str, Loss]:
    """The metrics by their names in errors."""
    return {f"For the metric {name!r}": metric for name, metric in metrics.items()}


class Scorer:
    """The means of some metrics over a data set, from one forward pass.

    Each batch gives its sums and its counts, and these are added up in float64.
    """

    def __init__(
        self, objective: Objective | FunctionObjective, metrics: list[Any], parts: Parts
    ) -> None:
        self._objective, self._metrics, self.parts = objective, tuple(metrics), parts
        self._compiled: Any = None

    def __call__(self, params: Params) -> np.ndarray:
        results = self.parts.results(functools.partial(self._measure, params), params)
        sums, counts = sum(found.astype(np.float64) for _, found in results)  # pyright: ignore
        if not counts.all():
            raise no_targets(self.parts.name)
        return sums / counts

    def _measure(self, params: Params, batch: Any, state: State) -> Any:
        objective, settings = self._objective, (self._objective, self._metrics)
        if self._compiled is None and isinstance(objective, Objective):
            meanings = (
                dataclasses.replace(objective, loss=f).meaning(params, batch) for f in self._metrics
            )
            self._compiled = functools.partial(_measure, settings, (*itertools.chain(*meanings),))
        elif self._compiled is None:
            self._compiled = jax.jit(functools.partial(_sums, settings))
        return self._compiled(params, batch, state)


def _sums(settings: Any, params: Params, batch: Any, state: State) -> Any:
    objective, metrics = settings
    totals, state = objective.measure(metrics, params, batch, state)
    dtype = jnp.result_type(*(x.loss for x in totals))
    return jnp.stack([jnp.stack([jnp.asarray(x[i], dtype) for x in totals]) for i in (0, 1)]), state


_measure = Compiled(_sums)
