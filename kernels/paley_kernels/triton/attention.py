"""Paged attention. The cache is [pages, kv heads, page size, head size].

The rows of a tile are a group of query heads of one key head, for one or more tokens of a sequence, so keys and values
are read once for the group. A tile's keys are split among programs, by a length read on the device.
A latent key is read in two parts: its end, which is also the value, and the prefix before that.

Batch-invariant attention has one kernel for prompts and decode. It takes a row's keys in one pass, in tiles that start
at fixed positions. A tile in which the row sees no key leaves its sums as they were.
"""

from math import e, log2
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paley_kernels.arithmetic import ceil_div
from paley_kernels.operands import Attention, Cache, Step
from paley_kernels.triton.launch import Context, Rows, arrives_last, at, rows_of
from paley_kernels.triton.numerics import tanh, widen
from paley_kernels.triton.tiles import MOST_KV_SPLITS, power_of_two

LOG2_E = tl.constexpr(log2(e))
SPLITS = tl.constexpr(MOST_KV_SPLITS)
# Even on a full GPU, a stream with more keys than this is split, so that the step does not wait for it alone.
LONG_CONTEXT = tl.constexpr(1024)
STREAM_TOKENS = tl.constexpr(8)  # a token and its guesses


class Layer(NamedTuple):
    key_cache: Tensor
    value_cache: Tensor
    cache_scales: Tensor
    scale: float  # times log2(e), as is the cap, because the softmax works in powers of two
    cap: float | None
    sinks: Tensor | None
    gates: Rows | None  # the layer's input, in which each query head is followed by its gate
    WINDOW: tl.constexpr  # 0 is none
    KV_HEADS: tl.constexpr
    HEADS: tl.constexpr
    GROUP: tl.constexpr
    LATENT: tl.constexpr
    PREFIX: tl.constexpr  # the values of a key before the last SIZE
    PREFIX_COLUMNS: tl.constexpr
    SIZE: tl.constexpr  # of a value
    PAGE: tl.constexpr


