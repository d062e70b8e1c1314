"""One step's equations and initial weights. No loops, no derivatives."""

from jax_bptt.cells.base import Cell, Layer, affine
from jax_bptt.cells.gated import GRU, LSTM, Elman
from jax_bptt.cells.leaky import Leaky
from jax_bptt.cells.learned_state import LearnedState

__all__ = ["GRU", "LSTM", "Cell", "Elman", "Layer", "Leaky", "LearnedState", "affine"]
