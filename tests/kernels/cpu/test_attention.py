"""Paged attention against the reference, and against itself however the rows and the contexts are cut."""

import pytest
import torch

from benchmarks import cases
from paley_kernels.cpu import CpuBackend
from paley_kernels.cpu.ops import attention
from paley_kernels.operands import Attention, HeadSteps, Rounding
from tests.kernels.cpu.cases import norm, relative_error, rope, rotation, step

LENGTHS = (200, 70, 1)
PAGE = 32


def static_fp8(*scales):
    return Rounding("fp8", 8, "static", scales=scales)


def llama():
    return Attention(6, 2, 64, 0.125, rope(2000, 64))


def layer_with_everything():
    turn = rotation(8, 8)
    query = HeadSteps(norm(24), unit_length=True, gain=torch.rand(7, 24) * 20, rotation=turn)
    key = HeadSteps(norm(24), unit_length=True, rotation=turn)
    return Attention(7, 1, 24, 0.9, rope(200, 12, interleaved=True), window=50, soft_cap=5.0, query=query, key=key)


def layer_with_fp8_scales():
    key, value = HeadSteps(rounding=static_fp8(0.02, 0.005)), static_fp8(0.01)
    return Attention(2, 2, 80, 0.1, key=key, value_rounding=value)


def latent():
    return Attention(4, 1, 48, 0.2, rope(200, 8), latent=40)


# An int16 cache is compared with one that loses nothing.
LAYERS = {
    "llama": (llama, torch.float16, 1e-4),
    "everything": (layer_with_everything, torch.float32, 3e-6),
    "fp8": (layer_with_fp8_scales, torch.float8_e4m3fn, 3e-6),
    "int16": (llama, torch.int16, 5e-4),
    "int8": (llama, torch.int8, 3e-4),
}
MORE_LAYERS = {
    "everything in int16": (layer_with_everything, torch.int16, 5e-4),
    "everything in int8": (layer_with_everything, torch.int8, 5e-4),
    "latent int16": (latent, torch.int16, 5e-4),
    "latent int8": (latent, torch.int8, 3e-4),
    "heads too small for int16": (lambda: Attention(2, 1, 8, 0.3), torch.int16, 5e-4),
    "heads too odd for int16": (lambda: Attention(2, 1, 17, 0.3), torch.int16, 5e-4),
}


@pytest.fixture(scope="module")
def best():
    ops = CpuBackend(exact=True, threads=2)
    yield ops
    ops.close()


def random_rows(layer, lengths=LENGTHS):
    return [torch.randn(length, sum(layer.input_widths)) for length in lengths]


