"""What kernels share: the GPU they run on, the rows of each expert, and the meeting of programs that split a sum."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paley_kernels.triton.tiles import Target


@dataclass(frozen=True, eq=False)
class Context:
    target: Target
    device: torch.device
    dtype: torch.dtype
    counters: Tensor  # int32, zero between launches: see `arrives_last`

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def readable(self, stored: Tensor) -> Tensor:
        """FP8 as bytes, on a GPU that refuses pointers to it."""
        hidden = stored.dtype == torch.float8_e4m3fn and not self.target.has_fp8
        return stored.view(torch.uint8) if hidden else stored


class Rows(NamedTuple):
    """A matrix that is contiguous along a row."""

    start: Any  # a tensor, which a kernel sees as a pointer
    stride: int


def rows_of(matrix: Tensor | None) -> Rows | None:
    return None if matrix is None else Rows(matrix, matrix.stride(0))


class Routes(NamedTuple):
    """Which rows go to which experts. A row is one choice of one token: `token * top_k + rank`."""

    chosen: Tensor  # int32 [rows]: the row's expert
    queues: Tensor  # int32 [experts, tokens]: each expert's rows
    counts: Tensor  # int32 [experts]: the length of each queue
    first: int  # this launch serves `EXPERTS` experts from here on
    EXPERTS: tl.constexpr
    TOP_K: tl.constexpr
    SHARE: tl.constexpr  # how many rows read one row of the input: `top_k` if that has a row for each token


def row_for_row(routes: Routes | None) -> Routes | None:
    return routes and routes._replace(SHARE=tl.constexpr(1))


@triton.jit
def at(matrix: Rows, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return matrix.start + row.to(tl.int64) * matrix.stride + column


@triton.jit
def arrives_last(counter: tl.tensor, expected: tl.tensor) -> tl.tensor:
    """True in exactly one of `expected` programs, which may then read what all of them stored before this call.

    So a split sum needs no second launch, and is still added in a fixed order. One thread does the atomic: the
    barriers extend its release and its acquire to the whole program. Nobody waits, so nothing can deadlock.
    """
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == expected - 1
    tl.debug_barrier()
    tl.store(counter, 0, last)
    return last
