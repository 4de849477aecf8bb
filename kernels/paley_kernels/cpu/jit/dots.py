"""Sums of products of unsigned codes and signed inputs, a byte each. They are exact on every instruction set.

A vector holds four codes for each of 16 outputs, and a sum has a lane for each output. Without VNNI, x86 has no
instruction for this: it adds pairs of products in 16 bits, two lanes to an output, and widens the sums only as often as
they must be. Arm's `i8mm` has one that takes two rows at once. Attention's products are of pairs of int16.
"""

from dataclasses import dataclass

from paley_kernels.cpu.jit.ir import BITS, LANES, Cell, Pointer, Value, call, constant, pinned, target, zeros
from paley_kernels.cpu.jit.simd import join, split

LARGEST_SHORT = 2**15 - 1
# By the bytes of a register.
DOTS = {
    64: "llvm.x86.avx512.vpdpbusd.512",
    32: "llvm.x86.avx512.vpdpbusd.256",
    16: "llvm.aarch64.neon.sdot.v4i32.v16i8",
}
PAIR_DOTS = {64: "llvm.x86.avx512.vpdpwssd.512", 32: "llvm.x86.avx512.vpdpwssd.256"}
BYTE_PAIRS = {64: "llvm.x86.avx512.pmaddubs.w.512", 32: "llvm.x86.avx2.pmadd.ub.sw"}
SHORT_PAIRS = {64: "llvm.x86.avx512.pmaddw.d.512", 32: "llvm.x86.avx2.pmadd.wd"}


