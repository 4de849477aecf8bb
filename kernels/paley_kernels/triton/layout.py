"""How weights lie on the device.

A row of 4-bit codes lies in 16-bit words. Within each 128 inputs, word j holds inputs j, j + 32, j + 64 and j + 96, so
a shift and a mask turn a tile of words into a plane of consecutive inputs, already laid out as a 16-bit operand of the
tensor cores. Codes of other widths under 8 lie in the bytes of `bitfields`, as eight planes of 16 inputs. Every other
form has one plane, with a value to a word.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import gcd
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from paley_kernels import bitfields
from paley_kernels.triton.launch import Context
from paley_kernels.weights import PER_GROUP, PER_SUPER_GROUP, Codes, Matrix

UNIT = 128  # inputs that are unpacked together
PLANE = UNIT // 8


class Form(NamedTuple):
    """Lists of constants are spelled as text, which passes through every release of Triton unchanged."""

    KIND: tl.constexpr  # "int", "fp4", "table4", "fp8" or "dense"
    BITS: tl.constexpr
    MIDDLE: tl.constexpr
    TABLE: tl.constexpr  # the 16 values of `table4`
    PIECES: tl.constexpr  # see `_pieces`
    GROUP: tl.constexpr  # 0 is the whole row
    SUPER_GROUP: tl.constexpr
    SPAN: tl.constexpr  # aligned runs of this many inputs never cross a group
    WIDE: tl.constexpr  # whether decoding needs float32, or can work on pairs of 16-bit floats


class Weight(NamedTuple):
    """The matrices of one or more experts, one below the other. The tensors mean what they do in `Codes`."""

    words: Tensor  # [height, stride]; 8-bit integers are stored signed
    height: int
    stride: int
    outputs: int  # of one expert
    inputs: int
    form: Form
    scale: Tensor | None = None  # [groups, height], as are the next four. If uint8, its high nibble is the offset
    zero: Tensor | None = None
    offset: Tensor | None = None
    super_scale: Tensor | None = None
    super_offset: Tensor | None = None
    row_scale: Tensor | None = None  # float32 [height]; it takes in the scale of a whole row
    scale_row: Tensor | None = None  # int32 [height]; with it, `scale` and `zero` are [rows of scales, inputs]

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self if isinstance(field, Tensor))

    @property
    def plain(self) -> bool:
        """Whether a weight is a code, less a zero, times one number of its group."""
        extras = self.offset, self.super_scale, self.scale_row
        return self.form.KIND.value != "table4" and all(tensor is None for tensor in extras)


def pack(context: Context, matrix: Matrix) -> Weight:
    outputs, inputs = matrix.shape
    if isinstance(matrix, Tensor):
        dtype = matrix.dtype if context.dtype == torch.float32 else context.dtype
        form = Form(*map(tl.constexpr, ("dense", 8 * dtype.itemsize, 0, "", "", 0, 0, 0, False)))
        return Weight(matrix.to(context.device, dtype).contiguous(), outputs, inputs, outputs, inputs, form)

    numbers = matrix.changed((*PER_GROUP, *PER_SUPER_GROUP), lambda table: table.to(context.device))
    vectors = matrix.changed(("row_scale", "scale_row"), lambda vector: vector.to(context.device).contiguous())
    group = matrix.group if matrix.group < inputs else 0
    if matrix.nibble_scales:
        numbers["scale"] = numbers["scale"].view(torch.uint8) | numbers.pop("offset").view(torch.uint8) << 4
    elif not group and matrix.offset is None and matrix.super_scale is None and matrix.scale_row is None:
        vectors["row_scale"] = numbers.pop("scale")[:, 0].float() * vectors.get("row_scale", 1.0)
    exact = all(table.dtype in (context.dtype, torch.uint8) for table in numbers.values())
    # Rounding a short code's zero and scale to bfloat16 moves a weight by under a tenth of a step.
    roundable = context.dtype == torch.bfloat16 and matrix.zero is not None and matrix.bits <= 4
    narrow = context.dtype != torch.float32 and (exact or roundable)
    wide = not narrow or matrix.kind in ("int8", "table4") or matrix.offset is not None
    kind = "int" if matrix.kind.startswith("int") else matrix.kind
    table = " ".join(map(str, matrix.table or ()))
    span = gcd(group, 1 << 20)
    constants = kind, matrix.bits, matrix.middle, table, _pieces(matrix.bits), group, matrix.super_group, span, wide
    tables = {name: _by_group(t) if matrix.scale_row is None else t.contiguous() for name, t in numbers.items()}
    words, form = _words(context, matrix), Form(*map(tl.constexpr, constants))
    return Weight(words, outputs, words.shape[1], outputs, inputs, form, **tables, **vectors)


def _pieces(bits: int) -> str:
    """For each plane of a unit and each run of its bytes: the shift, place and mask of the piece that lies there."""
    planes = []
    for first_byte in range(0, bits, bitfields.bundle_bytes(bits)):
        for code in bitfields.pieces(bits):
            found = {first_byte + piece.byte: f"{piece.shift} {piece.place} {piece.mask}" for piece in code}
            planes.append(",".join(found.get(byte, "0 0 0") for byte in range(bits)))
    return ";".join(planes)


def _by_group(table: Tensor) -> Tensor:
    together = 4 // table.itemsize  # `load_groups` reads four bytes at a time
    spare = -table.shape[1] % together if table.numel() % together else 0
    return torch.nn.functional.pad(table, (0, spare)).T.contiguous()


def _words(context: Context, matrix: Codes) -> Tensor:
    codes = matrix.codes.to(context.device).contiguous()
    if matrix.kind == "fp8":
        return context.readable(codes.view(torch.float8_e4m3fn))
    if matrix.kind == "int8":
        return (codes ^ 128).view(torch.int8)
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % UNIT))
    if matrix.bits != 4:
        return bitfields.pack(codes, matrix.bits, PLANE)
    planes = codes.unflatten(1, (-1, 4, UNIT // 4)).unbind(2)
    pairs = torch.stack([planes[0] | planes[1] << 4, planes[2] | planes[3] << 4], dim=-1)
    return pairs.flatten(1).view(torch.int16)


def stack(weights: Sequence[Weight]) -> Weight:
    """Experts of one form and shape."""
    first = weights[0]
    if len(weights) == 1:
        return first
    by_group = (*PER_GROUP, *PER_SUPER_GROUP) if first.scale_row is None else ()
    tensors: list[dict[str, Any]] = [weight._asdict() for weight in weights]
    if first.scale_row is not None:
        for each, earlier in zip(tensors, accumulate((len(t["scale"]) for t in tensors), initial=0), strict=False):
            each["scale_row"] = each["scale_row"] + earlier
    names = [name for name, field in tensors[0].items() if isinstance(field, Tensor)]
    joined: dict[str, Any] = {name: torch.cat([t[name] for t in tensors], dim=int(name in by_group)) for name in names}
    return first._replace(**joined, height=len(joined["words"]))
