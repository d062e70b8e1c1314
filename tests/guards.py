"""A stand-in for XLA that calls a kernel with a page of forbidden memory beside every buffer.

A stray read or write kills the process. Results and scratch start as NaN, so a value that
is read before it is written shows too.
"""

import concurrent.futures
import ctypes
import functools
import mmap

import jax
import numpy as np

from jax_bptt.engine.kernel import ffi

_POINTER = ctypes.c_void_p
_FUNCTION = ctypes.CFUNCTYPE(_POINTER, _POINTER)
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = [_POINTER, ctypes.c_size_t, ctypes.c_int]


def guarded_call(name, types):
    """In place of `jax.ffi.ffi_call`.

    It runs the kernel twice. The first time the buffers end at a guard, and helpers come.
    The second time they start at one, and the caller is alone. The bits must be the same.
    """

    def run(*operands):
        first, second = (_run(name, types, operands, at_end) for at_end in (True, False))
        for a, b in zip(first, second):
            np.testing.assert_array_equal(a, b)
        return first

    return functools.partial(jax.pure_callback, run, types)


def _guarded(shape, dtype, at_end):
    size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    memory[:] = 255
    for guard in (0, page + room):
        assert _protect(memory.ctypes.data + guard, page, 0) == 0
    start = page + room - size if at_end else page
    return memory[start : start + size].view(dtype).reshape(shape)


def _run(name, types, operands, at_end):
    given = [_guarded(x.shape, x.dtype, at_end) for x in operands]
    results = [_guarded(t.shape, t.dtype, at_end) for t in types]
    for copy, x in zip(given, operands):
        copy[...] = x
    alive = []

    def words(values):
        alive.append(np.array(values, np.uint64))
        return alive[-1].ctypes.data

    def struct(kind, fields):
        values = {ffi.OFFSETS[kind][field] // 8: value for field, value in fields.items()}
        return words([values.get(i, 0) for i in range(32)])

    def buffers(arrays):
        fields = ({"data": x.ctypes.data, "dims": words(x.shape)} for x in arrays)
        return words([struct("Buffer", x) for x in fields])

    def schedule(request):
        _, _, _, task, argument = (ctypes.c_uint64 * 5).from_address(request)
        if at_end:
            pool.submit(_FUNCTION(task), argument)
        return None if at_end else 1  # An error, as from an XLA without a pool.

    calls = {"XLA_FFI_ThreadPool_Schedule": schedule, "XLA_FFI_Error_Destroy": lambda _: None}
    calls = {field: _FUNCTION(function) for field, function in calls.items()}
    api = struct("Api", {field: ctypes.cast(f, _POINTER).value for field, f in calls.items()})
    frame = {"api": api, "args.args": buffers(given), "rets.rets": buffers(results)}
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert _FUNCTION(ffi.handlers[name])(struct("CallFrame", frame)) is None
    for copy, x in zip(given, operands):
        np.testing.assert_array_equal(copy, x)
    return [np.array(x) for x in results]
