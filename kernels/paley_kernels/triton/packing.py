"""The layout of weights on the device, the device functions that decode it, and the embedding lookup.

A row of 4-bit codes lies in 16-bit words. Within each 128 inputs, word j holds inputs j, j + 32, j + 64 and j + 96, so
a shift and a mask turn a tile of words into a plane of consecutive inputs, already laid out as a 16-bit operand of the
tensor cores. Every other form has one plane, with a value to a word.
"""

# ruff: noqa: SIM300 (names in capitals are parameters here, not constants)
from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paley_kernels.arithmetic import ceil_div
from paley_kernels.triton.launch import Context, Rows, at, rows_of
from paley_kernels.triton.numerics import widen
from paley_kernels.weights import Codes, Matrix

UNIT = 128
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Weight(NamedTuple):
    """The matrices of one or more experts, one below the other."""

    words: Tensor  # [height, stride]; 8-bit integers are stored signed
    scale: Tensor | None  # [groups, height]; the scale of a whole row is part of `row_scale`
    zero: Tensor | None  # [groups, height]
    row_scale: Tensor | None  # float32 [height]
    height: int
    stride: int
    outputs: int  # of one expert
    inputs: int
    KIND: tl.constexpr  # a CodeKind, or "dense"
    PLANES: tl.constexpr
    GROUP: tl.constexpr  # 0 is the whole row
    SPAN: tl.constexpr  # aligned runs of this many inputs never cross a group
    WIDE: tl.constexpr  # whether decoding needs float32, or can work on pairs of 16-bit floats

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self if isinstance(field, Tensor))

    @property
    def bits(self) -> int:
        return 8 * self.words.itemsize // self.PLANES.value


def pack(context: Context, matrix: Matrix) -> Weight:
    outputs, inputs = matrix.shape
    if isinstance(matrix, Tensor):
        dtype = matrix.dtype if context.dtype == torch.float32 else context.dtype
        words = matrix.to(context.device, dtype).contiguous()
        fixed = map(tl.constexpr, ("dense", 1, 0, 0, False))
        return Weight(words, None, None, None, outputs, inputs, outputs, inputs, *fixed)

    def by_group(table: Tensor | None) -> Tensor | None:
        if table is None:
            return None
        spare = table.numel() % 2  # `load_groups` reads in pairs
        return torch.nn.functional.pad(table.to(context.device), (0, spare)).T.contiguous()

    scale, zero = by_group(matrix.scale), by_group(matrix.zero)
    row_scale = None if matrix.row_scale is None else matrix.row_scale.to(context.device).contiguous()
    group = matrix.group if matrix.group < inputs else 0
    if scale is not None and not group:
        row_scale, scale = scale[0].float() * (1.0 if row_scale is None else row_scale), None
    narrow = context.dtype != torch.float32 and all(t is None or t.dtype == context.dtype for t in (scale, zero))
    wide = not narrow or matrix.kind == "int8"
    words = _words(context, matrix)
    fixed = map(tl.constexpr, (matrix.kind, 4 if matrix.bits == 4 else 1, group, gcd(group, 1 << 20), wide))
    return Weight(words, scale, zero, row_scale, outputs, words.shape[1], outputs, inputs, *fixed)


