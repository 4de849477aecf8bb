"""A small language for kernels: Python that writes LLVM IR as it runs.

Arithmetic on a `Value` emits an instruction, `loop` and `when` emit control flow, and Python's own `for` and `if`
run while writing, which unrolls and specializes. No fast-math flag is ever set, so LLVM keeps each order of
summation exactly as written.
"""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import NamedTuple

from paley_kernels.cpu.jit.targets import Target

LANES = 16  # LLVM splits a vector that is wider than the processor's
BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "half": 16, "bfloat": 16, "float": 32, "double": 64}
FLOATS = ("half", "float", "double")


class Function:
    """The function being written."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.entry: list[str] = []
        self.body: list[str] = []
        self.declarations: set[str] = set()
        self.scratch_bytes = 0
        self.numbers = itertools.count()


WRITING: ContextVar[Function] = ContextVar("writing")


def target() -> Target:
    return WRITING.get().target


def line(text: str) -> None:
    WRITING.get().body.append(text)


def assign(instruction: str) -> str:
    name = f"%v{next(WRITING.get().numbers)}"
    line(f"{name} = {instruction}")
    return name


def type_name(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def _operator(on_integers: str, on_floats: str = "", *, flipped: bool = False) -> "Callable[[Value, Operand], Value]":
    def method(self: "Value", other: "Operand") -> "Value":
        a, b = match(other, self) if flipped else match(self, other)
        instruction = on_floats if a.element in FLOATS else on_integers
        return Value(assign(f"{instruction} {a}, {b.name}"), "i1" if "cmp" in instruction else a.element, a.lanes)

    return method


@dataclass(frozen=True)
class Value:
    """A scalar (no lanes) or a vector. Scalar integers are i64, and `>>` shifts in zeros."""

    name: str
    element: str
    lanes: int = 0

    __add__ = _operator("add", "fadd")
    __radd__ = _operator("add", "fadd", flipped=True)
    __sub__ = _operator("sub", "fsub")
    __rsub__ = _operator("sub", "fsub", flipped=True)
    __mul__ = _operator("mul", "fmul")
    __rmul__ = _operator("mul", "fmul", flipped=True)
    __truediv__ = _operator("", "fdiv")
    __rtruediv__ = _operator("", "fdiv", flipped=True)
    __floordiv__ = _operator("udiv")
    __rfloordiv__ = _operator("udiv", flipped=True)
    __mod__ = _operator("urem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __lt__ = _operator("icmp slt", "fcmp olt")
    __le__ = _operator("icmp sle", "fcmp ole")
    __gt__ = _operator("icmp sgt", "fcmp ogt")
    __ge__ = _operator("icmp sge", "fcmp oge")
    equals = _operator("icmp eq", "fcmp oeq")
    differs = _operator("icmp ne", "fcmp une")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known while the kernel is written: use when() or select()")

    def __getitem__(self, lane: "Index") -> "Value":
        return Value(assign(f"extractelement {self}, {constant(lane)}"), self.element)

    @property
    def type(self) -> str:
        return type_name(self.element, self.lanes)

    def to(self, element: str, *, signed: bool = True) -> "Value":
        """The same number in another type; a float is cut toward zero."""
        if element == self.element:
            return self
        wider = BITS[element] > BITS[self.element]
        if self.element in FLOATS:
            how = "fptosi" if element not in FLOATS else "fpext" if wider else "fptrunc"
        else:
            how = "sitofp" if element in FLOATS else "trunc" if not wider else "sext" if signed else "zext"
        return Value(assign(f"{how} {self} to {type_name(element, self.lanes)}"), element, self.lanes)

    def view(self, element: str) -> "Value":
        """The same bits as another type."""
        count = max(self.lanes, 1) * BITS[self.element] // BITS[element]
        lanes = count if count > 1 or self.lanes == 1 else 0
        return Value(assign(f"bitcast {self} to {type_name(element, lanes)}"), element, lanes)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Pick lanes; those of `other` are numbered after this vector's."""
        picks = constants(lanes, "i32")
        return Value(
            assign(f"shufflevector {self}, {self if other is None else other}, {picks}"), self.element, len(lanes)
        )


Index = Value | int
Operand = Value | int | float


def _literal(number: float, element: str) -> str:
    if element not in FLOATS:
        return str(int(number))
    (rounded,) = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", rounded).hex()


def constant(number: Operand, element: str | None = None, lanes: int = 0) -> Value:
    """`number` as a Value of this type, in every lane. A scalar Value is spread likewise."""
    if not isinstance(number, Value):
        element = element or ("float" if isinstance(number, float) else "i64")
        text = _literal(number, element)
        return Value(f"splat ({element} {text})" if lanes else text, element, lanes)
    number = number.to(element or number.element)
    if number.lanes or not lanes:
        return number
    single = assign(f"insertelement <1 x {number.element}> poison, {number}, i32 0")
    return Value(single, number.element, 1).shuffle([0] * lanes)


def constants(numbers: Sequence[float], element: str) -> Value:
    return Value(f"<{', '.join(f'{element} {_literal(n, element)}' for n in numbers)}>", element, len(numbers))


def match(*operands: Operand, lanes: int = 0) -> list[Value]:
    """Give numbers and scalars the type of the widest Value among them."""
    values = [operand for operand in operands if isinstance(operand, Value)] or [constant(operands[0])]
    widest = max(values, key=lambda value: (value.element in FLOATS, value.lanes))
    return [constant(operand, widest.element, max(lanes, *(value.lanes for value in values))) for operand in operands]


def select(condition: Value, yes: Operand, no: Operand) -> Value:
    a, b = match(yes, no, lanes=condition.lanes)
    return replace(a, name=assign(f"select {condition}, {a}, {b}"))


