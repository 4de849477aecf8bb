"""Random operands for every operation, form and option. The tests and benchmarks/gpu.py both run them.

A case takes a back end and returns its results. It draws the same numbers each time, so the results of two back ends
can be compared. Sizes are seldom multiples of a tile.
"""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch

from paley_kernels.operands import (
    Activation,
    Attention,
    HeadSteps,
    Interpolation,
    Norm,
    Rope,
    Rotation,
    Rounding,
    Routing,
    Step,
)
from paley_kernels.reference import ReferenceBackend
from paley_kernels.weights import Codes, Projection

FP8 = torch.float8_e4m3fn
SWIGLU = Activation("silu", "first")
INT8 = Rounding("int", 8, "dynamic")
ROUNDINGS = {
    "int8": INT8,
    "int8-asymmetric": Rounding("int", 8, "dynamic", symmetric=False),
    "int8-static": Rounding("int", 8, "static", scales=(0.02,), zeros=(-9.0,)),
    "int8-g128": Rounding("int", 8, "dynamic", group=128),
    "int4-g48": Rounding("int", 4, "dynamic", group=48, symmetric=False),
    "fp8": Rounding("fp8", 8, "dynamic"),
    "fp8-static": Rounding("fp8", 8, "static", scales=(0.005,)),
    "fp8-g128": Rounding("fp8", 8, "dynamic", group=128),
    "nvfp4": Rounding("fp4", 4, "nvfp4", group=16, global_scale=300.0),
    "mxfp4": Rounding("fp4", 4, "mx", group=32),
    "mxfp8": Rounding("fp8", 8, "mx", group=32),
}
# The error allowed in a row, over the row's length. Rounding to 16 bits costs about half of this.
LIMITS = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def normal(ops, *shape, dtype=None):
    return torch.randn(shape).to(ops.device, dtype or ops.dtype)


def vector(ops, *shape):
    return 1 + 0.3 * normal(ops, *shape, dtype=torch.float32)


def norm(ops, width, centred=False):
    return Norm(vector(ops, width), 1e-5, centred, vector(ops, width) - 1 if centred else None)


def rotation(ops, butterfly, dense=1, signs=False, permuted=False):
    size = butterfly * dense
    sign = [vector(ops, size).sub(1).sign() if signs else None for _ in range(2)]
    order = [torch.randperm(size).to(ops.device, torch.int32) if permuted else None for _ in range(2)]
    matrix = normal(ops, dense, dense, dtype=torch.float32) if dense > 1 else None
    return Rotation(size, order[0], sign[0], butterfly, matrix, size**-0.5, sign[1], order[1])


