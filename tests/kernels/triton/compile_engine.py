"""Compiles a model's kernels for a GPU that is not there, and prints what they are like as JSON.

python -m tests.kernels.triton.compile_engine 90 w4a16
"""

import json
import random
import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from time import process_time
from timeit import repeat
from unittest.mock import patch

import torch

from benchmarks import cases, configs, mixer_cases
from benchmarks.gpu_timings import projection_of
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
from paley_kernels.operands import Activation, Attention, HeadSteps, Routing
from paley_kernels.triton import TritonBackend
from paley_kernels.triton.routing import route
from tests.kernels.triton.no_gpu import NoGpu, overwritten_operands

LAYERS = 2
META = torch.device("meta")


def chunks_of(counts, start, draft=()):
    sampling = Sampling(Request(0, [0], SamplingParams()), seed=0)
    sequences = [
        RequestState(0, [0] * (start + n), 8192, (0, 0), slot=slot, pages=[0], sampling=sampling)
        for slot, n in enumerate(counts)
    ]
    return [Chunk(s, start, n, samples=True, draft=list(draft)) for s, n in zip(sequences, counts, strict=True)]


def launch(runner, counts, start):
    runner.launch(chunks_of(counts, start))


def replay_steps(gpu, runner):
    """For each kind of step: the launches that Python still makes for the forward pass, and its time on the host."""

    def record(program):
        result = program()
        return lambda: result

    with patch("paley_kernels.triton.graphs.cuda_recorder", lambda: record):
        runner.record_graphs()
    steps = {
        "decode": chunks_of([1] * 32, 500),
        "prompt": chunks_of([1000], 0),
        "mixed": chunks_of([1] * 32 + [300], 500),
        "speculative": chunks_of([1] * 4, 500, draft=[0] * 7),
    }
    for chunk in steps["decode"] + steps["mixed"][:-1]:
        chunk.sequence.tokens.pop()  # as in an overlapped step, whose newest tokens are still on the device
    report = {}
    for kind, chunks in steps.items():
        before = len(gpu.launches)
        seconds = repeat(partial(runner.forward, chunks), timer=process_time, number=1, repeat=20)
        report[kind] = {"launches": len(gpu.launches) - before, "forward_ms": round(1e3 * median(seconds), 2)}
        seconds = repeat(partial(runner.launch, chunks), timer=process_time, number=1, repeat=20)
        report[kind]["with_sampling_ms"] = round(1e3 * median(seconds), 2)
    return report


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
    late = len(gpu.kernels) - warmed
    return {"launches_a_layer": most_launches / LAYERS, "compiled_late": late, "replays": replay_steps(gpu, runner)}


def run_cases(dtype):
    for case in (cases.CASES | mixer_cases.CASES).values():
        cases.run(case, TritonBackend(META, dtype, exact=dtype == torch.float32))
    return {}


def run_mixers(gpu):
    """At the sizes of Qwen3.5, Nemotron-H, LFM2, Gemma 4, gpt-oss, MiniMax and DeepSeek V3."""
    ops = TritonBackend(META, torch.bfloat16, exact=False)
    normal, norm, rope, vector = (partial(make, ops) for make in (cases.normal, cases.norm, cases.rope, cases.vector))
    recurrent = [
        mixer_cases.scan(ops, "delta", 32, 16, 128, 128),
        mixer_cases.scan(ops, "mamba", 128, 8, 128, 64, norm_group=1024),
        mixer_cases.convolution(ops, 2048, taps=3, gated=True),
    ]
    spanning = [HeadSteps(norm(heads * 128), norm_spans_heads=True) for heads in (48, 8)]
    attention = [
        Attention(16, 2, 256, 0.1, rope(64), query=HeadSteps(norm(256)), key=HeadSteps(norm(256)), gated=True),
        Attention(32, 4, 512, 1.0, rope(512), key=HeadSteps(norm(512)), value_norm=norm(512), keys_as_values=True),
        Attention(8, 1, 256, 1.0, rope(256), window=512, read_only=True),
        Attention(64, 8, 64, 0.1, rope(64), window=128, sinks=vector(64)),
        Attention(48, 8, 128, 0.1, rope(64), query=spanning[0], key=spanning[1]),
        Attention(128, 1, 576, 0.1, rope(64, interleaved=True), latent=512),
    ]
    routing = Routing(8, True, cases.SWIGLU, "sigmoid", vector(256), groups=8, top_groups=4)
    adapters = mixer_cases.low_ranks(ops, 4096, (4096, 1024, 1024), [(16, 64)] * 3, torch.int8)

    def run(counts):
        step = cases.step_of({slot: (9, count) for slot, count in enumerate(counts)}, normal(9, 64, dtype=torch.int32))
        step, rows = replace(step, state_reads=step.slots, state_writes=step.slots), sum(counts)
        for layer in recurrent:
            x = normal(rows, mixer_cases.input_width(layer))
            mixer_cases.recur(ops, x, layer, ops.allocate_states(layer.state, 9), step)
        for layer in attention:
            cache = ops.allocate_cache(layer, 64, 16, ops.dtype)
            ops.attention(normal(rows, sum(layer.input_widths)), layer, cache, step)
        ops.adapt(normal(rows, 6144), normal(rows, 4096), adapters, step.slots)
        ops.multiply_heads(normal(rows, 128 * 192), normal(128, 128, 512))
        ops.multiply(normal(rows, 2048), normal(rows, 1), before=Activation("sigmoid"), residual=normal(rows, 2048))
        route(ops.context, normal(rows, 256, dtype=torch.float32), routing, step.slots)

    for counts in ([1], [32]):
        run(counts)
    warmed = len(gpu.kernels)
    for counts in ([1, 1, 1], [5, 1], [40, 17, 2]):
        run(counts)
    return {"compiled_late": len(gpu.kernels) - warmed}


def run_layer():
    """The kernels that depend most on the architecture, at 8B sizes, in a tenth of the time of a whole model."""
    ops = TritonBackend(META, torch.bfloat16, exact=False)
    for form, sizes in {"w4a16": (1, 128, 4096), "w16a16": (128,), "w8a8": (128,), "fp8": (128,)}.items():
        with META:
            layer = ops.pack([projection_of(ops, form, 4096, 4096)])
            for rows in sizes:
                ops.linear(torch.zeros(rows, 4096, dtype=ops.dtype), layer)
    ops.sample(*(cases.normal(ops, 1, width, dtype=torch.float32) for width in (128_256, 5)))
    heads = Attention(32, 8, 128, 0.1)
    invariant = TritonBackend(META, torch.bfloat16, exact=False, batch_invariant=True)
    for backend, rows in ((ops, 1), (ops, 32), (invariant, 1)):
        step = cases.step_of({0: (9, rows)}, cases.normal(ops, 9, 64, dtype=torch.int32))
        backend.attention(cases.normal(ops, rows, 6144), heads, ops.allocate_cache(heads, 64, 16, ops.dtype), step)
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
        "instructions": sorted(set(re.findall(r"\b\w*[HIQ]G?MMA|BYPASS\.128", code))),
    }


def main(capability, name):
    gpu = NoGpu(int(capability))
    if name == "mixers":
        report = run_mixers(gpu)
    elif name == "layer":
        report = run_layer()
    else:
        report = run_model(gpu, name) if name in configs.CHANGES else run_cases(getattr(torch, name))
    print(json.dumps({**report, "kernels": [describe(kernel) for kernel in gpu.kernels]}))


if __name__ == "__main__":
    with torch.inference_mode():
        main(*sys.argv[1:])
