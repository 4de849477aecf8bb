"""Paged attention, on the slabs that `heads` describes.

The softmax runs over segments that start at fixed positions. No sum then depends on which rows share a tile, and
prefill, decode and cache hits give the same bits.
"""

from paley_kernels.arithmetic import ceil_div, round_up
from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import Traced, grid, planning, scratch
from paley_kernels.cpu.jit.ir import (
    BITS,
    LANES,
    Cell,
    Index,
    Pointer,
    Span,
    Value,
    constant,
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
from paley_kernels.cpu.ops.heads import SLAB, slab_of

SLABS_PER_SEGMENT = 4
SEGMENT = SLAB * SLABS_PER_SEGMENT
QUERIES_AT_ONCE = 6  # their sums fill the registers
QUERIES_PER_TASK = 96  # they reuse each segment while it is in the first-level cache
WIDEST_GROUP = 24  # more query heads on one key head are shared among tasks, or one thread would decode alone
UNSEEN = -1e30  # a score that no maximum is below


class _Softmax:
    """The running state of a task's queries, in scratch."""

    def __init__(self, queries: int, layer: Traced, looks_ahead: bool) -> None:
        self.queries = scratch(queries * layer.head_size)  # scaled so that scores are in powers of two
        self.positions = scratch(queries, "i32")
        self.looks_ahead = looks_ahead
        self.horizons = scratch(queries, "i32") if looks_ahead else self.positions  # the last position that each sees
        self.largest = scratch(queries)  # the largest score so far
        self.mass = scratch(queries * LANES)  # the sum of 2^(score - largest), in parts
        self.outputs = scratch(queries * layer.value_size)  # not yet divided by the mass
        self.weights = scratch(QUERIES_AT_ONCE * SEGMENT)  # the scores of a segment, then their powers
        self.fade = scratch(QUERIES_AT_ONCE)  # what a new largest score does to the earlier sums
        self.slabs = scratch(2 * SLABS_PER_SEGMENT, "i64")  # of this segment and the next
        self.latents = scratch(SEGMENT * round_up(layer.latent or 0, LANES))  # [vectors of a value, SEGMENT, LANES]


def attend(
    rows: Pointer,
    queries: Pointer,
    qkv: Pointer,
    layer: Traced,
    cache: Traced,
    step: Traced,
    tiles: Pointer,
    out: Pointer,
) -> None:
    """A task is a group of query heads on one key head, and a tile: some adjacent rows of one sequence."""
    size, value_size = layer.head_size, layer.value_size
    group = layer.heads // layer.kv_heads
    while group > WIDEST_GROUP and group % 2 == 0:
        group //= 2
    groups, tile_rows = layer.heads // group, max(1, QUERIES_PER_TASK // group)
    task = grid(_cut_into_tiles(rows, step, tile_rows, tiles) * groups)
    tile, first_head = task // groups, task % groups * group
    kv_head = first_head // (layer.heads // layer.kv_heads)
    first = tiles[tile + 1]
    count = (tiles[tile] - first) * group
    state = _Softmax(tile_rows * group + QUERIES_AT_ONCE, layer, step.lookahead is not None)

    def head_of(matrix: Pointer, query: Value, stride: int) -> Pointer:
        return matrix.row(first + query // group) + (first_head + query % group) * stride

    unit = simd.FP8_UNIT if cache.keys.dtype == "float8_e4m3fn" else 1.0
    factor = layer.scale * cache.scales[kv_head] * unit
    factor = factor * simd.LOG2_E if layer.soft_cap is None else factor / layer.soft_cap
    for query in loop(0, count + (QUERIES_AT_ONCE - 1)):  # the last one is repeated, to fill the last batch
        real = minimum(query, count - 1)
        state.positions[query], state.largest[query] = step.positions[first + real // group], UNSEEN
        if step.lookahead is not None:
            state.horizons[query] = state.positions[query] + step.lookahead[first + real // group]
        state.mass[Span(query * LANES)] = 0.0
        if layer.sinks is not None:  # a sink is the first score that its query sees
            state.largest[query] = maximum(UNSEEN, layer.sinks[first_head + real % group] * simd.LOG2_E)
            state.mass[query * LANES] = 1.0
        for span in sweep(size):
            state.queries[span.moved(query * size)] = head_of(queries, real, size)[span] * factor
        row.fill(state.outputs + query * value_size, 0.0, value_size)

    oldest, last = _oldest_seen(layer, state.positions[0]), state.horizons[count - 1]
    earliest = oldest // SEGMENT * SEGMENT
    one_token = ceil_div(group, ceil_div(group, QUERIES_AT_ONCE))  # a lone token's heads, in even batches
    for start in loop(earliest, last + 1, SEGMENT):
        for number in loop(0, 2 * SLABS_PER_SEGMENT):
            # Behind the window and past the end, the page table is stale. The nearest slab stands in, and is masked.
            slab = slab_of(cache, step, first, simd.clamp(start + number * SLAB, oldest, last))
            state.slabs[number] = slab * cache.keys.stride + kv_head * (size * SLAB)
        # Slabs are too short for the processor to see what comes next. Scoring prefetches this segment's values,
        # and gathering the next one's keys.
        with when(start.equals(earliest)):
            for number in loop(0, SLABS_PER_SEGMENT):
                for offset in loop(0, size * SLAB, 512 // BITS[cache.keys.element]):
                    simd.prefetch(cache.keys + (state.slabs[number] + offset))
        if layer.latent:
            _transpose_latents(layer, cache, state)
        for batch, applies in ((one_token, count.equals(group)), (QUERIES_AT_ONCE, count > group)):
            with when(applies):
                for query in loop(0, count, batch):
                    begin = maximum(_oldest_seen(layer, state.positions[query]) - start, 0)
                    end = minimum(state.horizons[query + (batch - 1)] + 1 - start, SEGMENT)
                    with when(begin < end):
                        _score(layer, cache, state, query, batch)
                        _weigh(layer, state, query, batch, start)
                        _gather(layer, cache, state, query, batch, (begin, end))

    for query in loop(0, count):
        factor = cache.scales.row(1)[kv_head] * unit / simd.fold(state.mass[Span(query * LANES)])
        for span in sweep(value_size):
            output = state.outputs[span.moved(query * value_size)] * factor
            if layer.gated:
                output *= simd.sigmoid(head_of(qkv, query, 2 * size)[span.moved(size)])
            head_of(out, query, value_size)[span] = output


def _cut_into_tiles(rows: Pointer, step: Traced, most_rows: int, tiles: Pointer) -> Value:
    """While tasks are planned: how many tiles there are. `tiles` gets their borders, and has room for rows + 1."""
    count = Cell(0)
    with when(planning()):
        # Last rows first: they have the longest contexts, so the short tasks come at the end and even things out.
        tiles[0] = rows[0]
        for back in loop(0, rows[0]):
            index = rows[0] - 1 - back
            opens = index.equals(0) | step.slots[index].differs(step.slots[maximum(index - 1, 0)])
            with when(opens | (tiles[count.value] - index).equals(most_rows)):
                count.value += 1
                tiles[count.value] = index
    return count.value


def _oldest_seen(layer: Traced, position: Value) -> Value:
    return constant(0) if layer.window is None else maximum(position - (layer.window - 1), 0)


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
            seen = distance >= (state.positions[query] - state.horizons[query] if state.looks_ahead else 0)
            if layer.window is not None:
                seen &= distance < layer.window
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


def _transpose_latents(layer: Traced, cache: Traced, state: _Softmax) -> None:
    """Latent values are stored once, as keys. All of a task's queries share this copy of a segment's, by token."""
    low = [lane // 2 + lane % 2 * LANES for lane in range(LANES)]
    high = [lane + LANES // 2 for lane in low]
    for slab in loop(0, SLABS_PER_SEGMENT):
        stored = cache.keys + (state.slabs[slab] + (layer.head_size - layer.latent) * SLAB)
        for span in sweep(layer.latent):
            vectors = [stored[Span((span.start + lane % span.lanes) * SLAB)] for lane in range(LANES)]
            for _ in range(4):  # log2(LANES) perfect shuffles transpose a square
                pairs = zip(vectors[: LANES // 2], vectors[LANES // 2 :], strict=True)
                vectors = [a.shuffle(lanes, b) for a, b in pairs for lanes in (low, high)]
            to = state.latents + (span.start * SEGMENT + slab * (SLAB * LANES))
            for token, vector in enumerate(vectors):
                to[Span(token * LANES)] = simd.widen(vector, stored.dtype)


def _gather(layer: Traced, cache: Traced, state: _Softmax, first: Value, batch: int, seen: tuple[Value, Value]) -> None:
    """Only the tokens from the first of `seen` to the second are read: a weight of zero would not undo a NaN."""
    begin, end = seen
    size, run = layer.value_size, _vectors_at_once() * LANES
    outputs = state.outputs + first * size
    per_line = 512 // BITS[cache.values.element]

    def channels(start: Index, width: int) -> None:
        spans = [Span(start + offset, min(LANES, width - offset)) for offset in range(0, width, LANES)]
        sums = [[Cell(outputs[span.moved(q * size)] * state.fade[q]) for span in spans] for q in range(batch)]
        for slab in loop(begin // SLAB, (end + (SLAB - 1)) // SLAB):
            weights, stored = state.weights + slab * SLAB, cache.values + state.slabs[slab]
            next_keys = cache.keys + state.slabs[slab + SLABS_PER_SEGMENT]
            for token in loop(maximum(begin - slab * SLAB, 0), minimum(end - slab * SLAB, SLAB)):
                for offset in range(0, width, per_line):
                    simd.prefetch(next_keys + (token * layer.head_size + start + offset))
                if layer.latent:
                    values = [
                        state.latents[Span(span.start * SEGMENT + (slab * SLAB + token) * LANES)] for span in spans
                    ]
                else:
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
