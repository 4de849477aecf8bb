"""Cases, as in `cases`, for what hybrids and today's experts add: states, kinds of attention, routers and products."""

from dataclasses import replace
from functools import partial

import torch

from benchmarks.cases import FP8, SWIGLU, attention, matrix, norm, normal, rope, rotation, step_of, vector
from paley_kernels.adapters import Update, stack_updates
from paley_kernels.operands import Activation, Attention, Convolution, HeadSteps, Routing, Scan
from paley_kernels.weights import Projection


def integers(ops, values):
    return torch.tensor(values, dtype=torch.int32, device=ops.device)


def convolution(ops, channels, taps=4, bias=True, **options):
    weight = normal(ops, taps, channels, dtype=torch.float32) / 2
    return Convolution(weight, vector(ops, channels) - 1 if bias else None, **options)


def scan(ops, rule, heads, key_heads, key_size, value_size, norm_group=None, **options):
    mamba = rule == "mamba"
    channels = 2 * key_heads * key_size + heads * value_size
    return Scan(
        rule,
        heads,
        key_heads,
        key_size,
        value_size,
        convolution(ops, channels, bias=mamba, silu=True),
        decay_rate=vector(ops, heads).square() / 4,
        dt_bias=5 * (vector(ops, heads) - 1),
        norm=norm(ops, heads * value_size),
        norm_group=norm_group or value_size,
        skip=vector(ops, heads) if mamba else None,
        **options,
    )


RECURRENT = {
    "short convolution": partial(convolution, channels=40, taps=3, bias=False, gated=True),
    "wide convolution": partial(convolution, channels=192, silu=True),
    "delta rule": partial(scan, rule="delta", heads=2, key_heads=1, key_size=18, value_size=64),
    "mamba": partial(
        scan, rule="mamba", heads=4, key_heads=2, key_size=16, value_size=12, norm_group=24, dt_limits=(0.1, 1.5)
    ),
}


def input_width(layer):
    return sum(layer.widths.values()) if isinstance(layer, Scan) else layer.channels * (3 if layer.gated else 1)


def recur(ops, x, layer, states, step):
    return (ops.scan if isinstance(layer, Scan) else ops.convolve)(x, layer, states, step)


def recurrent(ops, layer):
    """States start as NaN. Rows write snapshots, guesses, the state that they read or none; later steps read all."""
    layer = layer(ops)
    states = ops.allocate_states(layer.state, 6).fill_(torch.nan)
    steps = [  # for each sequence, the state that it reads and those that its rows write
        [(-1, [-1, -1, -1, -1, 5, -1, -1, -1, -1, 0]), (-1, [-1, 1])],
        [(1, [1]), (0, [0, 2, 3]), (5, [-1])],
        [(read, [-1]) for read in (1, 0, 2, 3, 5)],
    ]
    results = []
    for sequences in steps:
        spans = {slot: (0, len(writes)) for slot, (_, writes) in enumerate(sequences)}
        reads = [read if row == 0 else 4 for read, writes in sequences for row in range(len(writes))]
        step = replace(
            step_of(spans, integers(ops, [[0]])),
            state_reads=integers(ops, reads),
            state_writes=integers(ops, [write for _, writes in sequences for write in writes]),
        )
        x = normal(ops, len(reads), input_width(layer) + 16)[:, 16:]
        results.append(recur(ops, x, layer, states, step))
    return [*results, states.isnan().any(dim=1).int()]


def gated_with_sinks(ops):
    query = HeadSteps(norm(ops, 24), position_gain=vector(ops, 1024))
    return Attention(4, 2, 24, 0.2, rope(ops, 8), query=query, sinks=6 * vector(ops, 4) - 4, gated=True)


def spanning_norms(ops):
    query, key = (HeadSteps(norm(ops, heads * 16), norm_spans_heads=True) for heads in (4, 2))
    return Attention(4, 2, 16, 0.25, rope(ops, 8), query=query, key=key)


def keys_as_values(ops):
    key = HeadSteps(norm(ops, 512), rotation=rotation(ops, 16))
    return Attention(2, 1, 512, 0.03, rope(ops, 512), key=key, value_norm=norm(ops, 512), keys_as_values=True)


def latent(ops, heads=32, rank=40):
    return Attention(heads, 1, 8 + rank, 0.15, rope(ops, 8, interleaved=True), latent=rank)


