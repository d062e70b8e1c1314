"""The cells, and what a cell of your own is made from."""

from jax_bptt.layers.cells.cell import Cell, affine
from jax_bptt.layers.cells.elman import Elman
from jax_bptt.layers.cells.gru import GRU
from jax_bptt.layers.cells.leaky import Leaky
from jax_bptt.layers.cells.learned_state import LearnedState
from jax_bptt.layers.cells.lru import LRU
from jax_bptt.layers.cells.lstm import LSTM
from jax_bptt.layers.cells.min_gru import MinGRU
from jax_bptt.layers.cells.state_space import StateSpace
from jax_bptt.layers.protocol import Layer

__all__ = [
    "GRU",
    "LRU",
    "LSTM",
    "Cell",
    "Elman",
    "Layer",
    "Leaky",
    "LearnedState",
    "MinGRU",
    "StateSpace",
    "affine",
]
