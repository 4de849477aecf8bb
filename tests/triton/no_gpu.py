"""A stand-in for Triton's CUDA driver. Launches compile as they would on a GPU, and are recorded instead of run.

It needs a process without TRITON_INTERPRET, and tensors on the meta device.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cached_property

import triton
from triton.backends.compiler import GPUTarget

# Streaming multiprocessors, and the bytes of shared memory that one program may use: A100, A10, L4 and H100.
GPUS = {80: (108, 166_912), 86: (72, 101_376), 89: (58, 101_376), 90: (132, 232_448)}


@dataclass(eq=False)
class Kernel:
    name: str
    shared_memory: int
    warps: int
    constants: list
    binary: bytes = b""

    def dump(self, flag):
        with tempfile.NamedTemporaryFile() as file:
            file.write(self.binary)
            file.flush()
            return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)

    @cached_property
    def resources(self):
        """REG is registers a thread, and STACK the bytes that it spills."""
        return {name: int(count) for name, count in re.findall(r"(REG|STACK):(\d+)", self.dump("-res-usage"))}


class NoGpu:
    def __init__(self, capability):
        self.capability, self.utils = capability, self
        self.kernels, self.launches = [], []
        triton.runtime.driver.set_active(self)

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps compiled kernels by device

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        processors, shared_memory = GPUS[device]
        return {"multiprocessor_count": processors, "max_shared_mem": shared_memory}

    def launcher_cls(self, source, metadata):
        kernel = Kernel(metadata.name, metadata.shared, metadata.num_warps, list(source.constants.values()))
        self.kernels.append(kernel)

        def launch(*arguments):
            grid = arguments[:3]
            assert all(0 < size <= most for size, most in zip(grid, (2**31 - 1, 65535, 65535), strict=True)), grid
            self.launches.append(kernel)

        return launch

    def load_binary(self, name, binary, shared_memory, device):
        self.kernels[-1].binary = binary
        return 1, 1, 0, 0, 1024

    def unload_module(self, module):
        pass
