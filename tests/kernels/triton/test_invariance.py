"""`--batch-invariant`: a row's bits do not depend on the rows beside it, with the tiles of a real GPU."""

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import cases, workloads
from paley.core.engine import Engine
from paley.errors import LoadError
from paley.options import EngineOptions
from paley_kernels.operands import Attention
from paley_kernels.triton import TritonBackend, matmul
from paley_kernels.weights import Projection
from tests.kernels.triton.test_engine import folder_of
from tests.kernels.triton.test_operations import DEVICE, GPU, TARGETS

pytestmark = pytest.mark.triton


def backend(invariant):
    torch.manual_seed(0)
    target = None if GPU else TARGETS["sm_90"]
    return TritonBackend(DEVICE, torch.float32, exact=True, target=target, batch_invariant=invariant)


@pytest.mark.parametrize("rounding", [None, cases.INT8], ids=["floats", "int8"])
def test_a_product_is_the_same_in_any_batch(rounding, monkeypatch):
    monkeypatch.setattr(matmul, "BAND", 1)
    ops = backend(invariant=True)
    layer = ops.pack([Projection(cases.matrix(ops, 32, 1024, "int4", 128), input_rounding=rounding)])
    x, residual = cases.normal(ops, 40, 1024), cases.normal(ops, 40, 32)
    together = ops.linear(x, layer, residual=residual)
    assert torch.equal(ops.linear(x[37:38], layer, residual=residual[37:38]), together[37:38])
    usual = backend(invariant=False).linear(x[24:], layer, residual=residual[24:])
    torch.testing.assert_close(together[24:], usual, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("invariant", [True, False])
@pytest.mark.parametrize("window", [pytest.param(None, marks=pytest.mark.slow), 37])
def test_attention_is_the_same_in_a_prompt_and_in_decode(window, invariant):
    ops, layer = backend(invariant), Attention(2, 1, 16, 0.25, window=window)
    length = 50 if window else 150  # past one tile of keys, which would be summed alike without the flag too
    qkv, cache = cases.normal(ops, length, 64), ops.allocate_cache(layer, 10, 16, ops.dtype)
    table = torch.arange(10, dtype=torch.int32, device=DEVICE)[None]

    def run(first, count):
        return ops.attention(qkv[first : first + count], layer, cache, cases.step_of({0: (first, count)}, table))

    whole = run(0, length)[-7:]
    pieces = torch.cat([run(length - 7, 5), run(length - 2, 1), run(length - 1, 1)])
    torch.testing.assert_close(pieces, whole)
    assert torch.equal(pieces, whole) == invariant


@pytest.mark.slow
@pytest.mark.parametrize("name", ["w4a16", "experts"])
def test_answers_are_the_same_under_any_load(name, tmp_path):
    def answers(**load):
        options = {"load_format": "dummy", "dtype": "float32", "kernels": "triton", "batch_invariant": True}
        engine = Engine(EngineOptions(folder_of(tmp_path, name), **options, **load))
        return workloads.generate(engine, [(14, 2), (3, 3)])

    assert answers(max_num_seqs=1) == answers(max_num_batched_tokens=9)


@pytest.mark.parametrize(
    "other", [{"kernels": "reference"}, pytest.param({"model_impl": "transformers"}, marks=pytest.mark.slow)], ids=str
)
def test_what_cannot_keep_the_promise_is_refused(other, tmp_path):
    with pytest.raises(LoadError, match="--batch-invariant"):
        Engine(EngineOptions(folder_of(tmp_path, "bf16"), load_format="dummy", batch_invariant=True, **other))
