"""Which equations of a step the kernel takes, and which XLA runs ahead of it or after it."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jax_bptt.engine import plan
from jax_bptt.engine.graph import Graph, aval, size_in_bytes, variables
from jax_bptt.engine.kernel.loop import Loop
from jax_bptt.engine.kernel.nodes import Unsupported
from jax_bptt.engine.kernel.primitives import ELEMENTWISE, MATRIX_LAYOUT_RULES
from jax_bptt.engine.kernel.translate import Known, Translator
from jax_bptt.engine.kernel.values import Value
from jax_bptt.engine.recurrence import Recurrence
from jax_bptt.engine.tracing import is_weight_product


class Division(NamedTuple):
    """A step in three parts.

    Attributes:
        inner: the kernel's part. Its inputs include what is made ahead, such as noise, and
            its outputs include what is needed after it.
        rows: the rows of the batch.
        input_axes: where each of the inner inputs has time.
        output_axes: the same for its outputs, or `None` for one that is summed over time.
        outer_bytes: the memory that one step of the other two parts takes.
    """

    inner: Recurrence
    rows: int
    input_axes: Sequence[int]
    output_axes: Sequence[int | None]
    outer_bytes: int


def stays_in_step(graph: Graph, inputs: set[Var]) -> set[Var]:
    """The invariant values that the kernel gets for nothing, and XLA need not compute.

    Those are arrays filled with one number, and weights that are only cut, joined and
    transposed on their way to a product.
    """
    varying, filled, zeros = graph.reached(inputs), set[Var](), set[Var]()
    readers: dict[Var, list[JaxprEqn]] = collections.defaultdict(list)
    for eqn in graph.eqns:
        if eqn.primitive.name == "broadcast_in_dim" and filled.issuperset(variables(eqn.invars)):
            filled.update(eqn.outvars)
            zeros.update(eqn.outvars if getattr(eqn.invars[0], "val", 1) == 0 else ())
        for v in variables(eqn.invars):
            readers[v].append(eqn)
    matrices = set[Var]()

    def is_matrix(v: Var, eqn: JaxprEqn) -> bool:
        multiplies = is_weight_product(eqn, [v]) and not varying.isdisjoint(eqn.outvars)
        return multiplies or matrices.issuperset(eqn.outvars)

    def only_multiplies(v: Var) -> bool:
        return aval(v).ndim == 2 and all(is_matrix(v, eqn) for eqn in readers[v])

    for eqn in reversed(graph.eqns):
        rearranges = eqn.primitive.name in MATRIX_LAYOUT_RULES and eqn.primitive.name != "pad"
        if (
            rearranges
            and varying.isdisjoint(eqn.outvars)
            and all(map(only_multiplies, eqn.outvars))
        ):
            matrices.update(eqn.outvars)
    # A matrix of zeros is left out of a product. Any other must be an array of weights.
    in_products = {v for v in filled if any(is_matrix(v, eqn) for eqn in readers[v])}
    return matrices | (filled - in_products) | zeros


def divide(whole: Recurrence) -> Division:
    """Try each number of rows that the state's shape suggests. The first obstacle is the reason."""
    obstacles = []
    for rows in _possible_rows(whole):
        try:
            return _divide(whole, rows)
        except Unsupported as obstacle:
            obstacles.append(obstacle)
    raise obstacles[0]


def _possible_rows(whole: Recurrence) -> list[int]:
    leaves = [*whole.state] or [*whole.inputs, *whole.outputs]
    shape = aval(max(leaves, key=lambda v: size_in_bytes([v]))).shape if leaves else ()
    rows = max([1, *shape[:1]])
    if whole.options.axis:
        return [rows]
    return list(dict.fromkeys([rows, 1] if len(shape) > 1 else [1, rows]))


