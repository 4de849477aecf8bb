"""Pieces of kernels that work on one row of floats: norms, activations, rotations and roundings."""

import math
import operator
from collections.abc import Callable

from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import Traced, scratch
from paley_kernels.cpu.jit.ir import (
    LANES,
    Cell,
    Index,
    Operand,
    Pointer,
    Span,
    Value,
    constant,
    constants,
    loop,
    maximum,
    minimum,
    select,
    sweep,
    zeros,
)
from paley_kernels.operands import Norm
from paley_kernels.reference.rows import FLOAT_GRIDS

IN_REGISTERS = 8 * LANES  # the widest butterfly that is done without going back to memory


def copy(source: Pointer, to: Pointer, width: int) -> None:
    for span in sweep(width):
        to[span] = source[span]


def fill(x: Pointer, value: float, width: int) -> None:
    for span in sweep(width):
        x[span] = value


def scale(x: Pointer, factor: Value, width: int) -> None:
    for span in sweep(width):
        x[span] *= factor


def multiply(x: Pointer, factors: Pointer, width: int) -> None:
    for span in sweep(width):
        x[span] *= factors[span]


def total(width: int, term: Callable[[Span], Value], combine: Callable[[Value, Value], Value] = operator.add) -> Value:
    """Combines the terms, starting from zero."""
    lanes = Cell(zeros())
    for span in sweep(width):
        lanes.value = combine(lanes.value, simd.only(span, term(span)))
    return simd.fold(lanes.value, combine)


def largest_magnitude(x: Pointer, width: int) -> Value:
    """Compared as integers, so that a NaN wins and is passed on instead of vanishing."""
    return total(
        width, lambda span: simd.absolute(x[span]), lambda a, b: maximum(a.view("i32"), b.view("i32")).view("float")
    )


def sum_of_squares(x: Pointer, width: int) -> Value:
    return total(width, lambda span: _square(x[span]))


def inverse_length(width: int, x: Pointer, epsilon: Operand = 0.0) -> Value:
    return 1.0 / maximum(1e-30, simd.sqrt(sum_of_squares(x, width)) + epsilon)


def scale_to_unit_length(x: Pointer, width: int) -> None:
    scale(x, inverse_length(width, x), width)


def _square(x: Value) -> Value:
    return x * x


def apply(function: Traced, x: Pointer, to: Pointer, width: int) -> None:
    """`width` is that of `x`."""
    if function is None:
        copy(x, to, width)
    elif isinstance(function, Norm):
        normalize(function, x, to, width)
    else:
        half = function.width_after(width)
        gate, other = (half, 0) if function.gate == "second" else (0, half)
        for span in sweep(half):
            active = activate(function, x[span.moved(gate)])
            if function.function == "clamped_swiglu":
                active *= simd.clamp(x[span.moved(other)], function.cap * -1.0, function.cap) + 1.0
            elif function.gate:
                active *= x[span.moved(other)]
            to[span] = active


def normalize(norm: Traced, x: Pointer, to: Pointer, width: int) -> None:
    mean = total(width, x.__getitem__) / float(width) if norm.centred else 0.0
    factor = 1.0 / simd.sqrt(total(width, lambda span: _square(x[span] - mean)) / float(width) + norm.epsilon)
    for span in sweep(width):
        scaled = (x[span] - mean) * factor * norm.weight[span]
        to[span] = scaled if norm.bias is None else scaled + norm.bias[span]


def silu(x: Value) -> Value:
    return x * simd.sigmoid(x)


def activate(activation: Traced, x: Value) -> Value:
    functions: dict[str, Callable[[], Value]] = {
        "silu": lambda: silu(x),
        "sigmoid": lambda: simd.sigmoid(x),
        "gelu": lambda: x * simd.normal_cdf(x),
        "gelu_tanh": lambda: x * simd.sigmoid(x * simd.fma(x * x, 0.044715, 1.0) * (2 * math.sqrt(2 / math.pi))),
        "relu": lambda: maximum(0.0, x),
        "relu2": lambda: _square(maximum(0.0, x)),
        "soft_cap": lambda: simd.tanh(x / activation.cap) * activation.cap,
        "clamped_swiglu": lambda: silu(minimum(activation.cap, x) * activation.sharpness) / activation.sharpness,
    }
    return functions[activation.function]()


def reorder(order: Pointer, x: Pointer, width: int) -> None:
    before = scratch(width)
    copy(x, before, width)
    for index in loop(0, width):
        x[index] = before[order[index]]


