"""Reads one quantized matrix into a run-time form."""

from dataclasses import replace

import torch
from torch import Tensor

from paley.checkpoint.store import FLOATS, Store, require_finite
from paley.errors import LoadError
from paley.formats.base import Loaded, Module
from paley.formats.cells import (
    FP8,
    Cells,
    as_scale,
    column_order,
    fp8_codes,
    require_shape,
    run_time_form,
    spread,
    take_grid,
)
from paley.formats.compressed.config import Numbers
from paley.formats.packing import unpack_stream, unpack_words
from paley_kernels.arithmetic import ceil_div
from paley_kernels.weights import FP4_VALUES, INTEGER_KINDS, MIDDLE_CODE, CodeKind

FP6_EIGHTHS = [m if e == 0 else (8 + m) << (e - 1) for e in range(4) for m in range(8)]  # E2M3 magnitudes, times 8


def kind_of(numbers: Numbers) -> CodeKind:
    if numbers.type == "int":
        return INTEGER_KINDS[numbers.bits]
    return "fp4" if numbers.bits == 4 else "fp8" if numbers.bits == 8 else "int8"  # FP6 values are whole eighths


def cell_shape(numbers: Numbers, shape: tuple[int, int]) -> tuple[int, int]:
    rows, columns = shape
    height, width = numbers.block or (rows if numbers.strategy == "tensor" else 1, numbers.group or columns)
    return min(height, rows), min(width, columns)


def label_of(numbers: Numbers, zero_points: bool) -> str:
    cell = {"group": f"groups of {numbers.group}", "block": "blocks of {}x{}".format(*numbers.block or (0, 0))}
    scales = cell.get(numbers.strategy.removeprefix("tensor_"), f"per {numbers.strategy}")
    return f"{numbers.name}, {scales}" + ", zero points" * zero_points