def attend(context: Context, queries: Tensor, qkv: Tensor, layer: Attention, cache: Cache, step: Step) -> Tensor:
    size, prefix = layer.value_size, layer.head_size - layer.value_size
    columns, prefix_columns = (max(power_of_two(width), 16) for width in (size, prefix))
    group = context.target.query_group(layer.heads // layer.kv_heads, size)
    decode = step.longest == 1 and not context.target.invariant
    tile = context.target.attention(group, size, queries.itemsize, decode=decode)
    tokens, sequences = len(queries), len(step.starts) - 1
    tiles = tokens if decode else tokens // (tile.rows // group) + sequences
    # In a graph, as many as three quarters of the sequences may be empty.
    busy = tokens if decode else max(ceil_div(tokens, tile.rows // group), ceil_div(sequences, 4))
    groups = layer.heads // group
    filling, splits = context.target.kv_splits(busy * groups, tiles * groups, 4 * tokens * layer.heads * columns)
    cells = tokens * layer.heads * splits if splits > 1 else 1
    out = context.empty(tokens, layer.heads * size)
    heads = layer.kv_heads, layer.heads, group
    sizes = layer.latent is not None, prefix, prefix_columns, size, cache.page_size
    _attend[tiles, groups, splits](
        queries,
        out,
        Layer(
            context.readable(cache.keys),
            context.readable(cache.values),
            cache.scales,
            layer.scale * log2(e),
            layer.soft_cap * log2(e) if layer.soft_cap else None,
            layer.sinks,
            rows_of(qkv) if layer.gated else None,
            *map(tl.constexpr, (layer.window or 0, *heads, *sizes)),
        ),
        step.positions,
        None if decode else step.lookahead,
        step.slots,
        step.page_table,
        step.starts,
        context.empty(cells, columns, dtype=torch.float32),
        context.empty(cells, dtype=torch.float32),
        context.counters,
        step.page_table.stride(0),
        sequences,
        filling,
        decode,
        context.target.invariant,
        tile.rows,
        tile.keys,
        columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=context.target.most_registers(tile),
    )
    return out


@triton.jit(
    do_not_specialize=["table_stride", "sequences", "filling"],
    do_not_specialize_on_alignment=["positions", "lookahead", "slots", "page_table", "starts"],
)
def _attend(
    queries: tl.tensor,
    out: tl.tensor,
    layer: Layer,
    positions: tl.tensor,
    lookahead: tl.tensor | None,
    slots: tl.tensor,
    page_table: tl.tensor,
    starts: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    counters: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    filling: tl.tensor,
    DECODE: tl.constexpr,
    INVARIANT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`filling` is the number of splits that gives every processor work."""
    group, split = tl.program_id(1), tl.program_id(2)
    kv_head = group * layer.GROUP // (layer.HEADS // layer.KV_HEADS)
    if DECODE:
        first_token, tokens = tl.program_id(0), 1
    else:  # the last tiles have the most keys, so they start first
        tile = tl.num_programs(0) - 1 - tl.program_id(0)
        first_token, tokens = _find_tokens(starts, sequences, tile, ROWS // layer.GROUP)
        if tokens <= 0:
            return
    first_position = tl.load(positions + first_token)
    pages = page_table + tl.load(slots + first_token) * table_stride
    begin = tl.maximum(first_position + 1 - layer.WINDOW, 0) if layer.WINDOW > 0 else 0
    end = first_position + tokens
    if lookahead is not None:
        end += tl.load(lookahead + first_token + tokens - 1)
    if not INVARIANT:
        splits = tl.maximum(filling, tl.where(tokens <= STREAM_TOKENS, tl.cdiv(end - begin, LONG_CONTEXT), 1))
        share = tl.maximum(tl.cdiv(end - begin, tl.minimum(splits, tl.num_programs(2)) * KEYS), 2) * KEYS
        splits = tl.cdiv(end - begin, share)
        if split >= splits:
            return
        begin += split * share
        end = tl.minimum(end, begin + share)

    row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    live, position = row // layer.GROUP < tokens, first_position + row // layer.GROUP
    horizon = position  # the last key that a row sees
    if lookahead is not None:
        horizon += tl.load(lookahead + first_token + row // layer.GROUP, live, other=0)
    head = (first_token + row // layer.GROUP) * layer.HEADS + group * layer.GROUP + row % layer.GROUP
    own = queries + head.to(tl.int64)[:, None] * (layer.PREFIX + layer.SIZE)
    mask = live[:, None] & (column < layer.SIZE)
    query = (tl.load(own + layer.PREFIX + column, mask, other=0.0),)
    if layer.PREFIX > 0:
        prefix = tl.arange(0, layer.PREFIX_COLUMNS)[None, :]
        front = tl.load(own + prefix, live[:, None] & (prefix < layer.PREFIX), other=0.0)
        query = (query[0], front)  # type: ignore[assignment]
    scale = layer.scale * tl.load(layer.cache_scales + kv_head)

    # The peak starts finite, so a row that sees no key of a tile gets weights of 0 and not NaN.
    peak, weight = tl.full((ROWS,), -1e30, tl.float32), tl.full((ROWS,), 0.0, tl.float32)
    if layer.sinks is not None:  # a sink is the first score of the first split
        peak = tl.where(split == 0, tl.maximum(tl.load(layer.sinks + head % layer.HEADS) * LOG2_E, peak), peak)
        weight = tl.where(split == 0, 1.0, weight)
    state = (tl.full((ROWS, COLUMNS), 0.0, tl.float32), peak, weight)
    queried = (query, position, horizon, scale)
    if not DECODE and layer.WINDOW == 0 and not INVARIANT:  # the compiler may fuse and round otherwise with no mask
        seen_by_all = tl.minimum(tl.maximum(first_position // KEYS * KEYS, begin), end)
        state = _scan(state, queried, layer, pages, kv_head, begin, seen_by_all, KEYS, False, False)
        begin = seen_by_all
    total, peak, weight = _scan(state, queried, layer, pages, kv_head, begin, end, KEYS, True, INVARIANT)
    total *= (tl.load(layer.cache_scales + layer.KV_HEADS + kv_head) / tl.where(weight == 0, 1.0, weight))[:, None]

    if INVARIANT:  # noqa: SIM114 (this test is made by the compiler)
        _store(out, layer, head[:, None], column, total, mask)
    elif splits == 1:
        _store(out, layer, head[:, None], column, total, mask)
    else:
        cell = head * tl.num_programs(2) + split
        tl.store(partials + cell[:, None] * COLUMNS + column, total, live[:, None])
        tl.store(log_sums + cell, peak + tl.log2(weight), live)
        pair = tl.program_id(0) * (layer.HEADS // layer.GROUP) + group
        if arrives_last(counters + pair, splits):
            if DECODE:
                for member in range(layer.GROUP):
                    _merge_head(partials, log_sums, out, layer, pair * layer.GROUP + member, splits, COLUMNS)
            else:
                merged = _merge_tile(partials, log_sums, head, live, splits, COLUMNS)
                _store(out, layer, head[:, None], column, merged, mask)


@triton.jit
def _store(
    out: tl.tensor, layer: Layer, head: tl.tensor, column: tl.tensor, output: tl.tensor, mask: tl.tensor
) -> None:
    """`head` counts the heads of all tokens."""
    if layer.gates is not None:
        gates = at(layer.gates, head // layer.HEADS, (2 * (head % layer.HEADS) + 1) * layer.SIZE + column)
        output *= tl.sigmoid(tl.load(gates, mask, other=0.0).to(tl.float32))
    tl.store(out + head.to(tl.int64) * layer.SIZE + column, output, mask)


@triton.jit
def _find_tokens(starts: tl.tensor, sequences: tl.tensor, tile: tl.tensor, TOKENS: tl.constexpr) -> tl.tuple:
    """A tile's first token and how many it has. Sequence s owns the tiles from `starts[s] // TOKENS + s` on."""
    sequence = -1
    for block in range(0, sequences, 256):
        index = block + tl.arange(0, 256)
        first_tile = tl.load(starts + index, index < sequences, other=0) // TOKENS + index
        sequence += tl.sum(((index < sequences) & (first_tile <= tile)).to(tl.int32), 0)
    start = tl.load(starts + sequence)
    first = start + (tile - start // TOKENS - sequence) * TOKENS
    return first, tl.minimum(tl.load(starts + sequence + 1) - first, TOKENS)


@triton.jit
def _scan(
    state: tl.tuple,
    queried: tl.tuple,
    layer: Layer,
    pages: tl.tensor,
    kv_head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """Adds the keys from `begin` to `end` to a running softmax. No other cell is read: it may hold NaN."""
    total, peak, weight = state
    query, position, horizon, scale = queried
    column = tl.arange(0, query[0].shape[1])[None, :]
    for start in range(begin // KEYS * KEYS if ALIGNED else begin, end, KEYS):
        key = start + tl.arange(0, KEYS)
        if MASKED:
            wanted = (key >= begin) & (key < end) if ALIGNED else key < end
            page = tl.load(pages + key // layer.PAGE, wanted, other=0)
            written = wanted[:, None]
        else:
            page = tl.load(pages + key // layer.PAGE)
            written = tl.full((1, 1), 1, tl.int1)
        cell = (page.to(tl.int64) * layer.KV_HEADS + kv_head) * layer.PAGE + key % layer.PAGE
        place, mask = cell[:, None] * (layer.PREFIX + layer.SIZE), written & (column < layer.SIZE)
        keys = widen(tl.load(layer.key_cache + (place + layer.PREFIX + column), mask, other=0.0), query[0].dtype)
        scores = tl.dot(query[0], tl.trans(keys), input_precision="ieee")
        if layer.PREFIX > 0:
            prefix = tl.arange(0, layer.PREFIX_COLUMNS)[None, :]
            prefixes = tl.load(layer.key_cache + (place + prefix), written & (prefix < layer.PREFIX), other=0.0)
            scores = tl.dot(query[1], tl.trans(widen(prefixes, keys.dtype)), scores, input_precision="ieee")
        scores *= scale
        if layer.cap is not None:
            scores = layer.cap * tanh(scores / layer.cap)
        if MASKED:
            seen = key[None, :] <= horizon[:, None]
            if layer.WINDOW > 0:
                seen &= key[None, :] > position[:, None] - layer.WINDOW
            scores = tl.where(seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        if layer.LATENT:
            values = keys
        else:
            values = widen(tl.load(layer.value_cache + (place + column), mask, other=0.0), keys.dtype)
        total = tl.dot(weights.to(keys.dtype), values, total * fade[:, None], input_precision="ieee")
        peak, weight = new_peak, weight * fade + tl.sum(weights, 1)
    return total, peak, weight


@triton.jit
def _merge_head(
    partials: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    layer: Layer,
    head: tl.tensor,
    splits: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """All splits at once, which suits decode's few rows."""
    split, column = tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    cell, used = head * tl.num_programs(2) + split, split < splits
    log_sum = tl.load(log_sums + cell, used, other=-float("inf"), cache_modifier=".cg")
    parts = partials + cell[:, None] * COLUMNS + column[None, :]
    parts = tl.load(parts, used[:, None], other=0.0, cache_modifier=".cg")
    weights = tl.exp2(log_sum - tl.max(log_sum, 0))
    _store(out, layer, head, column, tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0), column < layer.SIZE)


@triton.jit
def _merge_tile(
    partials: tl.tensor, log_sums: tl.tensor, head: tl.tensor, live: tl.tensor, splits: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """All rows at once, a split at a time. A row that saw no key of a split has a log-sum of -inf there."""
    total = tl.full((head.shape[0], COLUMNS), 0.0, tl.float32)
    peak, weight = tl.full(head.shape, -1e30, tl.float32), tl.full(head.shape, 0.0, tl.float32)
    for split in range(splits):
        cell = head * tl.num_programs(2) + split
        log_sum = tl.load(log_sums + cell, live, other=0.0, cache_modifier=".cg")
        place = partials + cell[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        new_peak = tl.maximum(peak, log_sum)
        share, fade = tl.exp2(log_sum - new_peak), tl.exp2(peak - new_peak)
        total = total * fade[:, None] + share[:, None] * tl.load(place, live[:, None], other=0.0, cache_modifier=".cg")
        peak, weight = new_peak, weight * fade + share
    return total / weight[:, None]
