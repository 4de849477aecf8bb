"""The layout of weights on the device, the device functions that decode it, and the embedding lookup.

A row of 4-bit codes lies in 16-bit words. Within each 128 inputs, word j holds inputs j, j + 32, j + 64 and j + 96, so
a shift and a mask turn a tile of words into a plane of consecutive inputs, already laid out as a 16-bit operand of the
tensor cores. Every other form has one plane, a value to a word.
"""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paley_kernels.triton.launch import Context, Rows, at, rows_of
from paley_kernels.triton.numerics import widen
from paley_kernels.triton.tiles import ceil_div
from paley_kernels.weights import Codes, Matrix

UNIT = 128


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
        return None if table is None else table.to(context.device).T.contiguous()

    scale, zero = by_group(matrix.scale), by_group(matrix.zero)
    row_scale = None if matrix.row_scale is None else matrix.row_scale.to(context.device).contiguous()
    group = matrix.group if matrix.group < inputs else 0
    if scale is not None and not group:
        scale, row_scale = None, scale[0].float() * (1.0 if row_scale is None else row_scale)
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


@triton.jit
def input_of(word: tl.tensor, PLANE: tl.constexpr, PLANES: tl.constexpr, WORDS: tl.constexpr) -> tl.tensor:
    """The input that a word of a tile holds in PLANE, counted from the tile's first."""
    if PLANES > 1:
        if WORDS > 32:
            word = word // 32 * 128 + word % 32
        word += PLANE * 32
    return word


@triton.jit
def load_words(weight: Weight, output: tl.tensor, live: tl.tensor, start: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """The tile of rows `output` [rows, 1] that begins at input `start`."""
    word = start // weight.PLANES + tl.arange(0, WORDS)[None, :]
    return tl.load(weight.words + output.to(tl.int64) * weight.stride + word, live & (word < weight.stride), other=0.0)


@triton.jit
def per_input(
    table: tl.tensor,
    weight: Weight,
    output: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    PLANE: tl.constexpr,
    WORDS: tl.constexpr,
) -> tl.tensor:
    """The scales or zeros of a plane, as [rows, 1] if the whole tile lies in one group."""
    if weight.GROUP == 0:
        values = tl.load(table + output, live, other=0.0)
    elif weight.SPAN >= WORDS * weight.PLANES:
        values = tl.load(table + start // weight.GROUP * weight.height + output, live, other=0.0)
    else:
        RUN: tl.constexpr = 32 if weight.PLANES > 1 and weight.SPAN > 32 else weight.SPAN
        index = start + input_of(tl.arange(0, WORDS // RUN)[None, :] * RUN, PLANE, weight.PLANES, WORDS)
        place = table + index // weight.GROUP * weight.height + output
        values = tl.load(place, live & (index < weight.inputs), other=0.0)
        if RUN < WORDS:
            values = tl.broadcast_to(values[:, :, None], (output.shape[0], WORDS // RUN, RUN))
            values = tl.reshape(values, (output.shape[0], WORDS))
    return values


@triton.jit
def _code_values(words: tl.tensor, KIND: tl.constexpr, PLANE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """Floats, and by how much they exceed the codes. Bits are set in place: a conversion instruction is far slower."""
    excess = tl.full((), 0.0, DTYPE)
    if KIND == "fp8":
        values = widen(words, DTYPE)
    elif KIND == "int8":
        values = (words.to(tl.uint8, bitcast=True).to(tl.int32) ^ 0x4B000080).to(tl.float32, bitcast=True)
        excess = tl.full((), 8388608.0, DTYPE)
    else:
        code = (words.to(tl.uint16, bitcast=True) >> (4 * PLANE)) & 15
        if KIND == "fp4":
            if DTYPE == tl.bfloat16:
                values = (((code & 8) << 12) | ((code & 7) << 6)).to(DTYPE, bitcast=True) * tl.full((), 2.0**126, DTYPE)
            else:
                values = ((((code & 8) << 12) | ((code & 7) << 9)).to(tl.float16, bitcast=True) * 16384.0).to(DTYPE)
        elif DTYPE == tl.float32:
            values = (code.to(tl.int32) | 0x4B000000).to(DTYPE, bitcast=True)
            excess = tl.full((), 8388608.0, DTYPE)
        else:
            values = (code | (0x4300 if DTYPE == tl.bfloat16 else 0x6400)).to(DTYPE, bitcast=True)
            excess = tl.full((), 128.0 if DTYPE == tl.bfloat16 else 1024.0, DTYPE)
    return values, excess


@triton.jit
def decode(
    words: tl.tensor,
    weight: Weight,
    output: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    PLANE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """One plane of a tile of words, as weights but for `row_scale`. Past the last input they are merely finite."""
    if weight.KIND == "dense":
        values = words
    else:
        WORK: tl.constexpr = tl.float32 if weight.WIDE else DTYPE
        values, excess = _code_values(words, weight.KIND, PLANE, WORK)
        if weight.zero is not None:  # in two steps, because a zero need not be an integer
            values -= excess
            values -= per_input(weight.zero, weight, output, live, start, PLANE, words.shape[1]).to(WORK)
        elif weight.KIND == "int4":
            values -= excess + 8
        elif weight.KIND == "int8":
            values -= excess + 128
        if weight.scale is not None:
            values *= per_input(weight.scale, weight, output, live, start, PLANE, words.shape[1]).to(WORK)
    return values.to(DTYPE)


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
    WORDS: tl.constexpr = INPUTS // table.PLANES
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    start, live = tl.program_id(1) * INPUTS, row < rows
    token = tl.load(ids + row, live, other=0).to(tl.int32)
    words = load_words(table, token, live, start, WORDS)
    for plane in tl.static_range(table.PLANES):
        x = decode(words, table, token, live, start, plane, tl.float32) * scale
        if table.row_scale is not None:
            x *= tl.load(table.row_scale + token)
        column = start + input_of(tl.arange(0, WORDS)[None, :], plane, table.PLANES, WORDS)
        mask = live & (column < table.inputs)
        if residual is not None:
            x += tl.load(at(residual, row, column), mask, other=0.0).to(tl.float32)
        tl.store(at(out, row, column), x, mask)