class MatrixReader:
    """Goes by the tensors' dtypes and shapes wherever releases of the library differ."""

    def __init__(self, store: Store, module: Module, numbers: Numbers, version: tuple[int, ...]) -> None:
        self.store, self.module, self.numbers, self.version = store, module, numbers, version
        self.prefix = f"{module.name}.weight"
        self.shape = module.shape
        self.cell = cell_shape(numbers, self.shape)
        self.grid = tuple(map(ceil_div, self.shape, self.cell))
        self.kind = kind_of(numbers)

    def read(self) -> Loaded:
        if f"{self.prefix}_shape" in self.store:
            require_shape(self.store, f"{self.prefix}_shape", self.shape)
        values, order = self._values(), self._order()
        if order is not None:
            values = values.index_select(1, order)
        scale = self._scale()
        cells = Cells(self.kind, values, scale, self._zero(scale.dtype), *self.cell, self._row_scale())
        if values.is_floating_point():
            cells = replace(cells, codes=self._round(cells))
        if self.numbers.type == "float" and self.numbers.bits == 6:
            eighths = torch.tensor([128 + sign * n for sign in (1, -1) for n in FP6_EIGHTHS], dtype=torch.uint8)
            cells = replace(cells, codes=eighths[cells.codes.int()], scale=scale / 8)
        return run_time_form(cells, self.module, label_of(self.numbers, cells.zero is not None), order)

    def _values(self) -> Tensor:
        """uint8 codes; or floats, if the checkpoint was saved before it was compressed."""
        bits, integer = self.numbers.bits, self.numbers.type == "int"
        if self.prefix not in self.store:
            name = f"{self.prefix}_packed" if f"{self.prefix}_packed" in self.store or bits < 8 else self.prefix
            if integer:
                return self._unpack(self.store.take(name, None, (torch.int32,)), name, *self.shape)
            packed = self.store.take(name, (self.shape[0], ceil_div(self.shape[1] * bits, 8)), (torch.uint8,))
            return unpack_stream(packed, bits, self.shape[1])
        narrow = (torch.int8,) if integer else (FP8,) if bits == 8 else ()
        weight = self.store.take(self.prefix, self.shape, (*narrow, *FLOATS))
        if weight.dtype == FP8:
            return fp8_codes(weight, self.prefix)
        if weight.dtype == torch.int8:
            least, most = map(int, weight.aminmax())
            if least < -(2 ** (bits - 1)) or most >= 2 ** (bits - 1):
                raise LoadError(f"the tensor {self.prefix} holds values that do not fit in {bits} bits")
            return weight.view(torch.uint8).add_(MIDDLE_CODE[self.kind])
        return require_finite(weight, self.prefix)

    def _unpack(self, words: Tensor, name: str, rows: int, count: int) -> Tensor:
        bits = self.numbers.bits
        in_stream = words.shape == (rows, ceil_div(count * bits, 32))
        in_words = words.shape == (rows, ceil_div(count, 32 // bits)) and 32 % bits != 0  # as release 0.17 packs
        if not in_stream and not in_words:
            raise LoadError(f"the tensor {name} does not have the shape of {rows} x {count} packed {bits}-bit codes")
        unpack = unpack_words if in_words and (not in_stream or () < self.version < (0, 18)) else unpack_stream
        return unpack(words, bits, count)

    def _scale(self) -> Tensor:
        name = f"{self.prefix}_scale"
        dtypes = (*FLOATS, FP8, torch.uint8) if self.numbers.type == "float" else FLOATS
        return as_scale(take_grid(self.store, name, self.grid, dtypes), name)

    def _row_scale(self) -> float | None:
        if self.numbers.strategy != "tensor_group":
            return None
        return 1 / positive_values(self.store, f"{self.prefix}_global_scale", 1)[0]

    def _zero(self, dtype: torch.dtype) -> Tensor | None:
        """In the units of the codes, and in a byte where that holds it."""
        name = f"{self.prefix}_zero_point"
        middle = MIDDLE_CODE.get(self.kind, 0)
        if self.numbers.symmetric and name not in self.store:
            return None
        if self.store.entry(name).dtype == torch.int32 and self.numbers.type == "int":
            zero = self._unpack(self.store.take(name, None, (torch.int32,)).T, name, *self.grid[::-1]).T.float()
        else:
            zero = (
                require_finite(take_grid(self.store, name, self.grid, (torch.int8, FP8, *FLOATS)), name).float()
                + middle
            )
        if self.numbers.symmetric and (zero == middle).all():
            return None
        return zero.byte() if torch.equal(zero.clamp(0, 255).round(), zero) else zero.to(dtype)

    def _order(self) -> Tensor | None:
        name = f"{self.prefix}_g_idx"
        if name not in self.store and not self.numbers.ordered:
            return None
        return column_order(self.store, name, self.shape[1], self.cell[1])

    def _round(self, cells: Cells) -> Tensor:
        """The codes that compressing the float weights would have stored."""
        bits, middle = self.numbers.bits, MIDDLE_CODE.get(self.kind, 0)
        scale = spread(cells.scale.float() * (cells.row_scale or 1.0), self.cell, self.shape)
        if (scale == 0).any():
            raise LoadError(f"the tensor {self.prefix}_scale holds 0: the checkpoint was saved before calibration")
        scaled = cells.codes.float() / scale
        if cells.zero is not None:
            scaled += spread(cells.zero.float() - middle, self.cell, self.shape)
        if self.numbers.type == "int":
            return (scaled.clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).round_() + middle).to(torch.uint8)
        if bits == 8:
            return scaled.clamp_(-448, 448).to(FP8).view(torch.uint8)
        levels = torch.tensor(FP4_VALUES[:8]) if bits == 4 else torch.tensor(FP6_EIGHTHS) / 8
        ties = (levels[1:] + levels[:-1]) / 2
        down, up = (torch.bucketize(scaled.abs(), ties, right=right) for right in (False, True))
        return (torch.where(down % 2 == 0, down, up) + (scaled < 0) * len(levels)).to(torch.uint8)


def positive_values(store: Store, name: str, count: int) -> tuple[float, ...]:
    """Calibrated scales. A calibration that failed can save memory that was never written."""
    values = store.take_finite(name, None).float().flatten()
    if len(values) != count:
        raise LoadError(f"the tensor {name} holds {len(values)} values, but the config calls for {count}")
    if values.min() <= 0:
        raise LoadError(f"the tensor {name} holds a scale that is not positive: its calibration failed")
    return tuple(values.tolist())
