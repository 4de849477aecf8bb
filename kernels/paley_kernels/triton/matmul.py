"""One matmul kernel for every form of weight, every batch size, and grouped experts.

It computes `W · xᵀ`. With the weights on the left they fill the 64 rows that Hopper's tensor cores want even at batch
1, and are decoded in registers on their way in. A small batch has too few tiles to occupy the GPU, so the inputs are
split among programs too.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paley_kernels.arithmetic import ceil_div
from paley_kernels.triton.compat import overwrites_operands
from paley_kernels.triton.launch import Context, Routes, Rows, arrives_last, at, rows_of
from paley_kernels.triton.layout import UNIT, Weight
from paley_kernels.triton.numerics import Butterfly, turn
from paley_kernels.triton.rows import RowScales
from paley_kernels.triton.tiles import MOST_SPLIT_TILES, MatmulShape, MatmulTile, power_of_two
from paley_kernels.triton.unpack import load_centred, load_codes, load_groups, scale_by_groups

WIDEST_FUSED_ROTATION = 128
BAND = 8  # tiles of rows in one launch, where a batch of any size is split


class Epilogue(NamedTuple):
    """What is done to the product, in this order. Vectors are float32 [experts * outputs]."""

    sums: Tensor | None = None  # of each row of codes, to take the activations' zero out
    bias: Tensor | None = None
    rotation: Butterfly | None = None
    gain: Tensor | None = None


def shape_of(x: Tensor, weight: Weight, rows: int) -> MatmulShape:
    form = f"w{weight.form.BITS.value}{'' if weight.plain else '+'}a{8 * x.itemsize}"
    return MatmulShape(form, rows, weight.outputs, weight.inputs)


def _tile(
    context: Context, shape: MatmulShape, weight: Weight, epilogue: Epilogue, *, scaled_in_loop: bool
) -> MatmulTile:
    tile = context.target.matmul(shape)
    if weight.form.BITS.value < 8:
        tile = tile._replace(inputs=max(tile.inputs, UNIT))
    if weight.scale_row is not None:  # it loads a scale and a zero for every weight
        outputs = min(tile.outputs, 64 if context.target.capability == 90 else 32)
        tile = tile._replace(rows=min(tile.rows, 32), outputs=outputs, warps=4, stages=min(tile.stages, 2))
    if scaled_in_loop:  # it holds two sets of sums
        tile = tile._replace(rows=min(tile.rows, 64), inputs=UNIT)
    if epilogue.rotation:
        # A whole block must lie in the tile, and the butterfly needs registers besides those of the sums.
        most_rows = 128 if context.target.capability >= 90 else 64  # earlier, operands also need registers
        tile = tile._replace(rows=min(tile.rows, most_rows), outputs=max(tile.outputs, epilogue.rotation.SIZE.value))
        tile = tile._replace(warps=max(tile.warps, tile.rows * tile.outputs // 2048))
    return tile


def matmul(
    context: Context,
    x: Tensor,
    weight: Weight,
    out: Tensor,
    epilogue: Epilogue,
    *,
    residual: Tensor | None = None,
    scales: RowScales | None = None,
    routes: Routes | None = None,
) -> Tensor:
    """With `scales`, `x` holds 8-bit codes, and any groups on either side are multiples of `UNIT`."""
    rows = len(out)
    scaled_in_loop = scales is not None and (weight.scale is not None or scales.GROUP.value > 0)
    typical = rows
    if routes:
        top_k = routes.TOP_K.value
        typical = ceil_div(power_of_two(rows // top_k) * top_k, len(routes.counts))
    shape = shape_of(x, weight, context.target.typical(typical))
    tile = _tile(context, shape, weight, epilogue, scaled_in_loop=scaled_in_loop)
    # A larger tile has few registers to spare, so it is split only if a batch of its bucket may leave the GPU idle.
    may_split = tile.rows <= 64
    fewest_tiles = ceil_div(power_of_two(rows) // 2 + 1, tile.rows) * ceil_div(weight.outputs, tile.outputs)
    if not (may_split or routes or context.target.invariant) and fewest_tiles < context.target.processors:
        may_split = True
        tile = tile._replace(rows=64 if epilogue.rotation else 128)
        tile = tile._replace(warps=max(tile.warps, tile.rows * tile.outputs // 2048))
    # With few rows, scaling a group's sum is less work than scaling its weights.
    one_scale = weight.plain and weight.scale is not None and weight.form.SPAN.value >= tile.inputs
    scale_after = scaled_in_loop or (one_scale and tile.rows <= 32)
    decoded = weight.words.dtype != x.dtype  # other weights reach the tensor cores through shared memory
    wait = decoded and overwrites_operands(context.target.capability)
    # Each expert that has a row may end in a tile that is not full.
    row_tiles = rows // tile.rows + min(routes.EXPERTS.value, rows) if routes else ceil_div(rows, tile.rows)
    output_tiles, steps = ceil_div(weight.outputs, tile.outputs), ceil_div(weight.inputs, tile.inputs)
    tiles = row_tiles * output_tiles
    if context.target.invariant:  # experts have tiles enough, and their rows cannot be taken a band at a time
        splits = 1 if routes or not may_split else context.target.splits(tile, output_tiles, steps)
        if splits > 1 and row_tiles > BAND:  # counters and partial sums for all of them would not fit
            for first in range(0, rows, BAND * tile.rows):
                band = slice(first, first + BAND * tile.rows)
                added = None if residual is None else residual[band]
                matmul(context, x[band], weight, out[band], epilogue, residual=added, scales=scales and scales.of(band))
            return out
    elif may_split and tiles <= MOST_SPLIT_TILES:
        splits = tile.splits or context.target.splits(tile, tiles, steps)
    else:
        splits = 1
    steps = ceil_div(steps, splits)
    splits = ceil_div(weight.inputs, steps * tile.inputs)
    partials = context.empty(tiles * splits * tile.rows * tile.outputs if splits > 1 else 4, dtype=torch.float32)
    _matmul[tiles, splits](
        rows_of(x),
        weight,
        rows_of(out),
        rows_of(residual),
        scales,
        epilogue,
        routes,
        partials if may_split else None,
        context.counters,
        rows,
        row_tiles,
        steps,
        tile.rows,
        tile.outputs,
        tile.inputs,
        power_of_two(routes.EXPERTS.value) if routes else 0,
        scale_after,
        wait,
        tile.stages,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=context.target.most_registers(tile),
    )
    return out


@triton.jit(do_not_specialize=["rows", "row_tiles", "steps"])
def _matmul(
    x: Rows,
    weight: Weight,
    out: Rows,
    residual: Rows,
    scales: RowScales,
    epilogue: Epilogue,
    routes: Routes,
    partials: tl.tensor,
    counters: tl.tensor,
    rows: tl.tensor,
    row_tiles: tl.tensor,
    steps: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    SCALE_AFTER: tl.constexpr,
    WAIT: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    # Eight tiles of rows run side by side, so that what they read stays in the L2 cache.
    output_tiles = tl.num_programs(0) // row_tiles
    band, within = tile // (8 * output_tiles) * 8, tile % (8 * output_tiles)
    height = tl.minimum(row_tiles - band, 8)
    row_tile, column = band + within % height, within // height * OUTPUTS + tl.arange(0, OUTPUTS)
    if routes is None:
        row = row_tile * ROWS + tl.arange(0, ROWS)
        live, source_row, output = row < rows, row, column
    else:
        expert, place, count = _find_expert(routes, row_tile, ROWS, EXPERTS)
        if expert >= routes.EXPERTS:
            return
        live = place < count
        row = tl.load(routes.queues + (routes.first + expert) * (rows // routes.TOP_K) + place, live, other=0)
        source_row, output = row // routes.SHARE, expert * weight.outputs + column
    inside = column < weight.outputs

    end = tl.minimum((split + 1) * steps, tl.cdiv(weight.inputs, INPUTS))
    operands = (output[:, None], inside[:, None], source_row[None, :], live[None, :])
    total = _product(x, weight, scales, operands, split * steps, end, INPUTS, SCALE_AFTER, WAIT, STAGES)

    finishes = True
    if partials is not None:  # noqa: SIM102 (the outer test is made by the compiler)
        if splits > 1:
            cell = tl.arange(0, OUTPUTS)[:, None] + tl.arange(0, ROWS)[None, :] * OUTPUTS
            mine = partials + tile * splits * (OUTPUTS * ROWS) + cell
            tl.store(mine + split * (OUTPUTS * ROWS), total, live[None, :])
            finishes = arrives_last(counters + tile, splits)
            if finishes:
                total = tl.full((OUTPUTS, ROWS), 0.0, tl.float32)
                for part in range(splits):
                    total += tl.load(mine + part * (OUTPUTS * ROWS), live[None, :], other=0.0, cache_modifier=".cg")
    if finishes:
        y = _finish(tl.trans(total), weight, scales, epilogue, row[:, None], live[:, None], output, inside)
        mask = live[:, None] & inside[None, :]
        if residual is not None:
            y += tl.load(at(residual, row[:, None], column[None, :]), mask, other=0.0).to(tl.float32)
        tl.store(at(out, row[:, None], column[None, :]), y, mask)


@triton.jit
def _find_expert(routes: Routes, row_tile: tl.tensor, ROWS: tl.constexpr, EXPERTS: tl.constexpr) -> tl.tuple:
    """With each queue padded to whole tiles: whose tile this is, its places in the queue, and the queue's length."""
    experts = tl.arange(0, EXPERTS)
    counts = tl.load(routes.counts + routes.first + experts, experts < routes.EXPERTS, other=0)
    tiles = (counts + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    place = (row_tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
    return expert, place, tl.sum(tl.where(experts == expert, counts, 0), 0)


@triton.jit
def _product(
    x: Rows,
    weight: Weight,
    scales: RowScales,
    operands: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    INPUTS: tl.constexpr,
    SCALE_AFTER: tl.constexpr,
    WAIT: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Over the steps from `first` to `end`. Scales of groups are applied here, and those of whole rows by `_finish`."""
    SUM: tl.constexpr = tl.int32 if x.start.dtype.element_ty == tl.int8 else tl.float32
    output, inside, row, live = operands
    total = tl.full((output.shape[0], row.shape[1]), 0, tl.float32 if SCALE_AFTER else SUM)
    for step in tl.range(first, end, num_stages=STAGES):
        start = step * INPUTS
        index = start + tl.arange(0, INPUTS)[:, None]
        inputs = tl.load(at(x, row, index), live & (index < weight.inputs), other=0.0)
        if scales is None:
            values = load_centred(
                weight, output, inside, start, INPUTS, tl.float32 if weight.form.WIDE else inputs.dtype
            )
            if not SCALE_AFTER:
                values = scale_by_groups(values, weight, output, inside, start)
        else:
            values = load_codes(weight, output, inside, start, INPUTS, inputs.dtype)
            if weight.form.BITS < 8:
                values = values.to(tl.int8) - weight.form.MIDDLE
        product = tl.full(total.shape, 0, SUM) if SCALE_AFTER else total
        # Hopper adds FP8 products in few bits, so each step's sum moves to float32.
        product = tl.dot(values.to(inputs.dtype), inputs, product, "ieee", max_num_imprecise_acc=INPUTS, out_dtype=SUM)
        if SCALE_AFTER:
            scaled = product.to(tl.float32)
            if weight.scale is not None:
                scaled *= load_groups(weight.scale, weight.form.GROUP, weight, output, inside, start).to(tl.float32)
            if scales is not None and scales.GROUP > 0:
                scaled *= tl.load(scales.scale + row * scales.GROUPS + start // scales.GROUP, live, other=0.0)
            total += scaled
        elif WAIT:  # a use of the product makes the step wait for it, and the assembler then drops the move
            total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [product], product.dtype, True, 1)
        else:
            total = product
    return total.to(tl.float32)


@triton.jit
def _finish(
    y: tl.tensor,
    weight: Weight,
    scales: RowScales,
    epilogue: Epilogue,
    row: tl.tensor,
    live: tl.tensor,
    output: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    output, inside = output[None, :], inside[None, :]
    if scales is not None:
        if scales.zero is not None:
            y -= tl.load(scales.zero + row, live, other=0.0) * tl.load(epilogue.sums + output, inside, other=0.0)
        if scales.GROUP == 0:
            y *= tl.load(scales.scale + row, live, other=0.0)
    if weight.row_scale is not None:
        y *= tl.load(weight.row_scale + output, inside, other=0.0)
    if epilogue.bias is not None:
        y += tl.load(epilogue.bias + output, inside, other=0.0)
    if epilogue.rotation is not None:
        y = turn(y, output, epilogue.rotation)
    if epilogue.gain is not None:
        y *= tl.load(epilogue.gain + output, inside, other=0.0)
    return y
