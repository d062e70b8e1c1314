"""Recurrent networks in JAX, trained by solving for the adjoint."""

from jax_bptt import analysis, cells, classic, interop, losses, testing
from jax_bptt.cells import GRU, LSTM, Cell, Elman, Leaky, LearnedState, StateSpace
from jax_bptt.engine.scan import scan
from jax_bptt.identification.identify import identify
from jax_bptt.identification.plant import Plant
from jax_bptt.network.batch import Batch
from jax_bptt.network.gradient import adjoint, evaluate, value_and_grad
from jax_bptt.network.layers import Bidirectional, Dense, Dropout, Embed, Last
from jax_bptt.network.methods import BPTT
from jax_bptt.network.model import Network
from jax_bptt.network.parallel import Parallel
from jax_bptt.network.rtrl import RTRL
from jax_bptt.training.batching import pad, windows
from jax_bptt.training.fit import fit
from jax_bptt.training.job import Diverged, Interrupted
from jax_bptt.training.levenberg import levenberg_marquardt
from jax_bptt.training.online import online_trainer
from jax_bptt.training.saving import load, save
from jax_bptt.training.trainer import trainer

__all__ = [
    "BPTT",
    "GRU",
    "LSTM",
    "RTRL",
    "Batch",
    "Bidirectional",
    "Cell",
    "Dense",
    "Diverged",
    "Dropout",
    "Elman",
    "Embed",
    "Interrupted",
    "Last",
    "Leaky",
    "LearnedState",
    "Network",
    "Parallel",
    "Plant",
    "StateSpace",
    "adjoint",
    "analysis",
    "cells",
    "classic",
    "evaluate",
    "fit",
    "identify",
    "interop",
    "levenberg_marquardt",
    "load",
    "losses",
    "online_trainer",
    "pad",
    "save",
    "scan",
    "testing",
    "trainer",
    "value_and_grad",
    "windows",
]
