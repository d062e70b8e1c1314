"""A loop as one call of native code, on JAX arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_bptt.engine.kernel import ffi
from jax_bptt.engine.kernel.addresses import Frame
from jax_bptt.engine.kernel.builder import Builder, Pointer, Value
from jax_bptt.engine.kernel.emit import Emitter
from jax_bptt.engine.kernel.loop import Loop
from jax_bptt.engine.kernel.memory import saved_words
from jax_bptt.engine.kernel.nodes import Array
from jax_bptt.engine.kernel.operations import PACKED, SCRATCH, Map, OuterSum, Product, Schedule
from jax_bptt.engine.kernel.schedule import schedule
from jax_bptt.engine.kernel.sharing import Sharing
from jax_bptt.engine.kernel.threads import Team

_WORK_FOR_HELP = 2_000_000  # The multiply-adds that take about as long as waking a thread.
_ELEMENT_WORK = 40  # What one column of elementwise work counts as.


def call(loop: Loop, sharing: Sharing, steps: int, arrays: Mapping[str, Any]) -> dict[Any, Any]:
    """The loop's results and what it saves, by name, from its operands by name.

    The number of steps is an operand of the code, so all lengths share it.
    """
    plan = schedule(loop, sharing)
    operands, results = _operands(loop, plan), _results(loop, sharing, plan, steps)
    large = [SCRATCH, PACKED, *(saved.name for saved in loop.saves)]
    work = loop.rows * sum(map(_work, plan.operations)) + 1
    signature = ffi.Signature(operands, [*results], large, sharing.parts, _WORK_FOR_HELP // work)

    def body(b: Builder, pointers: dict[str, Pointer], steps: Value, team: Team) -> None:
        Emitter(loop, plan, team).emit(Frame(b, sharing, plan.sizes.block, pointers, steps))

    target = jax.ffi.ffi_call(ffi.register(signature, body, sharing.machine), [*results.values()])
    return dict(zip(results, target(np.int32(steps), *(arrays[name] for name in operands))))


def _operands(loop: Loop, plan: Schedule) -> list[str]:
    names = [saved.name for saved in loop.given]
    for work in [*plan.start, *plan.operations]:
        if isinstance(work, Map):
            names += [p.memory.name for p in work.loads.values() if isinstance(p.memory, Array)]
        elif isinstance(work, Product):
            names += [term.weights.name for term in work.terms]
    return list(dict.fromkeys(names))


def _results(loop: Loop, sharing: Sharing, plan: Schedule, steps: int) -> dict[str, Any]:
    rows, machine = loop.rows, sharing.machine
    shaped = [
        *((carry.last, (rows,)) for carry in loop.carries),
        *((array, (rows, steps) if array.axis else (steps, rows)) for array, _ in loop.outputs),
        *((array, (sharing.groups,)) for array, _ in loop.sums),
        *((array, (height,)) for array, height, _ in loop.outers),
    ]
    words = {saved.name: saved_words(saved, machine, rows, steps) for saved in loop.saves}
    words |= {SCRATCH: sharing.groups * plan.sizes.scratch, PACKED: plan.sizes.packed}
    return {
        **{a.name: jax.ShapeDtypeStruct((*shape, a.width), a.dtype) for a, shape in shaped},
        **{name: jax.ShapeDtypeStruct((count,), np.int32) for name, count in words.items()},
    }


def _work(operation: Any) -> int:
    """For one row and step."""
    if isinstance(operation, Product):
        return operation.width * sum(term.inner for term in operation.terms)
    each = operation.height if isinstance(operation, OuterSum) else _ELEMENT_WORK
    return operation.width * each
