"""One projection of many experts at once, on the matmul's own inner parts, and the sum of their results.

`parts` gives an expert's projection by its index in `group`, a range of experts' numbers. A place's bits are those of
a row of the plain matmul, and a row's results are added in the order of its choices.
"""

from collections.abc import Callable

from paley_kernels.arithmetic import ceil_div
from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import COUNT, Traced, grid, my_rows, share
from paley_kernels.cpu.jit.ir import Index, Pointer, Value, loop, maximum, minimum, sweep, zeros
from paley_kernels.cpu.ops import matmul

Parts = Callable[[Index], Traced]

TASKS_PER_THREAD = 16  # in decode, where few experts are busy, so that the threads end together


def _my_places(queues: Traced, group: range) -> tuple[Value, Value]:
    start = queues.starts[group.start]
    first, end = share(queues.starts[group.stop] - start)
    return start + first, start + end


def stage(
    queues: Traced, group: range, x: Pointer, by_place: bool, before: Traced, parts: Parts, staged: Traced
) -> None:
    """`x` has a row for each place, or else for each of the step's rows."""
    for place in loop(*_my_places(queues, group)):
        source = x.row(place if by_place else queues.sources[place])
        matmul.stage_row(source, before, parts(queues.owners[place] - group.start), staged, place)


def multiply(queues: Traced, group: range, staged: Traced, parts: Parts, out: Pointer) -> None:
    """A task is a busy expert and a run of its outputs. Each thread can have a run, as one expert may have all rows."""
    unit = matmul.column_unit(parts(0))
    units = ceil_div(out.width, unit)
    first_busy = queues.busy_before[group.start]
    busy = queues.busy_before[group.stop] - first_busy
    task = grid(busy * minimum(units, maximum(COUNT, COUNT * TASKS_PER_THREAD // maximum(busy, 1))))
    runs = COUNT // busy
    expert, run = queues.busy[first_busy + task // runs], task % runs
    first, end = (bound * units // runs * unit for bound in (run, run + 1))
    part = parts(expert - group.start)
    matmul.multiply(staged, part, None, out, queues.starts[expert], queues.starts[expert + 1], first, end)


def finish(queues: Traced, group: range, parts: Parts, out: Pointer) -> None:
    for place in loop(*_my_places(queues, group)):
        matmul.finish_row(parts(queues.owners[place] - group.start), None, out, place)


def combine(rows: Pointer, queues: Traced, results: Pointer, residual: Pointer | None, out: Pointer) -> None:
    for index in my_rows(rows):
        ranks = range(queues.places.width)
        terms = [(results.row(queues.places.row(index)[rank]), queues.weights.row(index)[rank]) for rank in ranks]
        for span in sweep(out.width):
            total = zeros()
            for result, weight in terms:
                total = simd.fma(result[span], weight, total)
            out.row(index)[span] = total + residual.row(index)[span] if residual else total
