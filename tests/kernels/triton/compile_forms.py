"""Compiles forms' matmuls at 8B sizes, and their look-ups, for a GPU that is not there. Prints the kernels as JSON.

python -m tests.kernels.triton.compile_forms 90 Q4_K Q6_K
"""

import json
import sys

import torch

from benchmarks.forms import form
from paley_kernels.triton import TritonBackend
from paley_kernels.weights import Projection
from tests.kernels.triton.compile_engine import META, describe
from tests.kernels.triton.no_gpu import NoGpu


def main(capability, *names):
    gpu = NoGpu(int(capability))
    ops = TritonBackend(META, torch.bfloat16, exact=False)
    kernels = []
    for name in names:
        with META:
            layer = ops.pack([Projection(form(name, 14336, 4096))])
            ops.embed(torch.zeros(16, dtype=torch.int32), layer)
            for rows in (1, 32, 64, 128, 512):
                ops.linear(torch.zeros(rows, 4096, dtype=ops.dtype), layer)
        kernels += [describe(kernel) | {"form": name} for kernel in gpu.kernels[len(kernels) :]]
    print(json.dumps(kernels))


if __name__ == "__main__":
    main(*sys.argv[1:])
