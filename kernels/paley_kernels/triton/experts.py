"""A mixture of experts with no host read: rows queue for their experts on the device, and one matmul serves all."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from paley_kernels.arithmetic import ceil_div
from paley_kernels.operands import Routing
from paley_kernels.triton.launch import Context, Routes, Rows, at, row_for_row, rows_of
from paley_kernels.triton.linear import Factorize, Part, likeness, make_part, project
from paley_kernels.triton.routing import route
from paley_kernels.weights import Projection, join_alike


@dataclass(frozen=True, eq=False)
class ExpertGroup:
    """Experts of one form, which share their launches. Most layers have one group."""

    size: int
    up: Sequence[Part]
    down: Part


@dataclass(frozen=True, eq=False)
class Mixture:
    groups: Sequence[ExpertGroup]
    numbers: Tensor  # int32 [experts]: each expert's number when they are counted group by group

    @property
    def nbytes(self) -> int:
        return sum(part.weight.nbytes for group in self.groups for part in (*group.up, group.down))


def make_mixture(
    context: Context, experts: Iterable[tuple[Sequence[Projection], Projection]], factorize: Factorize
) -> Mixture:
    members: dict[Hashable, dict[int, list[Projection]]] = defaultdict(dict)
    for index, (up, down) in enumerate(experts):
        projections = [*join_alike(up), down]
        members[tuple(map(likeness, projections))][index] = projections
    groups = []
    for group in members.values():
        *ups, down_part = (make_part(context, same, factorize) for same in zip(*group.values(), strict=True))
        groups.append(ExpertGroup(len(group), ups, down_part))
    order = torch.tensor([index for group in members.values() for index in group])
    return Mixture(groups, order.argsort().to(context.device, torch.int32))


def mix(
    context: Context, x: Tensor, logits: Tensor, mixture: Mixture, routing: Routing, residual: Tensor | None
) -> Tensor:
    tokens, experts = logits.shape
    top_k = routing.top_k
    rows, width = tokens * top_k, mixture.groups[0].down.weight.outputs
    chosen, shares = route(context, logits, routing, mixture.numbers)
    queues, counts = context.empty(experts, tokens, dtype=torch.int32), context.empty(experts, dtype=torch.int32)
    _enqueue[(experts,)](chosen, queues, counts, rows, tokens, 1024)

    results = context.empty(rows, width)
    first = 0
    for group in mixture.groups:
        routes = Routes(chosen, queues, counts, first, *map(tl.constexpr, (group.size, top_k, top_k)))
        wide = context.empty(rows, sum(part.weight.outputs for part in group.up))
        project(context, x, group.up, wide, routes=routes)
        project(context, wide, [group.down], results, before=routing.activation, routes=row_for_row(routes))
        first += group.size

    out = context.empty(tokens, width)
    tile = context.target.rows(tokens, width)
    _combine[ceil_div(tokens, tile.rows), ceil_div(width, tile.columns)](
        rows_of(results), shares, rows_of(out), rows_of(residual), tokens, width, top_k, tile.rows, tile.columns
    )
    return out


@triton.jit(do_not_specialize=["rows", "tokens"])
def _enqueue(
    chosen: tl.tensor, queues: tl.tensor, counts: tl.tensor, rows: tl.tensor, tokens: tl.tensor, ROWS: tl.constexpr
) -> None:
    expert = tl.program_id(0)
    count = 0
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)
        mine = (tl.load(chosen + row, row < rows, other=-1) == expert).to(tl.int32)
        tl.store(queues + expert * tokens + count + tl.cumsum(mine, 0) - 1, row, mine == 1)
        count += tl.sum(mine, 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["tokens"])
def _combine(
    results: Rows,
    shares: tl.tensor,
    out: Rows,
    residual: Rows,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (token < tokens) & (column < WIDTH)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for rank in tl.static_range(TOP_K):
        row = token * TOP_K + rank
        share = tl.load(shares + row, token < tokens, other=0.0)
        total += share * tl.load(at(results, row, column), mask, other=0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(at(residual, token, column), mask, other=0.0).to(tl.float32)
    tl.store(at(out, token, column), total, mask)
