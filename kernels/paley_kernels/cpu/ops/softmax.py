"""Attention's inner loops: a running softmax over segments of a context.

With integers in the cache, queries and each segment's weights are rounded to int16, and their products are exact.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import gcd

from paley_kernels.arithmetic import round_up
from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import Traced, scratch
from paley_kernels.cpu.jit.dots import add_pairs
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
from paley_kernels.cpu.ops import slabs
from paley_kernels.cpu.ops.slabs import LONGEST, SLAB

SLABS_PER_SEGMENT = 4
SEGMENT = SLAB * SLABS_PER_SEGMENT
QUERIES_AT_ONCE = 6  # their sums fill the registers
UNSEEN = -1e30  # a score that no maximum is below


@dataclass(frozen=True)
class Sums:
    """A softmax of some queries so far, with scores in powers of two."""

    size: int  # of a value
    outputs: Pointer  # not yet divided by the mass
    mass: Pointer  # the sum of 2^(score - largest), in `LANES` terms
    largest: Pointer

    @staticmethod
    def floats(layer: Traced) -> int:
        """For a query."""
        return int(layer.value_size) + LANES + 1

    @classmethod
    def laid_in(cls, memory: Pointer, queries: Index, layer: Traced) -> "Sums":
        size = layer.value_size
        return cls(size, memory, memory + queries * size, memory + queries * (size + LANES))

    @classmethod
    def in_scratch(cls, queries: int, layer: Traced) -> "Sums":
        return cls.laid_in(scratch(queries * cls.floats(layer)), queries, layer)

    def after(self, queries: Value) -> "Sums":
        return Sums(self.size, self.outputs + queries * self.size, self.mass + queries * LANES, self.largest + queries)

    def clear(self, query: Value) -> None:
        self.largest[query], self.mass[Span(query * LANES)] = UNSEEN, 0.0
        row.fill(self.outputs + query * self.size, 0.0, self.size)

    def begin_with(self, query: Value, score: Value) -> None:
        self.largest[query], self.mass[query * LANES] = maximum(UNSEEN, score), 1.0

    def copy(self, other: "Sums", count: Value) -> None:
        for query in loop(0, count):
            self.largest[query], self.mass[Span(query * LANES)] = other.largest[query], other.mass[Span(query * LANES)]
            row.copy(other.outputs + query * self.size, self.outputs + query * self.size, self.size)

    def merge(self, later: "Sums", count: Value) -> None:
        """A query that has seen nothing in `later` stays exactly as it was."""
        for query in loop(0, count):
            mine, its = self.largest[query], later.largest[query]
            self.largest[query] = largest = maximum(mine, its)
            fades = simd.exp2(select(simd.lane_numbers() < 1, mine, its) - largest)
            for to, source, width in ((self.mass, later.mass, LANES), (self.outputs, later.outputs, self.size)):
                for span in sweep(width):
                    at = span.moved(query * width)
                    to[at] = simd.fma(source[at], fades[1], to[at] * fades[0])


def oldest_seen(layer: Traced, position: Value) -> Value:
    return constant(0) if layer.window is None else maximum(position - (layer.window - 1), 0)


def _vectors_at_once(batch: int) -> int:
    return 4 if target().wide or batch == 1 else 2 if batch <= 2 else 1


def _spans_of(query: Index) -> list[Span]:
    return [Span(query * SEGMENT + offset) for offset in range(0, SEGMENT, SLAB)]


class Softmax:
    """Of up to `queries` from the sequence of row `index`, from position `oldest` to `last`.

    Its loops go by `slabs.words`. Slabs are too short for the processor to see what comes next, so each segment
    prefetches the one that follows it.
    """

    def __init__(
        self, queries: int, layer: Traced, cache: Traced, step: Traced, index: Value, oldest: Value, last: Value
    ) -> None:
        self.layer, self.cache, self.step, self.index, self.oldest, self.last = layer, cache, step, index, oldest, last
        self.integers = slabs.holds_integers(cache)
        self.pair, self.word = (2, "i32") if self.integers else (1, "float")
        self.per_line = 512 // BITS[slabs.words(cache.keys).element]
        self.sums = Sums.in_scratch(queries, layer)
        self.queries = scratch(queries * layer.head_size // self.pair, self.word)
        self.positions = scratch(queries, "i32")
        self.horizons = self.positions if step.lookahead is None else scratch(queries, "i32")  # the last that each sees
        self.scores = scratch(QUERIES_AT_ONCE * SEGMENT)
        self.weights = scratch(QUERIES_AT_ONCE * SEGMENT // 2, "i32") if self.integers else self.scores
        self.fade = scratch(LANES)  # what a new largest score does to the earlier sums
        self.slabs = scratch(2 * SLABS_PER_SEGMENT, "i64")  # of this segment and the next
        self.latents = scratch(SEGMENT * round_up(layer.latent or 0, LANES), self.word)  # [vectors, SEGMENT, LANES]
        # Of integers.
        self.query_scales, self.weight_scales = scratch(queries), scratch(LANES)
        self.key_scales, self.value_scales = scratch(SEGMENT), scratch(SEGMENT)

    def look_ahead(self, start: Value, kv_head: Value) -> None:
        """Names the segment that follows. The one named before it is now the next to `add`.

        Behind the window and past the end, the page table is stale. The nearest slab stands in, and is hidden.
        """
        for number in loop(0, SLABS_PER_SEGMENT):
            position = simd.clamp(start + number * SLAB, self.oldest, self.last)
            slab = slabs.slab_at(self.layer, self.cache, self.step, self.index, position, kv_head)
            self.slabs[number], self.slabs[SLABS_PER_SEGMENT + number] = self.slabs[SLABS_PER_SEGMENT + number], slab

    def prefetch(self) -> None:
        """The first segment."""
        for store in (self.cache.keys, self.cache.values):
            for offset in loop(0, self.layer.head_size * SLAB // self.pair, self.per_line):
                for number in range(SLABS_PER_SEGMENT, 2 * SLABS_PER_SEGMENT):
                    simd.prefetch(self._slab(store, number) + offset)

    def ask(self, query: Value, index: Value, source: Pointer, factor: Value) -> None:
        """`source * factor` is a query of row `index`."""
        size = self.layer.head_size
        self.positions[query] = position = self.step.positions[index]
        if self.step.lookahead is not None:
            self.horizons[query] = position + self.step.lookahead[index]
        to, dtype = self.queries, "float32"
        if self.integers:
            scale = slabs.int16_scale(source, size)
            self.query_scales[query] = scale * factor
            to, dtype, factor = to.view("i16"), "int16", 1.0 / scale
        for span in sweep(size):
            to[span.moved(query * size)] = simd.narrow(source[span] * factor, dtype)

    def add(self, start: Value, first: Value, end_query: Value, batches: Iterable[tuple[int, Value]]) -> None:
        """A segment, for these queries. They go in batches of the size whose condition holds."""
        if self.integers:
            self._find_scales(start)
        if self.layer.latent:
            self._transpose_latents()
        for batch, applies in batches:
            with when(applies):
                for query in loop(first, end_query, batch):
                    begin = maximum(oldest_seen(self.layer, self.positions[query]) - start, 0)
                    end = minimum(self.horizons[query + (batch - 1)] + 1 - start, SEGMENT)
                    with when(begin < end):
                        self._score(query, batch)
                        self._hide(query, batch, start)
                        self._weigh(query, batch)
                        if self.integers:
                            self._round_weights(batch)
                        self._gather(query, batch, begin // self.pair, (end + (self.pair - 1)) // self.pair)

    def _slab(self, store: Pointer, number: Index) -> Pointer:
        return slabs.words(store + self.slabs[number])

    def _multiply_add(self, sums: list[Cell], vectors: list[Value], by: Pointer) -> None:
        word = constant(by.load(0), lanes=LANES)
        if self.integers:
            add_pairs(sums, vectors, word)
        for cell, vector in () if self.integers else zip(sums, vectors, strict=True):
            cell.value = simd.fma(vector, word, cell.value)

    def _find_scales(self, start: Value) -> None:
        for number in loop(0, SLABS_PER_SEGMENT):
            of_keys, of_values = slabs.scales(self.layer, self.cache, self.slabs[number])
            position = simd.lane_numbers() + (start + number * SLAB)
            written = (position >= self.oldest) & (position <= self.last)  # a weight of zero would not undo a NaN
            self.key_scales[Span(number * SLAB)] = of_keys
            self.value_scales[Span(number * SLAB)] = select(written, of_values, 0.0)
            for store in (self.cache.keys, self.cache.values) if self.cache.keys.dtype == "int8" else ():
                simd.prefetch(store + (self.slabs[SLABS_PER_SEGMENT + number] + self.layer.head_size * SLAB))

    def _score(self, first: Value, batch: int) -> None:
        layer, keys, together = self.layer, self.cache.keys, _vectors_at_once(batch)
        depth, per_line = layer.head_size // self.pair, self.per_line // SLAB
        queries, unrolled = self.queries + first * depth, gcd(depth, max(per_line, 2))
        for first_slab in loop(0, SLABS_PER_SEGMENT, together):
            numbers = [first_slab + offset for offset in range(together)]
            stored, ahead = ([self._slab(keys, n + later) for n in numbers] for later in (0, SLABS_PER_SEGMENT))
            sums = [[Cell(zeros(self.word)) for _ in numbers] for _ in range(batch)]
            for first_word in loop(0, depth, unrolled):
                for offset in range(unrolled):
                    for slab in ahead if offset % per_line == 0 else ():
                        simd.prefetch(slab + (first_word + offset) * SLAB)
                    vectors = [slabs.load(slab, Span((first_word + offset) * SLAB)) for slab in stored]
                    for query, cells in enumerate(sums):
                        self._multiply_add(cells, vectors, queries + first_word + (query * depth + offset))
            for query, cells in enumerate(sums):
                for number, cell in zip(numbers, cells, strict=True):
                    score = cell.value.to("float")
                    if self.integers:
                        score = score * self.key_scales[Span(number * SLAB)] * self.query_scales[first + query]
                    self.scores[Span(query * SEGMENT + number * SLAB)] = score
        for span in sweep(batch * SEGMENT) if layer.soft_cap is not None else ():
            self.scores[span] = simd.tanh(self.scores[span]) * (layer.soft_cap * simd.LOG2_E)

    def _hide(self, first: Value, batch: int, start: Value) -> None:
        """The scores that their queries cannot see. Most segments have none."""
        window, oldest = self.layer.window, oldest_seen(self.layer, self.positions[first + (batch - 1)])
        with when((self.horizons[first] < start + (SEGMENT - 1)) | (oldest > start)):
            for number in loop(0, batch):
                for offset in loop(0, SEGMENT, SLAB):
                    position, span = simd.lane_numbers() + (start + offset), Span(number * SEGMENT + offset)
                    seen = position <= self.horizons[first + number]
                    if window is not None:
                        seen &= position > self.positions[first + number] - window
                    self.scores[span] = select(seen, self.scores[span], 2 * UNSEEN)

    def _weigh(self, first: Value, batch: int) -> None:
        """Turns scores into weights. A segment that a query cannot see leaves its sums exactly as they were."""
        sums, queries = self.sums, Span(first, batch)
        before = sums.largest[queries]
        sums.largest[queries] = largest = maximum(self._fold_scores(batch, maximum), before)
        self.fade[Span(0)] = simd.exp2(before - largest)
        for number in loop(0, batch):
            query = first + number
            mass, top = sums.mass[Span(query * LANES)] * self.fade[number], sums.largest[query]
            for span, token in zip(_spans_of(number), _spans_of(0), strict=True):
                weight = simd.exp2(self.scores[span] - top, positive=False)
                self.scores[span] = weight * self.value_scales[token] if self.integers else weight
                mass += weight
            sums.mass[Span(query * LANES)] = mass

    def _fold_scores(self, batch: int, combine: Callable[[Value, Value], Value]) -> Value:
        """A lane for each query."""
        vectors = ([self.scores[span] for span in _spans_of(number)] for number in range(batch))
        return simd.fold_each([functools.reduce(combine, its) for its in vectors], combine)

    def _round_weights(self, batch: int) -> None:
        """A query's weights add up to under 2^15, so no sum of products overflows."""
        self.weight_scales[Span(0)] = scales = maximum(1e-37, self._fold_scores(batch, operator.add) * (1 / LONGEST))
        inverses = 1.0 / scales
        for number in range(batch):
            for span in _spans_of(number):
                self.weights.view("i16")[span] = simd.narrow(self.scores[span] * inverses[number], "int16")

    def _transpose_latents(self) -> None:
        """Latent values are stored once, as keys. All of a task's queries share this copy of a segment's, by token."""
        layer, pair, side = self.layer, self.pair, LANES // self.pair
        low = [lane // 2 + lane % 2 * side for lane in range(side)]
        high = [lane + side // 2 for lane in low]
        for slab in loop(0, SLABS_PER_SEGMENT):
            stored = self._slab(self.cache.keys, slab) + (layer.head_size - layer.latent) * side
            for span in sweep(layer.latent):
                starts = (span.start * side + word % (span.lanes // pair) * SLAB for word in range(side))
                vectors = [slabs.load(stored, Span(start)).view(f"i{32 * pair}") for start in starts]
                for _ in range(side.bit_length() - 1):  # so many perfect shuffles transpose a square
                    pairs = zip(vectors[: side // 2], vectors[side // 2 :], strict=True)
                    vectors = [a.shuffle(lanes, b) for a, b in pairs for lanes in (low, high)]
                if self.integers:  # the square was of two tokens by two channels, which are transposed in turn
                    swapped = [lane & ~3 | lane >> 1 & 1 | lane << 1 & 2 for lane in range(2 * LANES)]
                    vectors = [vector.view("i16").shuffle(swapped) for vector in vectors]
                to = self.latents + (span.start * SEGMENT + slab * (side * LANES))
                for word, vector in enumerate(vectors):
                    to[Span(word * LANES)] = vector.view(self.word)

    def _words_of_values(self, batch: int, begin: Value, end: Value) -> Iterator[tuple[Index, Value, Pointer, Pointer]]:
        """A slab's number, a word of it, the slab, and the one to prefetch.

        Few queries wait for memory, which gives short slabs faster side by side. Sums of integers allow any order,
        and words that nobody sees. Floats keep from `begin` to `end`: a weight of zero would not undo a NaN.
        """
        values, depth = self.cache.values, SLAB // self.pair
        if self.integers and batch < QUERIES_AT_ONCE and not self.layer.latent:
            both = [self._slab(values, number) for number in range(2 * SLABS_PER_SEGMENT)]
            for word in loop(0, depth):
                yield from ((n, word, both[n], both[n + SLABS_PER_SEGMENT]) for n in range(SLABS_PER_SEGMENT))
            return
        for slab in loop(begin // depth, (end + (depth - 1)) // depth):
            stored, ahead = self._slab(values, slab), self._slab(values, slab + SLABS_PER_SEGMENT)
            for word in loop(maximum(begin - slab * depth, 0), minimum(end - slab * depth, depth)):
                yield slab, word, stored, ahead

    def _gather(self, first: Value, batch: int, begin: Value, end: Value) -> None:
        layer, depth = self.layer, SLAB // self.pair
        size, run = layer.value_size, _vectors_at_once(batch) * LANES

        def channels(start: Index, width: int) -> None:
            spans = [Span(start + offset, min(LANES, width - offset)) for offset in range(0, width, LANES)]
            outputs = [self.sums.outputs + (first + query) * size for query in range(batch)]
            sums = [[Cell(zeros(self.word)) for _ in spans] for _ in outputs]
            for slab, word, stored, ahead in self._words_of_values(batch, begin, end):
                if layer.latent:
                    vectors = [
                        self.latents[Span(span.start * SEGMENT + (slab * depth + word) * LANES)] for span in spans
                    ]
                else:
                    vectors = [slabs.load(stored + word * size, span) for span in spans]
                    for offset in range(0, width, self.per_line):
                        simd.prefetch(ahead + (start * depth + word * width + offset))
                for query, cells in enumerate(sums):
                    weights = self.weights + query * (SEGMENT // self.pair)
                    self._multiply_add(cells, vectors, weights + (slab * depth + word))
            for query, (to, cells) in enumerate(zip(outputs, sums, strict=True)):
                for span, cell in zip(spans, cells, strict=True):
                    added = cell.value.to("float") * self.weight_scales[query] if self.integers else cell.value
                    to[span] = simd.fma(to[span], self.fade[query], added)

        for start in loop(0, size - size % run, run) if size >= run else ():
            channels(start, run)
        if size % run:
            channels(size - size % run, size % run)
