"""The instruction sets that kernels are written for, and which of them this processor has."""

import ctypes
import functools
import os
import platform
import sys
from dataclasses import dataclass
from typing import Literal

import torch

InstructionSet = Literal["amx", "avx512", "avx512bw", "avxvnni", "avx2", "i8mm", "neon", "portable"]

# Best first, with the features that each needs.
NEEDS: dict[InstructionSet, tuple[str, ...]] = {
    "amx": ("amx-tile", "amx-int8", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni", "fma", "f16c"),
    "avx512": ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni", "fma", "f16c"),
    "avx512bw": ("avx512f", "avx512bw", "avx512dq", "avx512vl", "fma", "f16c"),
    "avxvnni": ("avxvnni", "avx2", "fma", "f16c"),
    "avx2": ("avx2", "fma", "f16c"),
    "i8mm": ("neon", "dotprod", "i8mm"),
    "neon": ("neon", "dotprod"),
    "portable": (),
}
X86_LINUX = "x86_64-unknown-linux-gnu"  # here, cached kernels run without LLVM: see linker.py
BFLOAT16_NEEDS = ("avx512bf16", "avx512vbmi")
UNTRIED = ("amx",)  # they have run on no processor, so they are used only when named
# How a process on x86-64 Linux asks to use AMX's registers.
SYS_ARCH_PRCTL = 158
ARCH_REQ_XCOMP_PERM = 0x1023
XFEATURE_XTILEDATA = 18
# Where Linux reports each feature of an Arm processor: an entry of the auxiliary vector, and a bit of it.
AT_HWCAP = 16
AT_HWCAP2 = 26
ARM_CAPABILITIES = {"neon": (AT_HWCAP, 1), "dotprod": (AT_HWCAP, 20), "i8mm": (AT_HWCAP2, 13)}


class UnsupportedInstructions(ValueError):
    pass


@dataclass(frozen=True)
class Target:
    instructions: InstructionSet
    triple: str
    bfloat16_dot: bool = False
    on_amd: bool = False

    @property
    def features(self) -> str:
        names = NEEDS[self.instructions] + BFLOAT16_NEEDS * self.bfloat16_dot
        # Without this, LLVM splits a dot product of int16 into two instructions.
        return ",".join(f"+{name}" for name in names + ("fast-dpwssd",) * self.on_x86)

    @property
    def on_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def register_bytes(self) -> int:
        return 64 if "avx512f" in NEEDS[self.instructions] else 32 if "avx2" in NEEDS[self.instructions] else 16

    @property
    def lacks_byte_dot(self) -> bool:
        """Whether it is x86 without VNNI, which adds pairs of products of bytes in 16 bits."""
        return self.instructions in ("avx2", "avx512bw")

    @property
    def wide(self) -> bool:
        """Whether it has 32 registers of 16 lanes, which allow larger tiles."""
        return self.register_bytes == 64


def supported(*, untried: bool = False) -> list[InstructionSet]:
    features = _host_features()
    return [name for name, needs in NEEDS.items() if features.issuperset(needs) and (untried or name not in UNTRIED)]


def host_target(instructions: str | None = None) -> Target:
    """The best that this processor has, unless the argument or PALEY_CPU_INSTRUCTIONS names another."""
    choices = supported(untried=True)
    asked = instructions or os.environ.get("PALEY_CPU_INSTRUCTIONS") or supported()[0]
    chosen = next((name for name in choices if name == asked), None)
    if chosen is None:
        raise UnsupportedInstructions(
            f"PALEY_CPU_INSTRUCTIONS is {asked!r}, but this processor runs {', '.join(choices)}"
        )
    if chosen == "amx" and (refusal := _ask_for_amx()):
        raise UnsupportedInstructions(f"PALEY_CPU_INSTRUCTIONS is 'amx', but the system does not allow it: {refusal}")
    on_amd = "sse4a" in _host_features()
    # On AMD the bfloat16 dot product does twice the work of a multiply-add in the same time; on Intel it is slower.
    dot = chosen == "avx512" and on_amd and _host_features().issuperset(BFLOAT16_NEEDS)
    return Target(chosen, _triple(), bfloat16_dot=dot, on_amd=on_amd)


def _triple() -> str:
    if (platform.machine(), sys.platform) == ("x86_64", "linux"):
        return X86_LINUX
    import llvmlite.binding as llvm

    return str(llvm.get_process_triple())


@functools.cache
def _host_features() -> frozenset[str]:
    """By LLVM's names."""
    triple = _triple()
    known: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    if triple == X86_LINUX and known.get("sse2"):  # every such processor has that, so else PyTorch could not tell
        present = (name for name, value in known.items() if value is True)
        return frozenset(name.replace("fma3", "fma").replace("amx_", "amx-").replace("_", "") for name in present)
    if triple.startswith("arm64-apple"):  # LLVM cannot list them there; every such chip has these
        return frozenset(NEEDS["neon"])
    if triple.startswith("aarch64") and "linux" in triple:  # LLVM's list leaves out the dot products
        return frozenset(name for name, (entry, bit) in ARM_CAPABILITIES.items() if _auxiliary(entry) >> bit & 1)
    import llvmlite.binding as llvm

    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def _ask_for_amx() -> str | None:
    """Gives the reason for a refusal."""
    if sys.platform != "linux":
        return "it is not Linux"
    request = map(ctypes.c_long, (SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA))
    failed = ctypes.CDLL(None, use_errno=True).syscall(*request)
    return f"arch_prctl: {os.strerror(ctypes.get_errno())}" if failed else None


def _auxiliary(entry: int) -> int:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return int(getauxval(entry))
