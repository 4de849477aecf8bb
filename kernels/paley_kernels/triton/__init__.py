"""The operations as Triton kernels, for NVIDIA GPUs from Ampere on. With `TRITON_INTERPRET=1` they run on a CPU.

Kernels take their operands in named tuples. A field in capitals is a `tl.constexpr`, and a field that is None compiles
its step away.
"""

from paley_kernels.triton.backend import TritonBackend

__all__ = ["TritonBackend"]
