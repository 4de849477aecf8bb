import pytest
import torch

from paley_kernels.cpu import CpuBackend
from paley_kernels.cpu.jit.targets import supported
from paley_kernels.reference import ReferenceBackend


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def reference():
    return ReferenceBackend(torch.device("cpu"), torch.float32, exact=True)


# Beside `avx512`, the set without VNNI differs only in its byte products.
@pytest.fixture(
    scope="session",
    params=[
        pytest.param(name, marks=[pytest.mark.slow] if name == "avx512bw" and "avx512" in supported() else [])
        for name in supported()
    ],
)
def instructions(request):
    return request.param


@pytest.fixture(scope="session")
def exact(instructions):
    ops = CpuBackend(exact=True, threads=2, instructions=instructions)
    yield ops
    ops.close()


@pytest.fixture(scope="session")
def fast(instructions):
    ops = CpuBackend(exact=False, threads=2, instructions=instructions)
    yield ops
    ops.close()
