"""Every run-time form on the CPU kernels, against its own definition."""

from dataclasses import replace

import pytest
import torch

from paley_kernels.weights import Projection
from tests.kernels.cpu.cases import relative_error
from tests.kernels.forms import FORMS, form


@pytest.mark.parametrize("name", FORMS)
def test_products_and_look_ups(exact, fast, name):
    weight, bias = form(name, 150, 600), torch.randn(150) / 10
    x, matrix = torch.randn(103, 600), weight.decode()
    for ops, limit in ((exact, 3e-6), (fast, 0.01)):
        layer = ops.pack([Projection(weight, bias=bias)])
        together = ops.linear(x, layer)
        assert relative_error(together, x @ matrix.T + bias) < limit
        for rows in (1, 2, 3, 6):
            assert torch.equal(ops.linear(x[-rows:], layer), together[-rows:])
    ids = torch.randperm(150).int()
    assert relative_error(fast.embed(ids, layer), matrix[ids]) < 1e-6
