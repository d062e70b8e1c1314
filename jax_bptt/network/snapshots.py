"""Sparing a function another trace, where nothing that it can read has changed.

A snapshot holds a function's code, and the values of its closure and of the globals that it names.
It is taken only of things that are known to hide no state. Anything else is traced again.
"""

import dis
import functools
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from jax_bptt.engine.fingerprint import digest_of_arrays
from jax_bptt.layers.protocol import Layer
from jax_bptt.network.batch import is_concrete

Result = TypeVar("Result")

_LIBRARIES = {"jax", "jax_bptt", "optax", "numpy", "math", "functools", "abc"}
_BUILTINS = abs, all, any, dict, enumerate, float, int, len, list, map, max, min, range, sum, super
_BUILTIN_NAMES = {x.__name__ for x in (*_BUILTINS, bool, complex, isinstance, reversed, tuple, zip)}
_PLAIN = type(None), bool, int, float, complex, str
_MOST_PARTS = 1000


class _Hidden(Exception):
    """It may have state that a snapshot would miss."""


def cached_by_snapshot(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function(thing, *rest)`, where `rest` is hashable and `thing` is a function or a layer."""
    results: dict[Hashable, Result] = {}

    def cached(thing: Any, *rest: Hashable) -> Result:
        try:
            key = _snapshot(thing, {}), rest
        except _Hidden:
            return function(thing, *rest)
        if (result := results.get(key)) is None:
            if len(results) >= 256:
                results.clear()
            result = results[key] = function(thing, *rest)
        return result

    return cached


def _snapshot(x: Any, seen: dict[int, Any]) -> Any:
    if type(x) in _PLAIN:
        return repr(x)
    if id(x) in seen:
        return seen[id(x)][0]
    seen[id(x)] = len(seen), x
    if len(seen) > _MOST_PARTS:
        raise _Hidden
    if isinstance(x, np.generic | np.ndarray | jax.Array) and is_concrete(x):
        if type(x) is np.ma.MaskedArray or getattr(x.dtype, "kind", "O") == "O":
            raise _Hidden
        return type(x), x.shape, getattr(x, "weak_type", None), digest_of_arrays(x)
    return x if _is_from_library(x) else tuple(_snapshot(part, seen) for part in _parts(x))


def _parts(x: Any) -> list[Any]:
    if type(x) in (tuple, list) and len(x) < _MOST_PARTS:
        return [type(x).__name__, *x]
    if type(x) is dict and len(x) < _MOST_PARTS:
        return ["dict", *x, *x.values()]
    if type(x) is functools.partial:
        return ["partial", x.func, x.args, x.keywords]
    if type(x) is types.FunctionType:
        names = _globals_read(x.__code__)
        if not all(name in x.__globals__ or name in _BUILTIN_NAMES for name in names):
            raise _Hidden
        read = {name: x.__globals__[name] for name in sorted(names) if name in x.__globals__}
        return [x.__code__, read, x.__closure__, x.__defaults__, x.__kwdefaults__, vars(x)]
    if type(x) is types.CellType and x != types.CellType():
        return [x.cell_contents]
    if isinstance(x, Layer):
        return [vars(x), type(x)]
    if isinstance(x, type) and issubclass(x, Layer):
        called = "__call__", "__getattr__", "__getitem__"
        own = vars(x).items()
        return [
            {k: v for k, v in own if k in called or not k.startswith(("__", "_abc"))},
            x.__bases__,
        ]
    raise _Hidden


def _is_from_library(x: Any) -> bool:
    if isinstance(x, types.CodeType):
        return True
    if isinstance(x, types.ModuleType):
        return x.__name__.partition(".")[0] in _LIBRARIES
    module, name = getattr(x, "__module__", None) or "", getattr(x, "__name__", "")
    is_listed = module.partition(".")[0] in _LIBRARIES
    return is_listed and getattr(sys.modules.get(module), name, None) is x


@functools.lru_cache(maxsize=1024)
def _globals_read(code: types.CodeType) -> frozenset[str]:
    reading = "LOAD_GLOBAL", "LOAD_NAME"
    steps = list(dis.get_instructions(code))
    names = {step.argval for step in steps if step.opname in reading}
    names |= {"an import" for step in steps if step.opname == "IMPORT_NAME"}
    inner = (_globals_read(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return frozenset(names).union(*inner)
