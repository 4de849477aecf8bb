"""Vector arithmetic for kernels. Whatever depends on the instruction set is here or in `dots`."""

import math
import operator
import struct
from collections.abc import Callable, Sequence

from paley_kernels.cpu.jit.ir import (
    LANES,
    Index,
    Operand,
    Pointer,
    Span,
    Value,
    call,
    constant,
    constants,
    match,
    maximum,
    minimum,
    select,
    target,
)

LOG2_E = math.log2(math.e)
# Adding this leaves no bits for a fraction, so it rounds to an integer, ties to even.
ROUNDER = 1.5 * 2.0**23
# 2^x on [-0.5, 0.5], highest power first: the Taylor series, good to 2e-7.
EXP2_SERIES = [math.log(2) ** power / math.factorial(power) for power in reversed(range(7))]
# By the bytes of a register.
BYTE_SHUFFLES = {64: "llvm.x86.avx512.pshuf.b.512", 32: "llvm.x86.avx2.pshuf.b", 16: "llvm.aarch64.neon.tbl1.v16i8"}


def lane_numbers() -> Value:
    return constants(range(LANES), "i32")


def _float_intrinsic(name: str, *operands: Operand) -> Value:
    values = match(*operands)
    lanes = values[0].lanes
    return call(f"llvm.{name}.{f'v{lanes}' if lanes else ''}f32", "float", lanes, *values)


def fma(a: Value, b: Operand, c: Operand) -> Value:
    return a * b + c if target().instructions == "portable" else _float_intrinsic("fma", a, b, c)


def sqrt(x: Value) -> Value:
    return _float_intrinsic("sqrt", x)


def absolute(x: Value) -> Value:
    return _float_intrinsic("fabs", x)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    """NaN stays NaN."""
    return minimum(high, maximum(low, x))


def round_even(x: Value) -> Value:
    """For magnitudes under 2^22."""
    return x + ROUNDER - ROUNDER


def round_to_integer(x: Value) -> Value:
    return (x + ROUNDER).view("i32") - constant(ROUNDER).view("i32")


def exp2(x: Value, *, positive: bool = True) -> Value:
    """Exactly 1 at 0, and exactly 0 from -100 down: smaller results would breed denormals, which are slow.

    It takes less work if `x` cannot be `positive`.
    """
    bounded = minimum(126.0, x) if positive else x
    shifted = bounded + (ROUNDER + 127)
    fraction = bounded - (shifted - (ROUNDER + 127))
    series = constant(EXP2_SERIES[0], lanes=x.lanes)
    for coefficient in EXP2_SERIES[1:]:
        series = fma(series, fraction, coefficient)
    return select(x <= -100.0, 0.0, series * (shifted.view("i32") << 23).view("float"))


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp2(x * -LOG2_E))


def tanh(x: Value) -> Value:
    return 2.0 * sigmoid(x * 2.0) - 1.0


def normal_cdf(x: Value) -> Value:
    """By formula 7.1.26 of Abramowitz and Stegun, good to 1e-7."""
    t = 1.0 / fma(absolute(x), 0.3275911 / math.sqrt(2), 1.0)
    series = constant(1.061405429, lanes=x.lanes)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = fma(series, t, coefficient)
    tail = series * t * exp2(x * x * (-LOG2_E / 2)) * 0.5
    return select(x < 0.0, tail, 1.0 - tail)


