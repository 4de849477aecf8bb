"""What only a GPU can show: its own arithmetic, races, graph replays and large addresses."""

from functools import partial
from statistics import fmean

import torch

from benchmarks import cases, forms, mixer_cases, workloads
from benchmarks.gpu_bench import ENGINES
from paley_kernels.operands import Attention
from paley_kernels.weights import Projection

CASES = cases.CASES | forms.CASES | mixer_cases.CASES
OTHER_TYPES = ("split product", "product fp4-g16", "product fp8-g32", "rotation factored", "attention long", "experts")
TINY_CASES = ("product int4-g128", "attention fp8 cache", "sampling")
# The mean distance of log-probabilities. Rounded activations flip on differences in the last bit.
ENGINE_LIMITS = {
    "w4a16": 0.05,
    "bf16": 0.05,
    "quip": 0.05,
    "fp8": 0.2,
    "experts": 0.1,
    "hybrid": 0.05,
    "invariant": 0.05,
}


def checks(bench):
    for name in ["w4a16"] if bench.tiny else ENGINES:  # they take longest, so they start first
        yield f"engine {name} against the reference", partial(whole_engine, bench, name)
    for name in TINY_CASES if bench.tiny else CASES:
        yield f"{name}, bfloat16", partial(operation, bench, CASES[name], torch.bfloat16)
    for name in OTHER_TYPES[:1] if bench.tiny else OTHER_TYPES:
        for dtype in (torch.float16, torch.float32):
            yield f"{name}, {str(dtype).removeprefix('torch.')}", partial(operation, bench, CASES[name], dtype)
    layer = Attention(8, 8, 128, 0.09)
    first_page = 3 if bench.tiny else 2**31 // (16 * layer.kv_heads * layer.head_size)
    far = partial(cases.attention, layer=lambda _: layer, first_page=first_page, longest=20 if bench.tiny else 300)
    yield "a cache past 2^31 elements", partial(operation, bench, far, torch.bfloat16)
    yield "split sums repeat bit for bit", partial(repeatable, bench)


def operation(bench, case, dtype):
    excess = cases.excess(case, bench.backend(dtype))
    return {"ok": excess <= 1, "error_over_limit": round(excess, 3)}


def repeatable(bench):
    """A race between the programs that share a sum would leave one input's result in the next one's."""
    ops, (outputs, inputs) = bench.backend(), bench.matmul_shapes()[-1]
    linear = ops.pack([Projection(cases.matrix(ops, outputs, inputs, "int4", 128))])
    layer, length = Attention(8, 2, 128, 0.09), 40 if bench.tiny else 4000
    cache = ops.allocate_cache(layer, 256, 16, ops.dtype)
    cache.keys.normal_()
    cache.values.normal_()
    step = cases.step_of({0: (length, 1)}, torch.arange(256, dtype=torch.int32, device=bench.device)[None])
    operands = [(cases.normal(ops, 16, inputs), cases.normal(ops, 1, 12 * 128)) for _ in range(2)]

    def run(x, qkv):
        return torch.cat([ops.linear(x, linear).flatten(), ops.attention(qkv, layer, cache, step).flatten()])

    first = [run(*pair) for pair in operands]
    rounds = 1 if bench.tiny else 2000
    differing = sum((run(*operands[turn % 2]) != first[turn % 2]).any() for turn in range(2 * rounds))
    return {"ok": not differing and not ops.context.counters.any(), "differing_runs": int(differing)}


def whole_engine(bench, name):
    """Steps run on graphs, whose lengths and batch keep changing. The reference scores the text afresh, in float32.

    Its layers are as wide as the timed engine's, so it leaves that one's kernels in Triton's cache.
    """
    shapes = workloads.SHAPES[:3] if bench.tiny else [*workloads.SHAPES, (120, 40), (700, 24), (2000, 12)]
    sizes = {"num_hidden_layers": 4 if name == "hybrid" else 1 if name == "experts" else 2, "vocab_size": 32000}
    options = {"max_num_seqs": 16, "max_num_batched_tokens": 64 if bench.tiny else 1024, "num_gpu_blocks_override": 512}
    engine = bench.engine(name, sizes, **options)
    replayed = engine.runner.graphs is not None
    answers = workloads.generate(engine, shapes)
    engine.close()
    texts = [workloads.prompt(length, seed) + answers[seed][0] for seed, (length, _) in enumerate(shapes)]
    expected = workloads.score(bench.engine(name, sizes, **options, kernels="reference", dtype="float32"), texts)
    pairs = zip(answers, expected, strict=True)
    error = fmean(abs(a - b) for (_, ours), all_ in pairs for a, b in zip(ours, all_[-len(ours) :], strict=True))
    return {"ok": error <= ENGINE_LIMITS[name] and replayed == bench.on_gpu, "mean_error": error, "graphs": replayed}
