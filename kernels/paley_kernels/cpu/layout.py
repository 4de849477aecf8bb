"""How weights lie in memory: in tiles of 32 outputs, so that a lane is an output and no sum crosses lanes."""

import functools
import mmap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from math import gcd
from typing import Any

import torch
from torch import Tensor

from paley_kernels import bitfields
from paley_kernels.arithmetic import ceil_div, round_up
from paley_kernels.cpu.jit.simd import FP8_UNIT
from paley_kernels.cpu.jit.targets import Target
from paley_kernels.operands import Rounding
from paley_kernels.weights import PER_GROUP, PER_SUPER_GROUP, Codes, Matrix, Projection

TILE = 32
QUAD = bitfields.WORD  # the inputs whose codes share a lane
LARGEST_BLOCK = 64
FP8 = torch.float8_e4m3fn
HUGE_PAGE = 2 << 20
SMALL_START = 512 << 10  # bytes of a cache that lie in ordinary pages
LARGEST_SLAB = 64 << 20


class Levels:
    """A table of 16 values, and the same as bytes for int8 inputs: `(codes - middle) * unit`.

    It is no dataclass, so that it is a constant of a kernel and not an argument.
    """

    def __init__(self, values: tuple[float, ...]) -> None:
        self.values = values
        largest = max(map(abs, values))
        whole = [unit for unit in (1.0, 0.5) if largest <= 127 * unit and all(v % unit == 0 for v in values)]
        self.exact = bool(whole)
        self.unit = whole[0] if whole else largest / 127
        signed = [round(value / self.unit) for value in values]
        self.middle = max(-min(signed), 0)
        self.codes = [code + self.middle for code in signed]

    def __repr__(self) -> str:
        return f"Levels({self.values})"


_levels = functools.cache(Levels)  # one object for each table, so that layers share their kernels


@dataclass(frozen=True, eq=False)
class SharedScales:
    """Scales that change with every input. Outputs are sorted into tiles that share them, so they act on the inputs."""

    scale: Tensor  # [rows of scales, inputs]
    zero: Tensor
    tile_rows: Tensor  # int32 [tiles]: each tile's row of scales
    outputs: Tensor  # int32 [tiles * TILE]: each lane's output, or -1
    lanes: Tensor  # int32 [outputs]: the inverse
    tiles: int


@dataclass(frozen=True, eq=False)
class Tiles:
    """Inputs are summed in blocks. A block lies within one group of weights, and int8 inputs have a scale for each.

    They are read in steps, each a bundle of bit fields for a quad of inputs. A span is whole blocks and whole steps.
    """

    kind: str  # a CodeKind, or the name of a dtype
    bits: int  # of a code; 0 for floats, FP8 among them
    values: Tensor  # [tiles, words, TILE * elements of a word]: a word is four bytes of codes, two bfloat16 or a float
    outputs: int
    inputs: int
    block: int
    blocks_per_group: int
    takes: str  # the type of its inputs: "int8", "bfloat16" or "float32"
    lossless: bool = False  # whether int8 inputs are the checkpoint's own rounding
    widened: bool = False  # int8 inputs lie as int16, since two products with these codes would overflow 16 bits
    middle: int = 0  # the code that means zero, if no zeros or offsets are stored
    levels: Levels | None = None
    scale: Tensor | None = None  # [tiles, groups, TILE], as are the next two. If uint8, its high nibble is the offset
    zero: Tensor | None = None
    offset: Tensor | None = None
    super_scale: Tensor | None = None  # [tiles, super-groups, TILE]
    super_offset: Tensor | None = None
    groups_per_super: int = 1
    row_scale: Tensor | None = None  # float32 [outputs]
    shared: SharedScales | None = None

    @property
    def depth(self) -> int:
        """The inputs of a step."""
        return QUAD * bitfields.bundle_codes(self.bits)

    @property
    def span(self) -> int:
        return max(self.block, self.depth)

    @property
    def spans(self) -> int:
        return ceil_div(self.inputs, self.span)

    @property
    def steps_per_span(self) -> int:
        return self.span // self.depth

    @property
    def blocks_per_span(self) -> int:
        return self.span // self.block

    @property
    def blocks(self) -> int:
        return self.spans * self.blocks_per_span

    @property
    def has_offset(self) -> bool:
        return self.offset is not None or self.super_offset is not None

    @property
    def staged_as(self) -> str:
        return "float32" if self.shared else "int16" if self.widened else self.takes

    @property
    def largest_code(self) -> int:
        return max(self.levels.codes) if self.levels else 2**self.bits - 1