def freed_window(ops):
    """A layer with a window, and one that reads its cache. Pages behind it turn to NaN, and lose their entries."""
    writer = Attention(2, 1, 16, 0.3, window=21, sinks=vector(ops, 2))
    reader = Attention(3, 1, 16, 0.3, rope(ops, 16), window=21, read_only=True)
    cache = ops.allocate_cache(writer, 8, 16, ops.cache_dtype)
    table = integers(ops, [[3, 1, 6, 2, 5, 4, 7]])
    for store in (cache.keys, cache.values):
        store.view(torch.uint8).fill_(255)
    results = []
    for first, count in ((0, 52), (52, 1), (53, 47), (100, 1)):
        for index in range(max(first - 20, 0) // 16):
            for store in (cache.keys, cache.values):
                store.view(torch.uint8).index_fill_(0, table[0, index, None].long(), 255)
            table[0, index] = 0
        step = replace(step_of({0: (first, count)}, torch.zeros_like(table)), window_table=table)
        for layer in (writer, reader):
            results.append(ops.attention(normal(ops, count, sum(layer.input_widths)), layer, cache, step))
    return results


def products(ops):
    x, by, residual = normal(ops, 5, 3 * 72).split(72, dim=1)
    heads = normal(ops, 6, 3 * 50)
    return [
        ops.multiply(x, by, before=Activation("gelu_tanh")),
        ops.multiply(x, by[:, 3:4], before=Activation("sigmoid"), residual=residual),
        ops.multiply(x, by),
        ops.multiply(x.float(), 0.3, residual=residual),
        ops.multiply_heads(heads, normal(ops, 3, 40, 72, dtype=torch.bfloat16)),
        ops.multiply_heads(heads, normal(ops, 3, 50, 20)),
        ops.join([residual, by[:, 5:], x]),
        ops.select_columns(by, torch.randperm(72)[:50].to(ops.device, torch.int32)),
    ]


ROUTERS = {
    "grouped sigmoid": lambda ops: Routing(
        3, True, SWIGLU, "sigmoid", vector(ops, 12) - 1, groups=4, top_groups=2, epsilon=0.1, scale=2.5
    ),
    "ungated": lambda _: Routing(2, False, Activation("relu2"), "sigmoid"),
    "clamped": lambda ops: Routing(
        2, True, Activation("clamped_swiglu", "first", cap=1.5, sharpness=1.4), expert_scales=vector(ops, 12)
    ),
}


def routed_experts(ops, routing):
    """In a narrower expert one squared value can outweigh the rest, and its last bit would decide the error."""

    def projection(outputs, inputs):
        return Projection(matrix(ops, outputs, inputs, "int4", 16), bias=vector(ops, outputs) - 1)

    ups = 2 if routing.activation.gate else 1
    return ops.pack_experts(
        [([projection(80, 32) for _ in range(ups)], projection(32, 80)) for _ in range(12)], routing
    )


def router(ops, routing):
    layer = routed_experts(ops, routing(ops))
    return [ops.experts(normal(ops, 9, 32), normal(ops, 9, 12, dtype=torch.float32), layer)]


def low_ranks(ops, inputs, widths, ranks, dtype):
    """Modules side by side. `ranks` has a row for each, with a rank for each adapter."""

    def update(rank, outputs):
        return Update(torch.randn(rank, inputs) * inputs**-0.5, torch.randn(rank, outputs)) if rank else None

    return tuple(
        stack_updates([update(rank, widths[index]) for rank in row], sum(widths[:index]), dtype, ops.keep)
        for index, row in enumerate(ranks)
        if any(row)
    )


def adapters(ops, dtype, before):
    """Runs of one adapter and single rows, the base model's among them. The third has no update of some modules."""
    modules = low_ranks(ops, 300, (70, 16, 33), [(3, 40, 0), (0, 0, 0), (16, 5, 1)], dtype)
    numbers = integers(ops, [2] * 21 + [0, 1, 3, 0, 0, 0, 0, 0, 1, 1, 1, 2, *[3] * 6])
    out = normal(ops, len(numbers), 119)
    x = normal(ops, len(numbers), 616)[:, : 600 if before == "gate" else 300]
    ops.adapt(out, x, modules, numbers, {"norm": norm(ops, 300), "gate": SWIGLU, "nothing": None}[before])
    return [out]


CASES = {
    "adapters float32": partial(adapters, dtype=torch.float32, before="nothing"),
    "adapters float16": partial(adapters, dtype=torch.float16, before="norm"),
    "adapters int8": partial(adapters, dtype=torch.int8, before="gate"),
    **{name: partial(recurrent, layer=layer) for name, layer in RECURRENT.items()},
    "attention gated with sinks": partial(attention, layer=gated_with_sinks, longest=150),
    "attention spanning norms": partial(attention, layer=spanning_norms, longest=18),
    "attention keys as values": partial(attention, layer=keys_as_values, longest=18),
    "attention latent": partial(attention, layer=latent, longest=9),
    "attention latent fp8 cache": partial(attention, layer=partial(latent, heads=2), longest=140, cache_dtype=FP8),
    "attention freed window": freed_window,
    "products": products,
    **{f"experts {name}": partial(router, routing=routing) for name, routing in ROUTERS.items()},
}
