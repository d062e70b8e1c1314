"""Models from and to other frameworks, which are imported only when they are used."""

from jax_bptt.interop.onnx_export import to_onnx
from jax_bptt.interop.torch_import import from_torch

__all__ = ["from_torch", "to_onnx"]
