"""Every run-time form on the CPU kernels, against its own definition."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks import cases
from benchmarks.forms import FORMS, experts, form
from paley_kernels.cpu import CpuBackend
from paley_kernels.cpu.jit import compiler, targets
from paley_kernels.cpu.jit.targets import supported
from paley_kernels.weights import Codes, Projection
from tests.kernels.cpu.cases import relative_error

BEST, *OTHERS = supported()
# Between them, these take every path that an instruction set has of its own.
UNLIKE = ["int3 groups of 8", "Q4_0", "Q8_0", "Q5_K", "Q6_K", "IQ4_XS", "HQQ axis 0"]


def check(name, instructions, *, exact):
    torch.manual_seed(0)
    ops = CpuBackend(exact=exact, threads=2, instructions=instructions)
    weight, bias = form(name, 150, 600), torch.randn(150) / 10
    x, matrix, ids = torch.randn(103, 600), weight.decode(), torch.randperm(150).int()
    layer = ops.pack([Projection(weight, bias=bias)])
    together = ops.linear(x, layer)
    assert relative_error(together, x @ matrix.T + bias) < (3e-6 if exact else 0.01)
    for rows in (1, 2, 3, 6):
        assert torch.equal(ops.linear(x[-rows:], layer), together[-rows:])
    assert relative_error(ops.embed(ids, layer), matrix[ids]) < 1e-6
    ops.close()
    return together


@pytest.mark.parametrize("name", FORMS)
def test_products_and_look_ups(name):
    check(name, BEST, exact=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_exact_mode(name):
    check(name, BEST, exact=True)


@pytest.mark.slow
@pytest.mark.parametrize("instructions", OTHERS)
@pytest.mark.parametrize("name", UNLIKE)
def test_other_instruction_sets_give_the_same_bits(name, instructions):
    products = check(name, instructions, exact=False)
    if instructions != "portable":  # which does not fuse its multiplications and additions
        assert torch.equal(products, check(name, BEST, exact=False))


@pytest.mark.slow
@pytest.mark.skipif(BEST != "avx512" or "avxvnni" in OTHERS, reason="for AVX-512 VNNI without AVX-VNNI")
@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "Q5_K"])
def test_the_kernels_of_avx_vnni_in_the_encoding_of_avx_512(monkeypatch, request, name):
    expected = check(name, BEST, exact=False)
    monkeypatch.setitem(targets.NEEDS, "avxvnni", ("avx512vnni", "avx512vl", "avx2", "fma", "f16c"))
    monkeypatch.setattr(compiler, "_compiled", {})
    monkeypatch.setattr(compiler, "_version", request.node.nodeid.encode)
    monkeypatch.setattr(compiler, "_write_cached", lambda *_: None)
    assert torch.equal(check(name, "avxvnni", exact=False), expected)


@pytest.mark.parametrize("instructions", [name for name in ("avx512bw", "avx2") if name in supported()])
@pytest.mark.parametrize(("bits", "group"), [(4, 64), (5, 32), (7, 32)])
def test_the_largest_products_fit_sums_of_16_bits(instructions, bits, group):
    ops = CpuBackend(exact=False, threads=1, instructions=instructions)
    codes = torch.tensor([[0], [2**bits - 1]], dtype=torch.uint8).repeat(16, 64)
    weight, x = (
        Codes(f"int{bits}", codes, torch.ones(32, 64 // group), group),
        torch.tensor([[127.0], [-127.0]]).repeat(4, 64),
    )
    assert relative_error(ops.linear(x, ops.pack([Projection(weight)])), x @ weight.decode().T) < 1e-6
    ops.close()


def test_a_large_input_costs_precision_only_within_its_input_block():
    ops = CpuBackend(exact=False, threads=1)
    weight, x = replace(form("Q8_0", 32, 64), input_block=16), torch.randn(3, 64)
    weight.codes[:, :16] = weight.middle
    x[:, 0] = 1e4
    assert relative_error(ops.linear(x, ops.pack([Projection(weight)])), x @ weight.decode().T) < 0.01
    ops.close()


@pytest.mark.parametrize("name", ["Q2_K", "HQQ axis 0"])
def test_experts(name):
    ops = CpuBackend(exact=True, threads=2)
    assert cases.excess(partial(experts, name=name), ops) <= 1
    ops.close()
