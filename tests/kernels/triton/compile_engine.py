"""Compiles a model's kernels for a GPU that is not there, and prints what they are like as JSON.

python -m tests.kernels.triton.compile_engine 90 w4a16
"""

import json
import random
import sys
from pathlib import Path

import torch

from benchmarks import cases, configs
from paley.checkpoint import Checkpoint
from paley.execution import warmup
from paley.execution.memory import Capacity
from paley.execution.runner import Runner
from paley.execution.state import RequestState
from paley.messages import Request
from paley.models import load_model
from paley.options import EngineOptions
from paley.params import SamplingParams
from paley.sampling.sampler import Sampling
from paley.scheduling.sequence import Chunk
from paley_kernels.triton import TritonBackend
from tests.kernels.triton.no_gpu import NoGpu, overwritten_operands

LAYERS = 2
META = torch.device("meta")


def launch(runner, counts, start):
    sampling = Sampling(Request(0, [0], SamplingParams()), seed=0)
    sequences = [
        RequestState(0, [0] * (start + n), 8192, (0, 0), slot=slot, pages=[0], sampling=sampling)
        for slot, n in enumerate(counts)
    ]
    runner.launch([Chunk(s, start, n, samples=True) for s, n in zip(sequences, counts, strict=True)])


def run_model(gpu, name):
    """Meta tensors hold no values, so this also fails if a step reads one on the host."""
    ops = TritonBackend(META, torch.bfloat16, exact=False)
    options = EngineOptions("dummy", load_format="dummy")
    model = load_model(Checkpoint(Path("dummy"), configs.config(name, num_hidden_layers=LAYERS)), ops, options)
    cache_dtype = cases.FP8 if model.cache_specs[0].rounds_cache_to_fp8 else ops.cache_dtype
    runner = Runner(model, ops, Capacity(8192, 4096, 256, 256, 1000, 16, cache_dtype), overlap=True)
    warmup.run_every_size(runner)
    warmed = len(gpu.kernels)

    rng, most_launches = random.Random(0), 0
    for batch in (1, 2, 3, 7, 16, 17, 33, 100, 255):
        launch(runner, [1] * batch, rng.randrange(4000))
        before = len(gpu.launches)
        model.forward(runner.inputs.step(batch), runner.caches)
        most_launches = max(most_launches, len(gpu.launches) - before - 1)  # but for the embedding
        for budget in (batch + 9, 600, 4096):
            launch(runner, [rng.randint(1, budget // batch) for _ in range(batch)], rng.randrange(4000))
    return {"launches_a_layer": most_launches / LAYERS, "compiled_late": len(gpu.kernels) - warmed}


def run_cases(dtype):
    for case in cases.CASES.values():
        cases.run(case, TritonBackend(META, dtype, exact=dtype == torch.float32))
    return {}


def describe(kernel):
    code = kernel.dump("-sass") if kernel.name in ("_matmul", "_attend") else ""
    code = code.replace(".LTC128B", "")  # a prefetch hint, which Ampere's listing puts before a load's width
    return {
        "name": kernel.name,
        "constants": str(kernel.constants),
        "registers": kernel.resources["REG"],
        "spilled_bytes": kernel.resources["STACK"],
        "shared_memory": kernel.shared_memory,
        "overwritten_operands": overwritten_operands(code),
        "instructions": [name for name in ("HMMA", "IMMA", "HGMMA", "IGMMA", "QGMMA", "BYPASS.128") if name in code],
    }


def main(capability, name):
    gpu = NoGpu(int(capability))
    report = run_model(gpu, name) if name in configs.CHANGES else run_cases(getattr(torch, name))
    print(json.dumps({**report, "kernels": [describe(kernel) for kernel in gpu.kernels]}))


if __name__ == "__main__":
    with torch.inference_mode():
        main(*sys.argv[1:])
