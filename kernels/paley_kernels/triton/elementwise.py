"""Kernels that combine two rows, and the products of latent attention's heads."""

import triton
import triton.language as tl
from torch import Tensor

from paley_kernels.arithmetic import ceil_div
from paley_kernels.operands import Activation, Interpolation
from paley_kernels.triton.launch import Context, Rows, at, rows_of
from paley_kernels.triton.numerics import Activator, activate, activator, unit_length
from paley_kernels.triton.tiles import power_of_two


def multiply(
    context: Context, x: Tensor, by: Tensor | float, before: Activation | None, residual: Tensor | None
) -> Tensor:
    rows, width = x.shape
    out = context.empty(rows, width, dtype=x.dtype)
    factors, factor = (by, 1.0) if isinstance(by, Tensor) else (None, float(by))
    tile = context.target.rows(rows, width)
    _multiply[ceil_div(rows, tile.rows), ceil_div(width, tile.columns)](
        *map(rows_of, (x, factors, residual, out)),
        activator(before) if before else None,
        factor,
        rows,
        factors is not None and factors.shape[1] == 1,
        width,
        tile.rows,
        tile.columns,
        num_warps=tile.warps,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: Rows,
    factors: Rows,
    residual: Rows,
    out: Rows,
    before: Activator,
    factor: tl.tensor,
    rows: tl.tensor,
    ONE_A_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < WIDTH)
    product = tl.load(at(x, row, column), mask, other=0.0).to(tl.float32) * factor
    if factors is not None:
        by = tl.load(at(factors, row, column * 0 if ONE_A_ROW else column), mask, other=0.0).to(tl.float32)
        if before is not None:
            by = activate(by, before)
        product *= by
    if residual is not None:
        product += tl.load(at(residual, row, column), mask, other=0.0).to(tl.float32)
    tl.store(at(out, row, column), product, mask)


def multiply_heads(context: Context, x: Tensor, matrices: Tensor) -> Tensor:
    heads, inputs, outputs = matrices.shape
    passed = x.shape[1] // heads - inputs
    out = context.empty(len(x), heads * (passed + outputs))
    tile = context.target.head_product(len(x), inputs, outputs)
    _multiply_heads[ceil_div(len(x), tile.rows), heads, ceil_div(outputs, tile.outputs)](
        rows_of(x),
        matrices,
        rows_of(out),
        len(x),
        inputs,
        outputs,
        passed,
        power_of_two(passed),
        tile.rows,
        tile.outputs,
        tile.inputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _multiply_heads(
    x: Rows,
    matrices: tl.tensor,
    out: Rows,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PASSED: tl.constexpr,
    PASSED_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    head = tl.program_id(1)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    source, target = at(x, row, head * (INPUTS + PASSED)), at(out, row, head * (PASSED + OUTPUTS))
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for start in range(0, INPUTS, DEPTH):
        index = start + tl.arange(0, DEPTH)
        values = tl.load(source + index[None, :], (row < rows) & (index[None, :] < INPUTS), other=0.0)
        weights = matrices + (head * INPUTS + index[:, None]) * OUTPUTS + column
        weights = tl.load(weights, (index[:, None] < INPUTS) & (column < OUTPUTS), other=0.0)
        total = tl.dot(values, weights.to(values.dtype), total, input_precision="ieee")
    tl.store(target + PASSED + column, total, (row < rows) & (column < OUTPUTS))
    if PASSED > 0:
        rest = tl.arange(0, PASSED_COLUMNS)[None, :]
        mask = (row < rows) & (rest < PASSED) & (tl.program_id(2) == 0)
        tl.store(target + rest, tl.load(source + INPUTS + rest, mask), mask)


def interpolate(context: Context, hidden: Tensor, update: Tensor, how: Interpolation) -> Tensor:
    rows, width = hidden.shape
    out = context.empty(rows, width)
    tile = context.target.rows(rows, width, width)
    _interpolate[(ceil_div(rows, tile.rows),)](
        *map(rows_of, (hidden, update, out)),
        how.rate,
        float(how.epsilon),
        rows,
        how.normalize_input,
        width,
        tile.rows,
        tile.columns,
        num_warps=tile.warps,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _interpolate(
    hidden: Rows,
    update: Rows,
    out: Rows,
    rate: tl.tensor,
    epsilon: tl.tensor,
    rows: tl.tensor,
    NORMALIZE_INPUT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < WIDTH)
    x = tl.load(at(hidden, row, column), mask, other=0.0).to(tl.float32)
    if NORMALIZE_INPUT:
        x = unit_length(x, 0.0)
    goal = unit_length(tl.load(at(update, row, column), mask, other=0.0).to(tl.float32), epsilon)
    x += tl.load(rate + column, column < WIDTH, other=0.0) * (goal - x)
    tl.store(at(out, row, column), unit_length(x, 0.0), mask)
