"""What one native call computes: a loop over time, with its operands and results."""

import dataclasses
import math
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Var

from jax_bptt.engine.blocks import zeros
from jax_bptt.engine.graph import aval
from jax_bptt.engine.kernel.matrices import Matrix, Outer
from jax_bptt.engine.kernel.nodes import Array, Node, Pieces, Unsupported, ancestors, is_zero
from jax_bptt.engine.kernel.translate import Translator
from jax_bptt.engine.kernel.values import Kind, Value

_MOST_PRODUCTS = 200  # Each term of a product has code of its own, and takes time to compile.


class Result(NamedTuple):
    """One of a call's arrays, or none, and how it gets the traced shape for so many steps."""

    name: str | None = None
    shaped: Callable[[Any, int], Any] = lambda x, steps: x


class Carry(NamedTuple):
    """`state` starts as `first`, becomes `next` at each step, and ends in `last`."""

    state: Node
    first: Pieces
    next: Pieces
    last: Array


class Saved(NamedTuple):
    """A node's value at every step, in an array that only another loop can read.

    A state is saved at one step more, so `following` is known too: its next value, if
    that is one node.
    """

    name: str
    node: Node
    following: Node | None = None


@dataclasses.dataclass
class Loop:
    """A loop over time. It is put together by the methods that return a `Result`.

    Attributes:
        translator: what made its nodes.
        reverse: whether it runs from the last step to the first.
        carries: what one step hands to the next.
        outputs: what is stored at every step.
        sums: vectors that are summed over all rows and steps.
        outers: matrices that are summed likewise, with their heights.
        saves: what it saves for another loop.
        given: what another loop has saved for it.
    """

    translator: Translator
    reverse: bool = False
    carries: list[Carry] = dataclasses.field(default_factory=list)
    outputs: list[tuple[Array, Pieces]] = dataclasses.field(default_factory=list)
    sums: list[tuple[Array, Pieces]] = dataclasses.field(default_factory=list)
    outers: list[tuple[Array, int, Matrix]] = dataclasses.field(default_factory=list)
    saves: Sequence[Saved] = ()
    given: Sequence[Saved] = ()

    @property
    def rows(self) -> int:
        return self.translator.rows

    @property
    def loaded(self) -> set[Node]:
        """The nodes that it need not compute."""
        return {node for saved in self.given for node in (saved.node, saved.following) if node}

    def carry(self, variable: Var, state: Value, first: Value | None, following: Any) -> Result:
        """Carry `state` from `first`, or from zero. The result is its last value."""
        is_alike = isinstance(following, Value) and following.shape == state.shape
        if not is_alike or following.kind is not state.kind:
            raise Unsupported("the step's next state mixes the rows of the batch")
        if not state.pieces:
            return _zeros(variable)
        (node,), nodes = state.pieces, self.translator.nodes
        start = first.pieces if first else [nodes.spread(nodes.constant(0, node.dtype), node.width)]
        array = self._array(variable, node.width)
        self.carries.append(Carry(node, start, following.pieces, array))

        def last(x: Any, steps: int) -> Any:
            return (x[0] if state.kind is Kind.SAME else x).reshape(aval(variable).shape)

        return Result(array.name, last)

    def output(self, variable: Var, value: Any, axis: int) -> Result:
        """The value at every step, with time on `axis`."""
        if not self.can_output(value, axis):
            raise Unsupported("a result of the step mixes the rows of the batch")
        shape, array = aval(variable).shape, self._array(variable, math.prod(value.shape), axis)
        self.outputs.append((array, value.pieces))

        def series(x: Any, steps: int) -> Any:
            x = x[:, 0] if value.kind is Kind.SAME else x
            return x.reshape(*shape[:axis], steps, *shape[axis:])

        return Result(array.name, series)

    @staticmethod
    def can_output(value: Any, axis: int) -> bool:
        if not isinstance(value, Value) or value.kind is Kind.SUMMED:
            return False
        return axis == 0 or (value.kind is Kind.ROWS and value.shape[:1] == (1,))

    def total(self, variable: Var, value: Value | Matrix) -> Result:
        """The sum of the value over the steps."""
        shape, nodes = aval(variable).shape, self.translator.nodes
        if not isinstance(value, Value):
            if not all(isinstance(block.content, Outer) for block in value):
                raise Unsupported("a result of the step is a matrix of weights")
            array = self._array(variable, shape[1])
            self.outers.append((array, shape[0], value))
            return Result(array.name)
        if is_zero(value.pieces):
            return _zeros(variable)
        array = self._array(variable, math.prod(value.shape))
        if array.dtype == "bool":
            raise Unsupported("it cannot sum booleans")
        if value.kind is Kind.SUMMED or self.rows == 1:
            self.sums.append((array, value.pieces))
            return Result(array.name, lambda x, steps: jnp.sum(x, 0, x.dtype).reshape(shape))
        so_far = nodes.make("state", (), array.width, array.dtype, f"{self.reverse} {array.name}")
        pairs = nodes.aligned([[so_far], value.pieces])
        following = value._replace(pieces=[nodes.elementwise("add", p, array.dtype) for p in pairs])
        return self.carry(variable, value._replace(pieces=[so_far]), None, following)

    def only(self, names: Container[str | None]) -> "Loop":
        """Without the outputs, sums and saved values that are not among these arrays."""
        return dataclasses.replace(
            self,
            outputs=[x for x in self.outputs if x[0].name in names],
            sums=[x for x in self.sums if x[0].name in names],
            outers=[x for x in self.outers if x[0].name in names],
            saves=[saved for saved in self.saves if saved.name in names],
        )

    def require_quick_to_compile(self) -> None:
        products = {node.base for node in self.nodes() if node.base.op == "product"}
        terms = sum(len(node.args) for node in products) + sum(len(x) for _, _, x in self.outers)
        if terms > _MOST_PRODUCTS + 2 * len(products):  # A deep network is worth the wait.
            raise Unsupported("the step has too many products, or cuts them into too many pieces")

    def summands(self) -> list[Node]:
        """The nodes that are summed over rows and steps, alone or in outer products."""
        blocks = [block.content for _, _, matrix in self.outers for block in matrix]
        factors = [node for content in blocks if isinstance(content, Outer) for node in content]
        return [*(piece for _, pieces in self.sums for piece in pieces), *factors]

    def nodes(self) -> list[Node]:
        """All the nodes that it needs, each after its `parents`."""
        stored = [*(carry.next for carry in self.carries), *(p for _, p in self.outputs)]
        roots = [*(carry.state for carry in self.carries), *(saved.node for saved in self.saves)]
        roots += [*(piece for pieces in stored for piece in pieces), *self.summands()]
        return ancestors(roots, self.parents())

    def parents(self) -> Callable[[Node], Pieces]:
        """What a node is computed from. Part of a product is computed without the rest."""
        loaded = self.loaded

        def parents(node: Node) -> Pieces:
            if node in loaded:
                return ()
            is_product = node.base.op == "product" and node.base not in loaded
            return node.base.args if is_product else node.args

        return parents

    def _array(self, variable: Var, width: int, axis: int | None = None) -> Array:
        count = sum(map(len, (self.carries, self.outputs, self.sums, self.outers)))
        return Array(f"result {count}", width, str(aval(variable).dtype), True, axis)


def _zeros(variable: Var) -> Result:
    return Result(shaped=lambda x, steps: zeros(variable))
