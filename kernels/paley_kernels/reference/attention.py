"""Paged attention, one sequence at a time. The cache is [pages, page size, kv heads, cached width]."""

from itertools import pairwise

import torch
from torch import Tensor

from paley_kernels.operands import SMALLEST_CACHE_SCALE, Attention, Cache, HeadSteps, Rope, Rotation, Step
from paley_kernels.reference.rows import normalize, quantize, rotate, unit_length


def attend(qkv: Tensor, layer: Attention, cache: Cache, step: Step) -> Tensor:
    positions, slots = step.positions.long(), step.slots.long()
    queries, keys, values = (part.unflatten(1, (-1, layer.head_size)) for part in qkv.split(layer.input_widths, dim=1))
    gates = None
    if layer.gated:
        queries, gates = queries[:, 0::2], queries[:, 1::2]
    queries = prepare_heads(queries, layer.query, layer.rope, _rope_rows(step))
    if not layer.read_only:
        _write_cache(keys, keys if layer.keys_as_values else values, layer, cache, step)

    stores = list(zip((cache.keys, cache.values), cache.scales[:, :, None], strict=True))
    outputs = []
    for first, end in pairwise(step.starts.tolist()):
        earliest = 0 if layer.window is None else max(int(positions[first]) + 1 - layer.window, 0)
        past = torch.arange(earliest, int(positions[end - 1]) + 1, device=qkv.device)
        pages = step.page_table[slots[first], past // cache.page_size].long()
        keys, values = (_widen(store[pages, past % cache.page_size], layer) * scale for store, scale in stores)
        values = values[..., -layer.value_size :]
        distance = positions[first:end, None] - past
        if step.lookahead is not None:
            distance = torch.where(distance < -step.lookahead[first:end, None], -1, distance.clamp(min=0))
        outputs.append(_softmax_attention(queries[first:end], keys, values, distance, layer))
    output = torch.cat(outputs).flatten(1)
    return output if gates is None else output * gates.flatten(1).sigmoid()


def _rope_rows(step: Step) -> Tensor:
    return (step.positions if step.rope_offsets is None else step.positions + step.rope_offsets).long()


def _write_cache(keys: Tensor, values: Tensor, layer: Attention, cache: Cache, step: Step) -> None:
    positions = step.positions.long()
    pages = step.page_table[step.slots.long(), positions // cache.page_size].long()

    def write(store: Tensor, new: Tensor, scales: Tensor) -> None:
        store[pages, positions % cache.page_size] = _narrow(new / scales[:, None], layer, store.dtype)

    write(cache.keys, prepare_heads(keys, layer.key, layer.rope, _rope_rows(step)), cache.scales[0])
    if not layer.latent:
        write(cache.values, prepare_heads(values, layer.value, None, positions), cache.scales[1])


def _narrow(x: Tensor, layer: Attention, dtype: torch.dtype) -> Tensor:
    if dtype != torch.int8:
        return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
    x = _turn_for_int8(x, layer)
    scale = (x.abs().amax(dim=-1, keepdim=True) / 127).clamp(min=SMALLEST_CACHE_SCALE)
    return torch.cat([(x / scale).round().to(dtype), scale.view(dtype)], dim=-1)


def _widen(stored: Tensor, layer: Attention) -> Tensor:
    if stored.dtype != torch.int8:
        return stored.float()
    codes, scale = stored.split([layer.head_size, 4], dim=-1)
    return _turn_for_int8(codes * scale.contiguous().view(torch.float32), layer)


def _turn_for_int8(x: Tensor, layer: Attention) -> Tensor:
    """Its own inverse."""
    order = layer.int8_butterfly
    return rotate(x, Rotation(order, None, None, order, None, order**-0.5, None, None))


def prepare_heads(x: Tensor, steps: HeadSteps, rope: Rope | None, positions: Tensor) -> Tensor:
    if steps.norm:
        x = normalize(x.flatten(1), steps.norm).view(x.shape) if steps.norm_spans_heads else normalize(x, steps.norm)
    if rope:
        index = torch.arange(rope.width, device=x.device)
        partner = index ^ 1 if rope.interleaved else index.roll(rope.width // 2)
        turned = x[..., index] * rope.cos[positions, None] + x[..., partner] * rope.sin[positions, None]
        x = torch.cat([turned, x[..., rope.width :]], dim=-1)
    if steps.unit_length:
        x = unit_length(x)
    if steps.gain is not None:
        x = x * steps.gain
    if steps.position_gain is not None:
        x = x * steps.position_gain[positions, None, None]
    if steps.rotation:
        x = rotate(x, steps.rotation)
    return quantize(x, steps.rounding) if steps.rounding else x


def _softmax_attention(queries: Tensor, keys: Tensor, values: Tensor, distance: Tensor, layer: Attention) -> Tensor:
    grouped = queries.unflatten(1, (layer.kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * layer.scale
    if layer.soft_cap:
        scores = layer.soft_cap * torch.tanh(scores / layer.soft_cap)
    hidden = distance < 0 if layer.window is None else (distance < 0) | (distance >= layer.window)
    scores = scores.masked_fill(hidden, -torch.inf)
    if layer.sinks is not None:
        sinks = layer.sinks.view(layer.kv_heads, -1, 1, 1).expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks], dim=-1)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(dim=-1)[..., : len(keys)], values)


def multiply_heads(x: Tensor, matrices: Tensor) -> Tensor:
    count, inputs, _ = matrices.shape
    heads = x.unflatten(1, (count, -1))
    products = torch.einsum("rhi,hio->rho", heads[..., :inputs], matrices.float())
    return torch.cat([heads[..., inputs:], products], dim=-1).flatten(1)
