"""A random matrix in each run-time form, named after a format that has it."""

from functools import partial

import torch

from benchmarks import cases
from paley_kernels.arithmetic import ceil_div
from paley_kernels.weights import Codes, Projection

# Uneven whole numbers, as IQ4 has, and uneven fractions, as NF4 has.
WHOLE_LEVELS = tuple(float(round(127 * (step / 8) * (0.6 + 0.4 * abs(step / 8)))) for step in range(-8, 8))
FRACTIONAL_LEVELS = tuple((torch.linspace(-0.93, 0.95, 16).erfinv() / 1.386).tolist())

FORMS = {
    "int1 zeros": {"kind": "int1", "group": 32, "shift": "zero"},
    "int2 byte zeros": {"kind": "int2", "group": 16, "shift": "byte zero"},
    "int3": {"kind": "int3", "group": 128},
    "int3 groups of 8": {"kind": "int3", "group": 8, "shift": "zero", "dtype": torch.float32},
    "int5 rows": {"kind": "int5", "group": None, "shift": "offset"},
    "int6 offsets": {"kind": "int6", "group": 64, "shift": "offset", "dtype": torch.bfloat16},
    "int7": {"kind": "int7", "group": 64},
    "Q4_0": {"kind": "int4", "group": 32},
    "Q4_1": {"kind": "int4", "group": 32, "shift": "offset"},
    "Q5_0": {"kind": "int5", "group": 32},
    "Q8_0": {"kind": "int8", "group": 32},
    "int8 offsets": {"kind": "int8", "group": 64, "shift": "offset"},
    "Q2_K": {"kind": "int2", "group": 16, "shift": "offset", "scales": (0, 16)},
    "Q3_K": {"kind": "int3", "group": 16, "scales": (-32, 32)},
    "Q4_K": {"kind": "int4", "group": 32, "shift": "offset", "scales": (0, 64)},
    "Q5_K": {"kind": "int5", "group": 32, "shift": "offset", "scales": (0, 64)},
    "Q6_K": {"kind": "int6", "group": 16, "scales": (-128, 128)},
    "IQ4_XS": {"kind": "table4", "group": 32, "scales": (-32, 32), "table": WHOLE_LEVELS},
    "NF4": {"kind": "table4", "group": 64, "dtype": torch.float32, "table": FRACTIONAL_LEVELS},
    "MXFP4": {"kind": "fp4", "group": 32, "dtype": torch.bfloat16},
    "HQQ axis 0": {"kind": "int4", "group": 1, "shift": "zero", "dtype": torch.float32},
    "HQQ axis 0, 3 bits": {"kind": "int3", "group": 1, "shift": "zero"},
}


def form(name, outputs, inputs):
    return _codes(outputs, inputs, **FORMS[name])


def product(ops, name, outputs=70, inputs=330):
    """A case in the manner of `benchmarks.cases`."""
    layer = ops.pack([Projection(form(name, outputs, inputs))])
    x, ids = torch.randn(3, inputs).to(ops.device, ops.dtype), torch.randint(outputs, (5,)).to(ops.device, torch.int32)
    return ops.linear(x, layer), ops.embed(ids, layer)


def experts(ops, name):
    """Another such case."""

    def expert(*_):
        return [Projection(form(name, 24, 48)) for _ in range(2)], Projection(form(name, 48, 24))

    return cases.mixture(ops, expert, count=3)


CASES = {f"product {name}": partial(product, name=name) for name in FORMS} | {
    f"experts {name}": partial(experts, name=name) for name in ("int2 byte zeros", "int7", "Q2_K", "HQQ axis 0")
}


def _codes(outputs, inputs, kind, group, shift=None, dtype=torch.float16, scales=None, table=None):
    """`scales` is the range of quantized scales."""
    group, top = group or inputs, 2 ** int(kind[-1])
    size = (2 / max(table) if table else 4 / top) / inputs**0.5
    fields, rows = {"table": table}, outputs
    if group == 1:
        rows = ceil_div(outputs, 64)
        fields["scale_row"] = torch.arange(outputs).int() % rows
    grid, super_grid = (rows, ceil_div(inputs, group)), (outputs, ceil_div(inputs, 256))
    scale = ((torch.rand(grid) + 0.5) * size).to(dtype)
    if scales:
        scale = torch.randint(*scales, grid, dtype=torch.int8)
        fields["super_scale"] = ((torch.rand(super_grid) + 0.5) * size / scales[1]).to(dtype)
    if shift == "offset" and scales:
        fields["offset"] = torch.randint(*scales, grid, dtype=torch.int8)
        fields["super_offset"] = (-torch.rand(super_grid) * size * top / scales[1]).to(dtype)
    elif shift == "offset":
        fields["offset"] = (-torch.rand(grid) * size * top).to(dtype)
    elif shift:
        fields["zero"] = (torch.rand(grid) * top).to(dtype if shift == "zero" else torch.uint8)
    return Codes(kind, torch.randint(top, (outputs, inputs), dtype=torch.uint8), scale, group, **fields)
