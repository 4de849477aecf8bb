"""Device functions on tiles of float32 rows: norms, activations, butterflies and roundings."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paley_kernels.operands import Activation, Norm, Rotation, Rounding


class Normalizer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    CENTRED: tl.constexpr


class Activator(NamedTuple):
    cap: float
    sharpness: float
    FUNCTION: tl.constexpr
    GATE: tl.constexpr


class Butterfly(NamedTuple):
    """A rotation that is only signs, a Walsh-Hadamard transform and a scale, and so fits inside another kernel."""

    input_signs: Tensor | None
    output_signs: Tensor | None
    scale: float
    SIZE: tl.constexpr


class Quantizer(NamedTuple):
    stored: Tensor  # float32 [heads or experts, 2]: the static or global scale, and the static zero
    GRID: tl.constexpr
    SCALING: tl.constexpr
    SYMMETRIC: tl.constexpr
    LOW: tl.constexpr
    HIGH: tl.constexpr
    GROUP: tl.constexpr  # 0 is the whole row


def normalizer(norm: Norm) -> Normalizer:
    return Normalizer(norm.weight, norm.bias, float(norm.epsilon), tl.constexpr(norm.centred))


def activator(activation: Activation) -> Activator:
    fixed = activation.function, activation.gate or "none"
    return Activator(float(activation.cap), float(activation.sharpness), *map(tl.constexpr, fixed))


def butterfly(rotation: Rotation | None) -> Butterfly | None:
    """None unless the rotation is a plain butterfly."""
    if rotation is None or any(t is not None for t in (rotation.dense, rotation.input_order, rotation.output_order)):
        return None
    return Butterfly(rotation.input_signs, rotation.output_signs, float(rotation.scale), tl.constexpr(rotation.size))


def quantizer(roundings: Sequence[Rounding | None], device: torch.device, heads: int = 1) -> Quantizer | None:
    """For one rounding of `heads` heads, or for the roundings of several experts that differ only in their scales."""
    stored = []
    for rounding in roundings:
        if rounding is None:
            return None
        scales, zeros = rounding.scales or (rounding.global_scale,), rounding.zeros or (0.0,)
        stored += [(scales[head % len(scales)], zeros[head % len(zeros)]) for head in range(heads)]
    assert rounding is not None
    symmetric = not any(zero for _, zero in stored) if rounding.scaling == "static" else rounding.symmetric
    fixed = rounding.grid, rounding.scaling, symmetric, *rounding.limits, rounding.group or 0
    return Quantizer(torch.tensor(stored, dtype=torch.float32, device=device), *map(tl.constexpr, fixed))


@triton.jit
def moments(x: tl.tensor, inside: tl.tensor, norm: Normalizer, WIDTH: tl.constexpr) -> tl.tuple:
    """What a norm takes from each row, and what it then multiplies it by. `x` is zero outside the row."""
    mean = 0.0
    if norm.CENTRED:
        mean = tl.sum(x, 1, keep_dims=True) / WIDTH
        x = tl.where(inside, x - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + norm.epsilon)


@triton.jit
def affine(x: tl.tensor, column: tl.tensor, inside: tl.tensor, norm: Normalizer) -> tl.tensor:
    x *= tl.load(norm.weight + column, inside, other=0.0)
    if norm.bias is not None:
        x += tl.load(norm.bias + column, inside, other=0.0)
    return x


@triton.jit
def unit_length(x: tl.tensor, epsilon: tl.tensor) -> tl.tensor:
    return x / tl.maximum(tl.sqrt(tl.sum(x * x, 1, keep_dims=True)) + epsilon, 1e-30)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1.0 + tl.exp(-x))


@triton.jit
def activate_gated(gate: tl.tensor, other: tl.tensor, activation: Activator) -> tl.tensor:
    if activation.FUNCTION == "clamped_swiglu":
        other = tl.clamp(other, -activation.cap, activation.cap, tl.PropagateNan.ALL) + 1.0
    return activate(gate, activation) * other


@triton.jit
def activate(x: tl.tensor, activation: Activator) -> tl.tensor:
    if activation.FUNCTION == "silu":
        x = silu(x)
    elif activation.FUNCTION == "sigmoid":
        x = tl.sigmoid(x)
    elif activation.FUNCTION == "clamped_swiglu":
        x = tl.where(x > activation.cap, activation.cap, x)
        x *= tl.sigmoid(x * activation.sharpness)
    elif activation.FUNCTION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif activation.FUNCTION == "gelu_tanh":
        x = 0.5 * x * (1.0 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))
    elif activation.FUNCTION == "soft_cap":
        x = activation.cap * tanh(x / activation.cap)
    else:
        x = tl.maximum(x, 0.0)
        if activation.FUNCTION == "relu2":
            x *= x
    return x


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def hadamard(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The unnormalised Walsh-Hadamard transform of each run of SIZE values."""
    high = tl.arange(0, 2)[None, :, None] == 1
    for stage in tl.static_range(_log2(SIZE)):
        pairs = tl.reshape(x, (x.numel >> (stage + 1), 2, 1 << stage))
        # A wrapping sum of the bits swaps a pair exactly, and compiles to a shuffle with no change of layout.
        bits = pairs.to(tl.int32, bitcast=True)
        partner = (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
        x = tl.reshape(partner + tl.where(high, -pairs, pairs), x.shape)
    return x


@triton.jit
def turn(x: tl.tensor, column: tl.tensor, rotation: Butterfly) -> tl.tensor:
    within = column % rotation.SIZE
    if rotation.input_signs is not None:
        x *= tl.load(rotation.input_signs + within)
    x = hadamard(x, rotation.SIZE) * rotation.scale
    if rotation.output_signs is not None:
        x *= tl.load(rotation.output_signs + within)
    return x


@triton.jit
def round_to_grid(x: tl.tensor, GRID: tl.constexpr) -> tl.tensor:
    """To nearest, ties to even, by adding a number so large that its last bit is the grid's spacing."""
    if GRID == "int":
        large = 12582912.0
    else:
        MANTISSA: tl.constexpr = 3 if GRID == "fp8" else 1
        LOWEST: tl.constexpr = -6 if GRID == "fp8" else 0
        exponent = tl.maximum(x.to(tl.int32, bitcast=True) & 0x7F800000, (127 + LOWEST) << 23)
        large = (exponent + (((23 - MANTISSA) << 23) + 0x400000)).to(tl.float32, bitcast=True)
    return (x + large) - large


@triton.jit
def to_fp8_byte(x: tl.tensor) -> tl.tensor:
    """For values on the E4M3 grid. Ampere has no such conversion, but float16 holds the same bits, shifted."""
    half = (x * 0.00390625).to(tl.float16).to(tl.uint16, bitcast=True)
    return (((half >> 8) & 0x80) | ((half >> 7) & 0x7F)).to(tl.uint8)


@triton.jit
def widen(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Any float type to DTYPE. Bytes are E4M3, on a GPU that does not know that type."""
    if x.dtype == tl.uint8:
        byte = x.to(tl.uint16)
        x = (((byte & 0x80) << 8) | ((byte & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256.0
    return x.to(DTYPE)


@triton.jit
def quantize(x: tl.tensor, which: tl.tensor, how: Quantizer, GROUP: tl.constexpr) -> tl.tuple:
    """Codes [rows, groups, GROUP], and scales and zeros [rows, groups, 1]. `which` [rows, 1] is a row of `stored`.

    A row's largest value lands on a tie, so every division is a true one.
    """
    x = tl.reshape(x, (x.shape[0], x.shape[1] // GROUP, GROUP))
    zero = tl.full((x.shape[0], x.shape[1], 1), 0.0, tl.float32)
    stored = how.stored + 2 * which[:, :, None]
    if how.SCALING == "static":
        scale = zero + tl.load(stored)
        zero += tl.load(stored + 1)
    elif how.SCALING == "dynamic" and not how.SYMMETRIC:
        least = tl.minimum(tl.min(x, 2, keep_dims=True), 0.0)
        scale = tl.div_rn(tl.maximum(tl.max(x, 2, keep_dims=True), 0.0) - least, how.HIGH - how.LOW)
        scale = tl.where(scale == 0, 1.0, scale)
        zero = round_to_grid(tl.clamp(how.LOW - tl.div_rn(least, scale), how.LOW, how.HIGH), "int")
    else:
        largest = tl.max(tl.abs(x), 2, keep_dims=True)
        if how.SCALING == "nvfp4":
            overall = tl.load(stored)
            local = round_to_grid(tl.minimum(tl.div_rn(largest, how.HIGH) * overall, 448.0), "fp8")
            scale = tl.div_rn(tl.where(local == 0, 0.125, local), overall)
        elif how.SCALING == "mx":
            exponent = (largest.to(tl.int32, bitcast=True) + 0x200000) >> 23  # one more from a mantissa of 1.75
            exponent -= 2 if how.GRID == "fp4" else 8
            scale = (tl.maximum(exponent, 1) << 23).to(tl.float32, bitcast=True)
        else:
            scale = tl.div_rn(largest, (how.HIGH - how.LOW) / 2)
            scale = tl.where(scale == 0, 1.0, scale)
    return round_to_grid(tl.clamp(tl.div_rn(x, scale) + zero, how.LOW, how.HIGH), how.GRID), scale, zero


@triton.jit
def rounded(x: tl.tensor, which: tl.tensor, how: Quantizer) -> tl.tensor:
    """`x` as it is after quantization, in its own units. Past the end of a row it is zero."""
    if how.GROUP & (how.GROUP - 1) == 0:
        codes, scale, zero = quantize(x, which, how, x.shape[1] if how.GROUP == 0 else how.GROUP)
        x = tl.reshape((codes - zero) * scale, x.shape)
    else:  # no reshape gives such groups, so each takes a turn at being the whole row
        for group in range((x.shape[1] + how.GROUP - 1) // how.GROUP):
            inside = tl.arange(0, x.shape[1])[None, :] // how.GROUP == group
            codes, scale, zero = quantize(tl.where(inside, x, 0.0), which, how, x.shape[1])
            x = tl.where(inside, tl.reshape((codes - zero) * scale, x.shape), x)
    return x
