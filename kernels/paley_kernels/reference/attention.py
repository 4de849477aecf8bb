"""Paged attention, one sequence at a time. The cache is [pages, page size, kv heads, head size]."""

from itertools import pairwise

import torch
from torch import Tensor

from paley_kernels.operands import Attention, Cache, HeadSteps, Rope, Step
from paley_kernels.reference.rows import normalize, quantize, rotate, unit_length


def attend(qkv: Tensor, layer: Attention, cache: Cache, step: Step) -> Tensor:
    positions, slots = step.positions.long(), step.slots.long()
    heads = qkv.unflatten(1, (-1, layer.head_size))
    queries, keys, values = heads.split([layer.heads, layer.kv_heads, layer.kv_heads], dim=1)
    queries = prepare_heads(queries, layer.query, layer.rope, positions)
    keys = prepare_heads(keys, layer.key, layer.rope, positions)
    if layer.value_rounding:
        values = quantize(values, layer.value_rounding)

    stores = list(zip((cache.keys, cache.values), cache.scales[:, :, None], strict=True))
    pages = step.page_table[slots, positions // cache.page_size].long()
    for (store, scale), new in zip(stores, (keys, values), strict=True):
        limit = torch.finfo(store.dtype).max
        store[pages, positions % cache.page_size] = (new / scale).clamp(-limit, limit).to(store.dtype)

    outputs = []
    for first, end in pairwise(step.starts.tolist()):
        past = torch.arange(int(positions[end - 1]) + 1, device=qkv.device)
        pages = step.page_table[slots[first], past // cache.page_size].long()
        keys, values = (store[pages, past % cache.page_size].float() * scale for store, scale in stores)
        outputs.append(_softmax_attention(queries[first:end], keys, values, positions[first:end, None] - past, layer))
    return torch.cat(outputs).flatten(1)


def prepare_heads(x: Tensor, steps: HeadSteps, rope: Rope | None, positions: Tensor) -> Tensor:
    if steps.norm:
        x = normalize(x, steps.norm)
    if rope:
        index = torch.arange(rope.width, device=x.device)
        partner = index ^ 1 if rope.interleaved else index.roll(rope.width // 2)
        turned = x[..., index] * rope.cos[positions, None] + x[..., partner] * rope.sin[positions, None]
        x = torch.cat([turned, x[..., rope.width :]], dim=-1)
    if steps.unit_length:
        x = unit_length(x)
    if steps.gain is not None:
        x = x * steps.gain
    if steps.rotation:
        x = rotate(x, steps.rotation)
    return quantize(x, steps.rounding) if steps.rounding else x


def _softmax_attention(queries: Tensor, keys: Tensor, values: Tensor, distance: Tensor, layer: Attention) -> Tensor:
    grouped = queries.unflatten(1, (layer.kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * layer.scale
    if layer.soft_cap:
        scores = layer.soft_cap * torch.tanh(scores / layer.soft_cap)
    hidden = distance < 0 if layer.window is None else (distance < 0) | (distance >= layer.window)
    return torch.einsum("hgqk,khd->qhgd", scores.masked_fill(hidden, -torch.inf).softmax(dim=-1), values)
