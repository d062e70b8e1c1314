"""Recurrent networks in JAX, trained by solving for the adjoint."""

from jax_bptt import analysis, cells, classic, interop, losses, metrics, testing
from jax_bptt.engine.scan import scan
from jax_bptt.files.saving import load, save
from jax_bptt.identification.identify import identify
from jax_bptt.identification.plant import Plant
from jax_bptt.layers.bidirectional import Bidirectional
from jax_bptt.layers.cells.cell import Cell
from jax_bptt.layers.cells.elman import Elman
from jax_bptt.layers.cells.gru import GRU
from jax_bptt.layers.cells.leaky import Leaky
from jax_bptt.layers.cells.learned_state import LearnedState
from jax_bptt.layers.cells.lru import LRU
from jax_bptt.layers.cells.lstm import LSTM
from jax_bptt.layers.cells.min_gru import MinGRU
from jax_bptt.layers.cells.state_space import StateSpace
from jax_bptt.layers.containers import Concat, Feedback, Residual, Tied
from jax_bptt.layers.pooling import Attention, Last, Mean
from jax_bptt.layers.protocol import Layer
from jax_bptt.layers.stateless import Dense, Dropout, Embed, LayerNorm, Select, Stateless
from jax_bptt.methods.bptt import BPTT
from jax_bptt.methods.gradient import adjoint, evaluate, value_and_grad
from jax_bptt.methods.parallel import Parallel
from jax_bptt.methods.rtrl import RTRL
from jax_bptt.network.batch import Batch
from jax_bptt.network.generation import generate
from jax_bptt.network.model import Network
from jax_bptt.training.data.batching import pad, windows
from jax_bptt.training.fit import fit
from jax_bptt.training.inference import predict, score
from jax_bptt.training.levenberg import levenberg_marquardt
from jax_bptt.training.online import online_trainer
from jax_bptt.training.run import Diverged, Interrupted
from jax_bptt.training.trainer import trainer

__all__ = [
    "BPTT",
    "GRU",
    "LRU",
    "LSTM",
    "RTRL",
    "Attention",
    "Batch",
    "Bidirectional",
    "Cell",
    "Concat",
    "Dense",
    "Diverged",
    "Dropout",
    "Elman",
    "Embed",
    "Feedback",
    "Interrupted",
    "Last",
    "Layer",
    "LayerNorm",
    "Leaky",
    "LearnedState",
    "Mean",
    "MinGRU",
    "Network",
    "Parallel",
    "Plant",
    "Residual",
    "Select",
    "StateSpace",
    "Stateless",
    "Tied",
    "adjoint",
    "analysis",
    "cells",
    "classic",
    "evaluate",
    "fit",
    "generate",
    "identify",
    "interop",
    "levenberg_marquardt",
    "load",
    "losses",
    "metrics",
    "online_trainer",
    "pad",
    "predict",
    "save",
    "scan",
    "score",
    "testing",
    "trainer",
    "value_and_grad",
    "windows",
]
