"""Kernels that work on each row alone. One of them does all that stands between two matmuls."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paley_kernels.arithmetic import ceil_div
from paley_kernels.operands import Activation, Norm, RowFunction
from paley_kernels.triton.launch import Context, Routes, Rows, at, rows_of
from paley_kernels.triton.numerics import (
    Activator,
    Butterfly,
    Normalizer,
    Quantizer,
    activate,
    activate_gated,
    activator,
    affine,
    moments,
    normalizer,
    quantize,
    rounded,
    to_fp8_byte,
    turn,
)


class RowSteps(NamedTuple):
    """What follows the norm or activation, in this order."""

    early_rounding: Quantizer | None = None
    rotation: Butterfly | None = None
    rounding: Quantizer | None = None
    gain: Tensor | None = None  # float32 [experts * width]
    places: Tensor | None = None  # int32 [experts * width]: the column that each value is stored in

    @property
    def idle(self) -> bool:
        return all(step is None for step in self)


class RowScales(NamedTuple):
    """Beside activations that are kept as 8-bit codes."""

    scale: Tensor  # float32 [rows, groups]
    zero: Tensor | None  # float32 [rows]
    GROUP: tl.constexpr  # 0 is the whole row
    GROUPS: tl.constexpr

    def of(self, rows: slice) -> "RowScales":
        return self._replace(scale=self.scale[rows], zero=None if self.zero is None else self.zero[rows])


def width_after(function: RowFunction | None, width: int) -> int:
    return function.width_after(width) if isinstance(function, Activation) else width


def transform_rows(
    context: Context,
    x: Tensor,
    out: Tensor,
    function: RowFunction | None = None,
    steps: RowSteps = RowSteps(),  # noqa: B008 (a tuple)
    *,
    residual: Tensor | None = None,
    scales: RowScales | None = None,
    routes: Routes | None = None,
) -> Tensor:
    """`out = residual + steps(function(x))`. With `scales`, `out` takes the codes of `steps.rounding`."""
    rows, width = out.shape
    together = width if isinstance(function, Norm) else 1
    if steps.rotation:
        together = max(together, steps.rotation.SIZE.value)
    for group in (how.GROUP.value for how in (steps.early_rounding, steps.rounding) if how):
        together = max(together, group if group.bit_count() == 1 else width)
    tile = context.target.rows(rows, width, together)
    _transform_rows[ceil_div(rows, tile.rows), ceil_div(width, tile.columns)](
        rows_of(x),
        rows_of(out.view(torch.uint8) if out.dtype == torch.float8_e4m3fn else out),
        rows_of(residual),
        normalizer(function) if isinstance(function, Norm) else None,
        activator(function) if isinstance(function, Activation) else None,
        steps,
        scales,
        routes,
        rows,
        width,
        tile.rows,
        tile.columns,
        num_warps=tile.warps,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _transform_rows(
    source: Rows,
    out: Rows,
    residual: Rows,
    norm: Normalizer,
    activation: Activator,
    steps: RowSteps,
    scales: RowScales,
    routes: Routes,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live, inside = row < rows, column < WIDTH
    expert, source_row = tl.full((ROWS, 1), 0, tl.int32), row
    if routes is not None:
        expert = tl.load(routes.chosen + row, live, other=-1) - routes.first
        live = (expert >= 0) & (expert < routes.EXPERTS)
        expert, source_row = tl.where(live, expert, 0), row // routes.SHARE
    mask = live & inside

    x = tl.load(at(source, source_row, column), mask, other=0.0).to(tl.float32)
    if norm is not None:
        mean, factor = moments(x, inside, norm, WIDTH)
        x = affine((x - mean) * factor, column, inside, norm)
    if activation is not None:
        if activation.GATE == "none":
            x = activate(x, activation)
        else:
            second = tl.load(at(source, source_row, column + WIDTH), mask, other=0.0).to(tl.float32)
            if activation.GATE == "first":
                x = activate_gated(x, second, activation)
            else:
                x = activate_gated(second, x, activation)
    if steps.early_rounding is not None:
        x = rounded(x, expert, steps.early_rounding)
    if steps.rotation is not None:
        x = turn(x, column, steps.rotation)
    if scales is not None:
        x = _keep_codes(x, expert, row, live, steps.rounding, scales)
    elif steps.rounding is not None:
        x = rounded(x, expert, steps.rounding)
    if steps.gain is not None:
        x *= tl.load(steps.gain + expert * WIDTH + column, mask, other=0.0)
    if residual is not None:
        x += tl.load(at(residual, row, column), mask, other=0.0).to(tl.float32)
    if steps.places is not None:
        column = tl.load(steps.places + expert * WIDTH + column, mask, other=0)
    tl.store(at(out, row, column), x, mask)


@triton.jit
def _keep_codes(
    x: tl.tensor, expert: tl.tensor, row: tl.tensor, live: tl.tensor, how: Quantizer, scales: RowScales
) -> tl.tensor:
    GROUP: tl.constexpr = x.shape[1] if how.GROUP == 0 else how.GROUP
    COUNT: tl.constexpr = x.shape[1] // GROUP
    codes, scale, zero = quantize(x, expert, how, GROUP)
    group = tl.program_id(1) * COUNT + tl.arange(0, COUNT)[None, :]
    scale = tl.reshape(scale, (x.shape[0], COUNT))
    tl.store(scales.scale + row * scales.GROUPS + group, scale, live & (group < scales.GROUPS))
    if scales.zero is not None:
        tl.store(scales.zero + row, tl.reshape(zero, row.shape), live)
    codes = tl.reshape(codes, x.shape)
    return to_fp8_byte(codes) if how.GRID == "fp8" else codes.to(tl.int8)
