"""Sampling without a sort: one program a row finds the floors of top-k and top-p by bisection, then draws.

It first copies out the few tokens that can lie above the floors, so it reads the vocabulary three times at most. Only
a row with more than `MOST_CANDIDATES` of them is bisected whole.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paley_kernels import operands
from paley_kernels.triton.launch import Context, Rows, at, rows_of
from paley_kernels.triton.tiles import most_registers

TEMPERATURE, TOP_K, TOP_P, MIN_P, UNIFORM = map(
    tl.constexpr, (operands.TEMPERATURE, operands.TOP_K, operands.TOP_P, operands.MIN_P, operands.UNIFORM)
)
MOST_CANDIDATES = 16384


class Scores(NamedTuple):
    logits: tl.tensor
    size: tl.tensor
    peak: tl.tensor
    temperature: tl.tensor


def sample(context: Context, logits: Tensor, settings: Tensor) -> Tensor:
    rows, size = logits.shape
    tokens = context.empty(rows, dtype=torch.int32)
    tile = context.target.rows(1, size, 4096)
    candidates = (context.empty(rows, MOST_CANDIDATES, dtype=dtype) for dtype in (torch.float32, torch.int32))
    _sample[(rows,)](
        rows_of(logits),
        settings,
        tokens,
        *candidates,
        settings.stride(0),
        size,
        MOST_CANDIDATES,
        tile.columns,
        num_warps=tile.warps,
        maxnreg=most_registers(tile.warps),  # given no limit, the assembler spills for a second program
    )
    return tokens


@triton.jit(do_not_specialize=["settings_stride"], do_not_specialize_on_alignment=["settings"])
def _sample(
    all_logits: Rows,
    settings: tl.tensor,
    tokens: tl.tensor,
    values: tl.tensor,
    ids: tl.tensor,
    settings_stride: tl.tensor,
    size: tl.tensor,
    ROOM: tl.constexpr,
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
        mass, count = 0.0, tl.full((), ROOM + 1, tl.int32)
        if top_k > 0:
            floor = _floor_of_lanes(best, floor, peak, top_k)
        elif top_p < 1:  # all that lie below this floor together have at most half of the mass that top-p drops
            mass, _above, _below = _survey(scores, floor, True, BLOCK)
            floor = tl.maximum(peak + scores.temperature * tl.log(0.5 * (1 - top_p) * mass / size), floor)
        values, ids = values + row * ROOM, ids + row * ROOM
        if (top_k > 0) | (top_p < 1):
            count = _copy_candidates(scores, floor, values, ids, ROOM, BLOCK)
        if count <= ROOM:
            token = tl.load(
                ids + _choose(Scores(values, count, peak, scores.temperature), floor, mass, settings, BLOCK)
            )
        else:
            token = _choose(scores, floor, mass, settings, BLOCK)
    tl.store(tokens + row, token)


@triton.jit
def _floor_of_lanes(best: tl.tensor, low: tl.tensor, high: tl.tensor, needed: tl.tensor) -> tl.tensor:
    """A floor that leaves at least `needed` logits, from the largest that each lane has seen."""
    for _ in range(12):
        middle = 0.5 * low + 0.5 * high
        enough = tl.sum((best >= middle).to(tl.float32), 0) >= needed
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    return low


@triton.jit
def _copy_candidates(
    scores: Scores, floor: tl.tensor, values: tl.tensor, ids: tl.tensor, ROOM: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The logits from `floor` up, in their order, as far as there is room. Returns how many there are."""
    count = 0
    for start in range(0, scores.size, BLOCK):
        x = _block(scores.logits, scores.size, start, BLOCK)
        stays = x >= floor
        place = count + tl.cumsum(stays.to(tl.int32), 0) - 1
        tl.store(values + place, x, stays & (place < ROOM))
        tl.store(ids + place, start + tl.arange(0, BLOCK), stays & (place < ROOM))
        count += tl.sum(stays.to(tl.int32), 0)
    tl.debug_barrier()  # other threads will read them
    return count


@triton.jit
def _choose(scores: Scores, floor: tl.tensor, mass: tl.tensor, settings: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """`mass` is the whole row's, which top-p goes by if there is no top-k."""
    top_k, top_p = tl.load(settings + TOP_K), tl.load(settings + TOP_P)
    if top_k > 0:
        floor = _highest_floor(scores, floor, top_k, False, BLOCK)
        mass, _above, _below = _survey(scores, floor, True, BLOCK)
    if top_p < 1:
        floor = _highest_floor(scores, floor, top_p * mass, True, BLOCK)
    return _draw(scores, floor, tl.load(settings + MIN_P), tl.load(settings + UNIFORM), BLOCK)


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
