"""The Arm kernels under qemu-user, and how they are chosen."""

import pytest
import torch

from benchmarks import cases
from benchmarks.forms import form
from paley_kernels.cpu import CpuBackend
from paley_kernels.cpu.jit import targets
from paley_kernels.operands import Attention
from paley_kernels.weights import Projection
from tests.kernels.cpu import emulator
from tests.kernels.cpu.cases import relative_error
from tests.kernels.cpu.test_attention import attend_in_chunks, random_rows

needs_emulator = pytest.mark.skipif(not emulator.INSTALLED, reason="needs qemu-user and gcc-aarch64-linux-gnu")


@pytest.mark.parametrize(
    ("capabilities", "best"),
    [
        ({16: 0x8FF, 26: 0}, "portable"),
        ({16: 0x100002, 26: 0}, "neon"),
        ({16: 0x100002, 26: 0x2000}, "i8mm"),
    ],
)
def test_arm_linux_is_asked_for_its_dot_products(monkeypatch, capabilities, best):
    monkeypatch.setattr(targets, "_triple", lambda: "aarch64-unknown-linux-gnu")
    monkeypatch.setattr(targets, "_auxiliary", capabilities.get)
    monkeypatch.setattr(targets, "_host_features", targets._host_features.__wrapped__)
    assert targets.supported()[0] == best


@pytest.mark.slow
@needs_emulator
@pytest.mark.parametrize("arm", emulator.PROCESSORS)
@pytest.mark.parametrize("name", ["int3 groups of 8", "Q4_0", "Q8_0", "Q4_K", "IQ4_XS"])
def test_products_have_the_bits_of_this_processor(tmp_path, arm, name):
    ops, native = emulator.EmulatedBackend(arm, tmp_path, exact=False), CpuBackend(exact=False, threads=1)
    parts, x = [Projection(form(name, 70, 600))], torch.randn(13, 600)
    layer, expected = ops.pack(parts), native.linear(x, native.pack(parts))
    assert relative_error(expected, x @ parts[0].weight.decode().T) < 0.01
    for rows in (1, 2, 4, 13):
        assert torch.equal(ops.linear(x[:rows], layer), expected[:rows])


@pytest.mark.slow
@needs_emulator
@pytest.mark.parametrize(
    "name",
    ["product fp8-g128", "rotation permuted", "row functions", "attention long", "attention fp8 cache", "sampling"],
)
def test_other_operations_match_the_reference(tmp_path, name):
    assert cases.excess(cases.CASES[name], emulator.EmulatedBackend("neon", tmp_path, exact=True)) <= 1


@pytest.mark.slow
@needs_emulator
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 1e-4), (torch.int8, 3e-4)])
def test_a_split_context_has_the_same_bits_in_any_chunks(tmp_path, reference, dtype, limit):
    ops, layer = emulator.EmulatedBackend("neon", tmp_path, exact=False), Attention(3, 1, 32, 0.2)
    sequences = random_rows(layer, (300,))
    whole = attend_in_chunks(ops, layer, dtype, sequences, 300)
    assert relative_error(whole, attend_in_chunks(reference, layer, dtype, sequences, 300)) < limit
    assert torch.equal(attend_in_chunks(ops, layer, dtype, sequences, 299), whole)
