"""Paged attention.

The cache is cut into slabs of 16 tokens of one head. Keys lie as [head size, 16], so that scores are vectors over
tokens, and values as [16, head size], so that outputs are vectors over the head. The softmax runs over segments
that start at fixed positions. No sum then depends on which rows share a tile, and prefill, decode and cache hits
give the same bits.
"""

from paley_kernels.arithmetic import ceil_div
from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import Traced, grid, planning, scratch, share
from paley_kernels.cpu.jit.ir import (
    BITS,
    LANES,
    Cell,
    Index,
    Pointer,
    Span,
    Value,
    loop,
    maximum,
    minimum,
    select,
    sweep,
    target,
    when,
    zeros,
)
from paley_kernels.cpu.ops import rows as row

SLAB = LANES
SLABS_PER_SEGMENT = 4
SEGMENT = SLAB * SLABS_PER_SEGMENT
QUERIES_AT_ONCE = 6  # their sums fill the registers
QUERIES_PER_TASK = 96  # they reuse each segment while it is in the first-level cache
UNSEEN = -1e30  # a score that no maximum is below


def _slab(cache: Traced, step: Traced, index: Value, position: Value) -> Value:
    page = step.page_table.row(step.slots[index])[position // cache.page_size]
    return page * (cache.page_size // SLAB) + position % cache.page_size // SLAB


def write_cache(rows: Pointer, qkv: Pointer, layer: Traced, cache: Traced, step: Traced, queries: Pointer) -> None:
    """Prepares every head, stores keys and values, and leaves the queries in `queries`."""
    size, group, count = layer.head_size, layer.heads // layer.kv_heads, rows[0]
    head_values, stored_key = scratch(size), scratch(size, cache.keys.element)
    for item in loop(*share(count * layer.kv_heads, tasks_per_thread=1)):
        kv_head, index = item // count, item % count
        position, source = step.positions[index], qkv.row(index)
        for head in loop(kv_head * group, (kv_head + 1) * group):
            _prepare(layer, layer.query, source + head * size, queries.row(index) + head * size, head, position)

        slab, token = _slab(cache, step, index, position), position % SLAB
        keys, values = (store.row(slab) + kv_head * (size * SLAB) for store in (cache.keys, cache.values))
        _prepare(layer, layer.key, source + (layer.heads + kv_head) * size, head_values, kv_head, position)
        for span in sweep(size):
            stored_key[span] = simd.narrow(head_values[span] / cache.scales[kv_head], keys.dtype)
        for channel in loop(0, size):
            keys.store(channel * SLAB + token, stored_key.load(channel))

        row.copy(source + (layer.heads + layer.kv_heads + kv_head) * size, head_values, size)
        if layer.value_rounding is not None:
            row.quantize(layer.value_rounding, head_values, size, kv_head)
        for span in sweep(size):
            values[span.moved(token * size)] = simd.narrow(head_values[span] / cache.scales.row(1)[kv_head], keys.dtype)


def _prepare(layer: Traced, steps: Traced, source: Pointer, to: Pointer, head: Value, position: Value) -> None:
    size, rope = layer.head_size, layer.rope
    if steps.norm is not None:
        row.normalize(steps.norm, source, normalized := scratch(size), size)
        source = normalized
    turned = 0 if rope is None else rope.cos.width
    if rope is not None:
        cos, sin = rope.cos.row(position), rope.sin.row(position)
        if rope.interleaved:
            for span in sweep(turned):
                partner = source[span].shuffle([lane ^ 1 for lane in range(LANES)])
                to[span] = simd.fma(partner, sin[span], source[span] * cos[span])
        else:
            for span in sweep(turned // 2):
                for own, other in ((span, span.moved(turned // 2)), (span.moved(turned // 2), span)):
                    to[own] = simd.fma(source[other], sin[own], source[own] * cos[own])
    row.copy(source + turned, to + turned, size - turned)
    if steps.unit_length:
        row.scale_to_unit_length(to, size)
    if steps.gain is not None:
        row.multiply(to, steps.gain.row(head), size)
    if steps.rotation is not None:
        row.rotate(steps.rotation, to, size)
    if steps.rounding is not None:
        row.quantize(steps.rounding, to, size, head)


class _Softmax:
    """The running state of a task's queries, in scratch."""

    def __init__(self, queries: int, size: int) -> None:
        self.queries = scratch(queries * size)  # scaled so that scores are in powers of two
        self.positions = scratch(queries, "i32")
        self.largest = scratch(queries)  # the largest score so far
        self.mass = scratch(queries * LANES)  # the sum of 2^(score - largest), in parts
        self.outputs = scratch(queries * size)  # not yet divided by the mass
        self.weights = scratch(QUERIES_AT_ONCE * SEGMENT)  # the scores of a segment, then their powers
        self.fade = scratch(QUERIES_AT_ONCE)  # what a new largest score does to the earlier sums
        self.slabs = scratch(2 * SLABS_PER_SEGMENT, "i64")  # of this segment and the next


def attend(
    rows: Pointer, queries: Pointer, layer: Traced, cache: Traced, step: Traced, tiles: Pointer, out: Pointer
) -> None:
    """A task is one key head and a tile: some adjacent rows of one sequence. `tiles` has room for rows + 1 entries."""
    size, group = layer.head_size, layer.heads // layer.kv_heads
    tile_rows = max(1, QUERIES_PER_TASK // group)
    tile_count = Cell(0)
    with when(planning()):
        # Last rows first: they have the longest contexts, so the short tasks come at the end and even things out.
        tiles[0] = rows[0]
        for back in loop(0, rows[0]):
            index = rows[0] - 1 - back
            opens = index.equals(0) | step.slots[index].differs(step.slots[maximum(index - 1, 0)])
            with when(opens | (tiles[tile_count.value] - index).equals(tile_rows)):
                tile_count.value += 1
                tiles[tile_count.value] = index
    task = grid(tile_count.value * layer.kv_heads)
    tile, kv_head = task // layer.kv_heads, task % layer.kv_heads
    first = tiles[tile + 1]
    count = (tiles[tile] - first) * group

    state = _Softmax(tile_rows * group + QUERIES_AT_ONCE, size)

    def head_of(matrix: Pointer, query: Value) -> Pointer:
        return matrix.row(first + query // group) + (kv_head * group + query % group) * size

    unit = simd.FP8_UNIT if cache.keys.dtype == "float8_e4m3fn" else 1.0
    factor = layer.scale * cache.scales[kv_head] * unit
    factor = factor * simd.LOG2_E if layer.soft_cap is None else factor / layer.soft_cap
    for query in loop(0, count + (QUERIES_AT_ONCE - 1)):  # the last one is repeated, to fill the last batch
        real = minimum(query, count - 1)
        state.positions[query], state.largest[query] = step.positions[first + real // group], UNSEEN
        state.mass[Span(query * LANES)] = 0.0
        for span in sweep(size):
            state.queries[span.moved(query * size)] = head_of(queries, real)[span] * factor
            state.outputs[span.moved(query * size)] = 0.0

    last = state.positions[count - 1]
    earliest = 0 if layer.window is None else maximum(state.positions[0] - (layer.window - 1), 0) // SEGMENT * SEGMENT
    one_token = ceil_div(group, ceil_div(group, QUERIES_AT_ONCE))  # a lone token's heads, in even batches
    for start in loop(earliest, last + 1, SEGMENT):
        for number in loop(0, 2 * SLABS_PER_SEGMENT):
            # Past the end the page table is stale. The last slab stands in, and its scores are masked.
            slab = _slab(cache, step, first, minimum(start + number * SLAB, last))
            state.slabs[number] = slab * cache.keys.stride + kv_head * (size * SLAB)
        # Slabs are too short for the processor to see what comes next. Scoring prefetches this segment's values,
        # and gathering the next one's keys.
        with when(start.equals(earliest)):
            for number in loop(0, SLABS_PER_SEGMENT):
                for offset in loop(0, size * SLAB, 512 // BITS[cache.keys.element]):
                    simd.prefetch(cache.keys + (state.slabs[number] + offset))
        for batch, applies in ((one_token, count.equals(group)), (QUERIES_AT_ONCE, count > group)):
            with when(applies):
                for query in loop(0, count, batch):
                    visible = minimum(state.positions[query + (batch - 1)] + 1 - start, SEGMENT)
                    with when(visible > 0):
                        _score(layer, cache, state, query, batch)
                        _weigh(layer, state, query, batch, start)
                        _gather(layer, cache, state, query, batch, visible)

    for query in loop(0, count):
        factor = cache.scales.row(1)[kv_head] * unit / simd.fold(state.mass[Span(query * LANES)])
        for span in sweep(size):
            head_of(out, query)[span] = state.outputs[span.moved(query * size)] * factor


def _vectors_at_once() -> int:
    return 4 if target().wide else 1


def _score(layer: Traced, cache: Traced, state: _Softmax, first: Value, batch: int) -> None:
    size, together = layer.head_size, _vectors_at_once()
    queries = state.queries + first * size
    per_line = 512 // (SLAB * BITS[cache.keys.element])  # channels of a slab in a cache line
    unrolled = per_line if size % per_line == 0 else 1
    for first_slab in loop(0, SLABS_PER_SEGMENT, together):
        slabs = [cache.keys + state.slabs[first_slab + number] for number in range(together)]
        sums = [[Cell(zeros()) for _ in slabs] for _ in range(batch)]
        for first_channel in loop(0, size, unrolled):
            for number in range(together):
                simd.prefetch(cache.values + (state.slabs[first_slab + number] + first_channel * SLAB))
            for channel in (first_channel + offset for offset in range(unrolled)):
                keys = [simd.load_floats(slab, channel * SLAB) for slab in slabs]
                for query, cells in enumerate(sums):
                    for key, cell in zip(keys, cells, strict=True):
                        cell.value = simd.fma(key, queries[channel + query * size], cell.value)
        for query, cells in enumerate(sums):
            for number, cell in enumerate(cells):
                state.weights[Span(query * SEGMENT + (first_slab + number) * SLAB)] = cell.value


def _weigh(layer: Traced, state: _Softmax, first: Value, batch: int, start: Value) -> None:
    """A segment that a query cannot see leaves its state exactly as it was."""
    for number in loop(0, batch):
        query = first + number
        spans = [Span(number * SEGMENT + offset) for offset in range(0, SEGMENT, SLAB)]
        scores = []
        for slab, span in enumerate(spans):
            score, distance = state.weights[span], state.positions[query] - start - slab * SLAB - simd.lane_numbers()
            if layer.soft_cap is not None:
                score = simd.tanh(score) * (layer.soft_cap * simd.LOG2_E)
            seen = distance >= 0 if layer.window is None else (distance >= 0) & (distance < layer.window)
            scores.append(select(seen, score, 2 * UNSEEN))
        before = state.largest[query]
        largest = maximum(
            simd.fold(maximum(maximum(scores[0], scores[1]), maximum(scores[2], scores[3])), maximum), before
        )
        state.largest[query], state.fade[number] = largest, simd.exp2(before - largest)
        mass = state.mass[Span(query * LANES)] * state.fade[number]
        for span, score in zip(spans, scores, strict=True):
            state.weights[span] = weight = simd.exp2(score - largest)
            mass += weight
        state.mass[Span(query * LANES)] = mass


def _gather(layer: Traced, cache: Traced, state: _Softmax, first: Value, batch: int, visible: Value) -> None:
    size, run = layer.head_size, _vectors_at_once() * LANES
    outputs = state.outputs + first * size
    per_line = 512 // BITS[cache.values.element]

    def channels(start: Index, width: int) -> None:
        spans = [Span(start + offset, min(LANES, width - offset)) for offset in range(0, width, LANES)]
        sums = [[Cell(outputs[span.moved(q * size)] * state.fade[q]) for span in spans] for q in range(batch)]
        for slab in loop(0, (visible + (SLAB - 1)) // SLAB):
            weights, stored = state.weights + slab * SLAB, cache.values + state.slabs[slab]
            next_keys = cache.keys + state.slabs[slab + SLABS_PER_SEGMENT]
            for token in loop(0, minimum(visible - slab * SLAB, SLAB)):
                for offset in range(0, width, per_line):
                    simd.prefetch(next_keys + (token * size + start + offset))
                values = [simd.load_floats(stored + token * size, span) for span in spans]
                for query, cells in enumerate(sums):
                    for value, cell in zip(values, cells, strict=True):
                        cell.value = simd.fma(value, weights[token + query * SEGMENT], cell.value)
        for query, cells in enumerate(sums):
            for span, cell in zip(spans, cells, strict=True):
                outputs[span.moved(query * size)] = cell.value

    for start in loop(0, size - size % run, run) if size >= run else ():
        channels(start, run)
    if size % run:
        channels(size - size % run, size % run)
