"""The processor that kernels are compiled for, and whether there can be any here."""

import functools
import importlib.util
import os
import platform
import re
import sys
from pathlib import Path
from typing import NamedTuple

import jax

from jax_bptt.engine.kernel.nodes import Unsupported

FFI_VERSIONS = frozenset({(0, 3), (0, 4), (0, 5), (0, 6)})
_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")


class Machine(NamedTuple):
    """What the generated code may use.

    Attributes:
        cpu: LLVM's name for the processor.
        features: its instruction sets, as LLVM lists them.
        lanes: the floats in a vector.
        panel: the vectors in one row of a product's register tile.
        threads: the cores that a call may use.
    """

    cpu: str
    features: str
    lanes: int
    panel: int
    threads: int = 1

    def vectors(self, width: int) -> int:
        return -(-width // self.lanes)

    def padded(self, width: int) -> int:
        return self.vectors(width) * self.lanes


def host() -> Machine:
    """This machine. It raises `Unsupported` if the machine cannot run a kernel."""
    if (backend := jax.default_backend()) != "cpu":
        raise Unsupported(f"it runs on a CPU only, and JAX's default device is a {backend}")
    processor, devices = _processor(), jax.sharding.get_abstract_mesh().size or 1
    return processor._replace(threads=max(1, len(os.sched_getaffinity(0)) // devices))


@functools.cache
def _processor() -> Machine:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise Unsupported(f"it needs x86-64 Linux, not {platform.machine()} {sys.platform}")
    if importlib.util.find_spec("llvmlite") is None:
        raise Unsupported("llvmlite is not installed")
    if (version := ffi_version()) not in FFI_VERSIONS:
        raise Unsupported(f"it does not know version {version} of XLA's foreign function interface")
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features()
    for needed, lanes, panel in ((_AVX512, 16, 4), (_AVX2, 8, 2)):
        if all(features.get(name) for name in needed):
            return Machine(llvm.get_host_cpu_name(), features.flatten(), lanes, panel)
    raise Unsupported("it needs a processor with AVX2 or AVX-512")


def ffi_header() -> Path:
    return Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")


def ffi_version() -> tuple[int, ...]:
    """The version that the installed jaxlib's header states, or () if it has none."""
    text = ffi_header().read_text("utf-8") if ffi_header().exists() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text)))