def _words(context: Context, matrix: Codes) -> Tensor:
    codes = matrix.codes.to(context.device).contiguous()
    if matrix.kind == "fp8":
        return context.readable(codes.view(torch.float8_e4m3fn))
    if matrix.kind == "int8":
        return (codes ^ 128).view(torch.int8)
    planes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % UNIT)).unflatten(1, (-1, 4, UNIT // 4)).unbind(2)
    pairs = torch.stack([planes[0] | planes[1] << 4, planes[2] | planes[3] << 4], dim=-1)
    return pairs.flatten(1).view(torch.int16)


def stack(weights: Sequence[Weight]) -> Weight:
    """Experts of one form and shape."""
    if len(weights) == 1:
        return weights[0]
    joined = {
        name: torch.cat([getattr(weight, name) for weight in weights], dim=dim)
        for name, dim in (("words", 0), ("scale", 1), ("zero", 1), ("row_scale", 0))
        if getattr(weights[0], name) is not None
    }
    return weights[0]._replace(**joined, height=len(joined["words"]))  # type: ignore[arg-type]


@triton.constexpr_function
def _field_code(down: int, mask: int, high: int) -> str:
    shift = f"shr.b32 $0, $1, {down};" if down >= 0 else f"shl.b32 $0, $1, {-down};"
    return f"{shift} and.b32 $0, $0, {mask * 0x10001:#x}; or.b32 $0, $0, {high * 0x10001:#x};"


@triton.jit
def _field(words: tl.tensor, DOWN: tl.constexpr, MASK: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        words = (words >> DOWN if DOWN >= 0 else words << -DOWN) & MASK | HIGH
    else:  # the same on two words at once, which the compiler would take apart
        words = tl.inline_asm_elementwise(_field_code(DOWN, MASK, HIGH), "=r,r", [words], tl.uint16, True, 2)
    return words


@triton.jit
def _plane(words: tl.tensor, SHIFT: tl.constexpr, KIND: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """One nibble of each word, among the bits of a 16-bit float: see `load_centred`."""
    if KIND == "fp4":
        PLACE: tl.constexpr = 6 if DTYPE == tl.bfloat16 else 9
        bits = _field(words, SHIFT - PLACE, 7 << PLACE, 0) | _field(words, SHIFT - 12, 0x8000, 0)
    else:
        bits = _field(words, SHIFT, 15, 0x4300 if DTYPE == tl.bfloat16 else 0x6400 if DTYPE == tl.float16 else 0)
    return bits


@triton.jit
def load_codes(
    weight: Weight, output: tl.tensor, live: tl.tensor, start: tl.tensor, INPUTS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The tile of rows `output` [rows, 1] from input `start` on, with a code or a float in each element."""
    word = start // weight.PLANES + tl.arange(0, INPUTS // weight.PLANES)[None, :]
    codes = tl.load(weight.words + output.to(tl.int64) * weight.stride + word, live & (word < weight.stride), other=0.0)
    if weight.PLANES > 1:
        words = tl.reshape(codes.to(tl.uint16, bitcast=True), (output.shape[0], INPUTS // 128, 32))
        first = tl.join(_plane(words, 0, weight.KIND, DTYPE), _plane(words, 4, weight.KIND, DTYPE))
        second = tl.join(_plane(words, 8, weight.KIND, DTYPE), _plane(words, 12, weight.KIND, DTYPE))
        codes = tl.reshape(tl.permute(tl.join(first, second), (0, 1, 4, 3, 2)), (output.shape[0], INPUTS))
    return codes


@triton.jit
def load_groups(table: tl.tensor, weight: Weight, output: tl.tensor, live: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The scales or zeros of rows `output` at inputs `index`."""
    if weight.GROUP == 0:
        index = 0 * index
    else:
        index, live = index // weight.GROUP, live & (index < weight.inputs)
    cell = index * weight.height + output
    if table.dtype.element_ty == tl.float32:
        values = tl.load(table + cell, live, other=0.0)
    else:  # Triton pipelines no load of fewer than four bytes
        pair = tl.load(table.to(tl.pointer_type(tl.int32), bitcast=True) + (cell >> 1), live, other=0)
        values = (pair >> (cell & 1) * 16).to(tl.int16).to(table.dtype.element_ty, bitcast=True)
    return values


@triton.jit
def spread_groups(
    table: tl.tensor, weight: Weight, output: tl.tensor, live: tl.tensor, start: tl.tensor, like: tl.tensor
) -> tl.tensor:
    """A scale or zero for each element of the tile `like`."""
    # Given a single run, Triton sends the decoded tile through shared memory on its way to the tensor cores.
    RUN: tl.constexpr = weight.SPAN if weight.SPAN < like.shape[1] else like.shape[1] // 2
    RUNS: tl.constexpr = like.shape[1] // RUN
    runs = load_groups(table, weight, output, live, start + tl.arange(0, RUNS)[None, :] * RUN).to(like.dtype)
    return tl.reshape(tl.broadcast_to(runs[:, :, None], (like.shape[0], RUNS, RUN)), like.shape)


@triton.jit
def load_centred(
    weight: Weight, output: tl.tensor, live: tl.tensor, start: tl.tensor, INPUTS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """`value(code) - zero`. A code's bits are set inside a float, since a conversion instruction is far slower."""
    codes = load_codes(weight, output, live, start, INPUTS, DTYPE)
    if weight.KIND == "dense" or weight.KIND == "fp8":
        values = widen(codes, DTYPE)
    elif weight.KIND == "fp4":  # only the exponent's bias is wrong
        if DTYPE == tl.bfloat16:
            values = codes.to(DTYPE, bitcast=True) * tl.full((), 2.0**126, DTYPE)
        else:
            values = (codes.to(tl.float16, bitcast=True) * 16384.0).to(DTYPE)
    else:
        MIDDLE: tl.constexpr = 0 if weight.zero is not None else 8 if weight.KIND == "int4" else 128
        if weight.KIND == "int8":
            values = (codes.to(tl.uint8, bitcast=True).to(tl.int32) ^ 0x4B000080).to(tl.float32, bitcast=True)
            values -= 8388608.0 + MIDDLE
        elif DTYPE == tl.float32:
            values = (codes.to(tl.int32) | 0x4B000000).to(DTYPE, bitcast=True) - (8388608.0 + MIDDLE)
        else:
            values = codes.to(DTYPE, bitcast=True) - ((128.0 if DTYPE == tl.bfloat16 else 1024.0) + MIDDLE)
        if weight.zero is not None:
            values -= spread_groups(weight.zero, weight, output, live, start, values)
    return values


def embed(context: Context, ids: Tensor, table: Weight, scale: float, residual: Tensor | None) -> Tensor:
    out = context.empty(len(ids), table.inputs)
    tile = context.target.rows(len(ids), max(table.inputs, UNIT))
    _embed[ceil_div(len(ids), tile.rows), ceil_div(table.inputs, tile.columns)](
        ids, table, rows_of(out), rows_of(residual), float(scale), len(ids), tile.rows, tile.columns
    )
    return out


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["ids"])
def _embed(
    ids: tl.tensor,
    table: Weight,
    out: Rows,
    residual: Rows,
    scale: tl.tensor,
    rows: tl.tensor,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    start, live = tl.program_id(1) * INPUTS, row < rows
    token = tl.load(ids + row, live, other=0).to(tl.int32)
    x = load_centred(table, token, live, start, INPUTS, tl.float32)
    if table.scale is not None:
        x *= spread_groups(table.scale, table, token, live, start, x)
    if table.row_scale is not None:
        x *= tl.load(table.row_scale + token)
    x *= scale
    column = start + tl.arange(0, INPUTS)[None, :]
    mask = live & (column < table.inputs)
    if residual is not None:
        x += tl.load(at(residual, row, column), mask, other=0.0).to(tl.float32)
    tl.store(at(out, row, column), x, mask)
