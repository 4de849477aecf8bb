"""Chooses each token's experts, and what their results weigh."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paley_kernels.arithmetic import ceil_div
from paley_kernels.operands import Routing
from paley_kernels.triton.launch import Context, Rows, at, rows_of

LOWEST = tl.constexpr(-1e38)  # the least merit of an expert that can still be chosen; two of them add up in range


class Router(NamedTuple):
    choice_bias: Tensor | None
    expert_scales: Tensor | None
    epsilon: float
    scale: float
    EXPERTS: tl.constexpr
    TOP_K: tl.constexpr
    RENORMALIZE: tl.constexpr
    SCORING: tl.constexpr
    BY_LOGITS: tl.constexpr
    GROUPS: tl.constexpr
    TOP_GROUPS: tl.constexpr


def route(context: Context, logits: Tensor, how: Routing, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """For each token and rank, the chosen expert's entry of `numbers`, and its weight."""
    tokens, experts = logits.shape
    chosen, weights = (context.empty(tokens * how.top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    fixed = experts, how.top_k, how.renormalize, how.scoring, how.chooses_by_logits, how.groups, how.top_groups
    router = Router(how.choice_bias, how.expert_scales, float(how.epsilon), float(how.scale), *map(tl.constexpr, fixed))
    tile = context.target.rows(tokens, experts, experts)
    _choose[(ceil_div(tokens, tile.rows),)](
        rows_of(logits), router, numbers, chosen, weights, tokens, tile.rows, tile.columns
    )
    return chosen, weights


@triton.jit(do_not_specialize=["tokens"])
def _choose(
    all_logits: Rows,
    router: Router,
    numbers: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, COLUMNS)[None, :]
    real = expert < router.EXPERTS
    logits = tl.load(at(all_logits, token, expert), (token < tokens) & real, other=0.0).to(tl.float32)
    logits = tl.where(real, logits, -float("inf"))
    if router.SCORING == "sigmoid":
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    merits = logits if router.BY_LOGITS else scores
    if router.choice_bias is not None:
        merits += tl.load(router.choice_bias + expert, real, other=0.0)
    # Even a row of NaN must choose distinct experts, or a queue would overflow.
    merits = tl.where(real & (merits > LOWEST), merits, LOWEST)
    if router.GROUPS > 1:
        merits = tl.where(_competes(merits, expert, router), merits, LOWEST)

    ranks = tl.full((ROWS, COLUMNS), router.TOP_K, tl.int32)
    for rank in range(router.TOP_K):
        _, winner = _best(merits, expert)
        ranks = tl.where(expert == winner, rank, ranks)
        merits = tl.where(expert == winner, -float("inf"), merits)
    taken = (token < tokens) & (ranks < router.TOP_K)
    if router.RENORMALIZE:
        scores /= tl.sum(tl.where(ranks < router.TOP_K, scores, 0.0), 1, keep_dims=True) + router.epsilon
    if router.expert_scales is not None:
        scores *= tl.load(router.expert_scales + expert, real, other=0.0)
    tl.store(chosen + token * router.TOP_K + ranks, tl.load(numbers + expert, real, other=0), taken)
    tl.store(weights + token * router.TOP_K + ranks, scores * router.scale, taken)


@triton.jit
def _best(merits: tl.tensor, expert: tl.tensor) -> tl.tuple:
    """Each row's highest merit, and the first expert that has it."""
    best = tl.max(merits, 1, keep_dims=True)
    return best, tl.min(tl.where(merits == best, expert, merits.shape[1]), 1, keep_dims=True)


@triton.jit
def _competes(merits: tl.tensor, expert: tl.tensor, router: Router) -> tl.tensor:
    """Whether each expert's group is among the best."""
    own_group = expert // (router.EXPERTS // router.GROUPS)
    sums = tl.full(merits.shape, -float("inf"), tl.float32)
    for group in range(router.GROUPS):
        members = tl.where(own_group == group, merits, -float("inf"))
        best, winner = _best(members, expert)
        second = tl.max(tl.where(expert == winner, -float("inf"), members), 1, keep_dims=True)
        sums = tl.where(own_group == group, best + second, sums)
    kept = tl.full(merits.shape, 0, tl.int1)
    for _rank in range(router.TOP_GROUPS):
        _, leader = _best(tl.where(kept, -float("inf"), sums), expert)
        kept |= own_group == leader // (router.EXPERTS // router.GROUPS)
    return kept
