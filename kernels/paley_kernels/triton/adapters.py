"""Adds each row's adapter to a layer's outputs: one launch down to the ranks and one up again, for all its modules.

A tile of rows is multiplied by every tile of ranks that one of them has, and a mask keeps each row to its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paley_kernels.adapters import LowRank
from paley_kernels.arithmetic import ceil_div
from paley_kernels.triton.launch import Context, Rows, at, rows_of

RANKS = tl.constexpr(16)  # in a tile
MOST_SPLITS = 8  # of the inputs, among programs: the way down has too few outputs to fill a GPU
MOST_REGISTERS = 255  # given no limit, the assembler may spill to fit one more program


class Module(NamedTuple):
    """A `LowRank`, with room for what lies between the two launches."""

    starts: Tensor
    down: Tensor
    up: Tensor
    scale: Tensor
    sums: Tensor  # float32 [rows, splits, widest]
    COLUMN: tl.constexpr
    OUTPUTS: tl.constexpr
    WIDEST: tl.constexpr


def adapt(context: Context, x: Tensor, low_ranks: Sequence[LowRank], adapters: Tensor, out: Tensor) -> None:
    rows, inputs = x.shape
    outputs = max(each.up.shape[1] for each in low_ranks)
    tile = context.target.head_product(rows, inputs, outputs)
    share = ceil_div(inputs, MOST_SPLITS * tile.inputs) * tile.inputs
    splits = ceil_div(inputs, share)
    modules = tuple(
        Module(
            each.starts,
            each.down,
            each.up,
            each.scale,
            context.empty(rows, splits, each.widest, dtype=torch.float32),
            *map(tl.constexpr, (each.column, each.up.shape[1], each.widest)),
        )
        for each in low_ranks
    )
    row_tiles, count = ceil_div(rows, tile.rows), len(modules)
    launch = {"num_warps": tile.warps, "maxnreg": MOST_REGISTERS}
    _adapt_down[row_tiles, splits, count](
        rows_of(x), modules, adapters, rows, count, inputs, share, splits, tile.rows, tile.inputs, **launch
    )
    _adapt_up[row_tiles, ceil_div(outputs, tile.outputs), count](
        rows_of(out), modules, adapters, rows, count, splits, tile.rows, tile.outputs, **launch
    )


@triton.jit
def _runs(module: Module, adapters: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """Each row's first rank and the end of its ranks, then the same of all rows together."""
    adapter = tl.load(adapters + row, row < rows, other=0)
    first, end = tl.load(module.starts + adapter), tl.load(module.starts + adapter + 1)
    highest = tl.max(tl.where(first < end, end, 0))
    return first, end, tl.min(tl.where(first < end, first, highest)), highest


@triton.jit(do_not_specialize=["rows"])
def _adapt_down(
    x: Rows,
    modules: tl.tuple,
    adapters: tl.tensor,
    rows: tl.tensor,
    COUNT: tl.constexpr,
    INPUTS: tl.constexpr,
    SHARE: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    for number in tl.static_range(COUNT):
        if tl.program_id(2) == number:
            _down(x, modules[number], adapters, row, rows, INPUTS, SHARE, SPLITS, DEPTH)


@triton.jit
def _down(
    x: Rows,
    module: Module,
    adapters: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    SHARE: tl.constexpr,
    SPLITS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    split = tl.program_id(1)
    first, end, lowest, highest = _runs(module, adapters, row, rows)
    for start in range(lowest, highest, RANKS):
        rank = start + tl.arange(0, RANKS)[None, :]
        own = (rank >= first) & (rank < end)
        if tl.max(own.to(tl.int32)) > 0:
            total = tl.full(own.shape, 0.0, tl.float32)
            for offset in range(0, SHARE, DEPTH):
                index = split * SHARE + offset + tl.arange(0, DEPTH)
                values = tl.load(at(x, row, index[None, :]), (row < rows) & (index[None, :] < INPUTS), other=0.0)
                inside = (rank < highest) & (index[:, None] < INPUTS)
                weights = tl.load(module.down + rank * INPUTS + index[:, None], inside, other=0).to(tl.float32)
                total = tl.dot(values, weights.to(values.dtype), total, input_precision="ieee")
            total *= tl.load(module.scale + rank, rank < highest, other=0.0)
            tl.store(module.sums + (row * SPLITS + split) * module.WIDEST + rank - first, total, own)


@triton.jit(do_not_specialize=["rows"])
def _adapt_up(
    out: Rows,
    modules: tl.tuple,
    adapters: tl.tensor,
    rows: tl.tensor,
    COUNT: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    for number in tl.static_range(COUNT):
        if (tl.program_id(2) == number) & (tl.program_id(1) * COLUMNS < modules[number].OUTPUTS):
            _up(out, modules[number], adapters, row, rows, SPLITS, ROWS, COLUMNS)


@triton.jit
def _up(
    out: Rows,
    module: Module,
    adapters: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out.start.dtype.element_ty
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first, end, lowest, highest = _runs(module, adapters, row, rows)
    target, mask = at(out, row, column + module.COLUMN), (first < end) & (column < module.OUTPUTS)
    total = tl.load(target, mask, other=0.0).to(tl.float32)
    for start in range(lowest // RANKS * RANKS, highest, RANKS):  # fixed borders, so other rows cannot regroup a sum
        rank = start + tl.arange(0, RANKS)
        own = (rank[None, :] >= first) & (rank[None, :] < end)
        if tl.max(own.to(tl.int32)) > 0:
            factors = tl.full((ROWS, RANKS), 0.0, tl.float32)
            for split in range(SPLITS):
                place = (row * SPLITS + split) * module.WIDEST + rank[None, :] - first
                factors += tl.load(module.sums + place, own, other=0.0)
            inside = (rank[:, None] < highest) & (column < module.OUTPUTS)
            weights = tl.load(module.up + rank[:, None] * module.OUTPUTS + column, inside, other=0).to(tl.float32)
            total = tl.dot(factors.to(DTYPE), weights.to(DTYPE), total, input_precision="ieee")
    tl.store(target, total, mask)
