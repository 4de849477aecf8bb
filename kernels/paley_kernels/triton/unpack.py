"""The device functions that decode a `Weight`, and the embedding look-up."""

# ruff: noqa: SIM300 (names in capitals are parameters here, not constants)
import triton
import triton.language as tl
from torch import Tensor

from paley_kernels.arithmetic import ceil_div
from paley_kernels.triton.launch import Context, Rows, at, rows_of
from paley_kernels.triton.layout import UNIT, Form, Weight
from paley_kernels.triton.numerics import widen

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.constexpr_function
def _field_code(down: int, mask: int, high: int) -> str:
    shift = f"shr.b32 $0, $1, {down};" if down >= 0 else f"shl.b32 $0, $1, {-down};"
    return f"{shift} lop3.b32 $0, $0, {mask * 0x10001:#x}, {high * 0x10001:#x}, 0xEA;"  # a & b | c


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
        bits = _field(words, SHIFT, 15, _exponent(DTYPE))
    return bits


@triton.constexpr_function
def _exponent(dtype: tl.dtype) -> int:
    """The bits of the 16-bit float whose last bit counts ones."""
    return 0x4300 if dtype == tl.bfloat16 else 0x6400 if dtype == tl.float16 else 0


@triton.constexpr_function
def _piece(pieces: str, plane: int, byte: int, field: int) -> int:
    """The shift, place or mask of a plane's piece in a run of bytes. The mask is 0 if it has none there."""
    return int(pieces.split(";")[plane].split(",")[byte].split()[field])


@triton.jit
def _pieced(words: tl.tensor, live: tl.tensor, PLANE: tl.constexpr, form: Form) -> tl.tensor:
    """One plane of codes. `words` points at the first run of bytes in each unit."""
    codes = tl.full(words.shape, 0, tl.uint16)
    for BYTE in tl.static_range(form.BITS):
        if _piece(form.PIECES, PLANE, BYTE, 2) != 0:
            field = tl.load(words + 16 * BYTE, live, other=0).to(tl.uint16) >> _piece(form.PIECES, PLANE, BYTE, 0)
            codes |= field << _piece(form.PIECES, PLANE, BYTE, 1) & _piece(form.PIECES, PLANE, BYTE, 2)
    return codes


@triton.jit
def _four_planes(words: tl.tensor, live: tl.tensor, FIRST: tl.constexpr, form: Form) -> tl.tensor:
    first = tl.join(_pieced(words, live, FIRST, form), _pieced(words, live, FIRST + 1, form))
    return tl.join(first, tl.join(_pieced(words, live, FIRST + 2, form), _pieced(words, live, FIRST + 3, form)))


