"""How weights lie in memory: in tiles of 32 outputs, so that a lane is an output and no sum crosses lanes."""

import mmap
from contextlib import suppress
from dataclasses import dataclass, fields
from math import gcd
from typing import Any

import torch
from torch import Tensor

from paley_kernels.arithmetic import ceil_div, round_up
from paley_kernels.operands import Rounding
from paley_kernels.weights import FP4_VALUES, MIDDLE_CODE, Codes, Projection

TILE = 32
LARGEST_BLOCK = 64
# The inputs that a step takes. One output's values for them lie together, in four bytes where the kernel wants words.
DEPTH = {"int4": 8, "fp4": 8, "int8": 4, "fp8": 1, "bfloat16": 2, "float16": 1, "float32": 1}
# Twice an FP4 value is an integer, so FP4 runs as the integer codes of this table.
FP4_MIDDLE = 12
FP4_CODES = [int(2 * value) + FP4_MIDDLE for value in FP4_VALUES]
HUGE_PAGE = 2 << 20
LARGEST_SLAB = 64 << 20


@dataclass(frozen=True, eq=False)
class Tiles:
    """Inputs are summed in blocks. A block lies within one group of weights, and int8 inputs have a scale for each."""

    kind: str  # a key of DEPTH
    values: Tensor  # [tiles, steps, TILE * bytes or floats of a step]. 4-bit codes: byte j holds inputs j and j + 4
    scale: Tensor | None  # [tiles, groups, TILE]
    zero: Tensor | None
    row_scale: Tensor | None  # float32 [outputs]
    outputs: int
    inputs: int
    block: int
    blocks_per_group: int
    takes: str  # the type of its inputs: "int8", "bfloat16" or "float32"

    @property
    def blocks(self) -> int:
        return ceil_div(self.inputs, self.block)

    @property
    def middle(self) -> int:
        """The code that means zero, if no zeros are stored."""
        return 0 if self.zero is not None else {**MIDDLE_CODE, "fp4": FP4_MIDDLE}.get(self.kind, 0)


@dataclass(frozen=True, eq=False)
class PackedProjection:
    tiles: Tiles
    steps: Projection  # with `tiles.values` in the place of its weight

    @property
    def outputs(self) -> int:
        return self.tiles.outputs

    @property
    def nbytes(self) -> int:
        tiles = self.tiles
        return sum(t.nbytes for t in (tiles.values, tiles.scale, tiles.zero, tiles.row_scale) if t is not None)


def fresh_memory(size: int) -> Tensor:
    """At least `size` bytes that take no memory until written. A step streams through them, hence huge pages."""
    memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not Linux, or a kernel built without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    return whole[-whole.data_ptr() % HUGE_PAGE :]


class WeightMemory:
    """Lays weights end to end, so that small matrices share huge pages too."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)
        self._total = 0

    def keep(self, tensor: Tensor) -> Tensor:
        size = round_up(tensor.nbytes, 64)
        if size > len(self._rest):
            self._rest = fresh_memory(max(size, min(self._total, LARGEST_SLAB), HUGE_PAGE))
        kept, self._rest = self._rest[:size], self._rest[size:]
        self._total += size
        return kept.view(tensor.dtype)[: tensor.numel()].view(tensor.shape).copy_(tensor)


def rounds_to_int8(rounding: Rounding | None, block: int, reordered: bool) -> bool:
    """Whether rounded inputs are already int8 multiples of one scale a block, so that no precision is lost."""
    if rounding is None or rounding.grid != "int" or rounding.bits > 8:
        return False
    centred = not rounding.zeros if rounding.scaling == "static" else rounding.symmetric
    return centred and (rounding.group is None or (rounding.group % block == 0 and not reordered))


def pack(part: Projection, memory: WeightMemory, *, exact: bool, bfloat16_dot: bool) -> PackedProjection:
    weight = part.weight
    scale: Tensor | None
    if isinstance(weight, Codes):
        kind, values, group = str(weight.kind), weight.codes, weight.group
        scale, zero, row_scale = weight.scale, weight.zero, weight.row_scale
    else:
        kind, values, group = str(weight.dtype).removeprefix("torch."), weight, part.inputs
        scale = zero = row_scale = None
    block = gcd(group, LARGEST_BLOCK) if group < part.inputs else LARGEST_BLOCK
    lossless = rounds_to_int8(part.input_rounding, block, part.input_order is not None)
    takes = "float32"
    if kind in ("int4", "fp4", "int8") and (lossless or not exact):
        takes = "int8"
    elif kind == "bfloat16" and bfloat16_dot and not exact:
        takes = "bfloat16"

    def tiled(matrix: Tensor, depth: int = 1) -> Tensor:
        # One output's values for a step move as one integer, which copies several times faster.
        words = matrix.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[depth * matrix.itemsize])
        return memory.keep(words.unflatten(0, (-1, TILE)).transpose(1, 2)).view(matrix.dtype)

    values, depth = _padded(values, TILE, block), DEPTH[kind]
    if depth == 8:
        words = values.view(torch.int32)
        values, depth = (words[:, 0::2] | words[:, 1::2] << 4).view(torch.uint8), 4
    if kind == "fp8":
        values = values.view(torch.float8_e4m3fn)
    tiles = Tiles(
        kind,
        tiled(values, depth),
        None if scale is None else tiled(_padded(scale, TILE, 1)),
        None if zero is None else tiled(_padded(zero, TILE, 1)),
        _owned(row_scale),
        part.outputs,
        part.inputs,
        block,
        ceil_div(group, block),
        takes,
    )
    # Built afresh: a subclass's fields, such as a module's name, would make each layer compile a kernel of its own.
    steps = {step.name: _owned(getattr(part, step.name)) for step in fields(Projection)[1:]}
    return PackedProjection(tiles, Projection(tiles.values, **steps))


def _owned(field: Any) -> Any:
    return field.cpu().clone(memory_format=torch.contiguous_format) if isinstance(field, Tensor) else field


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """To multiples of these, and aligned so that it can be viewed as wider integers."""
    extra = (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows)
    matrix = matrix.cpu()
    if any(extra):
        return torch.nn.functional.pad(matrix, extra).contiguous()
    aligned = matrix.stride() == (matrix.shape[1], 1) and matrix.storage_offset() % 4 == 0
    return matrix if aligned else matrix.new_empty(matrix.shape).copy_(matrix)
