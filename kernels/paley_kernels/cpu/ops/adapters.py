"""Adds each row's adapter to a layer's outputs.

A row goes through its adapter `RANK_GROUP` ranks at a time, down and at once up again, in the same order whether it
goes alone or with its neighbours. So its bits do not depend on its batch, and a row of the base model is not touched.
"""

from dataclasses import replace

from paley_kernels.adapters import RANK_GROUP
from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import Traced, planning, scratch, share
from paley_kernels.cpu.jit.ir import (
    BITS,
    LANES,
    Cell,
    Index,
    Pointer,
    Value,
    as_long_as,
    leave,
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

CACHE_LINE_BITS = 512
GROUP_STEP = RANK_GROUP * LANES  # the weights that one turn of an inner loop reads


def adapt(rows: Pointer, x: Pointer, before: Traced, modules: Traced, adapters: Pointer, out: Pointer) -> None:
    """A task is a run of rows of one module, or of several."""
    count = rows[0]
    with when(planning()):
        highest = Cell(0)
        for index in loop(0, count):
            highest.value = maximum(highest.value, adapters[index])
        with when(highest.value.equals(0)):
            leave(0)
    first, end = share(count * len(modules), tasks_per_thread=2)
    together = 4 if target().register_bytes == 64 else 1  # rows whose sums fit in the registers
    width = modules[0].down.width
    inputs = replace(scratch(together * width), stride=width)
    for number, module in enumerate(modules):
        at, stop = Cell(maximum(first - count * number, 0)), minimum(end - count * number, count)
        with as_long_as(lambda: at.value < stop):  # noqa: B023
            index, adapter = at.value, adapters[at.value]
            alike = index + together <= stop
            for offset in range(1, together):
                alike &= adapters[minimum(index + offset, stop - 1)].equals(adapter)
            height = select(alike, together, 1)
            ranks = module.starts[adapter], module.starts[adapter + 1]
            with when(ranks[0] < ranks[1]):
                for matrix in (module.down, module.up):
                    for start in loop(0, RANK_GROUP * matrix.width, GROUP_STEP):
                        _prefetch(matrix.row(ranks[0]), start)
                for member in loop(0, height):
                    row.apply(before, x.row(index + member), inputs.row(member), x.width)
                for size in sorted({1, together}):
                    with when(height.equals(size)):
                        for rank in loop(*ranks, RANK_GROUP):
                            coming = minimum(rank + RANK_GROUP, ranks[1] - RANK_GROUP)
                            factors = _down(module, rank, coming, inputs, size)
                            _up(module, rank, coming, factors, out.row(index) + module.column)
            at.value = index + height


def _prefetch(weights: Pointer, start: Index) -> None:
    """The matrices are too small for the processor to learn that they are read in order."""
    for offset in range(0, GROUP_STEP, CACHE_LINE_BITS // BITS[weights.element]):
        simd.prefetch(weights + (start + offset))


def _down(module: Traced, rank: Value, coming: Value, inputs: Pointer, height: int) -> list[list[Value]]:
    """[height, RANK_GROUP] numbers. `coming` is the rank whose group it prefetches."""
    sums = [[Cell(zeros()) for _ in range(RANK_GROUP)] for _ in range(height)]
    for span in sweep(module.down.width):
        _prefetch(module.down.row(coming), span.start * RANK_GROUP)
        weights = [simd.load_floats(module.down.row(rank + k), span) for k in range(RANK_GROUP)]
        for member, cells in enumerate(sums):
            values = inputs.row(member)[span]
            for cell, vector in zip(cells, weights, strict=True):
                cell.value = simd.fma(vector, values, cell.value)
    return [[simd.fold(cell.value) * module.scale[rank + k] for k, cell in enumerate(cells)] for cells in sums]


def _up(module: Traced, rank: Value, coming: Value, factors: list[list[Value]], out: Pointer) -> None:
    for span in sweep(module.up.width):
        _prefetch(module.up.row(coming), span.start * RANK_GROUP)
        weights = [simd.load_floats(module.up.row(rank + k), span) for k in range(RANK_GROUP)]
        for member, its_factors in enumerate(factors):
            total = out.row(member)[span]
            for factor, vector in zip(its_factors, weights, strict=True):
                total = simd.fma(vector, factor, total)
            out.row(member)[span] = total
