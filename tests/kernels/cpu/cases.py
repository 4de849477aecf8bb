"""Random operands for the kernel tests."""

import torch

from paley_kernels.operands import Norm, Rope, Rotation, Step
from paley_kernels.weights import Codes


def matrix(kind, outputs, inputs, group=None, scale_dtype=torch.bfloat16, zero=False, row_scale=False):
    if isinstance(kind, torch.dtype):
        return (torch.randn(outputs, inputs) / inputs**0.5).to(kind)
    group = group or inputs
    top = 16 if kind in ("int4", "fp4") else 256
    codes = torch.randint(top, (outputs, inputs), dtype=torch.uint8)
    if kind == "fp8":
        codes = (torch.randn(outputs, inputs) * 60).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    scale = ((torch.rand(outputs, -(-inputs // group)) + 0.5) * 4 / top / inputs**0.5).to(scale_dtype)
    zeros = (torch.rand(scale.shape) * top).to(scale_dtype) if zero else None
    return Codes(kind, codes, scale, group, zeros, torch.rand(outputs) + 0.5 if row_scale else None)


def rotation(size, butterfly, signs=False, order=False):
    factor = size // butterfly
    dense = torch.linalg.qr(torch.randn(factor, factor)).Q.contiguous() if factor > 1 else None
    input_signs, output_signs = (torch.randn(size).sign() if signs else None for _ in range(2))
    input_order, output_order = (torch.randperm(size).int() if order else None for _ in range(2))
    return Rotation(size, input_order, input_signs, butterfly, dense, butterfly**-0.5, output_signs, output_order)


def norm(width, centred=False):
    return Norm(torch.rand(width) + 0.5, 1e-5, centred, torch.randn(width) if centred else None)


def rope(positions, width, interleaved=False):
    angles = torch.rand(positions, width) * 6
    return Rope(angles.cos(), angles.sin(), interleaved)


def step(page_table, spans):
    """`spans` has a (slot, first position, end position) for each sequence."""
    positions = torch.cat([torch.arange(first, end) for _, first, end in spans]).int()
    counts = torch.tensor([end - first for _, first, end in spans])
    slots = torch.tensor([slot for slot, _, _ in spans]).repeat_interleave(counts).int()
    starts = torch.cat([torch.zeros(1), counts.cumsum(0)]).int()
    return Step(torch.zeros_like(positions), positions, slots, page_table, starts, int(counts.max()))


def relative_error(ours, expected):
    assert ours.shape == expected.shape
    return float((ours - expected).norm() / expected.norm())
