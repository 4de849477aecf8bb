"""What the parts of gpu.py share: the device, dummy models and the clock."""

import json
import tempfile
import time
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch

from benchmarks import configs
from benchmarks.gpu_workers import take_gpu
from paley.core.engine import Engine
from paley.options import EngineOptions
from paley_kernels.triton import TritonBackend

COLD_BYTES = 200_000_000  # four times the L2 cache of an H100
W4A16 = configs.config("w4a16")
# The engines that are checked and timed, the most telling first: each one's config and options.
ENGINES = {
    "w4a16": (W4A16, {}),
    "bf16": (configs.config("bf16"), {}),
    "quip": (configs.config("quip"), {}),
    "hybrid": (W4A16 | configs.QWEN_3_5_9B, {}),
    "experts": (configs.config("experts", num_hidden_layers=8), {}),
    "invariant": (W4A16, {"batch_invariant": True}),
    "fp8": (configs.config("fp8"), {}),
}
TINY_HYBRID = {
    "num_hidden_layers": 4,
    "linear_num_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_value_head_dim": 32,
}


class Bench:
    def __init__(self, tiny, table):
        self.tiny, self.table = tiny, table
        self.on_gpu = torch.cuda.is_available()
        self.device = torch.device("cuda" if self.on_gpu else "cpu")
        self.sizes = {**configs.LLAMA_8B, **(configs.TINY if tiny else {})}

    def backend(self, dtype=torch.bfloat16, target=None):
        return TritonBackend(self.device, dtype, exact=dtype == torch.float32, target=target)

    def engine(self, name, sizes, **options):
        with tempfile.TemporaryDirectory() as folder:
            config, own_options = ENGINES[name]
            config = config | (configs.TINY | (TINY_HYBRID if name == "hybrid" else {}) if self.tiny else sizes)
            options = options if options.get("kernels") == "reference" else own_options | options
            Path(folder, "config.json").write_text(json.dumps(config), encoding="utf-8")
            options = {"load_format": "dummy", "kernels": "triton", "dtype": "bfloat16", "threads": 1, **options}
            return Engine(EngineOptions(folder, **options), overlap=True, grammars=False)

    def matmul_shapes(self):
        """A layer's four, as (outputs, inputs)."""
        width, wide, size = (self.sizes[key] for key in ("hidden_size", "intermediate_size", "head_dim"))
        qkv = (self.sizes["num_attention_heads"] + 2 * self.sizes["num_key_value_heads"]) * size
        return [(qkv, width), (width, width), (2 * wide, width), (width, wide)]

    def copies(self, nbytes):
        """How many copies of an operand a timing must take turns on, so that none is found in the L2 cache."""
        return 1 if self.tiny else min(COLD_BYTES // nbytes + 1, 32)

    def microseconds(self, calls):
        """The mean time of one of `calls`. They are replayed in a graph, so Python takes no part in it."""

        def run_all():
            for call in calls:
                call()

        began = time.perf_counter()
        run_all()
        if not self.on_gpu:
            return (time.perf_counter() - began) * 1e6 / len(calls)
        take_gpu()
        rounds, graph = -(-16 // len(calls)), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):  # `torch.cuda.graph` would empty the allocator's cache each time
            calls[0]()  # a library may set up each stream that it meets
            graph.capture_begin()
            try:
                for _ in range(rounds):
                    run_all()
            finally:
                graph.capture_end()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
        for mark in marks:  # the first replay is not timed, so the GPU never waits for the next
            graph.replay()
            mark.record()
        marks[-1].synchronize()
        return median(start.elapsed_time(end) for start, end in pairwise(marks)) * 1e3 / (rounds * len(calls))

    @cached_property
    def stream(self):
        return torch.cuda.Stream()
