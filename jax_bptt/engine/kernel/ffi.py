"""The function that XLA calls, and compiling it in this process.

XLA's foreign function interface is a C header, xla/ffi/api/c_api.h. A test holds the
offsets here against the installed one.
"""

import contextlib
import ctypes
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import llvmlite.binding as llvm
from llvmlite import ir

from jax_bptt.engine.kernel.builder import (
    BYTE,
    INT,
    LONG,
    POINTER,
    VOID,
    Builder,
    Module,
    Pointer,
    Value,
)
from jax_bptt.engine.kernel.machine import Machine
from jax_bptt.engine.kernel.threads import LINE, WORDS_PER_PART, Team, flushing_denormals

OFFSETS = {
    "CallFrame": {"extension_start": 8, "api": 16, "ctx": 24, "args.args": 72, "rets.rets": 112},
    "Api": {"XLA_FFI_Error_Destroy": 64, "XLA_FFI_ThreadPool_Schedule": 136},
    "Buffer": {"data": 24, "dims": 40},
    "Metadata_Extension": {"extension_base.type": 8, "metadata": 24},
    "Metadata": {"api_version.major_version": 24, "api_version.minor_version": 28, "traits": 32},
}
METADATA = 1
_HUGE_PAGE, _MADV_HUGEPAGE = 2**21, 14

# A call's record is in words of 8 bytes: these counters, those of each part, then the arrays.
_USERS, _JOINED, _STEPS, _PARTS = 0, 1, 2, LINE

handlers: dict[str, int] = {}
_lock = threading.Lock()


class Signature(NamedTuple):
    """The first operand is the number of steps, and the others are arrays.

    Attributes:
        operands: the names of those arrays.
        results: the names of the results.
        large: the results that are flat arrays of words, and may be large.
        parts: the threads that can share a call.
        steps_for_help: the length from which it pays to wake them.
    """

    operands: Sequence[str]
    results: Sequence[str]
    large: Sequence[str]
    parts: int
    steps_for_help: int


Body = Callable[[Builder, dict[str, Pointer], Value, Team], None]
"""Writes what each thread does, given the arrays by name and the number of steps."""


def register(signature: Signature, body: Body, machine: Machine) -> str:
    """The name of XLA's target for this code. The same code is compiled only once.

    The name is a hash of the code, because it outlives the process in JAX's persistent cache.
    """
    module = Module()
    _handler(module, signature, _worker(module, signature, body))
    text = str(module.ir)
    digest = hashlib.sha256(f"{machine.cpu} {machine.features} {text}".encode()).hexdigest()
    name = f"jax_bptt_{digest[:32]}"
    with _lock:
        if name not in handlers:
            address = _compile(text, machine)
            capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(address))
            jax.ffi.register_ffi_target(name, capsule, platform="cpu")
            handlers[name] = address
    return name


def _compile(text: str, machine: Machine) -> int:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple()
    processor = target.create_target_machine(machine.cpu, machine.features, opt=2, jit=True)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(processor, tuning)
    passes.getModulePassManager().run(module, passes)
    engine = llvm.create_mcjit_compiler(module, processor)
    engine.finalize_object()
    address = engine.get_function_address("handler")
    # XLA never forgets a target, and a late helper may still run while Python shuts down.
    engine.detach()
    module.detach()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(module))
    return address


def _worker(module: Module, signature: Signature, body: Body) -> Any:
    """What each thread runs. The last one to leave frees the record."""
    b = module.function("worker", VOID, [POINTER])
    record = b.arguments[0].to(LONG)
    names, first = [*signature.operands, *signature.results], _first_array(signature)
    arrays = {name: (record + first + i).pointee() for i, name in enumerate(names)}
    team = Team(b, record + _PARTS, signature.parts, _add(record + _JOINED, 1))
    with flushing_denormals(b):
        body(b, arrays, (record + _STEPS).load(), team)
    with b.when(_add(record + _USERS, -1).equals(1)):
        b.external("free", VOID, record)
    b.ir.ret_void()
    return b.function


