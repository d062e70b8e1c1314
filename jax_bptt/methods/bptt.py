"""`BPTT`: the gradient from the adjoint."""

import contextlib
import dataclasses
from typing import Any

import jax

from jax_bptt.engine.method import Method, adjoint_scan
from jax_bptt.engine.plan import Choice
from jax_bptt.engine.scan import check_choices
from jax_bptt.engine.system import System
from jax_bptt.layers.settings import require_count


@dataclasses.dataclass(frozen=True)
class BPTT(Method):
    """Backpropagation through time: the adjoint, by a reverse scan.

    Attributes:
        checkpoint: `True` gives the exact gradient in memory of order sqrt(steps),
            for a second forward pass. `"auto"` does so once the states get large.
        truncate: carry the state on, but cut the gradient every so many steps.
        bfloat16: round the operands of matrix products to bfloat16. The state, the
            weights and every sum stay in float32. On a CPU, a step that is left to
            `lax.scan` keeps its float32 products.
        kernel: whether to compile the loop over time to native code. `"auto"` does so where
            it can and where that is faster. `False` never does. `True` does, or raises a
            `ValueError` that names the obstacle.
    """

    checkpoint: Choice = "auto"
    truncate: int | None = None
    bfloat16: bool = False
    kernel: Choice = "auto"

    def __post_init__(self) -> None:
        check_choices(checkpoint=self.checkpoint, kernel=self.kernel)
        if self.truncate is not None:
            require_count(self, "truncate")

    @property
    def cut_every(self) -> int | None:
        return self.truncate

    def scan(self, system: System, start: Any, total: bool) -> tuple[Any, Any]:
        rounding = jax.default_matmul_precision("BF16_BF16_F32")
        with rounding if self.bfloat16 else contextlib.nullcontext():
            return adjoint_scan(system, start, total, self.checkpoint, self.kernel)