def fold(x: Value, combine: Callable[[Value, Value], Value] = operator.add) -> Value:
    """Across lanes, in a fixed tree."""
    while x.lanes > 1:
        x = combine(*split(x, x.lanes // 2))
    return x[0]


def fold_each(vectors: Sequence[Value], combine: Callable[[Value, Value], Value] = operator.add) -> Value:
    """A lane for each of up to `LANES` vectors, in a quarter of the work of folding them one by one."""
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [combine(*(a.shuffle(range(odd, 2 * LANES, 2), b) for odd in range(2))) for a, b in pairs]
    return vectors[0]


def split(x: Value, lanes: int) -> list[Value]:
    if lanes == x.lanes:
        return [x]
    return [x.shuffle(range(first, first + lanes)) for first in range(0, x.lanes, lanes)]


def join(parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    low, high = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)


def only(span: Span, x: Value, otherwise: float = 0.0) -> Value:
    return x if span.lanes == LANES else select(lane_numbers() < span.lanes, x, otherwise)


def lane_bits(condition: Value) -> Value:
    return condition.view("i16").to("i64", signed=False)


def lowest_bit(bits: Value) -> Value:
    return call("llvm.cttz.i64", "i64", 0, bits, constant(0, "i1"))


def store_first(to: Pointer, x: Value, count: Value) -> None:
    call(f"llvm.masked.store.v{LANES}f32.p0", "void", 0, x, to, lane_numbers() < count)


def prefetch(at: Pointer, *, streaming: bool = False) -> None:
    """Into the second-level cache. What a lone row is `streaming` goes straight to the first on AMD."""
    locality = 3 if streaming and target().on_amd else 2
    read, level, data = (constant(number, "i32") for number in (0, locality, 1))
    call("llvm.prefetch.p0", "void", 0, at, read, level, data)


def from_half(bits: Value) -> Value:
    if target().instructions != "portable":
        return bits.view("half").to("float")
    wide = bits.to("i32", signed=False)
    magnitude = ((wide & 0x7FFF) << 13).view("float") * 2.0**112
    magnitude = select(magnitude < 65536.0, magnitude, math.nan)
    return (magnitude.view("i32") | (wide & 0x8000) << 16).view("float")


def to_half(x: Value) -> Value:
    x = clamp(x, -65504.0, 65504.0)
    if target().instructions != "portable":
        return x.to("half").view("i16")
    magnitude = (absolute(round_to_float_grid(x, 10, -14)) * 2.0**-112).view("i32") >> 13
    return select(x.equals(x), magnitude | x.view("i32") >> 16 & 0x8000, 0x7E00).to("i16")


def to_bfloat16(x: Value) -> Value:
    bits = x.view("i32")
    return select(x.equals(x), (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0).to("i16")


# An E4M3 byte, moved into the fields of a float16, reads as its value over this.
FP8_UNIT = 256.0


def from_fp8(codes: Value) -> Value:
    return from_half(codes.to("i16") << 7 & ~0x4000)


def fp8_to_bfloat16(codes: Value) -> Value:
    """`from_fp8` for 64 codes, which is exact in bfloat16. Each byte of the result is looked up, as VBMI allows."""
    values = [(code & 7 | 8 * (code > 7)) * 2.0 ** (max(code >> 3, 1) - 10) / FP8_UNIT for code in range(128)]
    tables = [split(constants(struct.pack("<128f", *values)[byte::4], "i8"), 64) for byte in (2, 3)]
    low, high = (call("llvm.x86.avx512.vpermi2var.qi.512", "i8", 64, first, codes, rest) for first, rest in tables)
    return low.shuffle([lane // 2 + lane % 2 * 64 for lane in range(128)], high | codes & -128).view("i16")


def to_fp8(x: Value) -> Value:
    half = to_half(round_to_float_grid(clamp(x, -448.0, 448.0), 3, -6) * (1 / FP8_UNIT))
    return (half >> 7 & 0x7F | half >> 8 & 0x80).to("i8")


def round_to_float_grid(x: Value, mantissa_bits: int, lowest_exponent: int) -> Value:
    power = maximum(2.0**lowest_exponent, (x.view("i32") & 0x7F800000).view("float"))
    rounder = power * (ROUNDER / 2**mantissa_bits)
    return x + rounder - rounder


def widen(raw: Value, dtype: str) -> Value:
    """Stored numbers as float32; FP8 comes out divided by FP8_UNIT."""
    if dtype in ("int8", "uint8"):
        return raw.to("i32", signed=dtype == "int8").to("float")
    if dtype == "bfloat16":
        return (raw.to("i32", signed=False) << 16).view("float")
    return {"float16": from_half, "float8_e4m3fn": from_fp8}[dtype](raw) if dtype != "float32" else raw


def narrow(x: Value, dtype: str) -> Value:
    if dtype in ("int8", "int16"):
        return (x + ROUNDER).view("i32").to(dtype.replace("int", "i"))
    return {"bfloat16": to_bfloat16, "float16": to_half, "float8_e4m3fn": to_fp8}[dtype](x) if dtype != "float32" else x


def load_floats(source: Pointer, at: Index | Span) -> Value:
    return widen(source[at if isinstance(at, Span) else Span(at)], source.dtype)


def look_up(table: Sequence[int], indices: Value) -> Value:
    """Bytes through a table of 16."""
    if target().instructions != "portable":
        lanes = target().register_bytes
        name = BYTE_SHUFFLES[lanes]
        repeated = constants(list(table) * (lanes // 16), "i8")
        return join([call(name, "i8", lanes, repeated, part) for part in split(indices, lanes)])
    choices = [constant(entry, "i8", indices.lanes) for entry in table]
    for bit in (1, 2, 4, 8):
        is_set = (indices & bit).differs(0)
        choices = [select(is_set, odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0]


def dot_bfloat16(total: Value, a: Value, b: Value) -> Value:
    """Each float lane gains the two products of its pairs of bfloat16."""
    return call("llvm.x86.avx512bf16.dpbf16ps.512", "float", LANES, total, a.view("bfloat"), b.view("bfloat"))


def spin_hint() -> None:
    if target().on_x86:
        call("llvm.x86.sse2.pause", "void", 0)
