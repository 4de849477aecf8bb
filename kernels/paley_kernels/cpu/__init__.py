"""SIMD kernels, written in Python and compiled by LLVM for this processor. Activations are always float32."""

from paley_kernels.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
