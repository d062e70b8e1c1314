"""`save` and `load`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_bptt.cells.base import Params
from jax_bptt.network.model import Network
from jax_bptt.network.shapes import input_size_of, params_like
from jax_bptt.training import archive
from jax_bptt.training.archive import PathLike
from jax_bptt.training.description import Custom, describe, rebuild


def save(path: PathLike, model: Network, params: Params) -> None:
    """Write a network and its weights to one `.npz` file, with no pickle.

    If writing fails, a file that was there stays whole.

    Examples:
        >>> model = jb.Network(jb.LSTM(4), jb.Dense(1))
        >>> jb.save("model.npz", model, model.init(jax.random.key(0), 2))
        >>> jb.load("model.npz")[0] == model
        True
    """
    if not isinstance(model, Network):
        raise ValueError(f"Expected a path, a Network and its weights, but got {model!r} second.")
    header = model_header(model, input_size_of(model.layers, params))
    archive.write(path, "model", header, archive.named_leaves("params", params))


def load(path: PathLike, custom: Custom = ()) -> tuple[Network, Params]:
    """The network and the weights that `save` wrote, or a checkpoint's. No code from the file runs.

    Weights keep their dtypes: float64 ones come as NumPy arrays unless JAX has float64 on.

    Args:
        path: the file.
        custom: your own cell classes and activations, as a list or by name.
    """
    header, arrays = archive.read(path, "model", "checkpoint")
    with archive.explaining_damage(path):
        model = rebuild(header["layers"], custom)
        params = archive.restore("params", params_like(model.layers, header["input_size"]), arrays)
    return model, jax.tree.map(_on_device, params)


def model_header(model: Network, input_size: int) -> dict[str, Any]:
    """What `load` needs besides the weights."""
    return {"layers": describe(model), "input_size": input_size}


def _on_device(x: np.ndarray) -> Any:
    return jnp.asarray(x) if jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype else x
