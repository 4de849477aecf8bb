"""The run-time forms into which every checkpoint format decodes, before a back end packs them its own way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from paley_kernels.operands import Rotation, Rounding

CodeKind = Literal["int4", "int8", "fp4", "fp8"]

FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
MIDDLE_CODE = {"int4": 8, "int8": 128}
GROUP_MULTIPLE = 8


@dataclass(frozen=True, eq=False)
class Codes:
    """A quantized matrix: `W[o, i] = (value(codes[o, i]) - zero[o, i // group]) * scale[o, i // group] * row_scale[o]`.

    An integer code is its own unsigned value, and with no `zero` it is centred on `MIDDLE_CODE`. Narrower integers
    ride in `int4` or `int8`. `fp4` codes index `FP4_VALUES` and `fp8` codes are E4M3 bytes; neither has a zero.
    """

    kind: CodeKind
    codes: Tensor  # uint8 [outputs, inputs], one code a byte until a back end packs them
    scale: Tensor  # float16, bfloat16 or float32 [outputs, ceil(inputs / group)]
    group: int  # a multiple of GROUP_MULTIPLE, or the whole row; the last group may be short
    zero: Tensor | None = None  # like `scale` in shape and dtype; need not be an integer
    row_scale: Tensor | None = None  # float32 [outputs]

    def __post_init__(self) -> None:
        outputs, inputs = self.shape
        if self.group % GROUP_MULTIPLE and self.group != inputs:
            raise ValueError(f"a group of {self.group} is neither a multiple of {GROUP_MULTIPLE} nor the whole row")
        if self.scale.shape != (outputs, -(-inputs // self.group)):
            raise ValueError(f"scales {tuple(self.scale.shape)} do not fit {self.shape} in groups of {self.group}")
        if self.zero is not None and (self.zero.shape, self.zero.dtype) != (self.scale.shape, self.scale.dtype):
            raise ValueError("zeros must have the shape and dtype of the scales")

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    @property
    def bits(self) -> int:
        return 4 if self.kind in ("int4", "fp4") else 8

    def decode(self) -> Tensor:
        """The float32 matrix: the definition of this form, for oracles and tools. Kernels never call it."""

        def spread(per_group: Tensor) -> Tensor:
            return per_group.float().repeat_interleave(self.group, dim=1)[:, : self.shape[1]]

        if self.kind == "fp4":
            values = torch.tensor(FP4_VALUES, device=self.codes.device)[self.codes.long()]
        elif self.kind == "fp8":
            values = self.codes.view(torch.float8_e4m3fn).float()
        else:
            values = self.codes.float() - (MIDDLE_CODE[self.kind] if self.zero is None else spread(self.zero))
        matrix = values * spread(self.scale)
        return matrix if self.row_scale is None else matrix * self.row_scale[:, None]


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
    return weight.kind, weight.group, weight.scale.dtype, weight.zero is None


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
        zeros = [matrix.zero for matrix in codes if matrix.zero is not None]
        weight = replace(
            codes[0],
            codes=torch.cat([matrix.codes for matrix in codes]),
            scale=torch.cat([matrix.scale for matrix in codes]),
            zero=torch.cat(zeros) if zeros else None,
            row_scale=stacked([matrix.row_scale for matrix in codes], 1.0),
        )
    else:
        weight = torch.cat([part.weight for part in run if isinstance(part.weight, Tensor)])
    bias, output_scale = stacked([p.bias for p in run], 0.0), stacked([p.output_scale for p in run], 1.0)
    return replace(run[0], weight=weight, bias=bias, output_scale=output_scale)