def matrix(ops, outputs, inputs, kind, group=None, zero=False, scale_dtype=None, row_scale=False):
    if isinstance(kind, torch.dtype):
        return (torch.randn(outputs, inputs) * inputs**-0.5).to(kind)
    levels, group = 16 if "4" in kind else 256, group or inputs
    codes = torch.randint(levels, (outputs, inputs), dtype=torch.uint8)
    if kind == "fp8":
        codes[codes & 127 == 127] = 1  # NaN
    shape, dtype = (outputs, -(-inputs // group)), scale_dtype or ops.dtype
    scale = ((0.5 + torch.rand(shape)) * 4 / levels * inputs**-0.5).to(dtype)
    zeros = (levels * (0.4 + 0.2 * torch.rand(shape))).to(dtype) if zero else None
    return Codes(kind, codes, scale, group, zeros, 0.5 + torch.rand(outputs) if row_scale else None)


FORMS = {
    "bfloat16": {"kind": torch.bfloat16},
    "float32": {"kind": torch.float32},
    "int4-g128": {"kind": "int4", "group": 128},
    "int4-g256": {"kind": "int4", "group": 256},
    "int4-g64-zero": {"kind": "int4", "group": 64, "zero": True},
    "int4-g24-zero-wide": {"kind": "int4", "group": 24, "zero": True, "scale_dtype": torch.float32},
    "int4-row-zero": {"kind": "int4", "zero": True, "row_scale": True},
    "int8-row": {"kind": "int8"},
    "int8-g128": {"kind": "int8", "group": 128},
    "int8-g64-zero": {"kind": "int8", "group": 64, "zero": True, "scale_dtype": torch.float16},
    "fp4-g16": {"kind": "fp4", "group": 16, "row_scale": True},
    "fp4-g32-wide": {"kind": "fp4", "group": 32, "scale_dtype": torch.float32},
    "fp8-row": {"kind": "fp8"},
    "fp8-g32": {"kind": "fp8", "group": 32},
    "fp8-g128": {"kind": "fp8", "group": 128, "scale_dtype": torch.float32},
}


def product(ops, form, rows=3, outputs=70, inputs=330):
    layer = ops.pack([Projection(matrix(ops, outputs, inputs, **FORMS[form]), bias=vector(ops, outputs) - 1)])
    x, residual = normal(ops, rows, inputs + 16)[:, :inputs], normal(ops, rows, outputs)
    ids = torch.randint(outputs, (5,)).to(ops.device, torch.int32)
    return ops.linear(x, layer, residual=residual), ops.embed(ids, layer, scale=9.0, residual=normal(ops, 5, inputs))


def rounded_product(ops, form, rounding, inputs=384):
    weight = matrix(ops, 40, inputs, **FORMS[form])
    layer = ops.pack([Projection(weight, input_rounding=ROUNDINGS[rounding], bias=vector(ops, 40))])
    x = normal(ops, 5, inputs)
    x[2] = 0
    return [ops.linear(x, layer, float32=True)]


def rotated_product(ops, before, **how):
    turn = rotation(ops, **how)
    width = turn.size * (3 if turn.size < 200 else 1)
    outputs = width if width < 600 else 24
    part = Projection(
        matrix(ops, outputs, width, "int4", 32),
        input_rotation=turn,
        bias=vector(ops, outputs),
        output_rotation=turn if width < 600 else None,
        output_scale=vector(ops, outputs),
    )
    function = {"norm": norm(ops, width), "gate": SWIGLU, "nothing": None}[before]
    x = normal(ops, 3, 2 * width if before == "gate" else width)
    return [ops.linear(x, ops.pack([part]), before=function, residual=normal(ops, 3, outputs))]


def unlike_parts(ops):
    """Each part needs its own launches. Products of these weights are exact, so no rounding of them can flip."""
    order, turn = torch.randperm(96).int(), rotation(ops, 4, 3)
    exact = Projection(torch.randint(-2, 3, (24, 96)).to(ops.dtype), output_rounding=INT8, output_rotation=turn)
    parts = [
        Projection(matrix(ops, 20, 96, "int4", 32), input_order=order),
        Projection(matrix(ops, 33, 96, "int8"), input_rounding=INT8, input_order=order),
        Projection(matrix(ops, 17, 96, "int8"), input_rounding=INT8, input_rotation=turn),
        Projection(matrix(ops, 1, 96, torch.float16)),
        Projection(matrix(ops, 8, 96, "fp8"), output_scale=vector(ops, 8)),
    ]
    x = normal(ops, 4, 96)
    return ops.linear(x, ops.pack(parts), before=norm(ops, 96)), ops.linear(x.round(), ops.pack([exact]))


def row_functions(ops):
    x = 2 * normal(ops, 5, 1100)
    functions = [norm(ops, 1100), norm(ops, 1100, centred=True), SWIGLU, Activation("gelu_tanh", "second")]
    functions += [Activation(name) for name in ("gelu", "relu", "relu2")]
    return [
        *(ops.apply(x, function) for function in functions),
        ops.apply(x, functions[0], residual=x),
        ops.apply(30 * x.float(), Activation("soft_cap", cap=30.0)),
        ops.select(x, torch.tensor([4, 0, 4], dtype=torch.int32, device=ops.device)),
    ]


def interpolation(ops):
    hidden, update = normal(ops, 5, 72), normal(ops, 5, 72)
    update[1] = 0
    ways = Interpolation(vector(ops, 72) / 4, True), Interpolation(vector(ops, 72) / 4, False, 0.5)
    return [ops.interpolate(hidden, update, how) for how in ways]


def rope(ops, width, interleaved=False, positions=1024):
    angles = 6 * torch.rand(positions, width, device="cpu").to(ops.device)
    return Rope(angles.cos(), angles.sin(), interleaved)


def step_of(spans, page_table):
    """`spans` gives each slot's first position and number of rows."""
    positions = [first + offset for first, count in spans.values() for offset in range(count)]
    slots = [slot for slot, (_, count) in spans.items() for _ in range(count)]
    counts = [count for _, count in spans.values()]
    columns = positions, positions, slots, [0, *accumulate(counts)]
    tokens, positions, slots, starts = (torch.tensor(c, dtype=torch.int32, device=page_table.device) for c in columns)
    return Step(tokens, positions, slots, page_table, starts, max(counts))


def attention(ops, layer, cache_dtype=None, longest=40, page_size=16, first_page=0):
    """Two chunks of prompts and a decode step, in a cache whose unwritten cells are NaN."""
    layer, per_slot = layer(ops), max(longest, 17) // page_size + 1
    cache = ops.allocate_cache(layer, first_page + 3 * per_slot, page_size, cache_dtype or ops.cache_dtype)
    for store in (cache.keys, cache.values):
        store[first_page:].view(torch.uint8).fill_(255)
    table = (first_page + torch.randperm(3 * per_slot)).view(3, per_slot).to(ops.device, torch.int32)
    half = longest // 2 + 1
    steps = [
        {2: (0, half), 0: (0, 3)},
        {0: (3, 1), 2: (half, longest - half), 1: (0, 17)},
        {1: (17, 1), 2: (longest, 1), 0: (4, 1)},
    ]
    width = sum(layer.input_widths)
    steps = [step_of(spans, table) for spans in steps]
    return [ops.attention(normal(ops, len(step.tokens), width), layer, cache, step) for step in steps]


def image_attention(ops, window):
    """A prompt with two images whose rows see each other, beside one of text. Rotary rows are not the positions."""
    layer = Attention(4, 2, 24, 0.3, rope(ops, 12), window=window, looks_ahead=True)
    cache = ops.allocate_cache(layer, 20, 16, ops.cache_dtype)
    for store in (cache.keys, cache.values):
        store.view(torch.uint8).fill_(255)
    step = step_of({1: (0, 150), 0: (0, 5)}, torch.randperm(20).view(2, 10).to(ops.device, torch.int32))
    ahead = [0] * 3 + [*reversed(range(90))] + [0] * 7 + [*reversed(range(50))] + [0] * 5
    lookahead, offsets = (x.to(ops.device, torch.int32) for x in (torch.tensor(ahead), torch.randint(500, (155,))))
    step = replace(step, lookahead=lookahead, rope_offsets=offsets)
    return [ops.attention(normal(ops, 155, sum(layer.input_widths)), layer, cache, step)]


def with_steps(ops, turn):
    steps = [HeadSteps(norm(ops, 48, centred=True), True, vector(ops, n, 48), rotation(ops, **turn)) for n in (3, 1)]
    return Attention(3, 1, 48, 3.0, rope(ops, 20, interleaved=True), query=steps[0], key=steps[1])


def rounded_heads(_):
    keys, values = (Rounding("fp8", 8, "static", scales=scales) for scales in ((0.01, 0.003), (0.02,)))
    return Attention(4, 2, 32, 0.2, key=HeadSteps(rounding=keys), value_rounding=values)


def grouped_rounding(_):
    keys = HeadSteps(rounding=Rounding("int", 8, "dynamic", group=24, symmetric=False))
    return Attention(2, 2, 48, 0.2, query=HeadSteps(rounding=INT8), key=keys, value_rounding=ROUNDINGS["nvfp4"])


def mixture(ops, expert, tokens=7, count=5, top_k=2, renormalize=True):
    shared = rotation(ops, 8, 3), rotation(ops, 8)
    members = [expert(ops, index, *shared) for index in range(count)]
    logits = normal(ops, tokens, count).round()  # with ties
    layer = ops.pack_experts(members, Routing(top_k, renormalize, SWIGLU))
    return [ops.experts(normal(ops, tokens, 48), logits, layer, residual=normal(ops, tokens, 48) / 4)]


def expert_of(ops, weight, **steps):
    up = [Projection(matrix(ops, 24, 48, **weight), bias=vector(ops, 24), **steps) for _ in range(2)]
    return up, Projection(matrix(ops, 48, 24, **weight), output_scale=vector(ops, 48))


def plain_expert(ops, *_):
    return expert_of(ops, {"kind": "int4", "group": 16, "zero": True})


def calibrated_expert(ops, index, *_):
    rounding = Rounding("int", 8, "static", scales=(0.02 + index / 100,), zeros=(index + 1.0,))
    return expert_of(ops, {"kind": "int8"}, input_rounding=rounding, input_order=torch.randperm(48).int())


def unlike_expert(ops, index, dense, plain):
    if index % 3 == 2:
        return [expert_of(ops, {"kind": kind})[0][0] for kind in ("fp8", torch.bfloat16)], plain_expert(ops)[1]
    turn = dense if index % 3 else plain
    return expert_of(ops, {"kind": "int4"}, input_rotation=turn, output_rotation=turn)


def sampling(ops, size=9000):
    options = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 5, 1, 0), (1, 0, 0.6, 0), (1.5, 40, 0.8, 0.1), (1, 1, 1, 0)]
    options += [(1, 0, 0, 0), (1, 0, 1, 1), (1e-4, 2**24, 0.9, 0), (2, 7, 0.9, 0), (1, 3, 1, 0), *[(1, 0, 0.9, 0)] * 3]
    logits = 4 * torch.randn(len(options), size)
    logits[:, 11::3] = -torch.inf
    logits[0, [size - 2, 7]] = 99
    logits[9] = logits[9].round()  # ties at the floors
    logits[10, 2:] = -torch.inf  # fewer than top-k
    logits[11, 5], logits[12, 5], logits[13] = torch.nan, torch.inf, -torch.inf
    settings = torch.cat([torch.tensor(options), torch.rand(len(options), 1)], dim=1)
    return [ops.sample(logits.to(ops.device), settings.to(ops.device))]