def _divide(whole: Recurrence, rows: int) -> Division:
    graph, options = whole.graph, whole.options
    known, ahead, after = _translate(whole, Translator(rows))
    given = {*whole.weights, *whole.inputs, *ahead}
    inside = (graph.reached(whole.state) | {*whole.outputs}) - after - given

    def axis_of(v: Var, late: set[Var]) -> int | None:
        if v in late or v not in whole.outputs:
            return 0
        if options.total and isinstance(known[v], Value) and aval(v).dtype != bool:
            return None
        return options.axis if Loop.can_output(known[v], options.axis) else 0

    # A sum over the rows cannot be handed on step by step, so XLA takes the sum too.
    while True:
        later = graph.needs(whole.outputs, inside | given)
        late = {v for eqn in later for v in variables(eqn.invars)}
        axes = {
            v: axis_of(v, late) for v in graph.reads(whole.outputs, inside | given) if v in inside
        }
        mixed = {v for v, axis in axes.items() if axis == 0 and not Loop.can_output(known[v], 0)}
        if not mixed:
            break
        inside -= mixed

    results = [*whole.next_state, *axes]
    read = graph.reads(results, given)
    weights, inputs = ([v for v in read if (v in whole.weights) == side] for side in (True, False))
    inner = dataclasses.replace(
        whole,
        graph=Graph(graph.needs(results, given)),
        weights=weights,
        inputs=inputs,
        outputs=[*axes],
    )
    input_axes = [0 if v in ahead else options.axis for v in inputs]
    handed = [*(v for v in inputs if v in ahead), *(v for v in axes if v in late)]
    outside = graph.needs(ahead.intersection(inputs), whole.arguments)
    if not (options.total and all(aval(v).shape == () for v in whole.outputs)):
        outside += later  # Otherwise `totals` takes them a block at a time.
    return Division(inner, rows, input_axes, [*axes.values()], _held(whole, handed, outside))


def _held(whole: Recurrence, handed: Sequence[Var], outside: Sequence[JaxprEqn]) -> int:
    """What crosses to or from XLA in one step, and memory for a few of its largest values."""
    values = {*handed, *(v for eqn in outside for v in eqn.outvars)} - _invariant(whole)
    return size_in_bytes(handed) + 3 * max([0, *(size_in_bytes([v]) for v in values)])


def _invariant(whole: Recurrence) -> set[Var]:
    computed = {v for eqn in whole.graph.eqns for v in eqn.outvars}
    return computed - whole.graph.reached([*whole.state, *whole.inputs])


def _translate(whole: Recurrence, translator: Translator) -> tuple[Known, set[Var], set[Var]]:
    """What the kernel can compute or read, what must be made ahead, and what must come after."""
    graph, names = whole.graph, map(str, itertools.count())
    known: Known = {v: translator.state(next(names), v) for v in whole.state}
    chained = graph.reached(whole.state)
    in_recurrence = {v for eqn in graph.needs(whole.next_state) for v in eqn.outvars}
    ahead, after = set[Var](), set[Var]()

    def read(some: Sequence[Var], axis: int | None) -> None:
        for v in some:
            with contextlib.suppress(Unsupported):
                known[v] = translator.read(next(names), v, axis)

    def shrinks_noise(eqn: JaxprEqn) -> bool:
        """It goes with what it reads, and so a mask is handed over in place of random bits."""
        own = [v for v in variables(eqn.invars) if v not in constant]
        smaller = size_in_bytes(eqn.outvars) <= size_in_bytes(own)
        return eqn.primitive.name in ELEMENTWISE and ahead.issuperset(own) and smaller and bool(own)

    def is_wide_read_out(eqn: JaxprEqn) -> bool:
        is_late = eqn.primitive.name == "dot_general" and in_recurrence.isdisjoint(eqn.outvars)
        return is_late and whole.options.total and plan.is_wide(aval(eqn.invars[1]).shape)

    constant = _invariant(whole) | {v for v in whole.weights if aval(v).size == 1}
    read(whole.weights, None)
    read(whole.inputs, whole.options.axis)
    for eqn in graph.eqns:
        if is_wide_read_out(eqn) or not after.isdisjoint(variables(eqn.invars)):
            after.update(eqn.outvars)
            continue
        try:
            if not shrinks_noise(eqn):
                known.update(zip(eqn.outvars, translator.equation(eqn, known)))
                continue
        except Unsupported:
            if not in_recurrence.isdisjoint(chained.intersection(eqn.outvars)):
                raise
        if chained.isdisjoint(eqn.outvars):
            ahead.update(eqn.outvars)
            read(eqn.outvars, 0)
        else:
            after.update(eqn.outvars)
    return known, ahead, after