@dataclass(frozen=True, eq=False)
class Steps(Projection):
    """With the packed values in the place of its weight."""

    scattered: bool = False  # whether a tile's outputs lie apart


@dataclass(frozen=True, eq=False)
class PackedProjection:
    tiles: Tiles
    steps: Steps

    @property
    def outputs(self) -> int:
        return self.tiles.outputs

    @property
    def nbytes(self) -> int:
        holders = [self.tiles, self.tiles.shared] if self.tiles.shared else [self.tiles]
        return sum(field.nbytes for holder in holders for field in vars(holder).values() if isinstance(field, Tensor))


def fresh_memory(size: int) -> Tensor:
    """At least `size` bytes that take no memory until written. A step streams through them, hence huge pages."""
    memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not Linux, or a kernel built without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    return whole[-whole.data_ptr() % HUGE_PAGE :]


def growing_memory(size: int) -> Tensor:
    """For a cache, which fills from its start. Each layer has two, so a first token must not cost each a huge page."""
    memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    first = -(whole.data_ptr() + SMALL_START) % HUGE_PAGE
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory.madvise(mmap.MADV_NOHUGEPAGE, 0, first + SMALL_START)
    return whole[first : first + size]


class WeightMemory:
    """Lays weights end to end, so that small matrices share huge pages too."""

    def __init__(self, place: Callable[[Tensor, int], None] = lambda *_: None) -> None:
        self._place = place
        self._rest = torch.empty(0, dtype=torch.uint8)
        self._total = 0

    def keep(self, tensor: Tensor) -> Tensor:
        size = round_up(tensor.nbytes, 64)
        if size > len(self._rest):
            self._rest = fresh_memory(max(size, min(self._total, LARGEST_SLAB), HUGE_PAGE))
        self._place(self._rest, size)
        kept, self._rest = self._rest[:size], self._rest[size:]
        self._total += size
        return kept.view(tensor.dtype)[: tensor.numel()].view(tensor.shape).copy_(tensor)


def _rounds_to_int8(rounding: Rounding | None, block: int, reordered: bool) -> bool:
    """Whether rounded inputs are already int8 multiples of one scale a block, so that no precision is lost."""
    if rounding is None or rounding.grid != "int" or rounding.bits > 8:
        return False
    centred = not rounding.zeros if rounding.scaling == "static" else rounding.symmetric
    return centred and (rounding.group is None or (rounding.group % block == 0 and not reordered))


def pack(part: Projection, memory: WeightMemory, *, exact: bool, target: Target) -> PackedProjection:
    weight = _worth_packing(part.weight)
    if isinstance(weight, Codes):
        tiles = _pack_codes(weight, part, memory, exact=exact)
    else:
        kind = str(weight.dtype).removeprefix("torch.")
        values = _tiled(_padded(weight, TILE, LARGEST_BLOCK), memory, 2 if kind == "bfloat16" else 1)
        tiles = Tiles(kind, 0, values, part.outputs, part.inputs, LARGEST_BLOCK, 1, "float32")
    if tiles.kind in ("bfloat16", "fp8") and target.bfloat16_dot and not exact:
        tiles = replace(tiles, takes="bfloat16")
    if tiles.takes == "int8" and target.lacks_byte_dot and tiles.largest_code > 127:
        tiles = replace(tiles, widened=True)
    # Built afresh: a subclass's fields, such as a module's name, would make each layer compile a kernel of its own.
    steps = {step.name: _owned(getattr(part, step.name)) for step in fields(Projection)[1:]}
    return PackedProjection(tiles, Steps(tiles.values, **steps, scattered=tiles.shared is not None))


def _worth_packing(weight: Matrix) -> Matrix:
    """Where very few outputs share a row of scales, floats are smaller than a whole tile for each such row."""
    if isinstance(weight, Tensor) or weight.scale_row is None:
        return weight
    tile_bits = TILE * weight.bits + 2 * 8 * weight.scale.itemsize
    return weight.decode() if len(weight.scale_row.unique()) * tile_bits > 32 * weight.shape[0] else weight


