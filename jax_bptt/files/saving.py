"""`save` and `load`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_bptt.files import archive
from jax_bptt.files.archive import PathLike
from jax_bptt.files.description import Custom, describe, rebuild
from jax_bptt.layers.contexts import Params
from jax_bptt.layers.protocol import Size
from jax_bptt.network.model import Network
from jax_bptt.network.shapes import input_size_of, shapes_of


def save(path: PathLike, model: Network, params: Params, input_size: Size = None) -> None:
    """Write a network and its weights to one `.npz` file, with no pickle.

    If writing fails, a file that was there stays whole. `input_size` is that of
    `model.init`, and is needed only if the weights do not tell it.

    Examples:
        >>> model = jb.Network(jb.LSTM(4), jb.Dense(1))
        >>> jb.save("model.npz", model, model.init(jax.random.key(0), 2))
        >>> jb.load("model.npz")[0] == model
        True
    """
    if not isinstance(model, Network):
        raise ValueError(f"Expected a path, a Network and its weights, but got {model!r} second.")
    header = model_header(model, input_size_of(model, params, input_size))
    archive.write(path, "model", header, archive.named_leaves("params", params))


def load(path: PathLike, custom: Custom = ()) -> tuple[Network, Params]:
    """The network and the weights that `save` wrote, or a checkpoint's. No code from the file runs.

    Weights keep their dtypes: float64 ones come as NumPy arrays unless JAX has float64 on.

    Args:
        path: the file.
        custom: your own cell classes and activations, as a list or by name.
    """
    header, arrays = archive.read(path, "model", "checkpoint")
    if header.get("layers", ()) is None:
        raise archive.FileError(
            f"{path} is the checkpoint of an objective, and has no Network. The call of fit that "
            "wrote it gives its weights, and so does np.load, under the names params/..."
        )
    with archive.explaining_damage(path):
        model = rebuild(header["layers"], custom)
        params = archive.restore("params", shapes_of(model, header["input_size"]).params, arrays)
    return model, jax.tree.map(_on_device, params)


def model_header(model: Network, input_size: Size) -> dict[str, Any]:
    """What `load` needs besides the weights."""
    return {"layers": describe(model), "input_size": input_size}


def _on_device(x: np.ndarray) -> Any:
    return jnp.asarray(x) if jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype else x
