"""The four matmuls of a Llama-3.1-8B layer in each form of weight: their memory, and their speed for 1 and 256 rows.

python -m benchmarks.cpu_forms [FORM...]

Forms take turns, so no weights are left in the processor's caches. PALEY_CPU_INSTRUCTIONS picks the instruction set.
"""

import sys
from functools import partial
from statistics import median

import torch
from gguf import GGML_QUANT_SIZES

from benchmarks.cpu_bandwidth import seconds
from benchmarks.forms import form
from paley_kernels.cpu import CpuBackend
from paley_kernels.weights import PER_GROUP, Codes, Projection

SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
WEIGHTS = sum(outputs * inputs for outputs, inputs in SHAPES)
NAMES = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "Q4_0", "IQ4_XS", "int3", "HQQ axis 0", "fp8", "bfloat16")
GGML_BYTES = {kind.name: size / block for kind, (block, size) in GGML_QUANT_SIZES.items()}  # of a weight
PROMPT = 256
ROUNDS = {1: 21, PROMPT: 3}


def matrix(name, outputs, inputs):
    if name not in ("fp8", "bfloat16"):
        return form(name, outputs, inputs)
    some_rows = torch.randn(256, inputs)
    if name == "bfloat16":
        return some_rows.bfloat16().repeat(outputs // 256, 1)
    codes = (some_rows * 60).to(torch.float8_e4m3fn).view(torch.uint8).repeat(outputs // 256, 1)
    return Codes("fp8", codes, torch.rand(outputs, 1), inputs)


def stored_bytes(name, weight):
    if isinstance(weight, torch.Tensor):
        return weight.nbytes
    if name in GGML_BYTES:
        return weight.codes.numel() * GGML_BYTES[name]
    return weight.codes.numel() * weight.bits / 8 + sum(weight.changed(PER_GROUP, lambda table: table.nbytes).values())


class Layer:
    def __init__(self, ops, name):
        weights = [matrix(name, *shape) for shape in SHAPES]
        linears = [ops.pack([Projection(weight)]) for weight in weights]
        inputs = [torch.randn(PROMPT, linear.inputs) for linear in linears]
        self.stored = sum(stored_bytes(name, weight) for weight in weights)
        self.held = sum(linear.nbytes for linear in linears)
        self.replay = ops.record(lambda _: list(map(ops.linear, inputs, linears))[-1], PROMPT)
        self.seconds = {rows: [] for rows in ROUNDS}
        self._operands = inputs, linears


def main(*names):
    ops = CpuBackend(exact=False, threads=torch.get_num_threads())
    layers = {name: Layer(ops, name) for name in names or NAMES}
    for rows, rounds in ROUNDS.items():
        for layer in [*layers.values()] * rounds:
            layer.seconds[rows].append(seconds(partial(layer.replay, rows)))
    print(f"{ops.target.instructions}: form, bits a weight, memory / stored, ms and GB/s for 1 row, ms for {PROMPT}")
    for name, layer in layers.items():
        one, many = (median(layer.seconds[rows]) for rows in ROUNDS)
        memory = f"{8 * layer.held / WEIGHTS:6.2f} {layer.held / layer.stored:5.2f}"
        print(f"{name:12} {memory} {1e3 * one:6.2f} {layer.held / one / 1e9:5.1f} {1e3 * many:6.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
