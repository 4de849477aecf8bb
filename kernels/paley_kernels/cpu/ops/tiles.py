"""The matmul's inner loops: one tile of outputs, for a band of rows.

A few rows multiply the weights as they are unpacked, with their totals in registers. For more rows, a processor with
few registers would unpack the same weights too often, as would any with FP8, which is slow to unpack. It unpacks a
panel of them into the first-level cache, and runs all the rows over that. Either way a block's sum is the same number,
and blocks are added in the same order.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

from paley_kernels.cpu.jit import amx, simd
from paley_kernels.cpu.jit.compiler import Traced, scratch
from paley_kernels.cpu.jit.dots import ByteDot, TwoRows, interleave
from paley_kernels.cpu.jit.ir import (
    BITS,
    LANES,
    Cell,
    Index,
    Pointer,
    Span,
    Value,
    constant,
    in_order,
    loop,
    minimum,
    select,
    target,
    when,
    zeros,
)
from paley_kernels.cpu.layout import QUAD, TILE
from paley_kernels.cpu.ops.unpack import CACHE_LINE, WEIGHTS_AHEAD, PackedTile, byte_dot

HALVES = range(TILE // LANES)
VECTORS_OF_A_QUAD = {"bfloat16": QUAD // 2, "float32": QUAD}
PANEL_BYTES = 16 << 10
BAND = 96  # rows whose inputs stay in the second-level cache from one tile to the next, and that share a panel

Store = Callable[[Value, Index, Value], None]  # takes a row, a half of the tile, and its outputs
Quads = Iterator[tuple[list[Iterator[Value]], list[Pointer]]]  # the operands of each half, and the inputs of each row


def _uses_panels(tiles: Traced) -> bool:
    return tiles.kind == "fp8" if target().wide else target().instructions != "portable"


def _uses_amx(tiles: Traced) -> bool:
    return target().instructions == "amx" and tiles.takes == "int8" and tiles.block >= amx.SMALLEST_BLOCK


def multiply_tile(tiles: Traced, staged: Traced, tile: Value, first_row: Index, end_row: Value, store: Store) -> None:
    """For at most a `BAND` of rows."""
    packed, heights = PackedTile(tiles, tile), _direct_heights(tiles)
    if not _uses_panels(tiles) and not _uses_amx(tiles):
        _directly(packed, staged, first_row, end_row, heights, store)
        return
    few = end_row - first_row <= (amx.ROWS - 1 if _uses_amx(tiles) else heights[0])
    with when(few):
        _directly(packed, staged, first_row, end_row, heights, store)
    with when(few ^ True), amx.configured(tiles.block) if _uses_amx(tiles) else nullcontext():
        _by_panels(packed, staged, first_row, end_row, store)


def _direct_heights(tiles: Traced) -> tuple[int, ...]:
    """Rows at a time, most first: as many as leave the sums of a whole tile in registers."""
    if tiles.takes != "int8":
        return (8, 4, 2, 1) if target().wide else (2, 1)
    if tiles.widened and not target().wide:
        return (1,)
    return (6, 4, 3, 2, 1) if target().wide else (2, 1)


def _panel_heights(tiles: Traced) -> tuple[int, ...]:
    """The same, but for half a tile unless registers are wide.

    Sums in 16 bits need spare ones for their products, and `i8mm` for twice as many codes.
    """
    if target().wide:
        return (amx.ROWS,) * _uses_amx(tiles) + _direct_heights(tiles)
    if tiles.takes == "int8" and (target().lacks_byte_dot or target().instructions == "i8mm"):
        return 4, 2, 1
    return 6, 4, 2, 1


def _passes(rows: Value, height: int) -> Value:
    return (rows + (height - 1)) // height


def _row_tiles(first: Index, end: Value, heights: Sequence[int]) -> Iterator[list[Value]]:
    done = Cell(first)
    for height in heights:
        for index in loop(done.value, end - (height - 1), height):
            yield [index + offset for offset in range(height)]
            done.value = index + height


class _Fetcher:
    """Prefetches weights at an even pace over `passes` through other weights, so that none of the waiting shows."""

    def __init__(self, packed: PackedTile, ahead: Index, passes: Value, halves: int) -> None:
        values = packed.tiles.values
        self._step_bytes = _span_bytes(packed.tiles) // packed.tiles.steps_per_span * halves // len(HALVES)
        self._weights, self._ahead = values.row(packed.tile).view("i8"), Cell(ahead)
        self._pace = (passes + (self._step_bytes - 1)) // passes

    def step(self, rows: int) -> None:
        for line in range(0, self._step_bytes, CACHE_LINE):
            simd.prefetch(self._weights + self._ahead.value + line, streaming=rows == 1)
        self._ahead.value += self._pace


def _span_bytes(tiles: Traced) -> int:
    return int(tiles.values.stride * BITS[tiles.values.element] // 8 // tiles.spans)


def _directly(
    packed: PackedTile, staged: Traced, first_row: Index, end_row: Value, heights: Sequence[int], store: Store
) -> None:
    tiles = packed.tiles
    passes = constant(1) if _uses_panels(tiles) else _passes(end_row - first_row, heights[0])
    # A single pass streams the weights. Several share out the fetching of the next tile.
    ahead = select(passes > 1, _span_bytes(tiles) * tiles.spans, WEIGHTS_AHEAD)
    fetcher = _Fetcher(packed, ahead, passes, len(HALVES))
    for rows in _row_tiles(first_row, end_row, heights):
        totals = [[Cell(zeros()) for _ in HALVES] for _ in rows]
        for span in loop(0, tiles.spans):
            packed.prefetch_numbers(span * tiles.blocks_per_span)
            _add_span(packed, staged, span, rows, HALVES, totals, fetcher)
        for index, halves in zip(rows, totals, strict=True):
            for half, total in zip(HALVES, halves, strict=True):
                store(index, half, total.value)


class _Panel:
    """Some spans of a tile, unpacked. It answers as the `PackedTile` would."""

    def __init__(self, packed: PackedTile) -> None:
        tiles = self.tiles = packed.tiles
        self._packed = packed
        self.interleaved = tiles.takes == "int8" and target().instructions == "i8mm"
        self._vectors = 1 + tiles.widened if tiles.takes == "int8" else VECTORS_OF_A_QUAD[tiles.takes]
        self.spans = PANEL_BYTES // (tiles.span * TILE * self._vectors)
        self._quads = self.spans * tiles.span // QUAD
        self._weights = scratch(self._quads * self._vectors * TILE)
        self._numbers = scratch(self.spans * tiles.blocks_per_span * 2 * TILE)

    def fill(self, first: Value, end: Value) -> None:
        tiles, packed = self.tiles, self._packed
        self._first = first
        for span in loop(first, end):
            packed.prefetch_numbers(span * tiles.blocks_per_span)
            for within in range(tiles.blocks_per_span):
                block = span * tiles.blocks_per_span + within
                for half in HALVES:
                    numbers = packed.numbers(block, half)
                    for index, vector in enumerate(numbers):
                        if vector is not None:
                            self._numbers_at(block, half)[Span(index * LANES)] = vector
                self._fill_block(
                    block, _quads(tiles, span, within * tiles.block, tiles.block, unrolled=self.interleaved)
                )
        self._given = [vector is not None for vector in numbers]

    def _fill_block(self, block: Value, quads: Iterator[tuple[Value, int]]) -> None:
        for run in zip(quads, quads, strict=True) if self.interleaved else zip(quads, strict=True):
            halves = [[v for at in run for v in self._packed.operands(block, *at, half)] for half in HALVES]
            for half, vectors in zip(HALVES, halves, strict=True):
                for index, vector in enumerate(interleave(*vectors) if self.interleaved else vectors):
                    self.weights_at(*run[0], half)[Span(index * LANES)] = vector.view("float")

    def operands(self, block: Value, step: Value, quad: int, half: Index) -> Iterator[Value]:
        for index in range(self._vectors):
            vector = self.weights_at(step, quad, half)[Span(index * LANES)]
            yield vector.view("i8") if self.tiles.takes == "int8" else vector

    def numbers(self, block: Value, half: Index) -> tuple[Value | None, ...]:
        at = self._numbers_at(block, half)
        return tuple(at[Span(index * LANES)] if given else None for index, given in enumerate(self._given))

    def weights_at(self, step: Value, quad: int, half: Index) -> Pointer:
        index = (step - self._first * self.tiles.steps_per_span) * (self.tiles.depth // QUAD) + half * self._quads
        return self._weights + index * (self._vectors * LANES) + quad * self._vectors * LANES

    def _numbers_at(self, block: Value, half: Index) -> Pointer:
        return self._numbers + ((block - self._first * self.tiles.blocks_per_span) * len(HALVES) + half) * (2 * LANES)


def _by_panels(packed: PackedTile, staged: Traced, first_row: Index, end_row: Value, store: Store) -> None:
    tiles, panel, heights = packed.tiles, _Panel(packed), _panel_heights(packed.tiles)
    memory = scratch(BAND * TILE)

    def total(index: Value, half: Index) -> Cell:
        return Cell.at(memory + ((index - first_row) * TILE + half * LANES), zeros())

    for index in loop(first_row, end_row):
        for half in HALVES:
            total(index, half).value = zeros()
    passes = _passes(end_row - first_row, heights[0])
    width = len(HALVES) if target().wide else 1
    for first in loop(0, tiles.spans, panel.spans):
        end = minimum(first + panel.spans, tiles.spans)
        panel.fill(first, end)
        fetcher = _Fetcher(packed, (first + minimum(panel.spans, tiles.spans)) * _span_bytes(tiles), passes, width)
        for rows in _row_tiles(first_row, end_row, heights):
            if len(rows) == amx.ROWS:
                _add_by_amx(panel, staged, first, end, rows[0], total, fetcher)
                continue
            for side in loop(0, len(HALVES), width):
                halves = [side + offset for offset in range(width)]
                totals = [[total(index, half) for half in halves] for index in rows]
                for span in loop(first, end):
                    _add_span(panel, staged, span, rows, halves, totals, fetcher)
    for index in loop(first_row, end_row):
        for half in HALVES:
            store(index, half, total(index, half).value)


def _add_by_amx(
    panel: _Panel,
    staged: Traced,
    first: Value,
    end: Value,
    first_row: Value,
    total: Callable[[Value, Index], Cell],
    fetcher: _Fetcher,
) -> None:
    """These spans for `amx.ROWS` rows. All their blocks' sums are stored before any is read, since stores are slow."""
    tiles = panel.tiles
    first_block, end_block = first * tiles.blocks_per_span, end * tiles.blocks_per_span
    memory = scratch(panel.spans * tiles.blocks_per_span * amx.ROWS * TILE, "i32")

    def sums(block: Value, half: int) -> Pointer:
        return memory + ((block - first_block) * len(HALVES) + half) * (amx.ROWS * LANES)

    for pair in loop(first_block, end_block, 2):
        for turn, block in enumerate((pair, pair + 1)):
            with when(block < end_block):
                for _ in range(tiles.block // tiles.depth):
                    fetcher.step(amx.ROWS)
                inputs, step = staged.values.row(first_row) + block * tiles.block, block * (tiles.block // tiles.depth)
                codes = [panel.weights_at(step, 0, half) for half in HALVES]
                amx.multiply(turn, inputs, codes, [sums(block, half) for half in HALVES])
    for some in loop(0, amx.ROWS, 4):
        rows = [some + offset for offset in range(4)]
        totals = [[Cell(total(first_row + row, half).value) for half in HALVES] for row in rows]
        for block in loop(first_block, end_block):
            for half, cells in zip(HALVES, zip(*totals, strict=True), strict=True):
                scale, shift = panel.numbers(block, half)
                for row, cell in zip(rows, cells, strict=True):
                    whole = sums(block, half)[Span(row * LANES)] + _start(tiles, staged, first_row + row, block)
                    cell.value = _add_block(tiles, staged, first_row + row, block, whole, scale, shift, cell.value)
        for row, halves in zip(rows, totals, strict=True):
            for half, cell in zip(HALVES, halves, strict=True):
                total(first_row + row, half).value = cell.value


def _quads(tiles: Traced, span: Value, first: int, count: int, *, unrolled: bool) -> Iterator[tuple[Value, int]]:
    """The step, and the quad within it, of `count` inputs from input `first` of a span."""
    first_step = span * tiles.steps_per_span
    if unrolled or count <= tiles.depth:
        for index in range(first, first + count, QUAD):
            yield first_step + index // tiles.depth, index % tiles.depth // QUAD
    else:
        for step in loop(first // tiles.depth, (first + count) // tiles.depth):
            for quad in range(tiles.depth // QUAD):
                yield first_step + step, quad


def _add_span(
    weights: PackedTile | _Panel,
    staged: Traced,
    span: Value,
    rows: list[Value],
    halves: Sequence[Index],
    totals: list[list[Cell]],
    fetcher: _Fetcher,
) -> None:
    """`totals` is [rows][halves]."""
    tiles = weights.tiles
    inputs = [staged.values.row(index) + span * tiles.span for index in rows]

    def quads(block: Value, first: int, count: int) -> Quads:
        unrolled = tiles.takes == "int8" and target().instructions != "portable"
        for step, quad in _quads(tiles, span, first, count, unrolled=unrolled):
            if quad == 0:
                fetcher.step(len(rows))
            offset = (step - span * tiles.steps_per_span) * tiles.depth + quad * QUAD
            yield [weights.operands(block, step, quad, half) for half in halves], [x + offset for x in inputs]
            in_order()

    for within in range(tiles.blocks_per_span):
        block = span * tiles.blocks_per_span + within
        if tiles.takes == "int8":
            dot = byte_dot(tiles)
            sums = [[_start(tiles, staged, index, block)] * len(halves) for index in rows]
            for first in range(within * tiles.block, (within + 1) * tiles.block, dot.run):
                run = quads(block, first, dot.run)
                sums = _sums_of_pairs(sums, run) if weights.interleaved else _integer_sums(dot, sums, run)
        else:
            sums = _float_sums(tiles, len(rows), len(halves), quads(block, within * tiles.block, tiles.block))
        for number, half in enumerate(halves):
            scale, shift = weights.numbers(block, half)
            for index, its_sums, its_totals in zip(rows, sums, totals, strict=True):
                total = its_totals[number]
                total.value = _add_block(tiles, staged, index, block, its_sums[number], scale, shift, total.value)


def _word(x: Pointer) -> Value:
    return constant(x.view("i32").load(0), lanes=LANES)


def _start(tiles: Traced, staged: Traced, row: Value, block: Value) -> Value:
    return _word(staged.starts.row(row) + block) if byte_dot(tiles).has_start else zeros("i32")


def _integer_sums(dot: ByteDot, earlier: list[list[Value]], quads: Quads) -> list[list[Value]]:
    sums = [[Cell(dot.begin(total)) for total in halves] for halves in earlier]
    for operands, inputs in quads:
        for word, codes in enumerate(zip(*operands, strict=True)):
            for x, cells in zip(inputs, sums, strict=True):
                dot.add(cells, list(codes), _word(x.view("i32") + word))
            if dot.widened:
                in_order()
    return [
        [dot.end(total, cell.value) for total, cell in zip(totals, cells, strict=True)]
        for totals, cells in zip(earlier, sums, strict=True)
    ]


def _sums_of_pairs(earlier: list[list[Value]], quads: Quads) -> list[list[Value]]:
    """For half a tile, from an interleaved panel. A row that is left over pairs with itself."""
    pairs = [(row, min(row + 1, len(earlier) - 1)) for row in range(0, len(earlier), 2)]
    sums = [TwoRows(*earlier[first], *earlier[second]) for first, second in pairs]
    for ((low,), inputs), ((high,), _) in zip(quads, quads, strict=True):
        codes = [*low, *high]
        for (first, second), its_sums in zip(pairs, sums, strict=True):
            its_sums.add(codes, inputs[first], inputs[second])
    return [[row] for its_sums in sums for row in its_sums.rows()][: len(earlier)]


def _float_sums(tiles: Traced, rows: int, halves: int, quads: Quads) -> list[list[Value]]:
    sums = [[Cell(zeros()) for _ in range(halves)] for _ in range(rows)]
    for operands, inputs in quads:
        for k, weights in enumerate(zip(*operands, strict=True)):
            for x, cells in zip(inputs, sums, strict=True):
                for cell, weight in zip(cells, weights, strict=True):
                    if tiles.takes == "bfloat16":
                        cell.value = simd.dot_bfloat16(cell.value, weight, _word(x + 2 * k))
                    else:
                        cell.value = simd.fma(weight, x[k], cell.value)
    return [[cell.value for cell in cells] for cells in sums]


def _add_block(
    tiles: Traced,
    staged: Traced,
    row: Value,
    block: Value,
    sums: Value,
    scale: Value | None,
    shift: Value | None,
    total: Value,
) -> Value:
    if tiles.takes != "int8":
        return total + sums if scale is None else simd.fma(sums, scale, total)
    sums, input_scale = sums.to("float"), staged.scales.row(row)[block]
    if shift is not None and scale is not None and not tiles.has_offset:
        return simd.fma(simd.fma(shift, staged.sums.row(row)[block], sums * input_scale), scale, total)
    total = simd.fma(sums, input_scale if scale is None else scale * input_scale, total)
    return total if shift is None else simd.fma(shift, staged.sums.row(row)[block], total)
