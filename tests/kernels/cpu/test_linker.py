"""What stands in for LLVM when kernels are cached gives what LLVM gives."""

import ctypes
import os
import subprocess
import sys

import llvmlite.binding as llvm
import pytest

from paley_kernels.cpu.jit import compiler, linker, targets

pytestmark = pytest.mark.skipif(targets._triple() != targets.X86_LINUX, reason="LLVM links everything here")

SOURCE = """
@table = private {kind} [4 x i64] [i64 5, i64 7, i64 11, i64 13], align 64
declare i32 @toupper(i32)
define internal i64 @before(i64 %x) noinline nounwind {{
  %scaled = uitofp i64 %x to double
  %product = fmul double %scaled, 2.5
  %whole = fptoui double %product to i64
  ret i64 %whole
}}
define i64 @kernel(i64 %index, i32 %letter) nounwind {{
  %at = getelementptr i64, ptr @table, i64 %index
  %entry = load volatile i64, ptr %at
  %upper = call i32 @toupper(i32 %letter) nobuiltin
  %wide = zext i32 %upper to i64
  %scaled = call i64 @before(i64 %entry)
  %sum = add i64 %scaled, %wide
  ret i64 %sum
}}
"""


@pytest.mark.parametrize(("kind", "by_llvm"), [("constant", False), ("global", True)])
def test_constants_calls_and_the_c_library_are_found(kind, by_llvm):
    machine = compiler.machine_for(targets.host_target())
    code = machine.emit_object(compiler.optimize(SOURCE.format(kind=kind), machine))
    assert (linker.lay_out(code) is None) == by_llvm  # data that is written needs pages of its own
    linked = linker.link(code, f"test of a {kind}")
    kernel = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int32)(linked.address)
    assert [kernel(index, ord("a")) - ord("A") for index in range(4)] == [12, 17, 27, 32]


def test_the_processor_has_the_features_that_llvm_finds():
    names = {"sse4a", "avx512bf16", "amx-tile", "amx-int8"}.union(*targets.NEEDS.values())
    found = {name for name, present in llvm.get_host_cpu_features().items() if present}
    assert targets._host_features() & names == found & names


@pytest.mark.parametrize("by_llvm", [False, True])
def test_a_host_that_refuses_executable_memory_is_explained(by_llvm):
    script = f"""
import ctypes, sys
from paley.errors import LoadError
from paley.hardware.device import choose_backend
from paley.options import EngineOptions
from paley_kernels.cpu.jit import linker
if {by_llvm}:
    linker.lay_out = lambda _: None
PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
    sys.exit()
try:
    print(choose_backend(EngineOptions("", device="cpu"), {{}}))
except LoadError as error:
    print(error)
"""
    if not (said := subprocess.check_output([sys.executable, "-P", "-c", script], text=True)):
        pytest.skip("needs Linux 6.3")
    assert "mprotect" in said and "--kernels reference" in said


def test_cached_kernels_run_without_llvm(tmp_path):
    script = """
import sys, torch
from paley_kernels.cpu import CpuBackend
from paley_kernels.operands import Activation
x = torch.randn(2, 19)
assert torch.allclose(CpuBackend(exact=True, threads=2).apply(x, Activation("silu")), x * x.sigmoid(), atol=1e-5)
print("llvmlite.binding" in sys.modules)
"""
    environment = os.environ | {"PALEY_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-P", "-c", script]
    imported = [subprocess.check_output(command, env=environment, text=True).strip() for _ in range(2)]
    assert imported == ["True", "False"]
