"""A linear system with a small network beside it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_bptt.layers.cells.cell import Cell
from jax_bptt.layers.contexts import Params
from jax_bptt.layers.settings import require_count
from jax_bptt.layers.stateless import unit_gain


@dataclasses.dataclass(frozen=True, eq=False)
class StateSpace(Cell):
    """x(k) = A x(k-1) + B u(k) + c + V tanh(W x(k-1) + U u(k) + b).

    `V` starts at zero, so the cell starts linear, and with no `hidden` units it stays so.
    Follow it with `Dense` for the outputs.

    Examples:
        >>> cell = jb.StateSpace(1, hidden=4)
        >>> params = cell.from_linear(jax.random.key(0), A=[[0.5]], B=[[1.0]])
        >>> print(jb.Network(cell).apply((params,), jnp.ones((1, 3, 1)))[0].ravel())
        [1.   1.5  1.75]
    """

    hidden: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(self, "hidden", least=0)

    def init(self, key: Array, input_size: int) -> Params:
        key_b, key_rest = jax.random.split(key)
        A, B = jnp.diag(jnp.linspace(0.5, 0.9, self.size)), unit_gain(key_b, self.size, input_size)
        return self.from_linear(key_rest, A, B / 3)

    def from_linear(self, key: Array, A: Any, B: Any, c: Any = None) -> Params:
        """Weights that are exactly this linear model, such as one trained with `hidden=0`."""
        A, B = jnp.asarray(A, float), jnp.asarray(B, float)
        c = jnp.zeros(self.size) if c is None else jnp.asarray(c, float)
        n, inputs = self.size, B.shape[-1]
        if (A.shape, B.shape, c.shape) != ((n, n), (n, inputs), (n,)):
            raise ValueError(
                f"{self} needs A {(n, n)}, B ({n}, inputs) and c {(n,)}, "
                f"but got {A.shape}, {B.shape} and {c.shape}."
            )
        key_w, key_b = jax.random.split(key)
        W, U = jnp.split(0.7 * unit_gain(key_w, self.hidden, n + inputs), [n], 1)
        b = jax.random.uniform(key_b, (self.hidden,), minval=-1)
        return {"A": A, "B": B, "c": c, "W": W, "U": U, "b": b, "V": jnp.zeros((n, self.hidden))}

    def step(self, params: Params, state: Array, inputs: Array) -> Array:
        p = params
        # One product gives the linear part and the hidden units' drive.
        weights = jnp.block([[p["A"], p["B"]], [p["W"], p["U"]]])
        z = jnp.concatenate([state, inputs]) @ weights.T + jnp.concatenate([p["c"], p["b"]])
        linear, drive = jnp.split(z, [self.size])
        return linear + jnp.tanh(drive) @ p["V"].T
