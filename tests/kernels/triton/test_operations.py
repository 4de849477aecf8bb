"""Each operation against the reference: on the GPU if there is one, else in Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import cases, mixer_cases
from paley_kernels.triton import TritonBackend
from paley_kernels.triton.launch import Context
from paley_kernels.triton.tiles import Target

pytestmark = pytest.mark.triton

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
TARGETS = {"own": None, "sm_80": Target(80, 108, 166_912), "sm_90": Target(90, 132, 232_448)}
SETUPS = [("own", torch.float32), ("sm_90", torch.bfloat16), ("sm_80", torch.float16)]
GUARD = 256
CASES = cases.CASES | mixer_cases.CASES


@pytest.fixture
def guarded(monkeypatch):
    """Buffers start as NaN, between guard bytes: the interpreter lets a stray store through."""
    buffers = []

    def empty(context, *shape, dtype=None):
        dtype = dtype or context.dtype
        size = torch.Size(shape).numel() * dtype.itemsize
        buffers.append(torch.full((size + 2 * GUARD,), 255, dtype=torch.uint8, device=context.device))
        return buffers[-1][GUARD:-GUARD].view(dtype).view(shape)

    monkeypatch.setattr(Context, "empty", empty)
    yield
    assert all(buffer[:GUARD].min() == buffer[-GUARD:].min() == 255 for buffer in buffers)


@pytest.mark.parametrize(("target", "dtype"), SETUPS, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_matches_reference(name, target, dtype, guarded):
    ops = TritonBackend(DEVICE, dtype, exact=dtype == torch.float32, target=None if GPU else TARGETS[target])
    assert cases.excess(CASES[name], ops) <= 1
    assert not ops.context.counters.any()