def attend_in_chunks(ops, layer, dtype, sequences, chunk):
    longest = max(map(len, sequences))
    pages = len(sequences) * (longest // PAGE + 1)
    page_table = torch.randperm(pages).view(len(sequences), -1).int()
    cache = ops.allocate_cache(layer, pages, PAGE, dtype)
    for store in (cache.keys, cache.values):
        store.view(torch.uint8).fill_(255)  # NaN in every type
    outputs = [[] for _ in sequences]
    for first in range(0, longest, chunk):
        spans = [(slot, first, min(first + chunk, len(its))) for slot, its in enumerate(sequences) if first < len(its)]
        qkv = torch.cat([sequences[slot][start:end] for slot, start, end in spans])
        parts = ops.attention(qkv, layer, cache, step(page_table, spans)).split(
            [end - start for _, start, end in spans]
        )
        for (slot, _, _), part in zip(spans, parts, strict=True):
            outputs[slot].append(part)
    return torch.cat([part for parts in outputs for part in parts])


def expected_of(reference, layer, dtype, sequences):
    return attend_in_chunks(reference, layer, torch.float32 if dtype == torch.int16 else dtype, sequences, 500)


def check(ops, reference, make, dtype, limit):
    layer = make()
    sequences = random_rows(layer)
    whole = attend_in_chunks(ops, layer, dtype, sequences, 200)
    assert relative_error(whole, expected_of(reference, layer, dtype, sequences)) < limit
    for chunk in (1, 2, 37):
        assert torch.equal(attend_in_chunks(ops, layer, dtype, sequences, chunk), whole)


@pytest.mark.parametrize("name", LAYERS)
def test_attention(exact, reference, name):
    check(exact, reference, *LAYERS[name])


@pytest.mark.parametrize("name", MORE_LAYERS)
def test_integers_in_other_layers(best, reference, name):
    check(best, reference, *MORE_LAYERS[name])


@pytest.mark.parametrize("name", ["attention image", "attention image window"])
def test_rows_of_images(exact, name):
    assert cases.excess(cases.CASES[name], exact) <= 1


@pytest.mark.parametrize(
    ("make", "dtype", "limit"),
    [LAYERS["int16"], (lambda: Attention(7, 1, 16, 0.3, window=600, sinks=torch.randn(7)), torch.float32, 3e-6)],
)
def test_a_context_has_the_same_bits_however_it_is_split(reference, monkeypatch, make, dtype, limit):
    layer, alone, crowd = make(), *(CpuBackend(exact=True, threads=threads) for threads in (1, 5))
    sequences = random_rows(layer, (1100, 600, 257))
    whole = attend_in_chunks(alone, layer, dtype, sequences, 1100)
    assert relative_error(whole, expected_of(reference, layer, dtype, sequences)) < limit
    for chunk in (7, 61, 1099):
        assert torch.equal(attend_in_chunks(crowd, layer, dtype, sequences, chunk), whole)
    monkeypatch.setattr(attention, "MOST_SHARED", 30)  # room for some of the contexts only
    assert torch.equal(attend_in_chunks(crowd, layer, dtype, sequences, 7), whole)
    alone.close()
    crowd.close()


@pytest.mark.parametrize("size", [1e-6, 1.0, 1e6])
def test_int16_sums_do_not_overflow_at_any_size(best, reference, size):
    """All keys are equal and lie along the queries, and a value is all in one channel."""
    layer, rows = llama(), torch.zeros(64, 10, 64)
    rows[:, :6], rows[:, 6:8], rows[:, 8:, 5] = 1 / size, size, size * 0.999
    sequences = [rows.flatten(1)]
    ours = attend_in_chunks(best, layer, torch.int16, sequences, 64)
    assert relative_error(ours, expected_of(reference, layer, torch.int16, sequences)) < 1e-3


@pytest.mark.parametrize("size", [30.0, 300.0])
def test_int16_takes_a_large_channel_of_the_keys_better_than_bfloat16(best, reference, size):
    """Such as a bias on the keys gives. It sets the scale of the whole head."""
    layer = Attention(6, 2, 64, 0.125)
    (rows,) = random_rows(layer, (200,))
    rows[:, 6 * 64 + 3] += size
    expected = expected_of(reference, layer, torch.int16, [rows])
    ours, bfloat16 = (
        relative_error(attend_in_chunks(ops, layer, dtype, [rows], 200), expected)
        for ops, dtype in ((best, torch.int16), (reference, torch.bfloat16))
    )
    assert ours < bfloat16 / 4


@pytest.mark.parametrize("dtype", [torch.int16, torch.int8])
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize("head", [0, 6, 8], ids=["query", "key", "value"])
def test_integers_pass_on_what_is_not_a_number(best, dtype, fault, head):
    layer = llama()
    sequences = random_rows(layer, (40, 40))
    sequences[0][39, head * 64 + 20] = fault
    finite = attend_in_chunks(best, layer, dtype, sequences, 1).isfinite().all(dim=1)
    assert finite.tolist() == [row != 39 for row in range(80)]


def test_the_rotation_saves_int8_from_an_outlier(reference):
    layer = Attention(1, 1, 64, 0.125)
    (rows,) = random_rows(layer, (100,))
    rows[:, 0], rows[:, 64] = 0.0, 30.0  # a large channel of the keys, at which no query looks
    rounded, unrounded = (
        attend_in_chunks(reference, layer, dtype, [rows], 100) for dtype in (torch.int8, torch.float32)
    )
    assert relative_error(rounded, unrounded) < 0.02  # 0.06 with no rotation
