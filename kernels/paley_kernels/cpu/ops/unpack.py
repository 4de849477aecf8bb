"""Reads a tile of packed weights into vectors, each of which has a lane for 16 of its outputs: one half of them."""

import functools
import operator
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from paley_kernels import bitfields
from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import Traced
from paley_kernels.cpu.jit.dots import ByteDot
from paley_kernels.cpu.jit.ir import LANES, Index, Pointer, Span, Value, loop, zeros
from paley_kernels.cpu.layout import QUAD, TILE

CACHE_LINE = 64
# The bytes that a single pass over the weights prefetches ahead.
WEIGHTS_AHEAD = 6144
SCALES_AHEAD = 1024


def byte_dot(tiles: Traced) -> ByteDot:
    return ByteDot(tiles.largest_code, tiles.middle, 128 if tiles.lossless else 127, tiles.block, tiles.widened)


@dataclass(frozen=True)
class PackedTile:
    """Weights are addressed by a step, known at run time, and a quad within it: four inputs."""

    tiles: Traced
    tile: Value
    interleaved = False  # as a panel may be

    def operands(self, block: Value, step: Value, quad: int, half: Index) -> Iterator[Value]:
        """What the inputs of a quad are multiplied by, before the block's `numbers`."""
        tiles = self.tiles
        if tiles.takes == "int8":
            codes = self._codes(step, quad, half)
            yield from byte_dot(tiles).operands(simd.look_up(tiles.levels.codes, codes) if tiles.levels else codes)
        elif tiles.takes == "bfloat16" and tiles.kind == "fp8":
            assert isinstance(half, int)
            for k in range(0, QUAD, 2):
                both = simd.fp8_to_bfloat16(tiles.values.row(self.tile).load((step * QUAD + k) * TILE, 2 * TILE))
                yield both.shuffle([half * LANES + lane // 2 + lane % 2 * TILE for lane in range(2 * LANES)]).view(
                    "i32"
                )
        elif tiles.takes == "bfloat16":
            yield from (self._words(step * 2 + pair, half) for pair in range(2))
        else:
            yield from self.floats(block, step, quad, half)

    def numbers(self, block: Value, half: Index) -> tuple[Value | None, Value | None]:
        """The scale of a block's sum and, if inputs are int8, the zero or the offset that their own sum meets."""
        tiles = self.tiles
        if tiles.takes != "int8":
            return self.float_scale(block, half), None
        scale = self._scale(block, half)
        if scale is not None and tiles.levels:
            scale *= tiles.levels.unit
        if tiles.zero is not None:
            return scale, self._of_group(tiles.zero, block, half) * -1.0
        return scale, self._offset(block, half) if tiles.has_offset else None

    def prefetch_numbers(self, block: Value) -> None:
        tiles, group = self.tiles, block // self.tiles.blocks_per_group
        tables = [(table, group) for table in (tiles.scale, tiles.zero, tiles.offset)]
        tables += [(table, group // tiles.groups_per_super) for table in (tiles.super_scale, tiles.super_offset)]
        for table, index in tables:
            for half in range(0, TILE, LANES if table and table.dtype == "float32" else TILE) if table else ():
                simd.prefetch((table.row(self.tile) + (index * TILE + half)).view("i8") + SCALES_AHEAD, streaming=True)

    def prefetch_start(self) -> None:
        """What would have been prefetched by now, had this thread read the tile before."""
        tiles = self.tiles
        tables = tiles.scale, tiles.zero, tiles.offset, tiles.super_scale, tiles.super_offset
        for table, ahead in [*((table, SCALES_AHEAD) for table in tables if table), (tiles.values, WEIGHTS_AHEAD)]:
            for line in loop(0, ahead, CACHE_LINE):
                simd.prefetch(table.row(self.tile).view("i8") + line, streaming=True)

    def floats(self, block: Value, step: Value, quad: int, half: Index) -> Iterator[Value]:
        """The weights for each input of a quad, before `float_scale`."""
        tiles = self.tiles
        if tiles.kind == "bfloat16":
            for pair in range(2):
                words = self._words(step * 2 + pair, half)
                yield (words << 16).view("float")
                yield (words & ~0xFFFF).view("float")
        elif not tiles.bits:
            for k in range(QUAD):
                yield simd.load_floats(tiles.values.row(self.tile), (step * QUAD + k) * TILE + half * LANES)
        elif tiles.levels:
            yield from _look_up_floats(tiles.levels.values, self._codes(step, quad, half))
        elif tiles.has_offset:
            scale, offset = self._scale(block, half), self._offset(block, half)
            assert scale is not None
            yield from (simd.fma(code.to("float"), scale, offset) for code in _bytes(self._codes(step, quad, half)))
        else:
            zero = float(tiles.middle) if tiles.zero is None else self._of_group(tiles.zero, block, half)
            yield from (code.to("float") - zero for code in _bytes(self._codes(step, quad, half)))

    def float_scale(self, block: Value, half: Index) -> Value | None:
        scale = None if self.tiles.has_offset else self._scale(block, half)
        return scale * simd.FP8_UNIT if scale is not None and self.tiles.kind == "fp8" else scale

    def _words(self, index: Value, half: Index) -> Value:
        return self.tiles.values.row(self.tile).view("i32")[Span(index * TILE + half * LANES)]

    def _codes(self, step: Value, quad: int, half: Index) -> Value:
        """A byte for each of a quad's inputs and each output."""
        bits, codes = self.tiles.bits, zeros("i32")
        for piece in bitfields.pieces(bits)[quad]:
            words = self._words(step * bitfields.bundle_bytes(bits) + piece.byte, half)
            down = piece.shift - piece.place
            codes |= (words >> down if down >= 0 else words << -down) & piece.mask * bitfields.EACH_BYTE
        return codes.view("i8")

    def _of_group(self, table: Pointer, block: Value, half: Index, groups: int = 1) -> Value:
        index = block // (self.tiles.blocks_per_group * groups)
        return simd.load_floats(table.row(self.tile), index * TILE + half * LANES)

    def _scale(self, block: Value, half: Index) -> Value | None:
        tiles = self.tiles
        return tiles.scale and self._two_levels(tiles.scale, tiles.super_scale, block, half, 0)

    def _offset(self, block: Value, half: Index) -> Value:
        tiles = self.tiles
        return self._two_levels(tiles.offset or tiles.scale, tiles.super_offset, block, half, 4)

    def _two_levels(self, table: Pointer, supers: Pointer | None, block: Value, half: Index, shift: int) -> Value:
        """`shift` is the number's place in a byte that holds both a scale and an offset."""
        numbers = self._of_group(table, block, half)
        if table.dtype == "uint8":
            numbers = (numbers.to("i32") >> shift & 15).to("float")
        return numbers * self._of_group(supers, block, half, self.tiles.groups_per_super) if supers else numbers


def _bytes(packed: Value) -> Iterator[Value]:
    return (packed.view("i32") >> shift & 0xFF for shift in range(0, 32, 8))


def _look_up_floats(table: tuple[float, ...], codes: Value) -> Iterator[Value]:
    """A byte of the floats at a time."""
    encoded = struct.pack("<16f", *table)
    planes = [_bytes(simd.look_up(encoded[byte::4], codes)) for byte in range(4)]
    for parts in zip(*planes, strict=True):
        yield functools.reduce(operator.or_, (part << 8 * byte for byte, part in enumerate(parts))).view("float")
