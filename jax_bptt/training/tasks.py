"""The two things that `fit` trains: a network with a loss, and a user's objective."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax import Array

from jax_bptt.engine.fingerprint import digest_of_arrays
from jax_bptt.files.saving import model_header
from jax_bptt.layers.contexts import Params
from jax_bptt.layers.protocol import each_input
from jax_bptt.network.batch import Batch, as_array, as_batch
from jax_bptt.network.model import Network
from jax_bptt.network.shapes import kind_of, size_of
from jax_bptt.training.data.checker import (
    FunctionChecker,
    NetworkChecker,
    function_arrays,
    network_arrays,
)
from jax_bptt.training.function import Function, FunctionObjective, takes_three
from jax_bptt.training.inference import readers_of
from jax_bptt.training.optimizers import Optimizer
from jax_bptt.training.trainer import GradientTrainer, Trainer, trainer


class NetworkTask:
    """A network's weights may have to wait for the first batch, which tells their shapes."""

    is_network = True

    def __init__(self, model: Network, optimizer: Any, params: Params, **options: Any) -> None:
        self._model, self.params, self._state = model, params, options.pop("state", None)
        options.pop("stream", None)
        if not isinstance(optimizer, Trainer):
            optimizer = trainer(model, optimizer, **options)
        elif optimizer.objective != dataclasses.replace(
            optimizer.objective, model=model, **options
        ):
            names = " or ".join(["model", *options])
            raise ValueError(
                f"The trainer was made with another {names}. Give them to it, not to fit."
            )
        self.trainer = optimizer

    def arrays(self, batch: Any) -> Any:
        """What the user gave as a batch, as the arrays that are read of it."""
        return network_arrays(self._model, batch)

    def digest(self, data: Any) -> str:
        """Of a whole data set, in the shapes that the user gave. Checkpoints record it."""
        inputs, *rest = as_batch(data)
        inputs = each_input(lambda name, _, x: as_array(name, x), kind_of(self._model), inputs, "")
        return digest_of_arrays([inputs, *map(as_array, Batch._fields[1:], rest)])

    def prepare(self, first: Any, key: Array) -> None:
        self._size = size_of(first.inputs)
        self.params = self._model.init(key, self._size) if self.params is None else self.params

    def checker(self, metrics: Mapping[str, Any]) -> NetworkChecker:
        """The checks for one source of batches."""
        readers = {"": self.trainer.objective.loss, **readers_of(metrics)}
        return NetworkChecker(self._model, self.params, self._state, readers)

    def whole(self, params: Params) -> Params:
        """The trained weights in the form that the user gave."""
        return params

    @property
    def header(self) -> dict[str, Any]:
        """What a checkpoint says of the model."""
        return model_header(self._model, self._size)


class FunctionTask:
    """The same for an objective."""

    is_network = False

    def __init__(self, function: Function, optimizer: Any, params: Params, **options: Any) -> None:
        mesh = options.pop("mesh", None)
        if unused := [*options, *["a trainer"] * isinstance(optimizer, Trainer)]:
            raise ValueError(
                f"{' and '.join(unused)} can only be used with a Network. An objective computes "
                "its own loss, and takes an optax optimizer."
            )
        objective = FunctionObjective(function, params, mesh)
        self.trainer = GradientTrainer(objective, Optimizer(optimizer))
        self.params, self.whole, self.arrays = objective.trained, objective.whole, function_arrays
        self.header = {"layers": None, "input_size": None}

    def digest(self, data: Any) -> str:
        return digest_of_arrays(function_arrays(data))

    def prepare(self, first: Any, key: Array) -> None:
        return

    def checker(self, metrics: Mapping[str, Any]) -> FunctionChecker:
        return FunctionChecker()


def task_of(
    model: Any, optimizer: Any, params: Params, **options: Any
) -> NetworkTask | FunctionTask:
    """`options` are those of `fit` that concern the model."""
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(model, Network):
        return NetworkTask(model, optimizer, params, **given)
    if not takes_three(model):
        raise ValueError(
            "model must be a Network(...), or an objective (params, batch, key) -> loss, but got "
            f"{model!r}. To train a flax or equinox model, call it inside such a function."
        )
    return FunctionTask(model, optimizer, params, **given)
