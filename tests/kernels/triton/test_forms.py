"""Every run-time form on the Triton kernels: its values, and what it compiles to."""

import json

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import cases, forms
from paley_kernels.triton import TritonBackend
from paley_kernels.weights import Projection
from tests.kernels.triton.no_gpu import GPUS
from tests.kernels.triton.test_compile import INSTRUCTIONS, WIDE_LOAD, oldest_triton, python  # noqa: F401
from tests.kernels.triton.test_operations import DEVICE, GPU, SETUPS, TARGETS

pytestmark = pytest.mark.triton


def check(case, target, dtype):
    ops = TritonBackend(DEVICE, dtype, exact=dtype == torch.float32, target=None if GPU else TARGETS[target])
    assert cases.excess(case, ops) <= 1


@pytest.mark.parametrize("name", forms.CASES)
def test_matches_reference(name):
    check(forms.CASES[name], *SETUPS[0])


@pytest.mark.slow
@pytest.mark.parametrize(("target", "dtype"), SETUPS[1:], ids=str)
@pytest.mark.parametrize(
    "name", ["int2 byte zeros", "int7", "int8 offsets", "Q2_K", "Q5_K", "NF4", "HQQ axis 0, 3 bits"]
)
def test_with_the_tiles_and_types_of_gpus(name, target, dtype):
    check(forms.CASES[f"product {name}"], target, dtype)


def test_narrow_codes_meet_int8_activations():
    def product(ops):
        layer = ops.pack([Projection(forms.form("int3", 40, 384), input_rounding=cases.INT8)])
        assert getattr(layer.parts[0], "code_dtype", torch.int8) == torch.int8
        return [ops.linear(cases.normal(ops, 5, 384), layer)]

    check(product, "own", torch.float32)


def check_compiled(capability, name, path=None):
    kernels = json.loads(python("-m", "tests.kernels.triton.compile_forms", capability, name, path=path))
    assert {kernel["name"] for kernel in kernels} == {"_matmul", "_embed"}
    for kernel in kernels:
        assert kernel["spilled_bytes"] == 0, kernel
        assert not kernel["overwritten_operands"], kernel
        assert kernel["shared_memory"] <= GPUS[86 if capability == 80 else capability][1], kernel
        assert kernel["name"] == "_embed" or {WIDE_LOAD, INSTRUCTIONS[capability][0]} <= set(kernel["instructions"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "name"), [(90, "Q4_0"), (90, "Q2_K"), (90, "IQ4_XS"), (80, "Q6_K"), (80, "HQQ axis 0")]
)
def test_compiles(capability, name):
    check_compiled(capability, name)


@pytest.mark.slow
def test_oldest_triton_compiles(oldest_triton):  # noqa: F811
    check_compiled(90, "Q2_K", oldest_triton)