@triton.jit
def load_codes(
    weight: Weight, output: tl.tensor, live: tl.tensor, start: tl.tensor, INPUTS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The tile of rows `output` [rows, 1] from input `start` on, with a code or a float in each element."""
    BITS: tl.constexpr = weight.form.BITS
    KIND: tl.constexpr = weight.form.KIND
    row = weight.words + output.to(tl.int64) * weight.stride
    if BITS == 4 or BITS >= 8:
        PLANES: tl.constexpr = 4 if BITS == 4 else 1
        word = start // PLANES + tl.arange(0, INPUTS // PLANES)[None, :]
        codes = tl.load(row + word, live & (word < weight.stride), other=0.0)
        if BITS == 4:
            words = tl.reshape(codes.to(tl.uint16, bitcast=True), (output.shape[0], INPUTS // 128, 32))
            first = tl.join(_plane(words, 0, KIND, DTYPE), _plane(words, 4, KIND, DTYPE))
            second = tl.join(_plane(words, 8, KIND, DTYPE), _plane(words, 12, KIND, DTYPE))
            codes = tl.reshape(tl.permute(tl.join(first, second), (0, 1, 4, 3, 2)), (output.shape[0], INPUTS))
    else:
        unit = (start // 128 + tl.arange(0, INPUTS // 128)[None, :, None]) * (16 * BITS)
        words, inside = row[:, :, None] + unit + tl.arange(0, 16), live[:, :, None] & (unit < weight.stride)
        planes = tl.join(_four_planes(words, inside, 0, weight.form), _four_planes(words, inside, 4, weight.form))
        codes = tl.reshape(tl.permute(planes, (0, 1, 5, 4, 3, 2)), (output.shape[0], INPUTS)) | _exponent(DTYPE)
    return codes


@triton.jit
def load_groups(
    table: tl.tensor, GROUP: tl.constexpr, weight: Weight, output: tl.tensor, live: tl.tensor, index: tl.tensor
) -> tl.tensor:
    """The numbers of rows `output` at inputs `index`."""
    if GROUP == 0:
        index = 0 * index
    else:
        index, live = index // GROUP, live & (index < weight.inputs)
    cell = index * weight.height + output
    STORED: tl.constexpr = table.dtype.element_ty
    if STORED == tl.float32:
        values = tl.load(table + cell, live, other=0.0)
    else:  # Triton pipelines no load of fewer than four bytes
        words = table.to(tl.pointer_type(tl.int32), bitcast=True)
        if STORED.primitive_bitwidth == 8:
            values = (tl.load(words + (cell >> 2), live, other=0) >> (cell & 3) * 8).to(STORED)
        else:
            values = (
                (tl.load(words + (cell >> 1), live, other=0) >> (cell & 1) * 16).to(tl.int16).to(STORED, bitcast=True)
            )
    return values


@triton.jit
def _spread(
    table: tl.tensor,
    supers: tl.tensor,
    NIBBLE: tl.constexpr,
    weight: Weight,
    output: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    like: tl.tensor,
) -> tl.tensor:
    """A scale, zero or offset for each element of the tile `like`. `NIBBLE` is its half of a byte that holds two."""
    if weight.scale_row is not None:
        index = start + tl.arange(0, like.shape[1])[None, :]
        row = table + tl.load(weight.scale_row + output, live, other=0).to(tl.int64) * weight.inputs
        numbers = tl.load(row + index, live & (index < weight.inputs), other=0).to(like.dtype)
    else:
        # Given a single run, Triton sends the decoded tile through shared memory on its way to the tensor cores.
        RUN: tl.constexpr = weight.form.SPAN if weight.form.SPAN < like.shape[1] else like.shape[1] // 2
        RUNS: tl.constexpr = like.shape[1] // RUN
        index = start + tl.arange(0, RUNS)[None, :] * RUN
        runs = load_groups(table, weight.form.GROUP, weight, output, live, index)
        if supers is not None:
            if runs.dtype == tl.uint8:
                runs = runs >> 4 * NIBBLE & 15
            factors = load_groups(supers, weight.form.SUPER_GROUP, weight, output, live, index)
            runs = runs.to(tl.float32) * factors.to(tl.float32)
        numbers = tl.reshape(tl.broadcast_to(runs.to(like.dtype)[:, :, None], (like.shape[0], RUNS, RUN)), like.shape)
    return numbers


@triton.constexpr_function
def _level(table: str, code: int) -> float:
    return float(table.split()[code])


@triton.jit
def _look_up(codes: tl.tensor, TABLE: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """By a tree of selects, which unlike a gather leaves the tile in its registers."""
    if COUNT == 1:
        values = tl.full(codes.shape, _level(TABLE, FIRST), tl.float32)
    else:
        low, high = _look_up(codes, TABLE, FIRST, COUNT // 2), _look_up(codes, TABLE, FIRST + COUNT // 2, COUNT // 2)
        values = tl.where(codes & COUNT // 2 != 0, high, low)
    return values


@triton.jit
def load_centred(
    weight: Weight, output: tl.tensor, live: tl.tensor, start: tl.tensor, INPUTS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """`value(code) - zero`. A code's bits are set inside a float, since a conversion instruction is far slower."""
    KIND: tl.constexpr = weight.form.KIND
    MIDDLE: tl.constexpr = weight.form.MIDDLE
    codes = load_codes(weight, output, live, start, INPUTS, DTYPE)
    if KIND == "dense" or KIND == "fp8":
        values = widen(codes, DTYPE)
    elif KIND == "table4":
        values = _look_up(codes, weight.form.TABLE, 0, 16)
    elif KIND == "fp4":  # only the exponent's bias is wrong
        if DTYPE == tl.bfloat16:
            values = codes.to(DTYPE, bitcast=True) * tl.full((), 2.0**126, DTYPE)
        else:
            values = (codes.to(tl.float16, bitcast=True) * 16384.0).to(DTYPE)
    else:
        if weight.form.BITS == 8:
            values = (codes.to(tl.uint8, bitcast=True).to(tl.int32) ^ 0x4B000080).to(tl.float32, bitcast=True)
            values -= 8388608.0 + MIDDLE
        elif DTYPE == tl.float32:
            values = (codes.to(tl.int32) | 0x4B000000).to(DTYPE, bitcast=True) - (8388608.0 + MIDDLE)
        else:
            values = codes.to(DTYPE, bitcast=True) - ((128.0 if DTYPE == tl.bfloat16 else 1024.0) + MIDDLE)
        if weight.zero is not None:
            values -= _spread(weight.zero, None, 0, weight, output, live, start, values)
    return values


@triton.jit
def scale_by_groups(
    values: tl.tensor, weight: Weight, output: tl.tensor, live: tl.tensor, start: tl.tensor
) -> tl.tensor:
    """The weights, but for their `row_scale`, from what `load_centred` gave."""
    if weight.scale is not None:
        values *= _spread(weight.scale, weight.super_scale, 0, weight, output, live, start, values)
    if weight.offset is not None:
        values += _spread(weight.offset, weight.super_offset, 1, weight, output, live, start, values)
    elif weight.super_offset is not None:
        values += _spread(weight.scale, weight.super_offset, 1, weight, output, live, start, values)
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
    x = scale_by_groups(load_centred(table, token, live, start, INPUTS, tl.float32), table, token, live, start)
    if table.row_scale is not None:
        x *= tl.load(table.row_scale + token)
    x *= scale
    column = start + tl.arange(0, INPUTS)[None, :]
    mask = live & (column < table.inputs)
    if residual is not None:
        x += tl.load(at(residual, row, column), mask, other=0.0).to(tl.float32)
    tl.store(at(out, row, column), x, mask)