def _pack_codes(weight: Codes, part: Projection, memory: WeightMemory, *, exact: bool) -> Tiles:
    by_column = weight.scale_row is not None
    group = part.inputs if by_column else weight.group
    block = gcd(LARGEST_BLOCK, weight.input_block, group if group < part.inputs else 0)
    bits = 0 if weight.kind == "fp8" else weight.bits
    levels = _levels(weight.levels) if weight.levels else None
    lossless = not by_column and _rounds_to_int8(part.input_rounding, block, part.input_order is not None)
    integers = bits and (not exact or (lossless and (levels is None or levels.exact)))
    tiles = Tiles(
        weight.kind,
        bits,
        weight.codes,
        part.outputs,
        part.inputs,
        block,
        ceil_div(group, block),
        "int8" if integers else "float32",
        lossless,
        middle=levels.middle if levels else 2 ** (bits - 1) if by_column else weight.middle,
        levels=levels,
        groups_per_super=1 if weight.super_scale is None else weight.super_group // group,
        row_scale=_owned(weight.row_scale),
    )
    if by_column:
        codes, shared = _sorted_by_scales(weight, memory)
        tiles = replace(tiles, shared=shared)
    elif weight.kind == "fp8" and group == part.inputs and weight.super_scale is None:
        # One multiplication for an output, and not one for each of its blocks.
        factor = FP8_UNIT if weight.row_scale is None else FP8_UNIT * weight.row_scale
        codes, tiles = weight.codes, replace(tiles, row_scale=_owned(weight.scale[:, 0].float() * factor))
    else:
        codes, tiles = weight.codes, replace(tiles, **_pack_numbers(weight, tiles, memory))
    codes = _padded(codes, TILE, tiles.span)
    values = _tiled(bitfields.pack(codes, bits), memory, QUAD) if bits else _tiled(codes, memory).view(FP8)
    return replace(tiles, values=values)


def _pack_numbers(weight: Codes, tiles: Tiles, memory: WeightMemory) -> dict[str, Any]:
    """With a group for every block, even one that is all padding."""
    numbers = weight.changed(PER_GROUP, torch.Tensor.cpu)
    if weight.nibble_scales:
        numbers = {"scale": numbers["scale"].view(torch.uint8) | numbers["offset"].view(torch.uint8) << 4}
    groups = ceil_div(tiles.blocks, tiles.blocks_per_group)
    supers = ceil_div(groups, tiles.groups_per_super)
    per_group = {name: _tiled(_padded(table, TILE, groups), memory) for name, table in numbers.items()}
    return per_group | weight.changed(PER_SUPER_GROUP, lambda table: _tiled(_padded(table, TILE, supers), memory))


def _sorted_by_scales(weight: Codes, memory: WeightMemory) -> tuple[Tensor, SharedScales]:
    """The codes, with the outputs of each row of scales in tiles of their own."""
    assert weight.scale_row is not None and weight.zero is not None
    used, rows, counts = weight.scale_row.cpu().unique(return_inverse=True, return_counts=True)
    tile_counts = (counts + TILE - 1) // TILE
    padding = tile_counts * TILE - counts
    lanes = rows.argsort(stable=True).argsort() + (padding.cumsum(0) - padding)[rows]
    tiles = int(tile_counts.sum())
    outputs = torch.full((tiles * TILE,), -1).index_copy_(0, lanes, torch.arange(len(lanes)))
    scale, zero = (memory.keep(table.cpu()[used]) for table in (weight.scale, weight.zero))
    shared = SharedScales(scale, zero, torch.repeat_interleave(tile_counts).int(), outputs.int(), lanes.int(), tiles)
    return weight.codes.cpu()[outputs], shared


def _tiled(matrix: Tensor, memory: WeightMemory, together: int = 1) -> Tensor:
    """`together` neighbours in a row move as one integer, which copies several times faster."""
    words = matrix.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[together * matrix.itemsize])
    return memory.keep(words.unflatten(0, (-1, TILE)).transpose(1, 2)).view(matrix.dtype)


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
