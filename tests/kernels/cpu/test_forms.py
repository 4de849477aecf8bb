"""Every run-time form on the CPU kernels, against its own definition."""

from functools import partial

import pytest
import torch

from benchmarks import cases
from benchmarks.forms import FORMS, experts, form
from paley_kernels.cpu import CpuBackend
from paley_kernels.cpu.jit.targets import supported
from paley_kernels.weights import Projection
from tests.kernels.cpu.cases import relative_error

BEST, *OTHERS = supported()
# Between them, these take every path that an instruction set has of its own.
UNLIKE = ["int3 groups of 8", "Q4_0", "Q8_0", "Q5_K", "Q6_K", "IQ4_XS", "HQQ axis 0"]


def check(name, instructions, *, exact):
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
def test_other_instruction_sets(name, instructions):
    check(name, instructions, exact=False)


@pytest.mark.parametrize("name", ["Q2_K", "HQQ axis 0"])
def test_experts(name):
    ops = CpuBackend(exact=True, threads=2)
    assert cases.excess(partial(experts, name=name), ops) <= 1
    ops.close()
