"""Sums of products of unsigned codes and signed inputs, a byte each. They are exact on every instruction set.

A vector holds four codes for each of 16 outputs, and a sum has a lane for each output. AVX2 has no instruction for
this: it adds pairs of products in 16 bits, two lanes to an output, and widens the sums only as often as they must be.
"""

import functools
import operator
from dataclasses import dataclass

from paley_kernels.cpu.jit.ir import LANES, Value, call, constant, pinned, target, zeros
from paley_kernels.cpu.jit.simd import join, split

LARGEST_SHORT = 2**15 - 1
DOT_INSTRUCTIONS = {
    "avx512": ("llvm.x86.avx512.vpdpbusd.512", 16),
    "avxvnni": ("llvm.x86.avx512.vpdpbusd.256", 8),
    "neon": ("llvm.aarch64.neon.sdot.v4i32.v16i8", 4),
}


@dataclass(frozen=True)
class ByteDot:
    """How to sum `(code - middle) * input` over a block: `begin`, `add` and `end` for each run of it."""

    largest_code: int
    middle: int
    largest_input: int  # in magnitude
    block: int

    @property
    def in_shorts(self) -> bool:
        return target().instructions == "avx2"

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
        return 128 if target().instructions == "neon" and self.largest_code > 127 else 0

    def start(self, sums: Value) -> Value:
        """The word that centres a block's sums, given the sum of its inputs at each of the four places of a word."""
        starts = sums * (self._shift - self.middle)
        low, high = starts[0] + starts[1], starts[2] + starts[3]
        return low & 0xFFFF | high << 16 if self._wraps else low + high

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
        if self.in_shorts:
            pieces = zip(split(sums, 16), split(codes, 32), split(inputs, 32), strict=True)
            return join([pinned(old + call("llvm.x86.avx2.pmadd.ub.sw", "i16", 16, *pair)) for old, *pair in pieces])
        if target().instructions == "portable":
            products = codes.to("i32", signed=False) * inputs.to("i32")
            return functools.reduce(operator.add, (products.shuffle(range(i, 4 * LANES, 4)) for i in range(4)), sums)
        name, lanes = DOT_INSTRUCTIONS[target().instructions]
        pieces = zip(split(sums, lanes), split(codes, 4 * lanes), split(inputs, 4 * lanes), strict=True)
        return join([call(name, "i32", lanes, *piece) for piece in pieces])

    def end(self, total: Value, sums: list[Value]) -> Value:
        """The block's int32 total so far, given the `total` with which the run began."""
        if not self.in_shorts:
            return sums[0]
        widened = [_widen(plane, 16**number) for number, plane in enumerate(sums)]
        return widened[0] if self._wraps else functools.reduce(operator.add, widened, total)


def _widen(shorts: Value, factor: int) -> Value:
    return join(
        [call("llvm.x86.avx2.pmadd.wd", "i32", 8, half, constant(factor, "i16", 16)) for half in split(shorts, 16)]
    )