CASES = {
    **{f"product {form}": partial(product, form=form) for form in FORMS},
    "split product": partial(product, form="int4-g128", rows=18, outputs=130, inputs=1700),
    "tall product": partial(product, form="int4-g128", rows=2100, outputs=136, inputs=128),
    **{f"rounding {name}": partial(rounded_product, form="int8-row", rounding=name) for name in ROUNDINGS},
    **{
        f"codes {form} {rounding}": partial(rounded_product, form=form, rounding=rounding, inputs=1280)
        for form, rounding in [
            ("int8-row", "int8-static"),
            ("int8-g128", "int8-g128"),
            ("int4-g256", "int8"),
            ("int4-g128", "int8-asymmetric"),
            ("fp8-row", "fp8"),
            ("fp8-g128", "fp8-g128"),
        ]
    },
    "rotation small": partial(rotated_product, before="norm", butterfly=32, signs=True),
    "rotation whole": partial(rotated_product, before="gate", butterfly=512),
    "rotation wide": partial(rotated_product, before="nothing", butterfly=2048, signs=True),
    "rotation permuted": partial(rotated_product, before="nothing", butterfly=64, signs=True, permuted=True),
    "rotation dense": partial(rotated_product, before="norm", butterfly=1, dense=32),
    "rotation factored": partial(rotated_product, before="gate", butterfly=4, dense=20, signs=True, permuted=True),
    "rotation factored wide": partial(rotated_product, before="gate", butterfly=256, dense=3),
    "unlike parts": unlike_parts,
    "row functions": row_functions,
    "interpolation": interpolation,
    "attention long": partial(attention, layer=lambda ops: Attention(4, 1, 16, 0.3, rope(ops, 16)), longest=300),
    "attention window": partial(
        attention, layer=lambda _: Attention(3, 1, 24, 0.5, window=150, soft_cap=2.0), longest=200, page_size=48
    ),
    "attention short window": partial(attention, layer=lambda _: Attention(2, 2, 8, 0.5, window=5), longest=150),
    "attention wide group": partial(attention, layer=lambda _: Attention(20, 1, 16, 0.3), longest=9),
    "attention head steps": partial(attention, layer=partial(with_steps, turn={"butterfly": 16, "signs": True})),
    "attention dense rotation": partial(attention, layer=partial(with_steps, turn={"butterfly": 4, "dense": 12})),
    "attention fp8 cache": partial(attention, layer=lambda _: Attention(2, 1, 32, 0.2), cache_dtype=FP8),
    "attention scaled fp8 cache": partial(attention, layer=rounded_heads, cache_dtype=FP8),
    "attention rounded": partial(attention, layer=grouped_rounding),
    "attention image": partial(image_attention, window=None),
    "attention image window": partial(image_attention, window=30),
    "experts": partial(mixture, expert=plain_expert),
    "experts crowded": partial(mixture, expert=plain_expert, tokens=90, count=3, renormalize=False),
    "experts one token": partial(mixture, expert=plain_expert, tokens=1, count=9, top_k=3),
    "experts calibrated": partial(mixture, expert=calibrated_expert),
    "experts unlike": partial(mixture, expert=unlike_expert, tokens=4),
    "sampling": sampling,
}


def run(case, ops):
    torch.manual_seed(0)
    return case(ops)


def excess(case, ops):
    """The worst row's error against the reference back end, as a multiple of what is allowed."""
    worst = 0.0
    oracle = ReferenceBackend(ops.device, ops.dtype, exact=ops.exact)
    for ours, theirs in zip(run(case, ops), run(case, oracle), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if not ours.is_floating_point():
            error = 0.0 if torch.equal(ours, theirs) else torch.inf
        else:
            errors = (ours.double() - theirs.double()).norm(dim=1) / theirs.double().norm(dim=1)
            error = errors.nan_to_num(torch.inf).max().item() / LIMITS[ops.dtype]
        worst = max(worst, error)
    return worst
