"""Rows that the ranks of a model exchange through shared memory: each posts its own, they meet, and each collects.

Meetings use two sets of slots in turn. A rank can post to a set again only after the next meeting, and every other rank
comes to that one after it has collected.
"""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from paley_kernels.cpu.jit.atomics import LINE, publish, read, spin
from paley_kernels.cpu.jit.compiler import Traced, grid, my_rows, share
from paley_kernels.cpu.jit.ir import (
    Cell,
    Pointer,
    Value,
    as_long_as,
    call,
    constant,
    loop,
    maximum,
    minimum,
    sweep,
    when,
)
from paley_kernels.cpu.ops import rows as row

BUSY_SPINS = 1 << 20  # tens of milliseconds, after which a rank waits in naps
NAP_MICROSECONDS = 1000


@dataclass(frozen=True, eq=False)
class Meeting:
    """The first three are lines of 64-bit words, seen as int32."""

    failure: Tensor  # 0, or the number plus 1 of a rank that did not come, or -1
    counts: Tensor  # each rank's meetings so far
    own_count: Tensor
    limits: Tensor  # int32: the first row that this meeting carries, their end, and the most naps
    ranks: int


def _count(meeting: Traced) -> Value:
    return read(meeting.own_count.view("i64"))


def _rows_in(rows: Pointer, meeting: Traced) -> Value:
    return maximum(minimum(rows[0], meeting.limits[1]) - meeting.limits[0], 0)


def _my_rows(rows: Pointer, meeting: Traced) -> Iterator[tuple[Value, Value]]:
    """Each one's number in the step, and in a slot."""
    for place in loop(*share(_rows_in(rows, meeting))):
        yield meeting.limits[0] + place, place


def post(
    rows: Pointer, meeting: Traced, x: Pointer, columns: tuple[tuple[int, int], ...], width: int, slot: Pointer
) -> None:
    """A row of `x` is laid out over these ranges of a row of `width`. `slot` is [2, floats]."""
    for index, place in _my_rows(rows, meeting):
        source, to = x.row(index), slot.row(_count(meeting) % 2) + place * width
        for start, stop in columns:
            row.copy(source, to + start, stop - start)
            source += stop - start


def meet(rows: Pointer, meeting: Traced) -> None:
    """It counts naps and not seconds, so that ranks which are all stopped for a while do not give each other up."""
    grid(minimum(_rows_in(rows, meeting), 1))
    failure, count = meeting.failure.view("i64"), _count(meeting) + 1
    publish(meeting.own_count.view("i64"), count)
    for rank in loop(0, meeting.ranks):
        theirs, spins = meeting.counts.view("i64") + rank * LINE, Cell(0)
        with as_long_as(lambda: (read(theirs) < count) & read(failure).equals(0)):  # noqa: B023
            with when(spins.value - BUSY_SPINS >= meeting.limits[2]):
                publish(failure, rank + 1)
            with when(spins.value >= BUSY_SPINS):
                call("usleep", "i32", 0, constant(NAP_MICROSECONDS, "i32"))
            spin(spins)


def collect(rows: Pointer, meeting: Traced, slots: Pointer, terms: int, out: Pointer) -> None:
    """The sum of the first `terms` of `slots`, [2, ranks, floats]. Every rank adds them in the same order."""
    for index, place in _my_rows(rows, meeting):
        first = slots.row((_count(meeting) - 1) % 2) + place * out.width
        for span in sweep(out.width):
            posted = (first[span.moved(rank * slots.width)] for rank in range(terms))
            out.row(index)[span] = functools.reduce(operator.add, posted)


def finish(rows: Pointer, rounding: Traced, rotation: Traced, scale: Pointer | None, y: Pointer) -> None:
    """The steps on a projection's output, once it has been gathered. In place."""
    for index in my_rows(rows):
        if rounding is not None:
            row.quantize(rounding, y.row(index), y.width)
        if rotation is not None:
            row.rotate(rotation, y.row(index), y.width)
        if scale is not None:
            row.multiply(y.row(index), scale, y.width)
