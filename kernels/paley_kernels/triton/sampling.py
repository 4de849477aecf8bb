"""Sampling without a sort: one program a row finds the floors of top-k and top-p by bisection, then draws."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paley_kernels import operands
from paley_kernels.triton.launch import Context, Rows, at, rows_of

TEMPERATURE, TOP_K, TOP_P, MIN_P, UNIFORM = map(
    tl.constexpr, (operands.TEMPERATURE, operands.TOP_K, operands.TOP_P, operands.MIN_P, operands.UNIFORM)
)


class Scores(NamedTuple):
    logits: tl.tensor
    size: tl.tensor
    peak: tl.tensor
    temperature: tl.tensor


def sample(context: Context, logits: Tensor, settings: Tensor) -> Tensor:
    rows, size = logits.shape
    tokens = context.empty(rows, dtype=torch.int32)
    tile = context.target.rows(1, size, 8192)
    _sample[(rows,)](rows_of(logits), settings, tokens, settings.stride(0), size, tile.columns, num_warps=tile.warps)
    return tokens


@triton.jit(do_not_specialize=["settings_stride"], do_not_specialize_on_alignment=["settings"])
def _sample(
    all_logits: Rows,
    settings: tl.tensor,
    tokens: tl.tensor,
    settings_stride: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits, settings = at(all_logits, row, 0), settings + row * settings_stride
    best, best_start = tl.full((BLOCK,), -float("inf"), tl.float32), tl.full((BLOCK,), 0, tl.int32)
    for start in range(0, size, BLOCK):
        x = _block(logits, size, start, BLOCK)
        x = tl.where(x == x, x, float("inf"))
        best, best_start = tl.where(x > best, x, best), tl.where(x > best, start, best_start)
    peak = tl.max(best, 0)
    token = tl.min(tl.where(best == peak, best_start + tl.arange(0, BLOCK), size - 1), 0)

    temperature = tl.load(settings + TEMPERATURE)
    if tl.abs(peak) == float("inf"):
        token = -1
    elif temperature > 0:
        scores = Scores(logits, size, peak, tl.maximum(temperature, 1e-30))
        top_k, top_p = tl.load(settings + TOP_K), tl.load(settings + TOP_P)
        floor = tl.maximum(peak - 87.0 * scores.temperature, -3e38)  # below this, a weight underflows float32
        if top_k > 0:
            floor = _highest_floor(scores, floor, top_k, False, BLOCK)
        if top_p < 1:
            mass, _above, _below = _survey(scores, floor, True, BLOCK)
            floor = _highest_floor(scores, floor, top_p * mass, True, BLOCK)
        token = _draw(scores, floor, tl.load(settings + MIN_P), tl.load(settings + UNIFORM), BLOCK)
    tl.store(tokens + row, token)


@triton.jit
def _block(logits: tl.tensor, size: tl.tensor, start: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    index = start + tl.arange(0, BLOCK)
    return tl.load(logits + index, index < size, other=-float("inf"))


@triton.jit
def _weights(x: tl.tensor, scores: Scores) -> tl.tensor:
    return tl.exp((x - scores.peak) / scores.temperature)


@triton.jit
def _survey(scores: Scores, floor: tl.tensor, WEIGHED: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The mass or the number of the logits from `floor` up, the least of them, and the greatest of the others."""
    amount = tl.full((BLOCK,), 0.0, tl.float32)
    above, below = amount + float("inf"), amount - float("inf")
    for start in range(0, scores.size, BLOCK):
        x = _block(scores.logits, scores.size, start, BLOCK)
        stays = x >= floor
        amount += tl.where(stays, _weights(x, scores) if WEIGHED else 1.0, 0.0)
        above = tl.where(stays & (x < above), x, above)
        below = tl.where((x < floor) & (x > below), x, below)
    return tl.sum(amount, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def _highest_floor(
    scores: Scores, low: tl.tensor, needed: tl.tensor, WEIGHED: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The highest floor from `low` up that leaves `needed`. Each pass moves a bound onto a logit, so few are made."""
    high = scores.peak
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((middle > low) & (middle < high), middle, high)
        amount, above, below = _survey(scores, middle, WEIGHED, BLOCK)
        low, high = tl.where(amount >= needed, above, low), tl.where(amount >= needed, high, below)
    return low


@triton.jit
def _kept(scores: Scores, floor: tl.tensor, min_p: tl.tensor, start: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    x = _block(scores.logits, scores.size, start, BLOCK)
    weights = _weights(x, scores)
    return tl.where((x >= floor) & (weights >= min_p), weights, 0.0)


@triton.jit
def _draw(scores: Scores, floor: tl.tensor, min_p: tl.tensor, uniform: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Finds the block in which the running sum passes the goal, then the token. Rounding never picks one that left."""
    goal = 0.0
    for start in range(0, scores.size, BLOCK):
        goal += tl.sum(_kept(scores, floor, min_p, start, BLOCK), 0)
    goal *= uniform
    running, found, left = 0.0, 0, 0.0
    for start in range(0, scores.size, BLOCK):
        mass = tl.sum(_kept(scores, floor, min_p, start, BLOCK), 0)
        reached = (mass > 0) & (running <= goal)
        found, left = tl.where(reached, start, found), tl.where(reached, goal - running, left)
        running += mass
    weights, index = _kept(scores, floor, min_p, found, BLOCK), found + tl.arange(0, BLOCK)
    passed = (weights > 0) & (tl.cumsum(weights, 0) > left)
    last = tl.max(tl.where(weights > 0, index, -1), 0)
    return tl.min(tl.where(passed, index, last), 0)
