"""From a row of `qkv` to queries, and to keys and values in the cache: norm, RoPE, rotation and rounding at once."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paley_kernels.arithmetic import ceil_div
from paley_kernels.operands import Attention, Cache, HeadSteps, Rope, Step
from paley_kernels.triton.launch import Context, Rows, at, rows_of
from paley_kernels.triton.linear import Factorize
from paley_kernels.triton.numerics import (
    Butterfly,
    Normalizer,
    Quantizer,
    affine,
    butterfly,
    moments,
    normalizer,
    quantizer,
    round_to_grid,
    rounded,
    to_fp8_byte,
    turn,
    unit_length,
)
from paley_kernels.triton.rotation import Factors, rotate


class Rotary(NamedTuple):
    cos: Tensor
    sin: Tensor
    WIDTH: tl.constexpr
    INTERLEAVED: tl.constexpr


class HeadTransform(NamedTuple):
    """What is done to each query, key or value head, in this order."""

    HEADS: tl.constexpr
    norm: Normalizer | None = None
    rope: Rotary | None = None
    UNIT_LENGTH: tl.constexpr = tl.constexpr(False)
    gain: Tensor | None = None
    rotation: Butterfly | None = None
    rounding: Quantizer | None = None


class Heads(NamedTuple):
    """The queries, the keys or the values of a launch."""

    source: Rows
    transform: HeadTransform
    out: Tensor


@dataclass(frozen=True, eq=False)
class HeadPlan:
    transforms: tuple[HeadTransform, ...]  # of queries, keys and values
    factors: tuple[Factors | None, ...]  # their rotations that are no plain butterflies


def plan_heads(context: Context, layer: Attention, factorize: Factorize) -> HeadPlan:
    def transform(heads: int, steps: HeadSteps, rope: Rope | None) -> HeadTransform:
        return HeadTransform(
            tl.constexpr(heads),
            normalizer(steps.norm) if steps.norm else None,
            Rotary(rope.cos, rope.sin, tl.constexpr(rope.width), tl.constexpr(rope.interleaved)) if rope else None,
            tl.constexpr(steps.unit_length),
            steps.gain,
            butterfly(steps.rotation),
            quantizer([steps.rounding], context.device, heads),
        )

    kinds = (
        (layer.heads, layer.query, layer.rope),
        (layer.kv_heads, layer.key, layer.rope),
        (layer.kv_heads, HeadSteps(rounding=layer.value_rounding), None),
    )
    return HeadPlan(tuple(transform(*kind) for kind in kinds), tuple(factorize(kind[1].rotation) for kind in kinds))


def prepare_heads(context: Context, qkv: Tensor, layer: Attention, plan: HeadPlan, cache: Cache, step: Step) -> Tensor:
    """Writes the keys and values to the cache, and returns the queries."""
    tokens, size = len(qkv), layer.head_size
    tile = context.target.rows(tokens * layer.heads, size, size)

    def launch(sources: list[Tensor], transforms: tuple[HeadTransform, ...], outs: list[Tensor], paged: bool) -> None:
        outs = [out.view(torch.uint8) if out.itemsize == 1 else out for out in outs]
        _prepare[ceil_div(tokens * layer.heads, tile.rows), 3](
            *map(Heads, map(rows_of, sources), transforms, outs),
            cache.scales,
            step.positions,
            step.slots,
            step.page_table,
            step.page_table.stride(0),
            tokens,
            cache.page_size if paged else 0,
            size,
            tile.rows,
            tile.columns,
            num_warps=tile.warps,
        )

    def like(sources: list[Tensor]) -> list[Tensor]:
        return [context.empty(*source.shape, dtype=torch.float32) for source in sources]

    sources = list(qkv.split([layer.heads * size, layer.kv_heads * size, layer.kv_heads * size], dim=1))
    transforms = plan.transforms
    if any(plan.factors):  # stop before the rounding, rotate, and go on
        early = like(sources)
        launch(sources, tuple(each._replace(rounding=None) for each in transforms), early, paged=False)
        steps = zip(early, plan.factors, like(early), strict=True)
        sources = [rotate(context, x, factors, out) if factors else x for x, factors, out in steps]
        transforms = tuple(HeadTransform(each.HEADS, rounding=each.rounding) for each in transforms)
    queries = context.empty(tokens, layer.heads * size)
    launch(sources, transforms, [queries, cache.keys, cache.values], paged=True)
    return queries


@triton.jit(
    do_not_specialize=["table_stride", "tokens"], do_not_specialize_on_alignment=["positions", "slots", "page_table"]
)
def _prepare(
    queries: Heads,
    keys: Heads,
    values: Heads,
    cache_scales: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    tokens: tl.tensor,
    PAGE: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    step = (positions, slots, page_table, table_stride, tokens)
    if tl.program_id(1) == 0:
        _transform(queries, queries.transform, cache_scales, step, 0, SIZE, ROWS, COLUMNS)
    elif tl.program_id(0) * ROWS < tokens * keys.transform.HEADS:
        if tl.program_id(1) == 1:
            _transform(keys, keys.transform, cache_scales, step, PAGE, SIZE, ROWS, COLUMNS)
        else:
            _transform(values, values.transform, cache_scales + keys.transform.HEADS, step, PAGE, SIZE, ROWS, COLUMNS)


@triton.jit
def _transform(
    heads: Heads,
    how: HeadTransform,
    cache_scales: tl.tensor,
    step: tl.tuple,
    PAGE: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row of the tile is one head of one token. With PAGE 0, `out` is plain rows and not a cache.

    `how` is `heads.transform`: assigned to a variable, it would lose its constants.
    """
    positions, slots, page_table, table_stride, tokens = step
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head, column = row // how.HEADS, row % how.HEADS, tl.arange(0, COLUMNS)[None, :]
    live, inside = token < tokens, column < SIZE
    position = tl.load(positions + token, live, other=0)
    first = at(heads.source, token, head * SIZE)

    x = tl.load(first + column, live & inside, other=0.0).to(tl.float32)
    if how.norm is not None:
        mean, factor = moments(x, inside, how.norm, SIZE)
        x = affine((x - mean) * factor, column, inside, how.norm)
    if how.rope is not None:
        WIDTH: tl.constexpr = how.rope.WIDTH
        turns = column < WIDTH
        other = column ^ 1 if how.rope.INTERLEAVED else (column + WIDTH // 2) % WIDTH
        partner = tl.load(first + other, live & turns, other=0.0).to(tl.float32)
        if how.norm is not None:
            partner = affine((partner - mean) * factor, other, turns, how.norm)
        x *= tl.load(how.rope.cos + position * WIDTH + column, turns, other=1.0)
        x += partner * tl.load(how.rope.sin + position * WIDTH + column, turns, other=0.0)
    if how.UNIT_LENGTH:
        x = unit_length(x, 0.0)
    if how.gain is not None:
        x *= tl.load(how.gain + head * SIZE + column, inside, other=0.0)
    if how.rotation is not None:
        x = turn(x, column, how.rotation)
    if how.rounding is not None:
        x = rounded(x, head, how.rounding)

    cell = row.to(tl.int64)
    if PAGE > 0:
        page = tl.load(page_table + tl.load(slots + token, live, other=0) * table_stride + position // PAGE, live)
        cell = (page.to(tl.int64) * how.HEADS + head) * PAGE + position % PAGE
        if heads.out.dtype.element_ty == tl.uint8:
            x = tl.clamp(tl.div_rn(x, tl.load(cache_scales + head)), -448.0, 448.0)
            x = to_fp8_byte(round_to_grid(x, "fp8"))
        elif heads.out.dtype.element_ty == tl.float16:
            x = tl.clamp(x, -65504.0, 65504.0)
    tl.store(heads.out + cell * SIZE + column, x, live & inside)
