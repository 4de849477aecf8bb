"""The matmul, the kernel that stages its inputs, and the embedding look-up over the same tiles.

An output is summed block by block in the order of the inputs, whatever the number of rows and threads. So a row's
bits do not depend on its batch.
"""

import functools
from dataclasses import dataclass, replace
from math import lcm
from typing import Any

from torch import Tensor

from paley_kernels.arithmetic import ceil_div
from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import Traced, my_rows, scratch, share
from paley_kernels.cpu.jit.ir import (
    LANES,
    Cell,
    Index,
    Pointer,
    Span,
    Value,
    loop,
    maximum,
    minimum,
    select,
    sweep,
    when,
    zeros,
)
from paley_kernels.cpu.layout import QUAD, TILE, Steps
from paley_kernels.cpu.ops import rows as row
from paley_kernels.cpu.ops.tiles import BAND, multiply_tile
from paley_kernels.cpu.ops.unpack import PackedTile, byte_dot

LARGEST_FUSED_ROTATION = 256
SHARED_BAND = 32  # rows that are multiplied by one row of shared scales at a time


@dataclass(frozen=True, eq=False)
class Staged:
    """A matmul's inputs, padded to whole blocks. The rest is for int8 values only, and is [rows, blocks]."""

    values: Tensor
    scales: Tensor | None = None
    starts: Tensor | None = None  # int32: see `ByteDot.start`
    sums: Tensor | None = None  # of the inputs, to be multiplied by zeros or offsets


def stage(rows: Pointer, x: Pointer, before: Traced, part: Traced, staged: Traced) -> None:
    for index in my_rows(rows):
        stage_row(x.row(index), before, part, staged, index)


def stage_row(x: Pointer, before: Traced, part: Traced, staged: Traced, index: Index) -> None:
    """Makes the one row `x` row `index` of `staged`."""
    tiles, steps = part.tiles, part.steps
    width, padded = tiles.inputs, tiles.blocks * tiles.block
    to = staged.values.row(index)
    values = to if tiles.staged_as == "float32" else scratch(padded)
    row.apply(before, x, values, x.width)
    if steps.input_rotation is not None:
        row.rotate(steps.input_rotation, values, width)
    rounded_by = None if steps.input_rounding is None else row.quantize(steps.input_rounding, values, width)
    if steps.input_order is not None:
        row.reorder(steps.input_order, values, width)
    for span in sweep(padded - width):
        values[span.moved(width)] = 0.0
    if tiles.staged_as == "bfloat16":
        for span in sweep(padded):
            to[span] = simd.to_bfloat16(values[span])
    elif tiles.staged_as != "float32":
        _round_row(tiles, values, staged, index, rounded_by if tiles.lossless else None, steps.input_rounding)


def _round_row(
    tiles: Traced, x: Pointer, staged: Traced, index: Index, given: Pointer | None = None, rounding: Traced = None
) -> None:
    """To int8, by the `given` scales of a `rounding`, or else by each block's largest magnitude.

    Blocks go `LANES` at a time, so that what is done once for each block is done in vectors too.
    """
    partial, inverses, scales = scratch(LANES * LANES, "i32"), scratch(LANES), staged.scales.row(index)

    def spans_of(block: Value) -> list[Span]:
        return [span.moved(block * tiles.block) for span in sweep(tiles.block)]

    def partials() -> list[Value]:
        return [partial[Span(number * LANES)] for number in range(LANES)]

    for blocks in sweep(tiles.blocks):
        for number in loop(0, blocks.lanes):
            block = blocks.start + number
            if given:  # a block that is all padding has no scale of its own
                scales[block] = given[
                    minimum(block * tiles.block, tiles.inputs - 1) // (rounding.group or tiles.inputs)
                ]
            else:  # compared as integers, so that a NaN wins and is passed on
                magnitudes = (simd.absolute(x[span]).view("i32") for span in spans_of(block))
                partial[Span(number * LANES)] = functools.reduce(maximum, magnitudes)
        if not given:
            scales[blocks] = simd.fold_each(partials(), maximum).view("float") * (1 / 127)
        inverses[Span(0)] = select(scales[blocks] > 1e-37, 1.0 / scales[blocks], 0.0)
        for number in loop(0, blocks.lanes):
            lanes = zeros("i32")
            for span in spans_of(blocks.start + number):
                codes = simd.round_to_integer(x[span] * inverses[number])
                staged.values.row(index)[span] = byte_dot(tiles).staged(codes)
                lanes += codes
            partial[Span(number * LANES)] = lanes
        sums, first_pairs = simd.fold_each(partials()), simd.lane_numbers() % QUAD < 2
        of_first_pairs = simd.fold_each([select(first_pairs, lanes, 0) for lanes in partials()])
        staged.starts.row(index)[blocks] = byte_dot(tiles).start(sums, of_first_pairs)
        if staged.sums is not None:
            staged.sums.row(index)[blocks] = sums.to("float") * scales[blocks]


