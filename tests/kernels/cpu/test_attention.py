"""Paged attention against the reference, and against itself however the rows are cut."""

import pytest
import torch

from benchmarks import cases
from paley_kernels.operands import Attention, HeadSteps, Rounding
from tests.kernels.cpu.cases import norm, relative_error, rope, rotation, step

LENGTHS = (200, 70, 1)
PAGE = 32


def static_fp8(*scales):
    return Rounding("fp8", 8, "static", scales=scales)


def layer_with_everything():
    turn = rotation(8, 8)
    query = HeadSteps(norm(24), unit_length=True, gain=torch.rand(7, 24) * 20, rotation=turn)
    key = HeadSteps(norm(24), unit_length=True, rotation=turn)
    return Attention(7, 1, 24, 0.9, rope(200, 12, interleaved=True), window=50, soft_cap=5.0, query=query, key=key)


def layer_with_fp8_scales():
    key, value = HeadSteps(rounding=static_fp8(0.02, 0.005)), static_fp8(0.01)
    return Attention(2, 2, 80, 0.1, key=key, value_rounding=value)


LAYERS = {
    "llama": (lambda: Attention(6, 2, 64, 0.125, rope(200, 64)), torch.float16, 1e-4),
    "everything": (layer_with_everything, torch.float32, 3e-6),
    "fp8": (layer_with_fp8_scales, torch.float8_e4m3fn, 3e-6),
}


def attend_in_chunks(ops, layer, dtype, sequences, chunk):
    page_table = torch.randperm(21).view(3, 7).int()
    cache = ops.allocate_cache(layer, 21, PAGE, dtype)
    for store in (cache.keys, cache.values):
        store.view(torch.uint8).fill_(255)  # NaN in every type
    outputs = [[] for _ in sequences]
    for first in range(0, max(LENGTHS), chunk):
        spans = [(slot, first, min(first + chunk, length)) for slot, length in enumerate(LENGTHS) if first < length]
        qkv = torch.cat([sequences[slot][start:end] for slot, start, end in spans])
        parts = ops.attention(qkv, layer, cache, step(page_table, spans)).split(
            [end - start for _, start, end in spans]
        )
        for (slot, _, _), part in zip(spans, parts, strict=True):
            outputs[slot].append(part)
    return torch.cat([part for parts in outputs for part in parts])


@pytest.mark.parametrize("name", LAYERS)
def test_attention(exact, reference, name):
    make, dtype, limit = LAYERS[name]
    layer = make()
    sequences = [torch.randn(length, (layer.heads + 2 * layer.kv_heads) * layer.head_size) for length in LENGTHS]
    whole = attend_in_chunks(exact, layer, dtype, sequences, 200)
    assert relative_error(whole, attend_in_chunks(reference, layer, dtype, sequences, 200)) < limit
    for chunk in (1, 2, 37):
        assert torch.equal(attend_in_chunks(exact, layer, dtype, sequences, chunk), whole)


@pytest.mark.parametrize("name", ["attention image", "attention image window"])
def test_rows_of_images(exact, name):
    assert cases.excess(cases.CASES[name], exact) <= 1
