"""The code by which threads share a call: phases, whose parts any thread may claim.

Every thread runs the same function. In each phase it claims its own part, and then goes
round the others until they are done, doing any that nobody has claimed. So it only ever
waits for a thread that is at work. The call ends even if no helper comes, and a late
helper finds all parts done and touches none of XLA's buffers.
"""

import contextlib
from collections.abc import Iterator

from jax_bptt.engine.kernel.builder import INT, LONG, VOID, Builder, Index, Pointer, Value

LINE = 16
"""The 8-byte words between two counters. Cache lines are fetched in pairs."""
WORDS_PER_PART = 2 * LINE
_PATIENCE = 64  # So many spins are left to a part's owner to claim it.
_SPINS = 2000  # After so many, the thread that is waited for may need this core.
_FLUSH_DENORMALS = 0x9FC0  # The MXCSR that XLA computes under.


class Team:
    """The phases of one thread.

    Args:
        b: the builder.
        counters: for each part, the phases in which it was claimed, and those that are done.
        parts: their number.
        own: this thread's part.
    """

    def __init__(self, b: Builder, counters: Pointer, parts: int, own: Value) -> None:
        self._b, self._counters, self._parts, self._own = b, counters.to(LONG), parts, own
        self._phase, self._patience = b.variable(LONG), b.variable(LONG)
        self._phase.store(b.index(0))
        self._patience.store(b.index(0))

    @contextlib.contextmanager
    def phase(self) -> Iterator[Index]:
        """The body does one part, whose number it gets. After it, all parts are done."""
        if self._parts == 1:
            yield 0
            return
        b, phase = self._b, self._phase.load()
        self._phase.store(phase + 1)
        with b.loop(0, self._parts) as turn:
            part = (self._own + turn) % self._parts
            claimed = self._counters + part * WORDS_PER_PART
            patience = (turn > 0).where(self._patience.load(), 0)
            won = self._claim_or_wait(claimed, claimed + LINE, phase, patience)
            # An owner that was absent is not waited for again, until it has done its part.
            with b.when(turn > 0):
                self._patience.store(won.where(0, _PATIENCE))
            with b.when(won):
                yield part
                done = (claimed + LINE).raw
                done.type = LONG.as_pointer()  # llvmlite's atomic store wants a typed pointer.
                b.ir.store_atomic((phase + 1).raw, done, "release", 8)

    def _claim_or_wait(
        self, claimed: Pointer, done: Pointer, phase: Value, patience: Value
    ) -> Value:
        """Whether this thread now has the part. If not, another has done it."""
        b, spins, won = self._b, self._b.variable(LONG), self._b.variable(LONG)
        look, claim, wait, leave = b.blocks(4)
        spins.store(b.index(0))
        won.store(b.index(0))
        b.ir.branch(look)
        b.ir.position_at_end(look)
        is_done = Value(b, b.ir.load_atomic(done.raw, "acquire", 8, typ=LONG)) > phase
        b.ir.cbranch(is_done.raw, leave, claim)
        b.ir.position_at_end(claim)
        with b.when(spins.load().equals(patience)):
            pair = b.ir.cmpxchg(claimed.raw, phase.raw, (phase + 1).raw, "acq_rel", "acquire")
            won.store(Value(b, b.ir.extract_value(pair, 1)).cast("zext", LONG))
        b.ir.cbranch(won.load().equals(1).raw, leave, wait)
        b.ir.position_at_end(wait)
        spins.store(spins.load() + 1)
        b.external("llvm.x86.sse2.pause", VOID)
        with b.when(spins.load() > _SPINS):
            b.external("sched_yield", INT)
        b.ir.branch(look)
        b.ir.position_at_end(leave)
        return won.load().equals(1)


@contextlib.contextmanager
def flushing_denormals(b: Builder) -> Iterator[None]:
    """A dying state would otherwise be slow, and differ from thread to thread."""
    before, during = b.variable(INT), b.variable(INT)
    during.store(b.constant(_FLUSH_DENORMALS, INT))
    b.external("llvm.x86.sse.stmxcsr", VOID, before)
    b.external("llvm.x86.sse.ldmxcsr", VOID, during)
    yield
    b.external("llvm.x86.sse.ldmxcsr", VOID, before)
