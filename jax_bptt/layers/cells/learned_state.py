"""A learnable initial state, for any cell."""

import dataclasses

from jax import Array

from jax_bptt.layers.cells.cell import Cell
from jax_bptt.layers.contexts import Params, State


@dataclasses.dataclass(frozen=True, eq=False)
class LearnedState(Cell):
    """`cell`, with its initial state among the weights: `{"cell": ..., "state": ...}`.

    Examples:
        >>> model = jb.Network(jb.LearnedState(jb.GRU(3)))
        >>> model.init(jax.random.key(0), 1)[0]["state"].shape
        (3,)
    """

    size: int = dataclasses.field(init=False, repr=False)
    cell: Cell

    def __post_init__(self) -> None:
        if not isinstance(self.cell, Cell):
            raise ValueError(f"LearnedState takes a cell, such as GRU(8), but got {self.cell!r}.")
        object.__setattr__(self, "size", self.cell.size)

    def init(self, key: Array, input_size: int) -> Params:
        params = self.cell.init(key, input_size)
        return {"cell": params, "state": self.cell.initial_state(params)}

    def initial_state(self, params: Params) -> State:
        return params["state"]

    def step(self, params: Params, state: State, inputs: Array) -> State:
        return self.cell.step(params["cell"], state, inputs)

    def output(self, params: Params, state: State, inputs: Array) -> Array:
        return self.cell.output(params["cell"], state, inputs)

    def add_noise(self, params: Params, state: State, key: Array) -> State:
        return self.cell.add_noise(params["cell"], state, key)