def fuses_finish(steps: Steps) -> bool:
    """Whether a task can finish its own outputs without the rest of their row."""
    rotation = steps.output_rotation
    if steps.scattered or steps.output_rounding is not None:
        return False
    return rotation is None or lcm(rotation.size, TILE) <= LARGEST_FUSED_ROTATION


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
    if tiles.shared:
        _multiply_shared(staged, tiles, out, first_row, end_row, first, end)
        return

    def store(index: Value, half: Index, vector: Value) -> None:
        to = out.row(index) + (column + half * LANES)
        if tiles.outputs % TILE:
            simd.store_first(to, vector, tiles.outputs - half * LANES - column)
        else:
            to[Span(0)] = vector

    PackedTile(tiles, first // TILE).prefetch_start()
    for band in loop(first_row, end_row, BAND):
        end_of_band = minimum(band + BAND, end_row)
        for column in loop(first, end, TILE):
            multiply_tile(tiles, staged, column // TILE, band, end_of_band, store)
        whole = tiles.outputs - tiles.outputs % unit
        for index in loop(band, end_of_band) if fused else ():
            for column in loop(first, minimum(end, whole), unit):
                _finish(part, residual, out, index, column, unit)
            if whole < tiles.outputs:
                with when(end > whole):
                    _finish(part, residual, out, index, whole, tiles.outputs - whole)


def _multiply_shared(
    staged: Traced, tiles: Traced, out: Pointer, first_row: Index, end_row: Value, first: Value, end: Value
) -> None:
    """`(code - zero) * scale * x` is `(code - middle) * (scale * x)`, plus a term that all of a tile's outputs share.

    The outputs lie in another order than their columns, which here only say what share of the tiles to take.
    """
    shared, padded = tiles.shared, tiles.blocks * tiles.block
    units = ceil_div(tiles.outputs, TILE)
    first_tile, end_tile = ((bound + (TILE - 1)) // TILE * shared.tiles // units for bound in (first, end))

    def matrix(width: int, element: str) -> Any:
        return replace(scratch(SHARED_BAND * width, element), stride=width)

    values = matrix(padded, "i16" if tiles.widened else "i8" if tiles.takes == "int8" else "float")
    scaled = Staged(values, matrix(tiles.blocks, "float"), matrix(tiles.blocks, "i32"))
    terms, vector = scratch(SHARED_BAND), scratch(LANES)

    def store(index: Value, half: Index, outputs: Value) -> None:
        vector[Span(0)] = outputs + terms[index]
        for lane in loop(0, LANES):
            output = shared.outputs[tile * TILE + half * LANES + lane]
            with when(output >= 0):
                out.row(band + index)[output] = vector[lane]

    for band in loop(first_row, end_row, SHARED_BAND):
        count, ready = minimum(end_row - band, SHARED_BAND), Cell(-1)
        for tile in loop(first_tile, end_tile):
            with when(shared.tile_rows[tile].differs(ready.value)):
                ready.value = shared.tile_rows[tile]
                for index in loop(0, count):
                    terms[index] = _scale_inputs(tiles, staged.values.row(band + index), ready.value, scaled, index)
            multiply_tile(tiles, scaled, tile, 0, count, store)


def _scale_inputs(tiles: Traced, x: Pointer, scale_row: Value, scaled: Traced, index: Value) -> Value:
    """Stages `scale * x`, and gives the term that the zeros add."""
    scale, zero, padded = (
        tiles.shared.scale.row(scale_row),
        tiles.shared.zero.row(scale_row),
        tiles.blocks * tiles.block,
    )
    values, term = scratch(padded) if tiles.takes == "int8" else scaled.values.row(index), Cell(zeros())
    for span in sweep(tiles.inputs):
        for table in (scale, zero):
            simd.prefetch(table + (span.start + tiles.inputs))
        values[span] = product = x[span] * simd.load_floats(scale, span)
        term.value = simd.fma(product, float(tiles.middle) - simd.load_floats(zero, span), term.value)
    for span in sweep(padded - tiles.inputs):
        values[span.moved(tiles.inputs)] = 0.0
    if tiles.takes == "int8":
        _round_row(tiles, values, scaled, index)
    return simd.fold(term.value)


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


def embed(rows: Pointer, ids: Pointer, tiles: Traced, factor: Value, residual: Pointer | None, out: Pointer) -> None:
    values, shared = scratch(tiles.blocks * tiles.block), tiles.shared
    for index in my_rows(rows):
        token = ids[index]
        place = shared.lanes[token] if shared else token
        packed, half, lane = PackedTile(tiles, place // TILE), place % TILE // LANES, place % LANES
        for step in loop(0, ceil_div(tiles.inputs, tiles.depth)):
            for quad in range(tiles.depth // QUAD):
                first = step * tiles.depth + quad * QUAD
                scale = packed.float_scale(first // tiles.block, half)
                for k, weights in enumerate(packed.floats(first // tiles.block, step, quad, half)):
                    values[first + k] = (weights if scale is None else weights * scale)[lane]
        for span in sweep(tiles.inputs) if shared else ():
            scale_row = shared.tile_rows[packed.tile]
            scale, zero = (simd.load_floats(table.row(scale_row), span) for table in (shared.scale, shared.zero))
            values[span] = (values[span] + float(tiles.middle) - zero) * scale
        by = factor if tiles.row_scale is None else factor * tiles.row_scale[token]
        for span in sweep(tiles.inputs):
            out.row(index)[span] = values[span] * by + residual.row(index)[span] if residual else values[span] * by
