"""The run-time forms into which every checkpoint format decodes, before a back end packs them its own way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from paley_kernels.arithmetic import ceil_div
from paley_kernels.operands import Rotation, Rounding

CodeKind = Literal["int1", "int2", "int3", "int4", "int5", "int6", "int7", "int8", "fp4", "table4", "fp8"]

INTEGER_KINDS: dict[int, CodeKind] = {
    1: "int1",
    2: "int2",
    3: "int3",
    4: "int4",
    5: "int5",
    6: "int6",
    7: "int7",
    8: "int8",
}
MIDDLE_CODE: dict[str, int] = {kind: 1 << bits - 1 for bits, kind in INTEGER_KINDS.items()}
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
GROUP_MULTIPLE = 8
PER_GROUP = ("scale", "zero", "offset")
PER_SUPER_GROUP = ("super_scale", "super_offset")


@dataclass(frozen=True, eq=False)
class Codes:
    """A quantized matrix: `W[o, i] = ((value(codes[o, i]) - zero) * scale + offset) * row_scale[o]`.

    `scale`, `zero` and `offset` are those at `[o, i // group]`. An integer code is its own unsigned value. It may have
    a zero or an offset, and with neither it is centred on `MIDDLE_CODE`. `fp4` codes index `FP4_VALUES`, `table4` codes
    index `table`, and `fp8` codes are E4M3 bytes; these have a scale alone.

    Scales may be quantized themselves, as GGML's K-quants have them: `scale` and `offset` are then int8, and are
    multiplied by `super_scale` and `super_offset` at `[o, i // super_group]`. With `int2` codes, both are 0 to 15.

    Groups may run down the columns instead, as HQQ's do on axis 0. Then `group` is 1, and output `o` has the scales
    and zeros in row `scale_row[o]`, which it shares with others.
    """

    kind: CodeKind
    codes: Tensor  # uint8 [outputs, inputs], one code a byte until a back end packs them at their width
    scale: Tensor  # float16, bfloat16 or float32 [outputs, ceil(inputs / group)]
    group: int  # a multiple of GROUP_MULTIPLE, or the whole row; the last group may be short
    zero: Tensor | None = None  # like `scale` in shape, and in dtype unless uint8; need not be an integer
    row_scale: Tensor | None = None  # float32 [outputs]
    offset: Tensor | None = None  # like `scale` in shape and dtype
    table: tuple[float, ...] | None = None  # 16 values
    super_scale: Tensor | None = None  # float16, bfloat16 or float32 [outputs, ceil(inputs / super_group)]
    super_offset: Tensor | None = None  # like `super_scale` in shape and dtype
    super_group: int = 256  # a multiple of `group`
    scale_row: Tensor | None = None  # int32 [outputs]
    input_block: int = 64  # a back end that rounds inputs to int8 of its own accord gives no more than these one scale

    def __post_init__(self) -> None:
        if (self.kind == "table4") != (self.table is not None and len(self.table) == 16):
            raise ValueError("table4 codes, and no others, need a table of 16 values")
        if sum(shift is not None for shift in (self.zero, self.offset)) > (self.kind in MIDDLE_CODE):
            raise ValueError("only integer codes have zeros or offsets, and not both")
        if self.zero is not None and (
            self.zero.shape != self.scale.shape or self.zero.dtype not in (self.scale.dtype, torch.uint8)
        ):
            raise ValueError("zeros must have the shape and dtype of the scales, or be uint8")
        if self.offset is not None and _layout(self.offset) != _layout(self.scale):
            raise ValueError("offsets must have the shape and dtype of the scales")
        self._check_groups()
        self._check_super_groups()

    def _check_groups(self) -> None:
        outputs, inputs = self.shape
        if self.scale_row is not None:
            if self.group != 1 or self.zero is None or self.scale_row.shape != (outputs,):
                raise ValueError("shared rows of scales need a group of 1, zeros, and a row for each output")
            outputs = len(self.scale)
        elif self.group % GROUP_MULTIPLE and self.group != inputs:
            raise ValueError(f"a group of {self.group} is neither a multiple of {GROUP_MULTIPLE} nor the whole row")
        if self.scale.shape != (outputs, ceil_div(inputs, self.group)):
            raise ValueError(f"scales {tuple(self.scale.shape)} do not fit {self.shape} in groups of {self.group}")

    def _check_super_groups(self) -> None:
        if self.scale.dtype.is_floating_point != (self.super_scale is None):
            raise ValueError("integer scales, and no others, need super-scales")
        if _layout(self.super_offset) != (None if self.offset is None else _layout(self.super_scale)):
            raise ValueError("integer offsets, and no others, need super-offsets laid out as the super-scales")
        if self.super_scale is None:
            return
        if self.scale.dtype != torch.int8 or self.zero is not None:
            raise ValueError("quantized scales are int8, and have no zeros")
        outputs, inputs = self.shape
        if self.super_group % self.group or self.super_scale.shape != (outputs, ceil_div(inputs, self.super_group)):
            raise ValueError(f"super-scales do not fit {self.shape} in groups of {self.group} and {self.super_group}")

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    @property
    def bits(self) -> int:
        return int(self.kind[-1])

    @property
    def levels(self) -> tuple[float, ...] | None:
        """The value of each code, if codes index a table."""
        return FP4_VALUES if self.kind == "fp4" else self.table

    @property
    def middle(self) -> int:
        """What is taken off every code's value."""
        return MIDDLE_CODE.get(self.kind, 0) if self.zero is None and self.offset is None else 0

    @property
    def nibble_scales(self) -> bool:
        """Whether a group's scale and offset fit in one byte."""
        return self.kind == "int2" and self.super_offset is not None

    def changed(self, names: Sequence[str], change: Callable[[Tensor], Any]) -> dict[str, Any]:
        """`change` of each of these tensors that the matrix has, by name."""
        return {name: change(tensor) for name in names if (tensor := getattr(self, name)) is not None}

    def decode(self) -> Tensor:
        """The float32 matrix: the definition of this form, for oracles and tools. Kernels never call it."""

        def spread(per_group: Tensor, per_super_group: Tensor | None = None) -> Tensor:
            numbers = per_group.float() if self.scale_row is None else per_group.float()[self.scale_row]
            if per_super_group is not None:
                repeated = per_super_group.float().repeat_interleave(self.super_group // self.group, dim=1)
                numbers = numbers * repeated[:, : numbers.shape[1]]
            return numbers.repeat_interleave(self.group, dim=1)[:, : self.shape[1]]

        if self.levels:
            values = torch.tensor(self.levels, dtype=torch.float32, device=self.codes.device)[self.codes.long()]
        elif self.kind == "fp8":
            values = self.codes.view(torch.float8_e4m3fn).float()
        else:
            values = self.codes.float() - (self.middle if self.zero is None else spread(self.zero))
        matrix = values * spread(self.scale, self.super_scale)
        if self.offset is not None:
            matrix += spread(self.offset, self.super_offset)
        return matrix if self.row_scale is None else matrix * self.row_scale[:, None]


def _layout(tensor: Tensor | None) -> tuple[torch.Size, torch.dtype] | None:
    return None if tensor is None else (tensor.shape, tensor.dtype)


Matrix = Tensor | Codes  # a dense one is float16, bfloat16 or float32 [outputs, inputs]


@dataclass(frozen=True, eq=False)
class Projection:
    """One linear module of a checkpoint. The fields after `weight` stand in the order in which they act."""

    weight: Matrix
    input_rotation: Rotation | None = None
    input_rounding: Rounding | None = None
    input_order: Tensor | None = None  # int32 [inputs]: column i of `weight` multiplies input `input_order[i]`
    bias: Tensor | None = None  # float32 [outputs], added to the product
    output_rounding: Rounding | None = None
    output_rotation: Rotation | None = None
    output_scale: Tensor | None = None  # float32 [outputs]

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]


