"""The forward pass as scans, a block of steps at a time."""

import dataclasses
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from jax import Array
from jax.extend.core import Var
from jax.interpreters import ad

from jax_bptt.engine.blocks import Blocks, Series, allocate
from jax_bptt.engine.plan import Plan
from jax_bptt.engine.recurrence import Arrays, Recurrence
from jax_bptt.engine.sweep import Sweep


class Saved(NamedTuple):
    """What the adjoint may read. `jit` prunes the arrays that it does not.

    Attributes:
        states: x(0..K); with checkpointing, only the first state of each block.
        values: `plan.saved` at every step; with checkpointing, nothing.
    """

    states: Arrays
    values: Arrays


@dataclasses.dataclass(frozen=True, eq=False)
class Planned(Recurrence):
    """A recurrence with a plan for its scans."""

    plan: Plan

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.options.steps, self.plan.block)

    def inputs_from(self, u: Arrays, first: Any) -> list[Series]:
        return [Series(x, first, self.options.axis) for x in u]

    def forward(
        self, w: Arrays, x0: Arrays, u: Arrays, saving: bool = False
    ) -> tuple[Arrays, Arrays, Saved]:
        """x(K), y(1..K) or their total, and if `saving`, what the adjoint needs."""
        blocks, total = self.blocks, self.options.total
        stored = (
            self._allocate_saved(x0, blocks.steps) if saving and not self.plan.checkpoint else {}
        )
        saved = list(stored)
        # An output that is saved too, as h often is, is stored once.
        stored |= {
            v: allocate(v, blocks.steps) for v in self.outputs if not total and v not in saved
        }
        sweep = self._sweep(w, [*self.outputs, *saved])

        def block(steps: int, first: Any, carry: Any) -> Any:
            x, arrays, scratch, starts, sums = carry
            records = {v: self._place(v, a, first, saved) for v, a in zip(stored, arrays)}
            records |= {v: Series(a) for v, a in zip(scratched, scratch)}
            end, filled, y = self._run(sweep, x, u, first, records, steps)
            index = first // blocks.size
            starts = [Series(a, index).with_block(now[None]) for a, now in zip(starts, x)]
            sums = [so_far + part.sum(0, so_far.dtype) for so_far, part in zip(sums, y)]
            return end, [filled[v] for v in stored], [filled[v] for v in scratched], starts, sums

        scratched = [v for v in sweep.kept if v not in stored]
        scratch = [allocate(v, blocks.size) for v in scratched]
        starts = [allocate(v, blocks.number) for v in self.state if saving and self.plan.checkpoint]
        sums = [ad.zeros_like_aval(v.aval) for v in self.outputs if total]
        x, arrays, _, starts, y = blocks.fold(
            block, (x0, [*stored.values()], scratch, starts, sums)
        )
        stored = dict(zip(stored, arrays))
        if not total:
            y = [self._place(v, stored[v], 0, saved).block(blocks.steps) for v in self.outputs]
        return x, y, self._saved(stored) if saved else Saved(starts, [])

    def recompute(self, w: Arrays, x: Arrays, u: Arrays, first: Any, steps: int) -> Saved:
        """What a block would have saved, from its first state."""
        stored = self._allocate_saved(x, steps)
        sweep = self._sweep(w, list(stored))
        records = {v: Series(allocate(v, steps)) for v in sweep.kept}
        records |= {v: self._place(v, array, 0, stored) for v, array in stored.items()}
        return self._saved(self._run(sweep, x, u, first, records, steps)[1])

    def _allocate_saved(self, x0: Arrays, steps: int) -> dict[Var, Array]:
        """Where to save so many steps from the state `x0`."""
        pairs = zip(self.next_state, x0)
        states = {v: Series(allocate(v, steps + 1)).with_block(x[None]) for v, x in pairs}
        return states | {v: allocate(v, steps) for v in self.plan.saved}

    def _place(self, v: Var, array: Array, first: Any, saved: Container[Var]) -> Series:
        """Saved states start with x(0), so their index is one higher."""
        return Series(array, first + 1 if v in saved and v in self.next_state else first)

    def _saved(self, arrays: dict[Var, Array]) -> Saved:
        return Saved([arrays[v] for v in self.next_state], [arrays[v] for v in self.plan.saved])

    def _sweep(self, w: Arrays, wanted: Sequence[Var]) -> Sweep:
        fixed = dict(zip(self.weights, w))
        return Sweep(self.graph, fixed, self.inputs, self.state, self.next_state, wanted)

    def _run(
        self, sweep: Sweep, x: Arrays, u: Arrays, first: Any, records: dict[Var, Series], steps: int
    ) -> tuple[Arrays, dict[Var, Array], Arrays]:
        given = dict(zip(self.inputs, self.inputs_from(u, first)))
        return sweep.run(x, given, records, steps, False, self.options.unroll)
