"""How to run a recurrence, by rules of shape and platform. docs/architecture.md has the reasons."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
from jax.extend.core import Var

from jax_bptt.engine.graph import PRODUCTS, aval, size_in_bytes
from jax_bptt.engine.tracing import Step, is_weight_product

Choice = bool | Literal["auto"]

_MIB = 2**20
_QUICK_INNER = 256
_WIDE_WEIGHTS, _WIDE_COLUMNS, _SUMMED_BYTES = 400_000, 1024, 6 * _MIB


class Options(NamedTuple):
    """What the caller of a scan asked for.

    Attributes:
        steps: K.
        axis: where the inputs have time. So have the outputs.
        unroll: steps per iteration of the compiled loops.
        checkpoint: as in `scan`.
        total: whether the outputs are summed over time.
        kernel: as in `scan`.
    """

    steps: int
    axis: int
    unroll: int
    checkpoint: Choice
    total: bool
    kernel: Choice = False


class _Platform(NamedTuple):
    block_rows: int  # The least steps times batch rows in one weight-gradient product.
    cached_bytes: int  # A block may have more rows while each product's result stays this small.
    block_steps: int  # The longest block.
    block_bytes: int  # The most that a block's intermediate values may add up to.
    cheap_bytes: float  # Up to here, saving a product is faster than repeating it.
    wide_product: float  # From this inner size on, it is faster past `cheap_bytes` too.
    checkpoint_bytes: int  # Past this, "auto" checkpoints.


# Temporaries above 32 MiB are fresh pages on every call, and touching them costs
# as much as a product of inner size 300.
_CPU = _Platform(
    block_rows=512,
    cached_bytes=768 * 1024,
    block_steps=256,
    block_bytes=64 * _MIB,
    cheap_bytes=24 * _MIB,
    wide_product=384,
    checkpoint_bytes=192 * _MIB,
)
# Not measured: launches should dominate, so blocks are long and all that can leaves the loop.
_ACCELERATOR = _Platform(
    block_rows=16384,
    cached_bytes=16 * _MIB,
    block_steps=1024,
    block_bytes=1024 * _MIB,
    cheap_bytes=2048 * _MIB,
    wide_product=math.inf,
    checkpoint_bytes=2048 * _MIB,
)


def platform() -> _Platform:
    return _CPU if jax.default_backend() == "cpu" else _ACCELERATOR


class Plan(NamedTuple):
    """The choices for one recurrence.

    Attributes:
        block: the steps in a block.
        checkpoint: whether only each block's first state is saved.
        saved: what the forward pass keeps for the adjoint, besides the state.
    """

    block: int
    checkpoint: bool
    saved: Sequence[Var]


def choose(step: Step, state_count: int, options: Options) -> Plan:
    """The plan for a step whose first `state_count` inputs are its state.

    Where outputs and their cotangents take memory too, the plan is lean: it gives up
    about a tenth of the speed to halve the memory.
    """
    limits, steps, checkpoint = platform(), options.steps, options.checkpoint
    lean = not options.total
    eqns, state = step.graph.eqns, step.inputs[:state_count]
    operands = [e.invars[0] for e in eqns if is_weight_product(e, step.fixed)]
    rows = max([1, *(aval(v).shape[0] for v in operands)])
    inner = max([0, *(aval(v).shape[1] for v in operands)])
    products = [e.outvars[0] for e in eqns if e.primitive.name in PRODUCTS]
    widest = max([1, *(size_in_bytes([v]) for v in products)])

    chained = step.graph.reached(state)
    costly = [v for v in products if v in chained]
    costly += [e.outvars[0] for e in eqns if e.primitive.name == "random_bits"]
    state_bytes, all_bytes = (steps * size_in_bytes(vs) for vs in (state, [*state, *costly]))
    if checkpoint == "auto":
        checkpoint = state_bytes > limits.checkpoint_bytes
    cheap = all_bytes <= limits.cheap_bytes and not lean
    slow_to_repeat = rows >= 4 and inner >= limits.wide_product
    saves = checkpoint or cheap or (slow_to_repeat and all_bytes <= limits.checkpoint_bytes)

    work = size_in_bytes(v for e in eqns for v in e.outvars)
    block = max(limits.block_rows / rows, limits.cached_bytes / widest)
    block = min(block, limits.block_steps, limits.block_bytes / (work + 1))
    if lean:
        block = min(block, max(steps / 10, inner / rows))
    if checkpoint:
        # A step of a block takes about eight times the memory of a block's first state.
        block = min(math.sqrt(steps), max(block, math.sqrt(steps / 8)))

    saved = [v for v in costly if saves and v not in step.outputs[:state_count]]
    return Plan(even_block(steps, max(block, 1)), checkpoint, saved)


def even_block(steps: int, target: float) -> int:
    """A block near the target that divides the steps, if any does: a remainder compiles again."""
    near = range(math.ceil(target / 2), min(steps, int(2 * target)) + 1)
    divisors = [size for size in near if steps % size == 0]
    fallback = min(steps, round(target))
    return min(divisors, key=lambda size: abs(math.log(size / target)), default=fallback)


def do_without(kernel: Choice, obstacle: object) -> None:
    """Go on without the kernel, unless the caller insists on it."""
    if kernel is True:
        raise ValueError(
            f'kernel=True, but this loop cannot be compiled: {obstacle}. With kernel="auto" '
            "it runs as a scan."
        ) from None


def scan_is_faster(rows: int, widest: int) -> bool:
    """The kernel's vectors run along a row, so it gains nothing from rows of single numbers.

    With only a few numbers in all it gains little, and under `vmap` it is then far slower.
    """
    return widest == 1 or rows * widest <= 4


def is_wide(weights: tuple[int, ...]) -> bool:
    """Whether a read-out's weights (inner, columns) and results would leave the kernel's cache."""
    return math.prod(weights) >= _WIDE_WEIGHTS and weights[-1] >= _WIDE_COLUMNS


def steps_to_sum(steps: int, widest_bytes: int, weight_bytes: int) -> int:
    """The steps in a block of a loss.

    Each block adds to the gradient of all the weights, and each byte of a block is a fresh page
    once. The geometric mean of the weights and of all results keeps the two costs alike.
    Past `cheap_bytes`, XLA's products take fresh pages in every block.
    """
    balanced = 0.6 * math.sqrt(steps * widest_bytes * weight_bytes)
    budget = max(_SUMMED_BYTES, min(balanced, max(_CPU.cheap_bytes, weight_bytes)))
    fitting = budget / (widest_bytes + 1)
    return steps if steps <= 1.5 * fitting else even_block(steps, max(fitting, 1))


def segment(options: Options, state_bytes: int, outer_bytes: int, for_gradient: bool) -> int:
    """The steps in one call of the kernel.

    Args:
        options: what the caller asked for.
        state_bytes: the size of the state.
        outer_bytes: what XLA holds for each step, before and after the kernel.
        for_gradient: whether the adjoint will follow.
    """
    steps, checkpoint = options.steps, options.checkpoint
    fits = _CPU.cheap_bytes / (outer_bytes + 1)
    if not for_gradient:
        return steps if steps <= fits else even_block(steps, max(fits / 2, 1))
    if checkpoint == "auto":
        checkpoint = steps * (state_bytes + outer_bytes) > _CPU.checkpoint_bytes
    if not checkpoint:
        return steps
    leanest = math.sqrt(steps * state_bytes / (state_bytes + outer_bytes + 1))
    return even_block(steps, min(math.sqrt(steps), max(leanest, fits, 1)))


def saved_width(states: int, wanted: int, lines: int, inner: int, options: Options) -> float:
    """How many floats the kernel may save for each row and step, besides `states` of them.

    `wanted` would spare the adjoint all products, the largest of which has the inner size `inner`.
    `lines` is the number of rows times the number of steps. Small products with several gates
    are repeated sooner than take fresh pages. Where outputs and their cotangents take memory too,
    it saves less still.
    """
    fitting = _CPU.checkpoint_bytes / (4 * lines) - states
    small = _CPU.cheap_bytes / 2 / (4 * lines)
    if inner < _QUICK_INNER and states < wanted and states <= 2 * small:
        fitting = 2 * small - states
    return min(fitting, 3 * states + small if options.total else 1.5 * states)
