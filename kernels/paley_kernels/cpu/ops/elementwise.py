"""Kernels that take rows one at a time."""

from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import Traced, my_rows
from paley_kernels.cpu.jit.ir import LANES, Pointer, Span, Value, constant, loop, sweep
from paley_kernels.cpu.ops import rows as row


def apply(rows: Pointer, x: Pointer, function: Traced, residual: Pointer | None, out: Pointer) -> None:
    for index in my_rows(rows):
        row.apply(function, x.row(index), out.row(index), x.width)
        if residual:
            for span in sweep(out.width):
                out.row(index)[span] += residual.row(index)[span]


def multiply(
    rows: Pointer, x: Pointer, by: Pointer | Value, before: Traced, residual: Pointer | None, out: Pointer
) -> None:
    def factors(index: Value, span: Span) -> Value:
        if isinstance(by, Value):
            return by
        values = constant(by.row(index)[0], lanes=LANES) if by.width == 1 else by.row(index)[span]
        return values if before is None else row.activate(before, values)

    for index in my_rows(rows):
        for span in sweep(out.width):
            product = x.row(index)[span] * factors(index, span)
            out.row(index)[span] = product + residual.row(index)[span] if residual else product


def join(rows: Pointer, parts: tuple[Pointer, ...], out: Pointer) -> None:
    for index in my_rows(rows):
        to = out.row(index)
        for part in parts:
            row.copy(part.row(index), to, part.width)
            to += part.width


def select_columns(rows: Pointer, x: Pointer, columns: Pointer, out: Pointer) -> None:
    for index in my_rows(rows):
        for column in loop(0, out.width):
            out.row(index)[column] = x.row(index)[columns[column]]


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
