"""What formats share between their tensors and a run-time form: codes with a scale for each cell of a grid."""

from dataclasses import dataclass

import torch
from torch import Tensor

from paley.checkpoint.store import INTEGERS, Store, require_finite
from paley.errors import LoadError
from paley.formats.base import Loaded, Module
from paley_kernels.weights import GROUP_MULTIPLE, MIDDLE_CODE, CodeKind, Codes

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Cells:
    """A matrix of codes, with a scale and perhaps a zero for each cell of `height` by `width` codes."""

    kind: CodeKind
    codes: Tensor
    scale: Tensor
    zero: Tensor | None
    height: int
    width: int
    row_scale: float | None = None
    table: tuple[float, ...] | None = None


def run_time_form(cells: Cells, module: Module, label: str, order: Tensor | None = None) -> Loaded:
    """Packed if a kernel takes such cells, else as floats."""
    outputs, inputs = shape = module.shape
    ones = cells.codes.new_ones(outputs, dtype=torch.float)
    if cells.width % GROUP_MULTIPLE and cells.width != inputs:
        reason = f"its scale changes every {cells.width} inputs, not at a multiple of {GROUP_MULTIPLE}"
    elif cells.zero is not None and cells.kind not in MIDDLE_CODE:
        reason = "its floating-point codes have zero points"
    else:
        per_row = (cells.height, 1)
        scale = spread(cells.scale, per_row, shape)
        zero = None if cells.zero is None else spread(cells.zero, per_row, shape)
        row_scale = None if cells.row_scale is None else ones * cells.row_scale
        weight = Codes(cells.kind, cells.codes, scale, cells.width, zero, row_scale, table=cells.table)
        return Loaded(weight, input_order=order, module=module, format=label)
    per_code = (cells.height, cells.width)
    values = Codes(cells.kind, cells.codes, ones[:, None], inputs, table=cells.table).decode()
    if cells.zero is not None:
        values.add_(MIDDLE_CODE.get(cells.kind, 0)).sub_(spread(cells.zero, per_code, shape))
    values *= spread(cells.scale, per_code, shape).float() * (cells.row_scale or 1.0)
    return Loaded(values, input_order=order, module=module, format=label, expanded_because=reason)


def spread(per_cell: Tensor, cell: tuple[int, int], shape: tuple[int, ...]) -> Tensor:
    for axis in (0, 1):
        if cell[axis] > 1:
            per_cell = per_cell.repeat_interleave(cell[axis], dim=axis).narrow(axis, 0, shape[axis])
    return per_cell.contiguous()


def take_grid(store: Store, name: str, grid: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Tensor:
    """Writers differ in which axes of length 1 they store."""
    squeezed = [n for n in store.entry(name).shape if n != 1] == [n for n in grid if n != 1]
    return store.take(name, None if squeezed else grid, dtypes).reshape(grid)


def as_scale(stored: Tensor, name: str) -> Tensor:
    """In a type that kernels read. A uint8 is an exponent, as the MX formats have it."""
    if stored.dtype == torch.uint8:
        stored = powers_of_two(stored)
    return require_finite(stored.to({FP8: torch.half, torch.double: torch.float}.get(stored.dtype, stored.dtype)), name)


def powers_of_two(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents.float() - 127).bfloat16()


def fp8_codes(weight: Tensor, name: str) -> Tensor:
    codes = weight.view(torch.uint8)
    if (codes & 0x7F).max() == 0x7F:
        raise LoadError(f"the tensor {name} holds NaN")
    return codes


def column_order(store: Store, name: str, inputs: int, group: int) -> Tensor | None:
    """The order of columns that makes each group contiguous, from the tensor that gives each column's group."""
    groups = store.take(name, (inputs,), (torch.int32, torch.int64)).long()
    contiguous = torch.arange(inputs) // group
    if (groups == -1).all() or torch.equal(groups, contiguous):
        return None
    ordered, order = groups.sort(stable=True)
    if not torch.equal(ordered, contiguous):
        raise LoadError(f"the tensor {name} does not put {group} inputs in each group")
    return order.int()


def require_shape(store: Store, name: str, shape: tuple[int, int]) -> None:
    if (stored := store.take(name, (2,), (*INTEGERS, torch.uint32)).tolist()) != list(shape):
        raise LoadError(f"{name} is {stored}, but the config calls for {list(shape)}")