def _handler(module: Module, signature: Signature, worker: Any) -> None:
    b = module.function("handler", POINTER, [POINTER])
    frame = b.arguments[0]
    with _asked_for_metadata(b, frame) as metadata:
        for field, value in zip(OFFSETS["Metadata"], (0, 3, 0)):
            _field(metadata, "Metadata", field).store(b.constant(value, INT))
        b.ir.ret(POINTER(None))

    def buffers(field: str, count: int) -> list[Pointer]:
        table = _field(frame, "CallFrame", field).pointee(LONG)
        return [(table + i).pointee() for i in range(count)]

    count, *operands = buffers("args.args", 1 + len(signature.operands))
    results, first = buffers("rets.rets", len(signature.results)), _first_array(signature)
    steps = _data(count).to(INT).load().cast("sext", LONG)
    words = -(-(first + len(operands) + len(results)) // LINE) * LINE
    raw = b.external("aligned_alloc", POINTER, b.index(8 * LINE), b.index(8 * words)).raw
    record = Pointer(b, raw, LONG)
    record.clear(2 * first)
    for i, buffer in enumerate([*operands, *results]):
        (record + first + i).store(_data(buffer))
    _ask_for_huge_pages(b, [results[signature.results.index(name)] for name in signature.large])
    helpers = (steps >= signature.steps_for_help).where(signature.parts - 1, 0)
    (record + _USERS).store(helpers + 1)
    (record + _STEPS).store(steps)
    with b.loop(0, helpers):
        context = _field(frame, "CallFrame", "ctx").pointee()
        error = _ask(b, frame, "XLA_FFI_ThreadPool_Schedule", context, Pointer(b, worker), record)
        with b.when(_is_set(error)):  # There is no pool.
            _ask(b, frame, "XLA_FFI_Error_Destroy", error)
            _add(record + _USERS, -1)
    b.ir.call(worker, [record.raw])
    b.ir.ret(POINTER(None))


@contextlib.contextmanager
def _asked_for_metadata(b: Builder, frame: Pointer) -> Iterator[Pointer]:
    """XLA calls a handler once to learn its version."""
    extension = _field(frame, "CallFrame", "extension_start").pointee()
    with b.when(_is_set(extension)):
        kind = _field(extension, "Metadata_Extension", "extension_base.type").to(INT).load()
        with b.when(kind.equals(METADATA)):
            yield _field(extension, "Metadata_Extension", "metadata").pointee()


def _ask_for_huge_pages(b: Builder, buffers: list[Pointer]) -> None:
    """Large buffers are fresh memory on every call, and small pages are slow to touch first.

    XLA lays them side by side, so it is their sum that must be large.
    """
    sizes = [4 * _field(buffer, "Buffer", "dims").pointee(LONG).load() for buffer in buffers]
    with b.when(sum(sizes[1:], sizes[0]) >= 2 * _HUGE_PAGE):
        for buffer, size in zip(buffers, sizes):
            start = Value(b, _data(buffer).raw).cast("ptrtoint", LONG)
            first = start & -4096
            b.external("madvise", INT, first, start + size - first, INT(_MADV_HUGEPAGE))


def _ask(b: Builder, frame: Pointer, name: str, *fields: Pointer) -> Pointer:
    """Call one of XLA's functions, which takes its size, no extension and then the fields."""
    record = b.variable(LONG, 2 + len(fields))
    for i, word in enumerate([b.index(8 * (2 + len(fields))), b.index(0), *fields]):
        (record + i).store(word)
    entry = _field(_field(frame, "CallFrame", "api").pointee(), "Api", name)
    function = b.ir.load(entry.raw, typ=ir.FunctionType(POINTER, [POINTER]).as_pointer())
    return Pointer(b, b.ir.call(function, [record.raw]))


def _first_array(signature: Signature) -> int:
    return _PARTS + signature.parts * WORDS_PER_PART


def _field(struct: Pointer, kind: str, name: str) -> Pointer:
    return struct.to(BYTE) + OFFSETS[kind][name]


def _data(buffer: Pointer) -> Pointer:
    return _field(buffer, "Buffer", "data").pointee()


def _is_set(pointer: Pointer) -> Value:
    return Value(pointer.b, pointer.b.ir.icmp_unsigned("!=", pointer.raw, POINTER(None)))


def _add(counter: Pointer, change: int) -> Value:
    """Add atomically, and give the value before."""
    return Value(counter.b, counter.b.ir.atomic_rmw("add", counter.raw, LONG(change), "acq_rel"))
