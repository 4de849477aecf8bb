"""Convolutions and scans. A program takes one sequence, and reads and writes only its own part of each state."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paley_kernels import operands
from paley_kernels.arithmetic import ceil_div
from paley_kernels.operands import Convolution, Scan, Step
from paley_kernels.triton.launch import Context, Rows, at, rows_of
from paley_kernels.triton.numerics import Normalizer, affine, moments, normalizer, silu

UNIT_LENGTH_EPSILON = tl.constexpr(operands.UNIT_LENGTH_EPSILON)
STEP_COLUMNS = ["starts", "reads", "writes"]  # slices of the step's buffers, aligned anyhow


class Filter(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    TAPS: tl.constexpr
    CHANNELS: tl.constexpr
    SILU: tl.constexpr
    GATED: tl.constexpr


class Rule(NamedTuple):
    decay_rate: Tensor
    dt_bias: Tensor
    skip: Tensor | None
    least_dt: float
    most_dt: float
    GROUP: tl.constexpr  # heads on one key head
    KEY_SIZE: tl.constexpr
    VALUE_SIZE: tl.constexpr


class ScanInputs(NamedTuple):
    q: Rows
    k: Rows
    v: Rows
    dt: Rows
    b: Rows | None  # the delta rule has it


def convolve(context: Context, x: Tensor, layer: Convolution, states: Tensor, step: Step, dtype: torch.dtype) -> Tensor:
    out = context.empty(len(x), layer.channels, dtype=dtype)
    tile = context.target.convolution(layer.taps, layer.channels)
    _convolve[len(step.starts) - 1, ceil_div(layer.channels, tile.columns)](
        *map(rows_of, (x, states, out)),
        Filter(layer.weight, layer.bias, *map(tl.constexpr, (layer.taps, layer.channels, layer.silu, layer.gated))),
        step.starts,
        step.state_reads,
        step.state_writes,
        tile.rows,
        tile.columns,
        num_warps=tile.warps,
    )
    return out


@triton.jit(do_not_specialize_on_alignment=STEP_COLUMNS)
def _convolve(
    x: Rows,
    states: Rows,
    out: Rows,
    layer: Filter,
    starts: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A tile has no fewer rows than taps, so only the first one reads the state, which any row may overwrite."""
    first, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    if first == end:
        return
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = channel < layer.CHANNELS
    read = tl.load(reads + first)
    for start in range(first, end, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        mask = (row < end) & inside
        total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
        window = ()
        for tap in tl.static_range(layer.TAPS):
            source = row - (layer.TAPS - 1 - tap)
            new = mask & (source >= first)
            value = tl.load(at(x, source, channel), new, other=0.0).to(tl.float32)
            if layer.GATED:
                value *= tl.load(at(x, source, channel + 2 * layer.CHANNELS), new, other=0.0).to(tl.float32)
            remembered = at(states, read, (row - first + tap) * layer.CHANNELS + channel)
            value += tl.load(remembered, mask & (source < first) & (read >= 0), other=0.0)
            total += value * tl.load(layer.weight + tap * layer.CHANNELS + channel, inside, other=0.0)
            window = window + (value,)  # type: ignore[assignment]  # noqa: RUF005 (Triton has no starred expressions)
        tl.debug_barrier()  # every thread has read the state before any overwrites it
        write = tl.load(writes + row, row < end, other=-1)
        for tap in tl.static_range(1, layer.TAPS):
            tl.store(at(states, write, (tap - 1) * layer.CHANNELS + channel), window[tap], inside & (write >= 0))
        if layer.bias is not None:
            total += tl.load(layer.bias + channel, inside, other=0.0)
        if layer.SILU:
            total = silu(total)
        if layer.GATED:
            total *= tl.load(at(x, row, channel + layer.CHANNELS), mask, other=0.0).to(tl.float32)
        tl.store(at(out, row, channel), total, mask)


def scan(context: Context, x: Tensor, layer: Scan, states: Tensor, step: Step) -> Tensor:
    """A state is [heads, key size, value size]. A program keeps some columns of one head's in its registers."""
    parts = layer.columns(x)
    latest_inputs, matrices = layer.split_states(states)
    qkv = layer.split_convolved(convolve(context, parts["qkv"], layer.convolution, latest_inputs, step, torch.float32))
    y = context.empty(*parts["z"].shape, dtype=torch.float32)
    sizes = layer.heads // layer.key_heads, layer.key_size, layer.value_size
    tile = context.target.scan(layer.key_size, layer.value_size)
    _scan[len(step.starts) - 1, layer.heads, ceil_div(layer.value_size, tile.columns)](
        ScanInputs._make(map(rows_of, (*qkv, parts["dt"], parts.get("b")))),
        Rule(layer.decay_rate, layer.dt_bias, layer.skip, *map(_finite, layer.dt_limits), *map(tl.constexpr, sizes)),
        rows_of(matrices),
        rows_of(y),
        step.starts,
        step.state_reads,
        step.state_writes,
        tile.rows,
        tile.columns,
        num_warps=tile.warps,
    )

    out = context.empty(*y.shape)
    groups = y.shape[1] // layer.norm_group
    tile = context.target.rows(len(y) * groups, layer.norm_group, layer.norm_group)
    _gated_norm[(ceil_div(len(y) * groups, tile.rows),)](
        *map(rows_of, (y, parts["z"], out)),
        normalizer(layer.norm),
        len(y),
        layer.rule == "mamba",
        groups,
        layer.norm_group,
        tile.rows,
        tile.columns,
        num_warps=tile.warps,
    )
    return out


def _finite(limit: float) -> float:
    """Triton passes a number that is past float32's range as a float64."""
    return min(float(limit), 3e38)


@triton.jit(do_not_specialize_on_alignment=STEP_COLUMNS)
def _scan(
    inputs: ScanInputs,
    rule: Rule,
    states: Rows,
    out: Rows,
    starts: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    if first == end:
        return
    head = tl.program_id(1)
    channel, column = tl.arange(0, KEYS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    in_key, in_value = channel < rule.KEY_SIZE, column < rule.VALUE_SIZE
    key_place, value_place = head // rule.GROUP * rule.KEY_SIZE + channel, head * rule.VALUE_SIZE + column
    place = (head * rule.KEY_SIZE + channel[:, None]) * rule.VALUE_SIZE + column[None, :]
    inside = in_key[:, None] & in_value[None, :]

    read = tl.load(reads + first)
    state = tl.load(at(states, read, place), inside & (read >= 0), other=0.0)
    for offset in range(end - first):
        row = first + offset
        query = tl.load(at(inputs.q, row, key_place), in_key, other=0.0)
        key = tl.load(at(inputs.k, row, key_place), in_key, other=0.0)
        value = tl.load(at(inputs.v, row, value_place), in_value, other=0.0)
        dt = _softplus(tl.load(at(inputs.dt, row, head)).to(tl.float32) + tl.load(rule.dt_bias + head))
        dt = tl.minimum(tl.maximum(dt, rule.least_dt), rule.most_dt)
        state *= tl.exp(-tl.load(rule.decay_rate + head) * dt)
        if inputs.b is not None:
            query *= tl.rsqrt((tl.sum(query * query, 0) + UNIT_LENGTH_EPSILON) * rule.KEY_SIZE)
            key *= tl.rsqrt(tl.sum(key * key, 0) + UNIT_LENGTH_EPSILON)
            strength = tl.sigmoid(tl.load(at(inputs.b, row, head)).to(tl.float32))
            update = strength * (value - tl.sum(state * key[:, None], 0))
        else:
            update = dt * value
        state += key[:, None] * update[None, :]
        y = tl.sum(state * query[:, None], 0)
        if rule.skip is not None:
            y += tl.load(rule.skip + head) * value
        tl.store(at(out, row, value_place), y, in_value)
        write = tl.load(writes + row)
        if write >= 0:
            tl.store(at(states, write, place), state, inside)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """The quotient undoes the rounding of `1 + small`, which would swamp a small result."""
    small = tl.exp(-tl.abs(x))
    kept = (1.0 + small) - 1.0
    return tl.maximum(x, 0.0) + tl.where(kept == 0, small, tl.log(1.0 + small) * small / tl.maximum(kept, 1e-30))


@triton.jit(do_not_specialize=["tokens"])
def _gated_norm(
    y: Rows,
    z: Rows,
    out: Rows,
    norm: Normalizer,
    tokens: tl.tensor,
    GATE_FIRST: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row of the tile is one group of one token."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    within = tl.arange(0, COLUMNS)[None, :]
    token, column = row // GROUPS, row % GROUPS * SIZE + within
    mask = (token < tokens) & (within < SIZE)
    x = tl.load(at(y, token, column), mask, other=0.0)
    gate = silu(tl.load(at(z, token, column), mask, other=0.0).to(tl.float32))
    if GATE_FIRST:
        x *= gate
    _, factor = moments(x, mask, norm, SIZE)
    x = affine(x * factor, column, mask, norm)
    tl.store(at(out, token, column), x if GATE_FIRST else x * gate, mask)
