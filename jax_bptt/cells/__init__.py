"""One step's equations and initial weights. No loops, no derivatives."""

from jax_bptt.cells.base import Cell, Layer, affine
from jax_bptt.cells.gated import GRU, LSTM, Elman
from jax_bptt.cells.leaky import Leaky
from jax_bptt.cells.learned_state import LearnedState
from jax_bptt.cells.state_space import StateSpace

__all__ = ["GRU", "LSTM", "Cell", "Elman", "Layer", "Leaky", "LearnedState", "StateSpace", "affine"]
