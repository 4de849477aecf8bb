"""Times of the kernels beside their peers, and of the engine, at the sizes of Llama-3.1-8B."""

import time
from dataclasses import replace
from functools import cache, partial
from itertools import product
from statistics import median

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import cases, workloads
from benchmarks.gpu_bench import ENGINES
from benchmarks.gpu_workers import take_gpu
from paley.messages import Request
from paley.params import SamplingParams
from paley_kernels.operands import Attention
from paley_kernels.weights import Projection

# The weights and the rounding of activations of each form that is timed.
FORMS = {
    "w4a16": ("int4-g128", None),
    "hqq": ("int4-g64-zero", None),
    "w8a16": ("int8-g128", None),
    "w16a16": ("bfloat16", None),
    "w8a8": ("int8-row", "int8"),
    "fp8": ("fp8-row", "fp8"),
}
ROUNDS = 3  # of each load on an engine


def kernels(bench):
    for rows in (16,) if bench.tiny else (16, 1, 512, 128, 256, 64, 4096):
        yield f"a layer's matmuls, {rows} rows", partial(matmuls, bench, rows)
    for batch, length in [(2, 32)] if bench.tiny else [(16, 8192), (1, 512), (1, 32768), (128, 2048)]:
        yield f"decode attention, {batch} x {length}", partial(attention, bench, batch, length, 1)
    yield "attention in a mixed step", partial(mixed_attention, bench)
    for length in (32,) if bench.tiny else (512, 4096):
        yield f"prefill attention, {length}", partial(attention, bench, 1, length, length)
    for rows in (1,) if bench.tiny else (1, 512):
        yield f"Hadamard, {rows} rows", partial(hadamard, bench, rows)
    yield "sampling", partial(sampling, bench)


def engine(bench):
    for name in ("w4a16",) if bench.tiny else ENGINES:
        yield name, partial(serve, bench, name)


def projection_of(ops, form, outputs, inputs):
    weights, rounding = FORMS[form]
    with ops.device:  # the host would take seconds to draw them
        matrix = cases.matrix(ops, outputs, inputs, **cases.FORMS[weights])
    return Projection(matrix, input_rounding=cases.ROUNDINGS.get(rounding))


@cache
def layers_of(bench, form, outputs, inputs):
    """Copies of one packed layer, which together outweigh the L2 cache."""
    ops = bench.backend()
    part = projection_of(ops, form, outputs, inputs)
    first = ops.pack([part])
    return [first, *(ops.pack([part]) for _ in range(bench.copies(first.nbytes) - 1))]


def time_form(bench, ops, form, rows, outputs, inputs):
    x = torch.randn(rows, inputs, dtype=ops.dtype, device=ops.device)
    return bench.microseconds([partial(ops.linear, x, layer) for layer in layers_of(bench, form, outputs, inputs)])


def cublas(x, outputs, inputs):
    return partial(F.linear, x, x.new_empty(outputs, inputs).normal_())


