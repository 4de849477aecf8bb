"""Launches have programs enough for the GPU, and sums that are split among them come out right."""

from itertools import product
from math import prod

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import cases
from paley_kernels.operands import Attention
from paley_kernels.triton import TritonBackend, attention, matmul
from paley_kernels.triton.tiles import Target
from paley_kernels.weights import Projection
from tests.kernels.triton.no_gpu import GPUS
from tests.kernels.triton.test_operations import DEVICE, GPU, TARGETS, guarded  # noqa: F401

pytestmark = pytest.mark.triton

META = torch.device("meta")
LAYER = Attention(32, 8, 128, 0.1)
CAPABILITIES = [90, *(pytest.param(other, marks=pytest.mark.slow) for other in (80, 120))]


class Grids(list):
    """Stands in for a kernel."""

    def __getitem__(self, grid):
        self.append(grid)
        return lambda *_, **__: None


def absent(capability):
    return TritonBackend(META, torch.bfloat16, exact=False, target=Target(capability, *GPUS[capability]))


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("form", ["int4-g128", "bfloat16"])
def test_matmuls_fill_the_gpu(form, capability, monkeypatch):
    monkeypatch.setattr(matmul, "_matmul", grids := Grids())
    ops = absent(capability)
    for outputs, inputs in [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]:
        with META:
            (part,) = ops.pack([Projection(cases.matrix(ops, outputs, inputs, **cases.FORMS[form]))]).parts
        for rows in range(1, 513):
            x, out = ops.context.empty(rows, inputs), ops.context.empty(rows, outputs)
            matmul.matmul(ops.context, x, part.weight, out, part.epilogue)
            assert prod(grids.pop()) >= GPUS[capability][0], (rows, outputs, inputs)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_attention_fills_the_gpu_and_can_split_a_long_stream(capability, monkeypatch):
    monkeypatch.setattr(attention, "_attend", grids := Grids())
    ops = absent(capability)
    cache, table = ops.allocate_cache(LAYER, 1, 16, ops.dtype), ops.context.empty(1, 1, dtype=torch.int32)
    for rows, share in product([*range(1, 70), *range(70, 513, 13)], (0, 0.5, 1)):
        streams = int(share * rows)
        counts = [1] * streams + [rows - streams] * (streams < rows)
        step = cases.step_of({slot: (4000, count) for slot, count in enumerate(counts)}, table)
        queries = ops.context.empty(rows, 4096)
        attention.attend(ops.context, queries, queries, LAYER, cache, step)
        _, groups, splits = grids.pop()
        with_work = streams + -(-(rows - streams) // 32)  # no tile has more than 32 tokens
        assert with_work * groups * splits >= GPUS[capability][0], counts
        assert splits > 1, counts


def check(case):
    ops = TritonBackend(DEVICE, torch.bfloat16, exact=False, target=None if GPU else TARGETS["sm_90"])
    assert cases.excess(case, ops) <= 1
    assert not ops.context.counters.any()


def test_a_split_product_of_many_rows(guarded):  # noqa: F811
    def case(ops):
        layer = ops.pack([Projection(cases.matrix(ops, 40, 1024, "int4", 128))])
        return [ops.linear(cases.normal(ops, 130, 1024), layer, residual=cases.normal(ops, 130, 40))]

    check(case)


@pytest.mark.parametrize("window", [None, pytest.param(135, marks=pytest.mark.slow)])
def test_a_split_prompt_beside_a_stream(window, guarded):  # noqa: F811
    """The prompt's first tile crosses a border of splits, so some of its rows see no key of the last."""

    def case(ops):
        layer = Attention(4, 1, 16, 0.25, window=window, sinks=cases.vector(ops, 4))
        cache = ops.allocate_cache(layer, 40, 16, ops.dtype)
        table = torch.arange(40, dtype=torch.int32, device=ops.device).view(2, 20)
        steps = [{0: (0, 120), 1: (0, 140)}, {1: (140, 1), 0: (120, 20)}]
        inputs = [cases.normal(ops, rows, 96) for rows in (260, 21)]
        return [ops.attention(x, layer, cache, cases.step_of(s, table)) for x, s in zip(inputs, steps, strict=True)]

    check(case)
