"""Sums of products of unsigned codes and signed inputs, a byte each. They are exact on every instruction set.

A vector holds four codes for each of 16 outputs, and a sum has a lane for each output. Without VNNI, x86 has no
instruction for this: it adds pairs of products in 16 bits, two lanes to an output, and widens the sums only as often as
they must be. Arm's `i8mm` has one that takes two rows at once.
"""

import functools
import operator
from dataclasses import dataclass

from paley_kernels.cpu.jit.ir import BITS, LANES, Pointer, Value, call, constant, pinned, target, zeros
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

    @property
    def in_shorts(self) -> bool:
        return target().instructions in ("avx2", "avx512bw")

    @property
    def planes(self) -> int:
        """Two products of whole bytes would saturate 16 bits, so such codes go a nibble at a time."""
        return 2 if self.in_shorts and self.largest_code > 127 else 1

    @property
    def run(self) -> int:
        """The inputs that are summed before the sums are widened."""
        if not self.in_shorts or self._wraps:
            return self.block
        products = LARGEST_SHORT // ((15 if self.planes == 2 else self.largest_code) * self.largest_input)
        return min(self.block, 1 << products.bit_length())

    @property
    def has_start(self) -> bool:
        return self._shift != self.middle

    @property
    def _wraps(self) -> bool:
        """Whether a whole block fits 16 bits once centred. Sums then start from the centring, and may wrap midway."""
        largest = max(self.middle, self.largest_code - self.middle) * self.largest_input
        return self.in_shorts and self.planes == 1 and self.middle > 0 and largest * self.block // 2 <= LARGEST_SHORT

    @property
    def _shift(self) -> int:
        """What `operands` takes off each code. Arm multiplies signed bytes only."""
        return 128 if target().instructions in ("neon", "i8mm") and self.largest_code > 127 else 0

    def start(self, sums: Value, of_first_pairs: Value) -> Value:
        """The word that centres a block's sums, given the sum of its inputs, and of the first two of every four."""
        whole, low = (part * (self._shift - self.middle) for part in (sums, of_first_pairs))
        return low & 0xFFFF | whole - low << 16 if self._wraps else whole

    def operands(self, codes: Value) -> list[Value]:
        """One for each plane."""
        if self.planes == 2:
            words = codes.view("i32")
            return [(nibbles & 0x0F0F0F0F).view("i8") for nibbles in (words, words >> 4)]
        return [codes ^ -128 if self._shift else codes]

    def begin(self, total: Value) -> list[Value]:
        """A sum for each plane. `total` is the block's start in every lane, or what its last run ended with."""
        if not self.in_shorts:
            return [total]
        return [total.view("i16")] if self._wraps else [zeros("i32").view("i16")] * self.planes

    def add(self, sums: Value, codes: Value, inputs: Value) -> Value:
        if target().instructions == "portable":
            products = codes.to("i32", signed=False) * inputs.to("i32")
            return functools.reduce(operator.add, (products.shuffle(range(i, 4 * LANES, 4)) for i in range(4)), sums)
        size = target().register_bytes
        pieces = zip(_registers(sums), _registers(codes), _registers(inputs), strict=True)
        if self.in_shorts:
            return join([pinned(old + call(BYTE_PAIRS[size], "i16", old.lanes, *pair)) for old, *pair in pieces])
        dots = (call(DOTS[size], "i32", old.lanes, old, *pair) for old, *pair in pieces)
        return join(list(dots if target().on_x86 else map(pinned, dots)))

    def end(self, total: Value, sums: list[Value]) -> Value:
        """The block's int32 total so far, given the `total` with which the run began."""
        if not self.in_shorts:
            return sums[0]
        widened = [_widen(plane, 16**number) for number, plane in enumerate(sums)]
        return widened[0] if self._wraps else functools.reduce(operator.add, widened, total)


def _registers(vector: Value) -> list[Value]:
    return split(vector, 8 * target().register_bytes // BITS[vector.element])


def _widen(shorts: Value, factor: int) -> Value:
    name, parts = SHORT_PAIRS[target().register_bytes], _registers(shorts)
    return join([call(name, "i32", part.lanes // 2, part, constant(factor, "i16", part.lanes)) for part in parts])


def dot_pairs(sums: Value, a: Value, b: Value) -> Value:
    """Each int32 lane gains the two products of its pairs of int16."""
    size, instructions = target().register_bytes, target().instructions
    if size not in SHORT_PAIRS:
        products = a.view("i16").to("i32") * b.view("i16").to("i32")
        return sums + products.shuffle(range(0, 2 * LANES, 2)) + products.shuffle(range(1, 2 * LANES, 2))
    pieces = zip(*map(_registers, (sums, a.view("i16"), b.view("i16"))), strict=True)
    if instructions in ("avx2", "avx512bw"):
        return join([pinned(old + call(SHORT_PAIRS[size], "i32", old.lanes, *pair)) for old, *pair in pieces])
    return join([call(PAIR_DOTS[size], "i32", old.lanes, old, *pair) for old, *pair in pieces])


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
