"""Compiles one form's matmul at 8B sizes, and its look-up, for a GPU that is not there. Prints the kernels as JSON.

python -m tests.kernels.triton.compile_forms 90 Q4_K
"""

import json
import sys

import torch

from benchmarks.forms import form
from paley_kernels.triton import TritonBackend
from paley_kernels.weights import Projection
from tests.kernels.triton.compile_engine import META, describe
from tests.kernels.triton.no_gpu import NoGpu


def main(capability, name):
    gpu = NoGpu(int(capability))
    ops = TritonBackend(META, torch.bfloat16, exact=False)
    with META:
        layer = ops.pack([Projection(form(name, 14336, 4096))])
        ops.embed(torch.zeros(16, dtype=torch.int32), layer)
        for rows in (1, 32, 64, 128, 512):
            ops.linear(torch.zeros(rows, 4096, dtype=ops.dtype), layer)
    print(json.dumps([describe(kernel) for kernel in gpu.kernels]))


if __name__ == "__main__":
    main(*sys.argv[1:])