def rotate(rotation: Traced, x: Pointer, width: int) -> None:
    """In place."""
    size = rotation.size
    for start in loop(0, width, size):
        block = x + start
        if rotation.input_order is not None:
            reorder(rotation.input_order, block, size)
        if rotation.input_signs is not None:
            multiply(block, rotation.input_signs, size)
        butterflies(block, size, rotation.butterfly, rotation.scale)
        if rotation.dense is not None:
            _dense_factor(block, rotation.dense, rotation.butterfly)
        if rotation.output_signs is not None:
            multiply(block, rotation.output_signs, size)
        if rotation.output_order is not None:
            reorder(rotation.output_order, block, size)


def butterflies(x: Pointer, width: int, order: int, scale: Operand) -> None:
    """The Walsh-Hadamard transform of each run of `order` values, times `scale`."""

    def within_lanes(vector: Value) -> Value:
        for gap in (1, 2, 4, 8):
            if gap < order:
                signs = constants([-1.0 if lane & gap else 1.0 for lane in range(LANES)], "float")
                vector = simd.fma(vector, signs, vector.shuffle([lane ^ gap for lane in range(LANES)]))
        return vector * scale

    if order <= LANES:
        for span in sweep(width):
            x[span] = within_lanes(x[span])
        return
    run = min(order, IN_REGISTERS)
    for start in loop(0, width, run):
        spans = [Span(start + offset) for offset in range(0, run, LANES)]
        vectors = [within_lanes(x[span]) for span in spans]
        for gap in (1 << stage for stage in range(len(spans).bit_length() - 1)):
            vectors = [vectors[i ^ gap] - v if i & gap else v + vectors[i ^ gap] for i, v in enumerate(vectors)]
        for span, vector in zip(spans, vectors, strict=True):
            x[span] = vector
    for gap in (run << stage for stage in range((order // run).bit_length() - 1)):
        for start in loop(0, width, 2 * gap):
            for index in loop(start, start + gap, LANES):
                low, high = x[Span(index)], x[Span(index + gap)]
                x[Span(index)], x[Span(index + gap)] = low + high, low - high


def _dense_factor(x: Pointer, matrix: Pointer, columns: int) -> None:
    """With `x` as [size, columns], makes it `matrix.T @ x`."""
    size, together = matrix.width, min(columns, 8)
    transposed = scratch(size * columns)
    for first in loop(0, columns, together):
        for span in sweep(size):
            sums = [Cell(zeros()) for _ in range(together)]
            for k in loop(0, size):
                weights = matrix.row(k)[span]
                for column, cell in enumerate(sums):
                    cell.value = simd.fma(weights, x[k * columns + first + column], cell.value)
            for column, cell in enumerate(sums):
                transposed[span.moved((first + column) * size)] = cell.value
    for k in loop(0, size):
        for index in loop(0, columns):
            x[k * columns + index] = transposed[index * size + k]


def quantize(rounding: Traced, x: Pointer, width: int, head: Index = 0) -> Pointer:
    """Rounds in place, and gives each group's scale."""
    group, (low, high) = rounding.group or width, rounding.limits
    scales = scratch(width // group)
    for number in loop(0, width // group):
        values = x + number * group
        scale, zero = _scale_and_zero(rounding, values, group, head)
        scales[number] = scale
        for span in sweep(group):
            scaled = simd.clamp(values[span] / scale + zero, low, high)
            if rounding.grid == "int":
                values[span] = (simd.round_even(scaled) - zero) * scale
            else:
                values[span] = (simd.round_to_float_grid(scaled, *FLOAT_GRIDS[rounding.grid]) - zero) * scale
    return scales


def _scale_and_zero(rounding: Traced, x: Pointer, width: int, head: Index) -> tuple[Value, Operand]:
    def nonzero(scale: Value, otherwise: float = 1.0) -> Value:
        return select(scale.equals(0.0), otherwise, scale)

    low, high = rounding.limits
    if rounding.scaling == "static":
        scales, stored_zeros = rounding.scales, rounding.zeros
        zero = stored_zeros[head % stored_zeros.width] if stored_zeros else 0.0
        return scales[head % scales.width], zero
    largest = largest_magnitude(x, width)
    if rounding.scaling == "nvfp4":
        local = simd.round_to_float_grid(minimum(448.0, largest / high * rounding.global_scale), *FLOAT_GRIDS["fp8"])
        return nonzero(local, 0.125) / rounding.global_scale, 0.0
    if rounding.scaling == "mx":
        # Adding a quarter to the mantissa carries into the exponent from 1.75 up.
        exponent = ((largest.view("i32") + (1 << 21)) >> 23) - (2 if rounding.grid == "fp4" else 8)
        return (maximum(exponent, 1) << 23).view("float"), 0.0
    if rounding.symmetric:
        return nonzero(largest / ((high - low) / 2)), 0.0
    least, most = total(width, x.__getitem__, minimum), total(width, x.__getitem__, maximum)
    scale = nonzero((most - least) / (high - low))
    return scale, simd.round_even(simd.clamp(constant(low) - least / scale, low, high))