def tinygemm(x, outputs, inputs):
    codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=x.device)
    packed = torch.ops.aten._convert_weight_to_int4pack(codes, 8)
    return partial(torch.ops.aten._weight_int4pack_mm, x, packed, 128, x.new_ones(inputs // 128, outputs, 2))


def gemlite(x, outputs, inputs):
    from gemlite import DType, GemLiteLinear

    layer = GemLiteLinear(4, 128, inputs, outputs, input_dtype=DType.BF16, output_dtype=DType.BF16)
    groups = x.new_ones(outputs * inputs // 128, 1)
    layer.pack(torch.randint(16, (outputs, inputs), dtype=torch.uint8, device=x.device), groups, groups, None)
    return partial(layer, x)


def int8_mm(x, outputs, inputs):
    return partial(torch._int_mm, x.to(torch.int8), x.new_empty(outputs, inputs).normal_().to(torch.int8).T)


def fp8_mm(x, outputs, inputs):
    weight, one = x.new_empty(outputs, inputs).normal_().to(cases.FP8), x.new_ones((), dtype=torch.float32)
    return partial(torch._scaled_mm, x.to(cases.FP8), weight.T, one, one, out_dtype=x.dtype, use_fast_accum=False)


def peer_time(measure):
    """A peer may not be installed, or may lack this device or size."""
    try:
        return round(measure(), 2)
    except Exception as error:
        return f"unavailable: {str(error)[:80]}"


def matmuls(bench, rows):
    ops, shapes = bench.backend(), bench.matmul_shapes()
    for form, (outputs, inputs) in product(FORMS, shapes):  # compiles before it holds up the other cases
        ops.linear(cases.normal(ops, rows, inputs), layers_of(bench, form, outputs, inputs)[0])
    times = {form: round(sum(time_form(bench, ops, form, rows, *shape) for shape in shapes), 2) for form in FORMS}

    def total(peer, bits):
        copies = (range(bench.copies(outputs * inputs * bits // 8)) for outputs, inputs in shapes)
        calls = ([peer(cases.normal(ops, rows, s[1]), *s) for _ in n] for s, n in zip(shapes, copies, strict=True))
        return sum(map(bench.microseconds, calls))

    times["cublas"] = round(total(cublas, 16), 2)
    for peer, bits in ((tinygemm, 4), (gemlite, 4), (int8_mm, 8), (fp8_mm, 8)):
        times[peer.__name__] = peer_time(partial(total, peer, bits))
    return {"microseconds": times, "w4a16_speed_over_cublas": round(times["cublas"] / times["w4a16"], 2)}


def attention(bench, batch, length, new):
    """Our time includes writing the new keys and values. The peer reads contiguous ones."""
    ops, sizes = bench.backend(), bench.sizes
    heads, kv_heads, size = sizes["num_attention_heads"], sizes["num_key_value_heads"], sizes["head_dim"]
    layer, pages = Attention(heads, kv_heads, size, size**-0.5), batch * length // 16
    nbytes = pages * ops.page_bytes(layer, 16, ops.dtype)
    caches = [ops.allocate_cache(layer, pages, 16, ops.dtype) for _ in range(bench.copies(nbytes))]
    stores = [[store.normal_().view(batch, kv_heads, length, size) for store in (c.keys, c.values)] for c in caches]
    table = torch.randperm(pages).to(bench.device, torch.int32).view(batch, -1)
    step = cases.step_of(dict.fromkeys(range(batch), (length - new, new)), table)
    qkv, queries = (
        cases.normal(ops, batch * new, (heads + 2 * kv_heads) * size),
        cases.normal(ops, batch, heads, new, size),
    )
    ours = bench.microseconds([partial(ops.attention, qkv, layer, cache, step) for cache in caches])

    def sdpa(backend):
        attend = partial(F.scaled_dot_product_attention, queries, is_causal=new > 1, enable_gqa=True)
        with sdpa_kernel(backend):
            return bench.microseconds([partial(attend, *pair) for pair in stores])

    peers = {"sdpa_flash": SDPBackend.FLASH_ATTENTION, "sdpa_cudnn": SDPBackend.CUDNN_ATTENTION}
    times = {"paley": round(ours, 2), **{name: peer_time(partial(sdpa, way)) for name, way in peers.items()}}
    source = torch.zeros(1 << (16 if bench.tiny else 29), dtype=torch.uint8, device=bench.device)
    bandwidth = 2 * len(source) / bench.microseconds([partial(torch.empty_like(source).copy_, source)])
    return {"microseconds": times} | ({"of_copy_bandwidth": round(nbytes / ours / bandwidth, 3)} if new == 1 else {})


def mixed_attention(bench):
    """Streams, of which one is long, beside a prompt's chunk: in one step, and in two."""
    ops, sizes = bench.backend(), bench.sizes
    layer = Attention(sizes["num_attention_heads"], sizes["num_key_value_heads"], sizes["head_dim"], 0.09)
    lengths, chunk = ([8, 30], 8) if bench.tiny else ([2048] * 31 + [16383], 256)
    width = max(lengths) // 16 + 1
    table = torch.randperm((len(lengths) + 1) * width).to(bench.device, torch.int32).view(-1, width)
    cache = ops.allocate_cache(layer, table.numel(), 16, ops.dtype)
    cache.keys.normal_()
    cache.values.normal_()
    streams, prompt = {slot: (length, 1) for slot, length in enumerate(lengths)}, {len(lengths): (0, chunk)}

    def microseconds(spans):
        step = cases.step_of(spans, table)
        qkv = cases.normal(ops, len(step.tokens), sum(layer.input_widths))
        return round(bench.microseconds([partial(ops.attention, qkv, layer, cache, step)]), 2)

    steps = {"mixed": streams | prompt, "streams": streams, "prompt": prompt}
    return {"microseconds": {name: microseconds(spans) for name, spans in steps.items()}}


def hadamard(bench, rows):
    """What a rotation adds to the norm and the matmul beside it."""
    ops, width = bench.backend(), bench.sizes["hidden_size"]
    x, norm, plain = (
        cases.normal(ops, rows, width),
        cases.norm(ops, width),
        cases.matrix(ops, width, width, "int4", 128),
    )
    block, whole, part = cases.rotation(ops, 128), cases.rotation(ops, width), Projection(plain)
    parts = {
        "none": part,
        "input_128": replace(part, input_rotation=block),
        "input_whole": replace(part, input_rotation=whole),
        "input_and_output_128": replace(part, input_rotation=block, output_rotation=block),
    }
    calls = {name: partial(ops.linear, x, ops.pack([part]), before=norm) for name, part in parts.items()}
    calls |= {"clone": x.clone, "rms_norm": partial(F.rms_norm, x, [width]), "dense": cublas(x, width, width)}
    return {"microseconds": {name: round(bench.microseconds([call]), 2) for name, call in calls.items()}}


def sampling(bench):
    ops = bench.backend()
    logits = 3 * cases.normal(ops, 1, bench.sizes["vocab_size"], dtype=torch.float32)
    ways = {"greedy": [0, 0, 1, 0, 0.5], "plain": [1, 0, 1, 0, 0.5], "top_k_top_p": [0.7, 50, 0.9, 0, 0.5]}
    calls = {name: partial(ops.sample, logits, logits.new_tensor([way])) for name, way in ways.items()}
    return {"microseconds": {name: round(bench.microseconds([call]), 2) for name, call in calls.items()}}


def serve(bench, name):
    """With no guesses: dummy weights repeat themselves, so they would all be right."""
    began = time.perf_counter()
    engine = bench.engine(
        name, {}, enable_prefix_caching=False, speculative_config="none", num_gpu_blocks_override=4096
    )
    result = {"start_seconds": round(time.perf_counter() - began, 1)}
    take_gpu()

    def seconds(batch, length, new):
        params = SamplingParams(max_tokens=new, temperature=0, ignore_eos=True)
        requests = [Request(number, workloads.prompt(length, number), params) for number in range(batch)]
        began = time.perf_counter()
        workloads.finish(engine, requests)
        return time.perf_counter() - began

    new, long = (2, 32) if bench.tiny else (128, 4096)
    loads = {f"tokens_a_second_{n}_streams": (n * new, n, 8, new) for n in ((2,) if bench.tiny else (1, 32, 256))}
    for key, (tokens, *load) in (loads | {"prefill_tokens_a_second": (2 * long, 2, long, 1)}).items():
        rates = [round(tokens / seconds(*load), 1) for _ in range(1 if bench.tiny else ROUNDS)]
        result |= {key: median(rates), f"{key}_range": [min(rates), max(rates)]}
    return result | under_arrivals(engine, *((2, 8, 3) if bench.tiny else (128, 500, 128)))


def under_arrivals(engine, requests, length, new):
    """A request comes at every second step, so half of the steps mix a prompt with the streams."""
    params = SamplingParams(max_tokens=new, top_p=0.9, ignore_eos=True)
    queue = [Request(number, workloads.prompt(length, number), params) for number in range(requests)]
    steps, tokens = [], 0
    while queue or engine.busy:
        began = time.perf_counter()
        if queue and len(steps) % 2 == 0:
            engine.submit(queue.pop())
        tokens += sum(len(output.tokens) for output in engine.step())
        steps.append(time.perf_counter() - began)
    return {
        "ok": tokens == requests * new,
        "tokens_a_second_under_arrivals": round(tokens / sum(steps), 1),
        "step_milliseconds": {"median": round(1e3 * median(steps), 2), "longest": round(1e3 * max(steps), 2)},
    }
