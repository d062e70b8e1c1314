"""Models from and to other frameworks, which are imported only when they are used."""

from jax_bptt.interop.from_torch import from_torch
from jax_bptt.interop.to_onnx import to_onnx

__all__ = ["from_torch", "to_onnx"]
