"""The CPU back end with its kernels compiled for Arm, and each call run under qemu-user on a copy of its tensors."""

import shutil
import subprocess
from contextlib import contextmanager

import numpy as np
import torch

from paley_kernels.cpu import CpuBackend
from paley_kernels.cpu.jit import compiler
from paley_kernels.cpu.jit.targets import Target
from paley_kernels.cpu.runtime.tape import Tape

LINKER = "aarch64-linux-gnu-gcc"
EMULATOR = "qemu-aarch64"
INSTALLED = all(map(shutil.which, (LINKER, EMULATOR)))
# Neoverse N1 lacks i8mm, so the `neon` kernels would crash on it if they used any.
PROCESSORS = {"i8mm": "max", "neon": "neoverse-n1"}
IMAGE_ADDRESS = 1 << 32
PAGE = 4096

# Its input is an image of memory that starts with the arguments. It runs the tasks of three threads in turn.
PROGRAM = f"""
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
long kernel(void *arguments, long task, long count, void *scratch);
int main(int argc, char **argv) {{
    long size = atol(argv[1]), access = PROT_READ | PROT_WRITE, private = MAP_PRIVATE | MAP_ANONYMOUS;
    void *image = mmap((void *){IMAGE_ADDRESS}, size, access, private | MAP_FIXED, -1, 0);
    void *scratch = mmap(NULL, atol(argv[2]) + 1, access, private, -1, 0);
    if (fread(image, 1, size, stdin) != size) return 1;
    long plan = kernel(image, {compiler.PLANNING}, 3, scratch);
    long tasks = plan % {compiler.ITEM}, items = plan / {compiler.ITEM};
    for (long task = 0; task < tasks; task++)
        kernel(image, items ? task * items / tasks : task, items ? (task + 1) * items / tasks : tasks, scratch);
    return fwrite(image, 1, size, stdout) != size;
}}
"""


class EmulatedBackend(CpuBackend):
    """Without experts, whose tables of addresses would have to move with the tensors."""

    def __init__(self, instructions, folder, *, exact):
        super().__init__(exact=exact, threads=1, instructions="portable")
        self.target = Target(instructions, "aarch64-unknown-linux-gnu")
        self._folder = folder
        self._programs = {}
        subprocess.run([LINKER, "-O1", "-xc", "-c", "-", "-o", folder / "main.o"], input=PROGRAM.encode(), check=True)

    @contextmanager
    def _tape(self, rows):
        tape = Tape(self._pool, self.target)
        tape.rows[0] = rows
        tape.add = self._call
        yield tape

    def _link(self, kernel, arguments):
        source, scratch_bytes = compiler.write(kernel, arguments, self.target)
        machine = compiler.machine_for(self.target)
        code, program = self._folder / "kernel.o", self._folder / str(len(self._programs))
        code.write_bytes(machine.emit_object(compiler.optimize(source, machine)))
        subprocess.run([LINKER, "-static", self._folder / "main.o", code, "-o", program], check=True)
        return program, scratch_bytes

    def _call(self, kernel, *arguments):
        slots, tensors = [], []
        key = kernel, compiler.flatten(arguments, slots, tensors)
        if key not in self._programs:
            self._programs[key] = self._link(kernel, arguments)
        program, scratch_bytes = self._programs[key]

        places, moved, size = {}, {}, PAGE
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in places:
                places[storage.data_ptr()] = size, torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
                size += (storage.nbytes() // PAGE + 2) * PAGE
            start, _ = places[storage.data_ptr()]
            moved[tensor.data_ptr()] = IMAGE_ADDRESS + start + tensor.data_ptr() - storage.data_ptr()
        image = np.zeros(size, np.uint8)
        image[:PAGE].view(np.int64)[: len(slots)] = [moved.get(slot, slot) for slot in slots]
        for start, memory in places.values():
            image[start : start + len(memory)] = memory

        command = [EMULATOR, "-cpu", PROCESSORS[self.target.instructions], program, str(size), str(scratch_bytes)]
        result = subprocess.run(command, input=image.tobytes(), stdout=subprocess.PIPE, check=True).stdout
        for start, memory in places.values():
            memory[:] = np.frombuffer(result, np.uint8, len(memory), start)
