"""Sampling with no sort: a cheap bound keeps few candidates, and bisection finds each floor among them."""

import math
from collections.abc import Callable, Iterator

from paley_kernels.arithmetic import ceil_div
from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import my_rows, scratch
from paley_kernels.cpu.jit.ir import (
    LANES,
    Cell,
    Operand,
    Pointer,
    Span,
    Value,
    as_long_as,
    constant,
    loop,
    maximum,
    minimum,
    select,
    sweep,
    when,
    zeros,
)
from paley_kernels.operands import MIN_P, TEMPERATURE, TOP_K, TOP_P, UNIFORM

BUNCH = 16  # vectors that share a vector of peaks
ONE = 0x3F800000  # the bits of 1.0, the largest weight
LEAST_WEIGHT = 1e-35


def sample(rows: Pointer, logits: Pointer, settings: Pointer, out: Pointer) -> None:
    vocabulary = logits.width
    bunches = ceil_div(vocabulary, BUNCH * LANES)
    weights, ids, peaks = scratch(vocabulary), scratch(vocabulary, "i32"), scratch(bunches * LANES)
    for index in my_rows(rows):
        mine, chosen = logits.row(index), settings.row(index)
        largest, broken = Cell(constant(-math.inf, lanes=LANES)), Cell(zeros())
        for span in sweep(vocabulary):
            largest.value = maximum(simd.only(span, mine[span], -math.inf), largest.value)
            broken.value = select(mine[span].equals(mine[span]), broken.value, 1.0)
        top = simd.fold(largest.value, maximum)
        sound = (simd.absolute(top) < math.inf) & simd.fold(broken.value).equals(0.0)
        out[index] = -1
        with when(sound & chosen[TEMPERATURE].equals(0.0)):
            first = Cell(vocabulary)
            for span in sweep(vocabulary):
                for token in _where(simd.only(span, mine[span], -math.inf).equals(top), span):
                    first.value = minimum(first.value, token)
            out[index] = first.value
        with when(sound & (chosen[TEMPERATURE] > 0.0)):
            count, mass = _candidates(mine, top, chosen, weights, ids, peaks, bunches)
            out[index] = ids[_draw(chosen, weights, count, mass)]


def _where(condition: Value, span: Span) -> Iterator[Value]:
    bits = Cell(simd.lane_bits(condition))
    with as_long_as(lambda: bits.value.differs(0)):
        yield simd.lowest_bit(bits.value) + span.start
        bits.value &= bits.value - 1


def _sum(weights: Pointer, count: Value | int, term: Callable[[Value], Value]) -> Value:
    """Zeros must follow the weights, up to a whole vector. Partial sums are short, to keep float32 accurate."""
    total = Cell(zeros())
    for first in loop(0, count, 64 * LANES):
        part = Cell(zeros())
        for start in loop(first, minimum(first + 64 * LANES, count), LANES):
            part.value += term(weights[Span(start)])
        total.value += part.value
    return simd.fold(total.value)


def _highest_floor(weights: Pointer, count: Value | int, needed: Value, *, by_mass: bool) -> Value:
    """The highest floor at which the weights that stay are `needed` in number or mass, or 0 if there is none."""
    low, high = Cell(0), Cell(ONE + 1)  # positive floats are ordered as their bits are
    with as_long_as(lambda: high.value - low.value > 1):
        middle = (low.value + high.value) // 2
        floor = middle.to("i32").view("float")

        def kept(weight: Value) -> Value:
            value: Operand = weight if by_mass else 1.0
            return select(weight >= floor, value, 0.0)

        enough = _sum(weights, count, kept) >= needed
        low.value, high.value = select(enough, middle, low.value), select(enough, high.value, middle)
    return low.value.to("i32").view("float")


def _candidates(
    logits: Pointer, top: Value, settings: Pointer, weights: Pointer, ids: Pointer, peaks: Pointer, bunches: int
) -> tuple[Value, Value]:
    """Lists, in order of id, every token that may stay. Gives their number, and the mass of all tokens."""
    vocabulary, factor = logits.width, simd.LOG2_E / settings[TEMPERATURE]
    for span in sweep(bunches * LANES):
        peaks[span] = 0.0
    for span in sweep(vocabulary):
        weights[Span(span.start)] = weight = simd.only(span, simd.exp2((logits[span] - top) * factor))
        bunch = Span(span.start // (BUNCH * LANES) * LANES)
        peaks[bunch] = maximum(peaks[bunch], weight)
    mass = _sum(weights, vocabulary, lambda weight: weight)

    # All the tokens under this bound together weigh less than what top-p drops.
    bound = Cell((1.0 - settings[TOP_P]) * mass * (0.5 / vocabulary))
    with when(settings[TOP_K] > 0.0):
        # Each peak is a token, so the k-th highest token is no lower than the k-th highest peak.
        bound.value = _highest_floor(peaks, bunches * LANES, settings[TOP_K], by_mass=False)
    lowest, count = maximum(bound.value, LEAST_WEIGHT), Cell(0)
    for span in sweep(vocabulary):
        for token in _where(weights[span] >= lowest, span):
            weights[count.value], ids[count.value] = weights[token], token
            count.value += 1
    weights[Span(count.value)] = 0.0
    return count.value, mass


def _draw(settings: Pointer, weights: Pointer, count: Value, whole_mass: Value) -> Value:
    def mass_from(floor: Value) -> Value:
        return _sum(weights, count, lambda weight: select(weight >= floor, weight, 0.0))

    floor, mass = Cell(0.0), Cell(whole_mass)
    with when(settings[TOP_K] > 0.0):
        floor.value = _highest_floor(weights, count, settings[TOP_K], by_mass=False)
        mass.value = mass_from(floor.value)
    with when(settings[TOP_P] < 1.0):
        floor.value = maximum(floor.value, _highest_floor(weights, count, settings[TOP_P] * mass.value, by_mass=True))
    lowest = maximum(floor.value, settings[MIN_P])

    # The sum runs in double precision: in float32 it would stop growing before the tail of a large vocabulary.
    goal = (settings[UNIFORM] * mass_from(lowest)).to("double")
    running, place, drawn = Cell(constant(0.0, "double")), Cell(0), Cell(0)
    with as_long_as(lambda: (place.value < count) & (running.value <= goal)):
        weight = weights[place.value]
        drawn.value = select(weight >= lowest, place.value, drawn.value)
        running.value += select(weight >= lowest, weight, 0.0).to("double")
        place.value += 1
    return drawn.value
