"""A stand-in for Triton's CUDA driver. Launches compile as they would on a GPU, and are recorded instead of run.

It needs a process without TRITON_INTERPRET, and tensors on the meta device.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cached_property

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

# Streaming multiprocessors, and the bytes of shared memory that one program may use.
GPUS = {
    80: (108, 166_912),  # A100
    86: (72, 101_376),  # A10
    89: (58, 101_376),  # L4
    90: (132, 232_448),  # H100
    100: (148, 232_448),  # B200
    120: (170, 101_376),  # RTX 5090
}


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


def overwritten_operands(listing):
    """The instructions that write a register which one of Hopper's asynchronous products may have yet to read."""
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?) ?;", listing)}
    path = []
    for at, text in code.items():  # twice round each loop
        path.append(text)
        if jump := re.match(r"BRA\b.*0x(\w+)", text):
            path += [code[earlier] for earlier in range(int(jump[1], 16), at, 16)]
    found, groups = [], [set()]  # the registers of each group in flight, then of the group that is still open
    for text in path:
        if product := re.match(r"\w+GMMA\S* R\w+, (?:R(\d+))?", text):
            groups[-1] |= set(range(int(product[1]), int(product[1]) + 4)) if product[1] else set()
            groups += [set()] if "gsb0" in text else []
        elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", text):
            groups = groups[-1 - int(wait[1], 16) :]
        elif (write := re.match(r"\S+ (?:P\w+, )?R(\d+)", text)) and any(int(write[1]) in group for group in groups):
            found.append(text)
    return found


def leaves(arguments):
    return [leaf for each in arguments for leaf in (leaves(each) if isinstance(each, tuple) else [each])]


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
            assert all(leaf.is_meta for leaf in leaves(arguments) if isinstance(leaf, Tensor)), "a tensor on the host"
            self.launches.append(kernel)

        return launch

    def load_binary(self, name, binary, shared_memory, device):
        self.kernels[-1].binary = binary
        return 1, 1, 0, 0, 1024

    def unload_module(self, module):
        pass
