"""Groups rows by expert. Each expert then runs the usual kernels on its own rows, and on none costs nothing."""

import math
from dataclasses import dataclass

from torch import Tensor

from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import Traced, grid, my_rows, scratch
from paley_kernels.cpu.jit.ir import Cell, Pointer, loop, minimum, select, sweep
from paley_kernels.cpu.ops import rows as row


@dataclass(frozen=True, eq=False)
class Groups:
    counts: Tensor  # int32 [experts]
    members: Tensor  # int32 [experts * capacity]: each expert's rows
    weights: Tensor  # float32, like `members`


def route(rows: Pointer, logits: Pointer, top_k: int, renormalize: bool, groups: Traced, capacity: Pointer) -> None:
    grid(1)
    experts = logits.width
    left, chosen = scratch(experts), scratch(top_k, "i32")
    for expert in loop(0, experts):
        groups.counts[expert] = 0
    for index in loop(0, rows[0]):
        mine = logits.row(index)
        row.copy(mine, left, experts)
        for rank in loop(0, top_k):
            best = Cell(0)
            for expert in loop(1, experts):
                best.value = select(left[expert] > left[best.value], expert, best.value)
            chosen[rank] = best.value
            left[best.value] = -math.inf
        top = mine[chosen[0]]
        for span in sweep(experts):
            left[span] = simd.exp2((mine[span] - top) * simd.LOG2_E)
        total = Cell(0.0)
        for number in loop(0, top_k if renormalize else experts):
            total.value += left[chosen[number] if renormalize else number]
        for rank in loop(0, top_k):
            expert = chosen[rank]
            # Logits that are not numbers can pick one expert twice; the row is lost anyway, but must not overflow.
            place = minimum(groups.counts[expert], index)
            groups.members[expert * capacity[0] + place] = index
            groups.weights[expert * capacity[0] + place] = left[expert] / total.value
            groups.counts[expert] = place + 1


def start(rows: Pointer, residual: Pointer | None, out: Pointer) -> None:
    for index in my_rows(rows):
        for span in sweep(out.width):
            out.row(index)[span] = residual.row(index)[span] if residual else 0.0


def accumulate(rows: Pointer, x: Pointer, members: Pointer, weights: Pointer, out: Pointer) -> None:
    for index in my_rows(rows):
        to = out.row(members[index])
        for span in sweep(out.width):
            to[span] = simd.fma(x.row(index)[span], weights[index], to[span])