@dataclass(frozen=True)
class ByteDot:
    """How to sum `(code - middle) * input` over a block: `begin`, `add` and `end` for each run of it."""

    largest_code: int
    middle: int
    largest_input: int  # in magnitude
    block: int
    widened: bool  # codes and inputs are int16: see `Tiles.widened`

    @property
    def in_shorts(self) -> bool:
        return target().lacks_byte_dot and not self.widened

    @property
    def run(self) -> int:
        """The inputs that are summed before the sums are widened."""
        if not self.in_shorts or self._wraps:
            return self.block
        products = LARGEST_SHORT // (self.largest_code * self.largest_input)
        return min(self.block, 1 << products.bit_length())

    @property
    def has_start(self) -> bool:
        return self._shift != self.middle

    @property
    def _wraps(self) -> bool:
        """Whether a whole block fits 16 bits once centred. Sums then start from the centring, and may wrap midway."""
        largest = max(self.middle, self.largest_code - self.middle) * self.largest_input
        return self.in_shorts and self.middle > 0 and largest * self.block // 2 <= LARGEST_SHORT

    @property
    def _shift(self) -> int:
        """What `operands` takes off each code. Arm multiplies signed bytes only."""
        return 128 if target().instructions in ("neon", "i8mm") and self.largest_code > 127 else 0

    def start(self, sums: Value, of_first_pairs: Value) -> Value:
        """The word that centres a block's sums, given the sum of its inputs, and of the first two of every four."""
        whole, low = (part * (self._shift - self.middle) for part in (sums, of_first_pairs))
        return low & 0xFFFF | whole - low << 16 if self._wraps else whole

    def staged(self, inputs: Value) -> Value:
        """In the order in which `add` reads them."""
        return inputs.shuffle([lane & ~3 | (0, 2, 1, 3)[lane % 4] for lane in range(LANES)]) if self.widened else inputs

    def operands(self, codes: Value) -> list[Value]:
        """If widened, the even codes and the odd ones."""
        if self.widened:
            return [pairs.view("i8") for pairs in (codes.view("i16") & 0xFF, codes.view("i16") >> 8)]
        return [codes ^ -128 if self._shift else codes]

    def begin(self, total: Value) -> Value:
        """`total` is the block's start in every lane, or what its last run ended with."""
        return (total if self._wraps else zeros("i32")).view("i16") if self.in_shorts else total

    def add(self, sums: list[Cell], codes: list[Value], inputs: Value) -> None:
        """Each sum gains the products of its own operand with a word of inputs."""
        size = target().register_bytes
        if self.widened:
            add_pairs(sums, codes, inputs)
        elif self.in_shorts:
            _multiply_then_add(BYTE_PAIRS[size], sums, codes, inputs.view("i8"))
        elif target().instructions == "portable":
            for cell, its_codes in zip(sums, codes, strict=True):
                products = its_codes.to("i32", signed=False) * inputs.view("i8").to("i32")
                cell.value = sum((products.shuffle(range(i, 4 * LANES, 4)) for i in range(4)), cell.value)
        else:
            for cell, its_codes in zip(sums, codes, strict=True):
                cell.value = _dot(DOTS[size], cell.value, its_codes, inputs.view("i8"))

    def end(self, total: Value, sums: Value) -> Value:
        """The block's int32 total so far, given the `total` with which the run began."""
        if not self.in_shorts:
            return sums
        name, parts = SHORT_PAIRS[target().register_bytes], _registers(sums)
        whole = join([call(name, "i32", part.lanes // 2, part, constant(1, "i16", part.lanes)) for part in parts])
        return whole if self._wraps else total + whole


def _registers(vector: Value) -> list[Value]:
    return split(vector, 8 * target().register_bytes // BITS[vector.element])


def _dot(name: str, sums: Value, a: Value, b: Value) -> Value:
    dots = (call(name, "i32", old.lanes, old, *pair) for old, *pair in zip(*map(_registers, (sums, a, b)), strict=True))
    return join(list(dots if target().on_x86 else map(pinned, dots)))


def _multiply_then_add(name: str, sums: list[Cell], vectors: list[Value], by: Value) -> None:
    """Two registers at a time: AMD's processors spread the work over their pipes best in that order."""
    olds, news = [old for cell in sums for old in _registers(cell.value)], []
    pairs = [pair for vector in vectors for pair in zip(_registers(vector), _registers(by), strict=True)]
    for first in range(0, len(olds), 2):
        products = [pinned(call(name, olds[0].element, olds[0].lanes, *pair)) for pair in pairs[first : first + 2]]
        news += [pinned(old + product) for old, product in zip(olds[first : first + 2], products, strict=True)]
    each = len(news) // len(sums)
    for number, cell in enumerate(sums):
        cell.value = join(news[number * each : (number + 1) * each])


def add_pairs(sums: list[Cell], vectors: list[Value], by: Value) -> None:
    """In each sum, an int32 lane gains the two products of its own vector's pair of int16 with that of `by`."""
    size, vectors, by = target().register_bytes, [vector.view("i16") for vector in vectors], by.view("i16")
    if target().lacks_byte_dot:
        _multiply_then_add(SHORT_PAIRS[size], sums, vectors, by)
        return
    for cell, vector in zip(sums, vectors, strict=True):
        if size in PAIR_DOTS:
            cell.value = _dot(PAIR_DOTS[size], cell.value, vector, by)
        else:
            products = vector.to("i32") * by.to("i32")
            cell.value = sum((products.shuffle(range(i, 2 * LANES, 2)) for i in range(2)), cell.value)


def interleave(first: Value, second: Value) -> list[Value]:
    """Two vectors of codes as `TwoRows` takes them, with each output's eight together."""
    words = [word for lane in range(LANES) for word in (lane, LANES + lane)]
    return split(first.view("i32").shuffle(words, second.view("i32")).view("i8"), 4 * LANES)


class TwoRows:
    """The sums of two rows, for `i8mm`. A register holds two outputs of the first row, then the same of the second."""

    def __init__(self, first: Value, second: Value) -> None:
        self._sums = [first.shuffle([k, k + 1, LANES + k, LANES + k + 1], second) for k in range(0, LANES, 2)]

    def add(self, codes: list[Value], first: Pointer, second: Pointer) -> None:
        """Eight inputs of each row, times `interleave`d codes."""
        inputs = join([first.load(0, 8), second.load(0, 8)])
        self._sums = [
            pinned(call("llvm.aarch64.neon.smmla.v4i32.v16i8", "i32", 4, sums, inputs, two_outputs))
            for sums, two_outputs in zip(self._sums, _registers(join(codes)), strict=True)
        ]

    def rows(self) -> list[Value]:
        both = join(self._sums)
        return [both.shuffle([lane for lane in range(2 * LANES) if lane // 2 % 2 == row]) for row in range(2)]
