"""The matmul, the kernel that stages its inputs, and the embedding look-up over the same tiles.

An output is summed block by block in the order of the inputs, whatever the number of rows and threads. So a row's
bits do not depend on its batch.
"""

from dataclasses import dataclass
from math import lcm

from torch import Tensor

from paley_kernels.arithmetic import ceil_div
from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import Traced, my_rows, scratch, share
from paley_kernels.cpu.jit.ir import (
    BITS,
    LANES,
    Cell,
    Index,
    Pointer,
    Span,
    Value,
    constant,
    loop,
    minimum,
    select,
    sweep,
    target,
    when,
    zeros,
)
from paley_kernels.cpu.layout import DEPTH, FP4_CODES, TILE, rounds_to_int8
from paley_kernels.cpu.ops import rows as row
from paley_kernels.weights import Projection

HALVES = range(TILE // LANES)
CACHE_LINE = 64
STREAMING_DISTANCE = 2048  # bytes that a single pass over the weights prefetches ahead
LARGEST_FUSED_ROTATION = 256


@dataclass(frozen=True, eq=False)
class Staged:
    """A matmul's inputs, padded to whole blocks. The rest is for int8 values only, and is [rows, blocks]."""

    values: Tensor
    scales: Tensor | None = None
    starts: Tensor | None = None  # int32: starting a sum here takes the middle code off every weight
    sums: Tensor | None = None  # of the inputs, to be multiplied by stored zeros


def stage(rows: Pointer, x: Pointer, before: Traced, part: Traced, staged: Traced) -> None:
    for index in my_rows(rows):
        stage_row(x.row(index), before, part, staged, index)


def stage_row(x: Pointer, before: Traced, part: Traced, staged: Traced, index: Index) -> None:
    """Makes the one row `x` row `index` of `staged`."""
    tiles, steps = part.tiles, part.steps
    width, padded = tiles.inputs, tiles.blocks * tiles.block
    to = staged.values.row(index)
    values = to if tiles.takes == "float32" else scratch(padded)
    row.apply(before, x, values, x.width)
    if steps.input_rotation is not None:
        row.rotate(steps.input_rotation, values, width)
    rounded_by = None if steps.input_rounding is None else row.quantize(steps.input_rounding, values, width)
    if steps.input_order is not None:
        row.reorder(steps.input_order, values, width)
    for span in sweep(padded - width):
        values[span.moved(width)] = 0.0
    if tiles.takes == "bfloat16":
        for span in sweep(padded):
            to[span] = simd.to_bfloat16(values[span])
    elif tiles.takes == "int8":
        lossless = rounds_to_int8(steps.input_rounding, tiles.block, steps.input_order is not None)
        for block in loop(0, tiles.blocks):
            start = block * tiles.block
            if rounded_by is not None and lossless:
                scale = rounded_by[start // (steps.input_rounding.group or padded)]
            else:
                scale = row.largest_magnitude(values + start, tiles.block) * (1 / 127)
            _round_block(tiles, values + start, scale, staged, index, block)


def _round_block(tiles: Traced, values: Pointer, scale: Value, staged: Traced, index: Index, block: Value) -> None:
    inverse, lanes = select(scale > 1e-37, 1.0 / scale, 0.0), zeros("i32")
    for span in sweep(tiles.block):
        codes = simd.round_to_integer(values[span] * inverse)
        staged.values.row(index)[span.moved(block * tiles.block)] = codes
        lanes += codes
    total = simd.fold(lanes)
    staged.scales.row(index)[block] = scale
    staged.starts.row(index)[block] = total * (simd.dot_shift(small=tiles.kind != "int8") - tiles.middle)
    if staged.sums is not None:
        staged.sums.row(index)[block] = total.to("float") * scale


def fuses_finish(steps: Projection) -> bool:
    """Whether a task can finish its own outputs without the rest of their row."""
    rotation = steps.output_rotation
    return steps.output_rounding is None and (rotation is None or lcm(rotation.size, TILE) <= LARGEST_FUSED_ROTATION)


def column_unit(part: Traced) -> int:
    """A task's first column is a multiple of this."""
    rotation = part.steps.output_rotation
    return lcm(rotation.size, TILE) if rotation is not None and fuses_finish(part.steps) else TILE


def matmul(rows: Pointer, staged: Traced, part: Traced, residual: Pointer | None, out: Pointer) -> None:
    unit = column_unit(part)
    first, end = share(select(rows[0] > 0, ceil_div(part.outputs, unit), 0))
    multiply(staged, part, residual, out, 0, rows[0], first * unit, end * unit)


def multiply(
    staged: Traced,
    part: Traced,
    residual: Pointer | None,
    out: Pointer,
    first_row: Index,
    end_row: Value,
    first: Value,
    end: Value,
) -> None:
    """These rows and columns of `out`, finished if `fuses_finish`. The columns may end past the outputs."""
    tiles, unit, fused = part.tiles, column_unit(part), fuses_finish(part.steps)
    end = minimum(end, tiles.outputs)
    heights = _tile_heights(tiles.takes)
    tile_bytes = tiles.values.stride * BITS[tiles.values.element] // 8
    passes = (end_row - first_row + heights[0] - 1) // heights[0]
    for column in loop(first, end, TILE):
        # A single pass streams the weights. Several share out the fetching of the next tile, to hide all of it.
        ahead = Cell(select(passes > 1, tile_bytes, STREAMING_DISTANCE))
        done = Cell(first_row)
        for height in heights:
            for index in loop(done.value, end_row - (height - 1), height):
                sums = _tile(tiles, staged, column // TILE, index, height, ahead, passes)
                for offset, halves in enumerate(sums):
                    for half, vector in zip(HALVES, halves, strict=True):
                        to = out.row(index + offset) + (column + half * LANES)
                        if tiles.outputs % TILE:
                            simd.store_first(to, vector, tiles.outputs - half * LANES - column)
                        else:
                            to[Span(0)] = vector
                done.value = index + height

    if fused:
        whole = tiles.outputs - tiles.outputs % unit
        for index in loop(first_row, end_row):
            for column in loop(first, minimum(end, whole), unit):
                _finish(part, residual, out, index, column, unit)
            if whole < tiles.outputs:
                with when(end > whole):
                    _finish(part, residual, out, index, whole, tiles.outputs - whole)


def finish(rows: Pointer, part: Traced, residual: Pointer | None, out: Pointer) -> None:
    for index in my_rows(rows):
        finish_row(part, residual, out, index)


def finish_row(part: Traced, residual: Pointer | None, out: Pointer, index: Value) -> None:
    _finish(part, residual, out, index, 0, part.outputs)


def _finish(part: Traced, residual: Pointer | None, out: Pointer, index: Value, column: Index, width: int) -> None:
    steps, values = part.steps, out.row(index) + column

    def scale_and_add(factors: Pointer | None, terms: Pointer | None) -> None:
        for span in sweep(width) if factors or terms else ():
            scaled = values[span] * factors[span.moved(column)] if factors else values[span]
            values[span] = scaled + terms[span.moved(column)] if terms else scaled

    scale_and_add(part.tiles.row_scale, steps.bias)
    if steps.output_rounding is not None:
        row.quantize(steps.output_rounding, values, width)
    if steps.output_rotation is not None:
        row.rotate(steps.output_rotation, values, width)
    scale_and_add(steps.output_scale, residual and residual.row(index))


def _tile_heights(takes: str) -> tuple[int, ...]:
    """Rows at a time, most first: as many as leave the sums in registers."""
    if target().wide:
        return (6, 4, 3, 2, 1) if takes == "int8" else (8, 4, 2, 1)
    return 2, 1


def _tile(
    tiles: Traced, staged: Traced, tile: Value, first_row: Value, height: int, ahead: Cell, passes: Value
) -> list[list[Value]]:
    """[height][HALVES] vectors of outputs."""
    depth, weights = DEPTH[tiles.kind], tiles.values.row(tile)
    step_bytes = tiles.values.width * BITS[weights.element] // 8
    steps = tiles.block // depth
    unrolled = min(steps, 8 if tiles.takes == "int8" and target().wide else max(2, CACHE_LINE // step_bytes))
    pace = (unrolled * step_bytes) // passes
    inputs = [staged.values.row(first_row + offset) for offset in range(height)]
    totals = [[Cell(zeros()) for _ in HALVES] for _ in inputs]

    for block in loop(0, tiles.blocks):
        group = block // tiles.blocks_per_group
        if tiles.takes == "int8":
            starts = [constant(staged.starts.row(first_row + r).load(block), lanes=LANES) for r in range(height)]
        else:
            starts = [zeros()] * height
        partials = [[Cell(start) for _ in HALVES] for start in starts]
        for first_step in loop(block * steps, (block + 1) * steps, unrolled):
            for offset in range(unrolled):
                if offset * step_bytes % CACHE_LINE == 0:
                    for line in range(0, step_bytes, CACHE_LINE):
                        simd.prefetch(weights.view("i8") + (ahead.value + offset * step_bytes + line))
                step = first_step + offset
                _multiply(tiles, tile, group, step, [x + step * depth for x in inputs], partials)
            ahead.value += pace

        for half in HALVES:
            scale, zero = _scale(tiles, tile, group, half), _of_group(tiles.zero, tile, group, half)
            for offset in range(height):
                total, partial = totals[offset][half], partials[offset][half].value
                if scale is None:
                    total.value += partial
                elif tiles.takes != "int8":
                    total.value = simd.fma(partial, scale, total.value)
                elif zero is None:
                    factor = scale * staged.scales.row(first_row + offset)[block]
                    total.value = simd.fma(partial.to("float"), factor, total.value)
                else:
                    partial = partial.to("float") * staged.scales.row(first_row + offset)[block]
                    partial = simd.fma(zero * -1.0, staged.sums.row(first_row + offset)[block], partial)
                    total.value = simd.fma(partial, scale, total.value)
    return [[total.value for total in halves] for halves in totals]


def _multiply(
    tiles: Traced, tile: Value, group: Value, step: Value, inputs: list[Pointer], sums: list[list[Cell]]
) -> None:
    """One step of every row."""

    def word(x: Pointer, number: int = 0) -> Value:
        return constant(x.view("i32").load(number), lanes=LANES)

    if tiles.takes == "int8":
        codes = [_codes(tiles, tile, step, half) for half in HALVES]
        for x, halves in zip(inputs, sums, strict=True):
            fours = [word(x, number).view("i8") for number in range(len(codes[0]))]
            for cell, mine in zip(halves, codes, strict=True):
                cell.value = simd.dot_bytes(cell.value, list(zip(mine, fours, strict=True)), small=tiles.kind != "int8")
    elif tiles.takes == "bfloat16":
        pairs = [_words(tiles, tile, step, half) for half in HALVES]
        for x, halves in zip(inputs, sums, strict=True):
            for cell, pair in zip(halves, pairs, strict=True):
                cell.value = simd.dot_bfloat16(cell.value, pair, word(x))
    else:
        for k, weights in enumerate(zip(*(_floats(tiles, tile, group, step, half) for half in HALVES), strict=True)):
            for x, halves in zip(inputs, sums, strict=True):
                for cell, weight in zip(halves, weights, strict=True):
                    cell.value = simd.fma(weight, x[k], cell.value)


def _words(tiles: Traced, tile: Value, step: Value, half: Index) -> Value:
    return tiles.values.row(tile).view("i32")[Span(step * TILE + half * LANES)]


def _codes(tiles: Traced, tile: Value, step: Value, half: Index) -> list[Value]:
    """Unsigned bytes: four inputs for each of 16 outputs, and for 4-bit codes the next four as well."""
    packed = _words(tiles, tile, step, half).view("i8")
    if tiles.kind == "int8":
        return [packed]
    return [simd.look_up(FP4_CODES, codes) if tiles.kind == "fp4" else codes for codes in simd.low_and_high(packed)]


def _floats(tiles: Traced, tile: Value, group: Value, step: Value, half: Index) -> list[Value]:
    """The weights of 16 outputs for each input of a step, before their scale."""
    if DEPTH[tiles.kind] == 1:
        return [simd.load_floats(tiles.values.row(tile), step * TILE + half * LANES)]
    if tiles.kind == "bfloat16":
        pairs = _words(tiles, tile, step, half)
        return [(pairs << 16).view("float"), (pairs & ~0xFFFF).view("float")]
    zero = _of_group(tiles.zero, tile, group, half)
    return [
        (codes.view("i32") >> shift & 0xFF).to("float") - (float(tiles.middle) if zero is None else zero)
        for codes in _codes(tiles, tile, step, half)
        for shift in range(0, 32, 8)
    ]


def _of_group(numbers: Pointer | None, tile: Value, group: Value, half: Index) -> Value | None:
    return None if numbers is None else simd.load_floats(numbers.row(tile), group * TILE + half * LANES)


def _scale(tiles: Traced, tile: Value, group: Value, half: Index) -> Value | None:
    scale = _of_group(tiles.scale, tile, group, half)
    return None if scale is None else scale * {"fp4": 0.5, "fp8": simd.FP8_UNIT}.get(tiles.kind, 1.0)


def embed(rows: Pointer, ids: Pointer, tiles: Traced, factor: Value, residual: Pointer | None, out: Pointer) -> None:
    depth, values = DEPTH[tiles.kind], scratch(tiles.blocks * tiles.block)
    for index in my_rows(rows):
        token = ids[index]
        tile, half, lane = token // TILE, token % TILE // LANES, token % LANES
        for step in loop(0, ceil_div(tiles.inputs, depth)):
            group = step * depth // tiles.block // tiles.blocks_per_group
            scale = _scale(tiles, tile, group, half)
            for k, weights in enumerate(_floats(tiles, tile, group, step, half)):
                values[step * depth + k] = (weights if scale is None else weights * scale)[lane]
        by = factor if tiles.row_scale is None else factor * tiles.row_scale[token]
        for span in sweep(tiles.inputs):
            out.row(index)[span] = values[span] * by + residual.row(index)[span] if residual else values[span] * by
