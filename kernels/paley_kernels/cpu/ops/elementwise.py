"""Kernels that take rows one at a time."""

from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import Traced, my_rows
from paley_kernels.cpu.jit.ir import Pointer, sweep
from paley_kernels.cpu.ops import rows as row


def apply(rows: Pointer, x: Pointer, function: Traced, residual: Pointer | None, out: Pointer) -> None:
    for index in my_rows(rows):
        row.apply(function, x.row(index), out.row(index), x.width)
        if residual:
            for span in sweep(out.width):
                out.row(index)[span] += residual.row(index)[span]


def select(rows: Pointer, x: Pointer, picks: Pointer, out: Pointer) -> None:
    for index in my_rows(rows):
        row.copy(x.row(picks[index]), out.row(index), x.width)


def interpolate(rows: Pointer, hidden: Pointer, update: Pointer, how: Traced, out: Pointer) -> None:
    width = out.width
    for index in my_rows(rows):
        old, new, to = hidden.row(index), update.row(index), out.row(index)
        old_factor = row.inverse_length(width, old) if how.normalize_input else 1.0
        new_factor = row.inverse_length(width, new, how.epsilon)
        for span in sweep(width):
            start = old[span] * old_factor
            to[span] = simd.fma(new[span] * new_factor - start, how.rate[span], start)
        row.scale_to_unit_length(to, width)
