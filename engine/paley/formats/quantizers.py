"""Quantizers that need no calibration data: rounding to nearest, and half-quadratic quantization (HQQ)."""

import torch
from torch import Tensor

from paley.formats.transforms import sylvester
from paley_kernels.weights import INTEGER_KINDS, MIDDLE_CODE, CodeKind, Codes

CPU_CHUNK = 2**17  # values worked on at once, so that each pass finds them in the cache

# Badri and Shaji's solver, with the hqq library's settings: the error is measured in the l_p norm.
HQQ_GROUP = 64
ROUNDS = 20
NORM, BETA = 0.7, 10.0
DEAD_ZONE = BETA ** (-1 / (2 - NORM))  # smaller residuals shrink to nothing
SETTLED = 1e-4  # of one code: a zero that moves less is left alone from then on


def round_to_nearest(
    weight: Tensor, bits: int, group: int, scale_dtype: torch.dtype, *, fp8: bool = False, hadamard: int = 1
) -> Codes:
    """Symmetric codes, scaled as llm-compressor scales them. `group` divides the width.

    Each block of `hadamard` inputs is first multiplied by the orthonormal Sylvester matrix, which is its own inverse.
    """
    kind: CodeKind = "fp8" if fp8 else INTEGER_KINDS[bits]
    groups = weight.unflatten(1, (-1, group))
    mixing = sylvester(hadamard).to(weight.device) * hadamard**-0.5
    codes, scales = torch.empty_like(groups, dtype=torch.uint8), torch.empty_like(groups[..., :1], dtype=scale_dtype)
    for rows in _chunks(weight, len(weight)):
        values = groups[rows].float()
        if hadamard > 1:
            values = (values.reshape(-1, hadamard) @ mixing).view(values.shape)
        scales[rows] = values.abs().amax(dim=2, keepdim=True) / (448 if fp8 else (2**bits - 1) / 2)
        scaled = values / scales[rows].clamp_(min=torch.finfo(scale_dtype).tiny)
        if fp8:
            codes[rows] = scaled.clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        else:
            codes[rows] = scaled.clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).round_().add_(MIDDLE_CODE[kind])
    return Codes(kind, codes.flatten(1), scales.flatten(1), group)


def half_quadratic(weight: Tensor, bits: int, group: int, scale_dtype: torch.dtype) -> Codes:
    """Codes with a scale and a fractional zero for each group. The last group of a row may be short."""
    outputs, inputs = weight.shape
    group = min(group, inputs)
    if short := inputs % group:  # fill the last group with repeats of its own values
        weight = torch.cat([weight, weight[:, inputs - short + torch.arange(group - short) % short]], dim=1)
    groups = weight.reshape(-1, group).float()
    top = 2**bits - 1
    least, most = groups.amin(dim=1, keepdim=True), groups.amax(dim=1, keepdim=True)
    gain = torch.where(most - least <= 1e-4, 1.0, top / (most - least)).clamp_(max=2e4)
    scaled, zero = groups * gain, -least * gain
    zero = _solve(scaled, gain, zero.round_() if bits == 4 else zero, top)
    codes = scaled.add_(zero).round_().clamp_(0, top).to(torch.uint8).view(outputs, -1)[:, :inputs].contiguous()
    if scale_dtype != torch.float32 and not zero.is_meta and zero.abs().max() >= 1024:
        scale_dtype = torch.float32  # 16 bits would move such a zero by half a code or more
    scale, zero = (tensor.to(scale_dtype).view(outputs, -1) for tensor in (1 / gain, zero))
    return Codes(INTEGER_KINDS[bits], codes, scale, group, zero)


def _solve(scaled: Tensor, gain: Tensor, zero: Tensor, top: int) -> Tensor:
    """Move each group's zero until the mean error of the whole matrix stops falling. All in units of one code."""
    if scaled.is_meta:
        return zero
    gain, zero = gain[:, 0], zero[:, 0].clone()
    best = torch.inf
    errors = torch.zeros_like(zero)
    moving = gain.argsort()  # coarse groups first: only they have outliers, so few chunks pay for the power
    for _ in range(ROUNDS):
        for rows in _chunks(scaled, len(moving)):
            chosen = moving[rows]
            gains, zeros = gain.index_select(0, chosen), zero.index_select(0, chosen)
            residual = scaled.index_select(0, chosen).add_(zeros[:, None])
            size = residual.round().clamp_(0, top)
            torch.abs(residual.sub_(size), out=size)
            errors.index_copy_(0, chosen, size.sum(dim=1).div_(gains))
            if size.max() > DEAD_ZONE * gains[0]:  # the larger an outlier, the less it pulls on the zero
                limit = size.clamp_(min=1e-9).log2_().mul_(NORM - 1).exp2_().mul_(gains[:, None] ** (2 - NORM) / BETA)
                torch.minimum(residual, limit, out=residual).clamp_(min=limit.neg_())
            shift = residual.mean(dim=1)
            zero.index_copy_(0, chosen, zeros - shift)
            chosen.masked_fill_(shift.abs_() < SETTLED, -1)
        moving = moving[moving >= 0]
        if (total := float(errors.sum())) >= best:
            break
        best = total
    return zero[:, None]


def _chunks(groups: Tensor, count: int) -> list[slice]:
    step = max(1, CPU_CHUNK // groups.shape[1]) if groups.is_cpu else len(groups)
    return [slice(first, first + step) for first in range(0, count, step)]