def minimum(a: Operand, b: Operand) -> Value:
    """`b` if either is NaN, as is `maximum`."""
    a, b = match(a, b)
    return select(a < b, a, b)


def maximum(a: Operand, b: Operand) -> Value:
    a, b = match(a, b)
    return select(a > b, a, b)


def call(name: str, element: str, lanes: int, *arguments: "Value | Pointer") -> Value:
    """An intrinsic or a C function, with the type of its result."""
    result = type_name(element, lanes)
    WRITING.get().declarations.add(f"declare {result} @{name}({', '.join(argument.type for argument in arguments)})")
    instruction = f"call {result} @{name}({', '.join(map(str, arguments))})"
    if element == "void":
        line(instruction)
        return constant(0)
    return Value(assign(instruction), element, lanes)


class Span(NamedTuple):
    """Up to LANES neighbours, which load as a whole vector with zeros after them."""

    start: Index
    lanes: int = LANES

    def moved(self, offset: Index) -> "Span":
        return Span(self.start + offset, self.lanes)


@dataclass(frozen=True)
class Pointer:
    """`p[i]` is a scalar and `p[Span(i)]` a vector. One made from a tensor knows its dtype and later dimensions."""

    name: str
    element: str
    dtype: str = ""
    shape: tuple[int, ...] = ()  # without the first dimension
    stride: int = 1  # of the first dimension
    type = "ptr"

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, offset: Index) -> "Pointer":
        return replace(self, name=assign(f"getelementptr {self.element}, {self}, {constant(offset)}"))

    @property
    def width(self) -> int:
        return self.shape[-1]

    def row(self, index: Index) -> "Pointer":
        return self + index * self.stride

    def view(self, element: str) -> "Pointer":
        return Pointer(self.name, element)

    def load(self, index: Index, lanes: int = 0) -> Value:
        loaded = assign(f"load {type_name(self.element, lanes)}, {self + index}, align {BITS[self.element] // 8}")
        return Value(loaded, self.element, lanes)

    def store(self, index: Index, value: Value) -> None:
        line(f"store {value.to(self.element)}, {self + index}, align {BITS[self.element] // 8}")

    def __getitem__(self, at: Index | Span) -> Value:
        if not isinstance(at, Span):
            return self.load(at) if self.element in FLOATS else self.load(at).to("i64")
        value = self.load(at.start, at.lanes)
        if at.lanes == LANES:
            return value
        return value.shuffle([min(lane, at.lanes) for lane in range(LANES)], constant(0, self.element, at.lanes))

    def __setitem__(self, at: Index | Span, value: Operand) -> None:
        if isinstance(at, Span):
            vector = constant(value, self.element, LANES)
            self.store(at.start, vector if at.lanes == LANES else vector.shuffle(range(at.lanes)))
        else:
            self.store(at, constant(value, self.element))


def address(number: Value, element: str) -> Pointer:
    return Pointer(assign(f"inttoptr {number} to ptr"), element)


class Cell:
    """A variable that lasts across `loop` and `when`. It ends up in a register."""

    def __init__(self, initial: Operand) -> None:
        function, self._like = WRITING.get(), constant(initial)
        self._slot = f"%cell{next(function.numbers)}"
        function.entry.append(f"{self._slot} = alloca {self._like.type}")
        self.value = initial

    @classmethod
    def at(cls, memory: Pointer, like: Value) -> "Cell":
        """One that stays in `memory`, which is aligned to its size."""
        cell = cls.__new__(cls)
        cell._like, cell._slot = like, memory.name
        return cell

    @property
    def value(self) -> Value:
        return replace(self._like, name=assign(f"load {self._like.type}, ptr {self._slot}"))

    @value.setter
    def value(self, new: Operand) -> None:
        line(f"store {constant(new, self._like.element, self._like.lanes)}, ptr {self._slot}")


def zeros(element: str = "float") -> Value:
    return constant(0, element, LANES)


def pinned(vector: Value) -> Value:
    """A register that LLVM cannot see into. It would otherwise regroup or put off a chain of sums, and spill it."""
    register = "v" if target().on_x86 else "w"
    return replace(vector, name=assign(f'call {vector.type} asm sideeffect "", "={register},0"({vector})'))


def in_order() -> None:
    """No instruction, but no load moves across it. So LLVM loads a value again where it would keep it and spill."""
    line('fence syncscope("singlethread") seq_cst')


def _labels(count: int) -> list[str]:
    return [f"b{next(WRITING.get().numbers)}" for _ in range(count)]


@contextmanager
def when(condition: Value) -> Iterator[None]:
    inside, after = _labels(2)
    line(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
    yield
    line(f"br label %{after}\n{after}:")


@contextmanager
def as_long_as(condition: Callable[[], Value]) -> Iterator[None]:
    test, inside, after = _labels(3)
    line(f"br label %{test}\n{test}:")
    line(f"br {condition()}, label %{inside}, label %{after}\n{inside}:")
    yield
    line(f"br label %{test}\n{after}:")


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """The body is written once, so it may not `break` or `return`."""
    counter = Cell(start)
    with as_long_as(lambda: counter.value < stop):
        index = counter.value
        yield index
        counter.value = index + step


def sweep(width: int) -> Iterator[Span]:
    """A row as vectors: a loop over the whole ones, then the rest."""
    whole = width - width % LANES
    if whole > 4 * LANES:
        yield from map(Span, loop(0, whole, LANES))
    else:
        yield from map(Span, range(0, whole, LANES))
    if whole < width:
        yield Span(whole, width - whole)


def leave(result: Index = 0) -> None:
    line(f"ret {constant(result)}\n{_labels(1)[0]}:")
