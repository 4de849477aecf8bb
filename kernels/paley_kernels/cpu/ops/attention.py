"""Paged attention: which task takes what, and how their results are put together.

A context is cut at fixed positions into parts. Each part has a softmax of its own, and parts are merged in order,
whether one task did them all or many did. No sum then depends on the threads or on which rows share a task, and
prefill, decode and cache hits give the same bits.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from paley_kernels.arithmetic import ceil_div
from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import COUNT, Traced, grid, planning
from paley_kernels.cpu.jit.ir import (
    Cell,
    Pointer,
    Span,
    Value,
    assign,
    leave,
    loop,
    maximum,
    minimum,
    select,
    sweep,
    when,
)
from paley_kernels.cpu.ops import slabs
from paley_kernels.cpu.ops.softmax import QUERIES_AT_ONCE, SEGMENT, Softmax, Sums, oldest_seen
from paley_kernels.operands import Attention

PART = 4 * SEGMENT
QUERIES_PER_TILE = 96  # of a group; they reuse each segment while it is in the first-level cache
WIDEST_GROUP = 24  # more query heads on one key head are shared among tasks
TASKS_PER_THREAD = 8
SHARED_BYTES = 32 << 20  # a context whose parts do not fit stays whole
MOST_SHARED = 4096
WHOLE = -1


class Task(NamedTuple):
    """A tile, which is some adjacent rows of one sequence; some groups of query heads; and some parts."""

    first_row: Value
    end_row: Value
    first_group: Value
    end_group: Value
    first_part: Value
    end_part: Value
    place: Value  # the tile's first in `Plan.shared`, or WHOLE if the task has all its parts


@dataclass(frozen=True, eq=False)
class Plan:
    tasks: Tensor  # int32 [tasks, fields of a Task]
    shared: Tensor  # [places, floats]: the `Sums` of split tiles, which have a place for each row in each part
    finished: (
        Tensor  # int32 [places, groups]: how many parts are done, at a tile's first place and a task's first group
    )
    places: int

    @classmethod
    def allocate(cls, empty: Callable[..., Tensor], rows: int, layer: Attention) -> "Plan":
        width, groups = layer.heads * Sums.floats(layer), layer.heads // _group(layer)
        places = min(SHARED_BYTES // (4 * width), MOST_SHARED)
        tasks = empty((rows + places) * groups, len(Task._fields), dtype=torch.int32)
        return cls(tasks, empty(places, width), empty(places, groups, dtype=torch.int32), places)


def _group(layer: Traced) -> int:
    """How many query heads of one key head stay together."""
    group = layer.heads // layer.kv_heads
    while group > WIDEST_GROUP and group % 2 == 0:
        group //= 2
    return int(group)


def _most_queries(layer: Traced) -> int:
    """Of a task. All heads of a lone row fit, with the spare queries that follow each group's."""
    group = _group(layer)
    return max(QUERIES_PER_TILE + QUERIES_AT_ONCE, layer.heads // group * (group + QUERIES_AT_ONCE))


def attend(
    rows: Pointer,
    queries: Pointer,
    qkv: Pointer,
    layer: Traced,
    cache: Traced,
    step: Traced,
    plan: Traced,
    out: Pointer,
) -> None:
    """Of the tasks that split a context, the last to finish merges its parts."""
    size, value_size, group = layer.head_size, layer.value_size, _group(layer)
    planned = plan.tasks.row(grid(_plan_tasks(rows, layer, step, plan)))
    task = Task(*(planned[field] for field in range(len(Task._fields))))
    height, split = task.end_row - task.first_row, task.place.differs(WHOLE)
    oldest, last = _seen(layer, step, task.first_row, task.end_row)
    first_part, end_part = oldest // PART, last // PART + 1
    begin, end = maximum(oldest, task.first_part * PART), minimum(last + 1, task.end_part * PART)
    softmax = Softmax(_most_queries(layer), layer, cache, step, task.first_row, begin, end - 1)
    totals = Sums.in_scratch(_most_queries(layer), layer)

    count, one_token = height * group, ceil_div(group, ceil_div(group, QUERIES_AT_ONCE))  # in even batches
    batches = (one_token, height.equals(1)), (QUERIES_AT_ONCE, height > 1)
    padded = count + select(height > 1, QUERIES_AT_ONCE - 1, -group % one_token)  # the last query fills the last batch
    unit = simd.FP8_UNIT if cache.keys.dtype == "float8_e4m3fn" else 1.0

    def groups() -> Iterator[tuple[Value, Value]]:
        """Each one's number, and its first query."""
        return ((number, (number - task.first_group) * padded) for number in loop(task.first_group, task.end_group))

    def kv_head(number: Value) -> Value:
        return number // (layer.heads // layer.kv_heads // group)

    def head_of(matrix: Pointer, number: Value, query: Value, stride: int) -> Pointer:
        return matrix.row(task.first_row + query // group) + (number * group + query % group) * stride

    def shared(part: Value, number: Value) -> Sums:
        memory = plan.shared.row(task.place + (part - first_part) * height)
        return Sums.laid_in(memory + number * count * Sums.floats(layer), count, layer)

    softmax.look_ahead(begin // SEGMENT * SEGMENT, kv_head(task.first_group))
    softmax.prefetch()
    for number, first in groups():
        factor = layer.scale * cache.scales[kv_head(number)] * unit
        factor = factor * simd.LOG2_E if layer.soft_cap is None else factor / layer.soft_cap
        for query in loop(0, padded):
            real = minimum(query, count - 1)
            softmax.ask(first + query, task.first_row + real // group, head_of(queries, number, real, size), factor)
            totals.clear(first + query)
            if layer.sinks is not None:  # a sink is the first score that its query sees
                totals.begin_with(first + query, layer.sinks[number * group + real % group] * simd.LOG2_E)

    for part in loop(task.first_part, task.end_part):
        for query in loop(0, (task.end_group - task.first_group) * padded):
            softmax.sums.clear(query)
        # A slab's heads lie side by side, and memory gives long runs fastest. So they go in the inner loop.
        for start in loop(maximum(part * PART, begin // SEGMENT * SEGMENT), minimum((part + 1) * PART, end), SEGMENT):
            for number, first in groups():
                more = number + 1 < task.end_group
                following = kv_head(select(more, number + 1, task.first_group))
                softmax.look_ahead(select(more, start, start + SEGMENT), following)
                softmax.add(start, first, first + count, batches)
        for number, first in groups():
            with when(split ^ True):
                totals.after(first).merge(softmax.sums.after(first), count)
            with when(split):
                shared(part, number).copy(softmax.sums.after(first), count)

    with when(split):
        done, counter = task.end_part - task.first_part, plan.finished.row(task.place) + task.first_group
        before = Value(assign(f"atomicrmw add {counter}, {done.to('i32')} acq_rel"), "i32")
        with when(done + before < end_part - first_part):
            leave()
        for part in loop(first_part, end_part):
            for number, first in groups():
                totals.after(first).merge(shared(part, number), count)

    for number, first in groups():
        for query in loop(0, count):
            sums = totals.after(first + query)
            slabs.turn(layer, cache, sums.outputs, value_size)
            factor = cache.scales.row(1)[kv_head(number)] * unit / simd.fold(sums.mass[Span(0)])
            for span in sweep(value_size):
                output = sums.outputs[span] * factor
                if layer.gated:
                    output *= simd.sigmoid(head_of(qkv, number, query, 2 * size)[span.moved(size)])
                head_of(out, number, query, value_size)[span] = output


def _seen(layer: Traced, step: Traced, first: Value, end: Value) -> tuple[Value, Value]:
    """The oldest and the last position that these rows see."""
    last = step.positions[end - 1]
    return oldest_seen(layer, step.positions[first]), last if step.lookahead is None else last + step.lookahead[end - 1]


def _tiles(rows: Pointer, layer: Traced, step: Traced) -> Iterator[tuple[Value, Value, Value, Value]]:
    """The first and the end of each one's rows, and of its parts.

    Last rows first: they have the longest contexts, so the short tasks come at the end and even things out.
    """
    end = Cell(rows[0])
    for back in loop(0, rows[0]):
        index = rows[0] - 1 - back
        opens = index.equals(0) | step.slots[index].differs(step.slots[maximum(index - 1, 0)])
        with when(opens | (end.value - index).equals(max(1, QUERIES_PER_TILE // _group(layer)))):
            oldest, last = _seen(layer, step, index, end.value)
            yield index, end.value, oldest // PART, last // PART + 1
            end.value = index


def _plan_tasks(rows: Pointer, layer: Traced, step: Traced, plan: Traced) -> Value:
    """While tasks are planned: lists them in `plan`, and gives their number."""
    groups = plan.finished.width
    count, used, work = Cell(0), Cell(0), Cell(0)
    with when(planning()):
        for first, end, first_part, end_part in _tiles(rows, layer, step):
            work.value += (end - first) * (end_part - first_part) * groups
        fair = select(COUNT > 1, work.value // (COUNT * TASKS_PER_THREAD), work.value)
        for first, end, first_part, end_part in _tiles(rows, layer, step):
            height, parts = end - first, end_part - first_part
            portion = maximum(fair // height, 1)  # in parts of a group
            fitting = _most_queries(layer) // (height * _group(layer) + QUERIES_AT_ONCE)
            together = simd.clamp(minimum(portion, fitting), 1, groups)
            run = portion // together
            split = (run < parts) & (used.value + height * parts <= plan.places)
            run, place = select(split, run, parts), select(split, used.value, WHOLE)
            for part in loop(first_part, end_part, run):
                for group in loop(0, groups, together):
                    ends = minimum(group + together, groups), minimum(part + run, end_part)
                    for field, number in enumerate(Task(first, end, group, ends[0], part, ends[1], place)):
                        plan.tasks.row(count.value)[field] = number
                    count.value += 1
            with when(split):
                for group in loop(0, groups):
                    plan.finished.row(place)[group] = 0
                used.value += height * parts
    return count.value
