"""The derivation, symbol for symbol: one sequence through x(k) = f(W x(k-1)).

It stands alone, and checks the engine. docs/derivation.md has the mathematics.
"""

from jax_bptt.classic.check import GradientCheck, check_gradient
from jax_bptt.classic.dense import MAX_DENSE_ENTRIES, dE_dx, dg_dw, dg_dx
from jax_bptt.classic.scans import adjoint, forward, gradient, loss, train_step

__all__ = [
    "MAX_DENSE_ENTRIES",
    "GradientCheck",
    "adjoint",
    "check_gradient",
    "dE_dx",
    "dg_dw",
    "dg_dx",
    "forward",
    "gradient",
    "loss",
    "train_step",
]
