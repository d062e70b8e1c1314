"""LLVM IR with Python's operators: numbers, vectors, pointers and loops."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from llvmlite import ir

# llvmlite has no type annotations.
BIT: Any = ir.IntType(1)
BYTE: Any = ir.IntType(8)
INT: Any = ir.IntType(32)
LONG: Any = ir.IntType(64)
FLOAT: Any = ir.FloatType()
POINTER: Any = ir.PointerType()
VOID: Any = ir.VoidType()

Index = Any
"""A Python integer, or a `Value` that is a 64-bit one."""


def _operator(for_ints: str, for_floats: str = "", swap: bool = False) -> Callable[..., "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        operands = [self.raw, self.like(other).raw]
        emit = getattr(self.b.ir, for_floats if self.is_float else for_ints)
        return Value(self.b, emit(*operands[:: -1 if swap else 1]))

    return apply


def _comparison(sign: str) -> Callable[..., "Value"]:
    def compare(self: "Value", other: Any) -> "Value":
        floats = self.b.ir.fcmp_unordered if sign == "!=" else self.b.ir.fcmp_ordered
        emit = floats if self.is_float else self.b.ir.icmp_signed
        return Value(self.b, emit(sign, self.raw, self.like(other).raw))

    return compare


class Value:
    """A number or a vector. A Python number beside it takes its type."""

    def __init__(self, b: "Builder", raw: Any) -> None:
        self.b, self.raw = b, raw

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swap=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> "Value":
        return Value(self.b, self.b.ir.fneg(self.raw)) if self.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    @property
    def lanes(self) -> int | None:
        return getattr(self.raw.type, "count", None)

    @property
    def element(self) -> Any:
        return getattr(self.raw.type, "element", self.raw.type)

    @property
    def is_float(self) -> bool:
        return self.element == FLOAT

    def like(self, x: Any) -> "Value":
        return x if isinstance(x, Value) else self.b.constant(x, self.element, self.lanes)

    def where(self, yes: Any, no: Any) -> "Value":
        """`yes` where this is true. Two Python numbers are taken as indices."""
        typed = next((x for x in (yes, no) if isinstance(x, Value)), None) or self.b.index(0)
        return Value(self.b, self.b.ir.select(self.raw, typed.like(yes).raw, typed.like(no).raw))

    def cast(self, instruction: str, element: Any) -> "Value":
        emit = getattr(self.b.ir, instruction)
        return Value(self.b, emit(self.raw, vector_of(element, self.lanes)))

    def intrinsic(self, name: str, *others: Any) -> "Value":
        """One of LLVM's functions whose operands and result have this type."""
        operands = [self, *map(self.like, others)]
        return self.b.external(f"llvm.{name}.{suffix(self.raw.type)}", self.raw.type, *operands)

    def times_plus(self, factor: Any, addend: Any) -> "Value":
        return self.intrinsic("fma", factor, addend)

    def splat(self, lanes: int) -> "Value":
        one = self.b.ir.insert_element(vector_of(self.element, 1)(None), self.raw, INT(0))
        return Value(self.b, one).shuffled([0] * lanes)

    def shuffled(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The lanes of `other` are counted after these."""
        order = vector_of(INT, len(lanes))(list(lanes) if any(lanes) else None)
        return Value(self.b, self.b.ir.shuffle_vector(self.raw, (other or self).raw, order))

    def first_lane(self) -> "Value":
        return Value(self.b, self.b.ir.extract_element(self.raw, INT(0)))


class Pointer:
    """The address of an `element`. Adding an index moves it by so many elements."""

    def __init__(self, b: "Builder", raw: Any, element: Any = FLOAT) -> None:
        self.b, self.raw, self.element = b, raw, element

    def __add__(self, index: Index) -> "Pointer":
        if isinstance(index, int) and not index:
            return self
        moved = self.b.ir.gep(self.raw, [self.b.index(index).raw], source_etype=self.element)
        return Pointer(self.b, moved, self.element)

    def to(self, element: Any) -> "Pointer":
        return Pointer(self.b, self.raw, element)

    def load(self, lanes: int | None = None, mask: Value | None = None) -> Value:
        """Lanes outside the mask are zero, and their memory is not touched."""
        kind = vector_of(self.element, lanes)
        if mask is None:
            return Value(self.b, self.b.ir.load(self.raw, typ=kind, align=1))
        name = f"llvm.masked.load.{suffix(kind)}.p0"
        return self.b.external(name, kind, self, INT(1), mask, kind(None))

    def store(self, value: Any, mask: Value | None = None) -> None:
        if mask is None:
            self.b.ir.store(value.raw, self.raw, align=1)
        else:
            name = f"llvm.masked.store.{suffix(value.raw.type)}.p0"
            self.b.external(name, VOID, value, self, INT(1), mask)

    def pointee(self, element: Any = FLOAT) -> "Pointer":
        """The pointer that is stored here."""
        return Pointer(self.b, self.b.ir.load(self.raw, typ=POINTER), element)

    def prefetch(self, level: int = 2) -> None:
        """A hint, which is harmless at any address. Level 3 is the nearest cache."""
        self.b.external("llvm.prefetch.p0", VOID, self, INT(0), INT(level), INT(1))

    def clear(self, words: Index) -> None:
        count = self.b.index(4 * words)
        self.b.external("llvm.memset.p0.i64", VOID, self, BYTE(0), count, BIT(0))


class Module:
    """The functions of one kernel."""

    def __init__(self) -> None:
        self.ir: Any = ir.Module()
        self.functions: dict[Hashable, Any] = {}

    def function(self, name: str, result: Any, parameters: Sequence[Any]) -> "Builder":
        function = ir.Function(self.ir, ir.FunctionType(result, parameters), name)
        function.attributes.add("nounwind")
        return Builder(self, function)


class Builder:
    """Writes one function."""

    def __init__(self, module: Module, function: Any) -> None:
        self.module, self.function = module, function
        self.ir: Any = ir.IRBuilder(function.append_basic_block())
        self.arguments: list[Any] = [
            Pointer(self, x) if x.type == POINTER else Value(self, x) for x in function.args
        ]
        body = function.append_basic_block()  # The first block is kept for variables.
        self.ir.branch(body)
        self.ir.position_at_end(body)

    def constant(self, number: Any, element: Any, lanes: int | None = None) -> Value:
        one = element(float(number) if element == FLOAT else int(number))
        if lanes is None:
            return Value(self, one)
        vector = ir.FormattedConstant(element, f"splat ({one})")  # Far quicker than a list.
        vector.type = vector_of(element, lanes)
        return Value(self, vector)

    def index(self, x: Index) -> Value:
        return x if isinstance(x, Value) else self.constant(x, LONG)

    def least(self, a: Index, b: Index) -> Index:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.index(a).intrinsic("smin", b)

    def mask(self, count: Index, lanes: int) -> Value:
        """True in the first `count` lanes."""
        numbers = Value(self, vector_of(INT, lanes)(list(range(lanes))))
        return numbers < self.index(self.least(count, lanes)).cast("trunc", INT).splat(lanes)

    def variable(self, element: Any, count: int = 1) -> Pointer:
        with self.ir.goto_entry_block():
            place = self.ir.alloca(element, count)
        place.type = POINTER
        return Pointer(self, place, element)

    def external(self, name: str, result: Any, *arguments: Any) -> Value:
        """Call one of LLVM's functions or the C library's."""
        raws = [getattr(x, "raw", x) for x in arguments]
        kind = ir.FunctionType(result, [x.type for x in raws])
        function = self.module.ir.globals.get(name) or ir.Function(self.module.ir, kind, name)
        return Value(self, self.ir.call(function, raws))

    def shared(self, body: Callable[..., None], settings: Hashable, *arguments: Any) -> None:
        """`body(builder, settings, *arguments)`, written once for these settings and called."""
        raws = [x.raw if isinstance(x, Pointer) else self.index(x).raw for x in arguments]
        if (key := (body, settings)) not in self.module.functions:
            name = f"{body.__name__}{len(self.module.functions)}"
            inner = self.module.function(name, VOID, [x.type for x in raws])
            inner.function.linkage = "internal"
            inner.function.attributes.add("noinline")
            self.module.functions[key] = inner.function
            body(inner, settings, *inner.arguments)
            inner.ir.ret_void()
        self.ir.call(self.module.functions[key], raws)

    def when(self, condition: Value) -> contextlib.AbstractContextManager[Any]:
        return self.ir.if_then(condition.raw)

    @contextlib.contextmanager
    def loop(
        self, start: Index, stop: Index, step: Index = 1, carrying: list[Value] | None = None
    ) -> Iterator[Index]:
        """`for i in range(start, stop, step)`. The body may replace the values in `carrying`."""
        if all(isinstance(x, int) for x in (start, stop, step)) and 0 < stop - start <= step:
            yield start
            return
        carried = [] if carrying is None else carrying
        before, (head, body, after) = self.ir.block, self.blocks(3)
        self.ir.branch(head)
        self.ir.position_at_end(head)
        first = [self.index(start), *carried]
        i, *now = phis = [Value(self, self.ir.phi(x.raw.type)) for x in first]
        self.ir.cbranch((i < stop).raw, body, after)
        self.ir.position_at_end(body)
        carried[:] = now
        yield i
        for phi, initial, following in zip(phis, first, [i + step, *carried], strict=True):
            phi.raw.add_incoming(initial.raw, before)
            phi.raw.add_incoming(following.raw, self.ir.block)
        self.ir.branch(head)
        self.ir.position_at_end(after)
        carried[:] = now

    def blocks(self, count: int) -> list[Any]:
        return [self.ir.append_basic_block("b") for _ in range(count)]


def vector_of(element: Any, lanes: int | None) -> Any:
    return element if lanes is None else ir.VectorType(element, lanes)


def suffix(kind: Any) -> str:
    """How LLVM names a type in the name of an intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{suffix(kind.element)}"
    return "f32" if kind == FLOAT else str(kind)
