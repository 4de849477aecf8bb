"""From a row of `qkv` to queries, and to keys and values in the cache: norm, RoPE, rotation and rounding at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paley_kernels.arithmetic import ceil_div
from paley_kernels.operands import Attention, Cache, HeadSteps, Norm, Rope, Step
from paley_kernels.triton.launch import Context, Rows, at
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
from paley_kernels.triton.rows import transform_rows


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
    position_gain: Tensor | None = None  # acts with `gain`


class Heads(NamedTuple):
    """The queries, the keys or the values of a launch."""

    source: Rows
    transform: HeadTransform
    out: Any  # a tensor, which a kernel sees as a pointer
    STRIDE: tl.constexpr  # from one head of `source` to the next


@dataclass(frozen=True, eq=False)
class HeadPlan:
    transforms: tuple[HeadTransform, ...]  # of queries, then of the keys and values that the layer stores
    factors: tuple[Factors | None, ...]  # their rotations that are no plain butterflies
    spanning_norms: tuple[Norm | None, ...]  # those that take all heads together, in launches of their own


def plan_heads(context: Context, layer: Attention, factorize: Factorize) -> HeadPlan:
    def transform(heads: int, steps: HeadSteps, rope: Rope | None) -> HeadTransform:
        return HeadTransform(
            tl.constexpr(heads),
            normalizer(steps.norm) if steps.norm and not steps.norm_spans_heads else None,
            Rotary(rope.cos, rope.sin, tl.constexpr(rope.width), tl.constexpr(rope.interleaved)) if rope else None,
            tl.constexpr(steps.unit_length),
            steps.gain,
            butterfly(steps.rotation),
            quantizer([steps.rounding], context.device, heads),
            steps.position_gain,
        )

    kinds = [(layer.heads, layer.query, layer.rope)]
    if not layer.read_only:
        kinds.append((layer.kv_heads, layer.key, layer.rope))
        if not layer.latent:
            kinds.append((layer.kv_heads, layer.value, None))
    return HeadPlan(
        tuple(transform(*kind) for kind in kinds),
        tuple(factorize(steps.rotation) for _, steps, _ in kinds),
        tuple(steps.norm if steps.norm_spans_heads else None for _, steps, _ in kinds),
    )


def prepare_heads(context: Context, qkv: Tensor, layer: Attention, plan: HeadPlan, cache: Cache, step: Step) -> Tensor:
    """Writes the keys and values to the cache, and returns the queries."""
    tokens, size = len(qkv), layer.head_size
    tile = context.target.rows(tokens * layer.heads, size, size)

    def launch(sources: list[Tensor], transforms: tuple[HeadTransform, ...], outs: list[Tensor], paged: bool) -> None:
        kinds = tuple(
            Heads(
                Rows(x, x.stride(0)),
                how,
                out.view(torch.uint8) if out.itemsize == 1 else out,
                tl.constexpr(x.stride(1)),
            )
            for x, how, out in zip(sources, transforms, outs, strict=False)
        )
        _prepare[ceil_div(tokens * layer.heads, tile.rows), len(kinds)](
            kinds,
            cache.scales,
            step.positions,
            step.rope_offsets,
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

    def like(x: Tensor) -> Tensor:
        return context.empty(*x.shape, dtype=torch.float32)

    def as_one_row(operation: Callable[..., Tensor], x: Tensor, **how: Any) -> Tensor:
        return operation(context, x.flatten(1), out=like(x).flatten(1), **how).view(x.shape)

    # [tokens, heads, head size]
    new_queries, keys, values = (part.unflatten(1, (-1, size)) for part in qkv.split(layer.input_widths, dim=1))
    sources = [new_queries[:, :: 1 + layer.gated], keys, keys if layer.keys_as_values else values]
    sources = [
        as_one_row(transform_rows, x, function=norm) if norm else x
        for x, norm in zip(sources, plan.spanning_norms, strict=False)
    ]
    transforms = plan.transforms
    if any(plan.factors):  # stop before the rounding, rotate, and go on
        early = [like(x) for x in sources]
        launch(sources, tuple(each._replace(rounding=None) for each in transforms), early, paged=False)
        steps = zip(early, plan.factors, strict=True)
        sources = [as_one_row(rotate, x, factors=factors) if factors else x for x, factors in steps]
        transforms = tuple(HeadTransform(each.HEADS, rounding=each.rounding) for each in transforms)
    queries = context.empty(tokens, layer.heads * size)
    launch(sources, transforms, [queries, cache.keys, cache.values], paged=True)
    return queries


@triton.jit(
    do_not_specialize=["table_stride", "tokens"],
    do_not_specialize_on_alignment=["positions", "rope_offsets", "slots", "page_table"],
)
def _prepare(
    kinds: tl.tuple,
    cache_scales: tl.tensor,
    positions: tl.tensor,
    rope_offsets: tl.tensor | None,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    tokens: tl.tensor,
    PAGE: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`kinds` are `Heads`: the queries, then what goes to the cache."""
    step = (positions, slots, page_table, table_stride, tokens)
    if tl.program_id(1) == 0:
        _transform(kinds[0], kinds[0].transform, cache_scales, step, rope_offsets, 0, SIZE, ROWS, COLUMNS)
    for kind in tl.static_range(1, len(kinds)):
        if tl.program_id(1) == kind and tl.program_id(0) * ROWS < tokens * kinds[kind].transform.HEADS:
            scales = cache_scales + (kind - 1) * kinds[kind].transform.HEADS
            _transform(kinds[kind], kinds[kind].transform, scales, step, rope_offsets, PAGE, SIZE, ROWS, COLUMNS)


@triton.jit
def _transform(
    heads: Heads,
    how: HeadTransform,
    cache_scales: tl.tensor,
    step: tl.tuple,
    rope_offsets: tl.tensor | None,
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
    first = at(heads.source, token, head * heads.STRIDE)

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
        rope_row = position
        if rope_offsets is not None:
            rope_row += tl.load(rope_offsets + token, live, other=0)
        x *= tl.load(how.rope.cos + rope_row * WIDTH + column, turns, other=1.0)
        x += partner * tl.load(how.rope.sin + rope_row * WIDTH + column, turns, other=0.0)
    if how.UNIT_LENGTH:
        x = unit_length(x, 0.0)
    if how.gain is not None:
        x *= tl.load(how.gain + head * SIZE + column, inside, other=0.0)
    if how.position_gain is not None:
        x *= tl.load(how.position_gain + position)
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