AnyMatrix = TypeVar("AnyMatrix", bound=Matrix)
AnyProjection = TypeVar("AnyProjection", bound=Projection)


def take_matrix_rows(weight: AnyMatrix, rows: Tensor | slice) -> AnyMatrix:
    """`weight[rows]`, still quantized. `rows` holds integers, in any order."""
    if isinstance(weight, Tensor):
        return cast(AnyMatrix, weight[rows])
    per_output = ("codes", "row_scale", "scale_row", *PER_SUPER_GROUP, *(PER_GROUP if weight.scale_row is None else ()))
    return replace(weight, **weight.changed(per_output, lambda tensor: tensor[rows]))


def take_rows(part: AnyProjection, rows: Tensor | slice) -> AnyProjection:
    """The projection whose output `i` is output `rows[i]` of `part`.

    A rotation or a rounding of the outputs is kept as it is, so `rows` must move its blocks whole.
    """
    bias, output_scale = (None if vector is None else vector[rows] for vector in (part.bias, part.output_scale))
    return replace(part, weight=take_matrix_rows(part.weight, rows), bias=bias, output_scale=output_scale)


def join_alike(parts: Sequence[Projection]) -> list[Projection]:
    """Stack neighbours that one matmul can serve, as q, k and v usually are."""
    runs = [[parts[0]]]
    for part in parts[1:]:
        if _alike(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [_stack(run) if len(run) > 1 else run[0] for run in runs]


def form_of(weight: Matrix) -> tuple[object, ...]:
    """Matrices of one form run on the same kernel."""
    if isinstance(weight, Tensor):
        return (weight.dtype,)
    dtypes = weight.changed((*PER_GROUP, *PER_SUPER_GROUP), lambda tensor: tensor.dtype)
    return weight.kind, weight.group, weight.super_group, weight.input_block, weight.table, *dtypes.items()


def _alike(a: Projection, b: Projection) -> bool:
    if a.input_order is None or b.input_order is None:
        same_order = a.input_order is b.input_order
    else:
        same_order = torch.equal(a.input_order, b.input_order)
    return (
        form_of(a.weight) == form_of(b.weight)
        and a.input_rotation is b.input_rotation
        and a.input_rounding == b.input_rounding
        and same_order
        and a.output_rounding is b.output_rounding is None
        and a.output_rotation is b.output_rotation
    )


def _stack(run: list[Projection]) -> Projection:
    def stacked(vectors: list[Tensor | None], neutral: float) -> Tensor | None:
        given = next((vector for vector in vectors if vector is not None), None)
        if given is None:
            return None
        sized = zip(run, vectors, strict=True)
        return torch.cat([given.new_full((part.outputs,), neutral) if v is None else v for part, v in sized])

    codes = [part.weight for part in run if isinstance(part.weight, Codes)]
    weight: Matrix
    if codes:
        names = [name for name in ("codes", *PER_GROUP, *PER_SUPER_GROUP) if getattr(codes[0], name) is not None]
        joined: dict[str, Any] = {name: torch.cat([getattr(matrix, name) for matrix in codes]) for name in names}
        firsts = accumulate((len(matrix.scale) for matrix in codes), initial=0)
        moved = [m.scale_row + first for m, first in zip(codes, firsts, strict=False) if m.scale_row is not None]
        row_scale = stacked([matrix.row_scale for matrix in codes], 1.0)
        weight = replace(codes[0], **joined, row_scale=row_scale, scale_row=torch.cat(moved) if moved else None)
    else:
        weight = torch.cat([part.weight for part in run if isinstance(part.weight, Tensor)])
    bias, output_scale = stacked([p.bias for p in run], 0.0), stacked([p.output_scale for p in run], 1.0)
    return replace(run[0], weight=weight, bias=bias, output_scale=output_scale)
