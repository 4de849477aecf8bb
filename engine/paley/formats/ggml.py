"""GGML's block types, as GGUF and UQFF files hold them. Each decoder takes blocks as uint8 [rows, blocks, bytes]."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from paley.checkpoint.store import require_finite
from paley.errors import LoadError
from paley.formats.cells import powers_of_two
from paley.formats.noise import Noise
from paley_kernels.weights import MIDDLE_CODE, CodeKind, Codes

IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
DUMMY_SUB_SCALE = 4


def decode(data: Tensor, block_type: GGMLQuantizationType, name: str) -> Codes:
    """`data` is uint8 [rows, bytes]."""
    require_supported(block_type, name)
    weight = DECODERS[block_type.name](data.view(len(data), -1, GGML_QUANT_SIZES[block_type][1]))
    for floats in (weight.scale, weight.offset, weight.super_scale, weight.super_offset):
        if floats is not None and floats.is_floating_point():
            require_finite(floats, name)
    return weight


def require_supported(block_type: GGMLQuantizationType, name: str) -> None:
    if block_type.name not in DECODERS:
        served = ", ".join(("F32", "F16", "BF16", *DECODERS))
        raise LoadError(f"the tensor {name} is {block_type.name}, which is not supported (only {served})")


def imitate(shape: tuple[int, int], block_type: GGMLQuantizationType, noise: Noise) -> Codes:
    """Random codes in the form that `decode` gives."""
    form = decode(torch.zeros(1, GGML_QUANT_SIZES[block_type][1], dtype=torch.uint8), block_type, "")
    dtype = form.scale.dtype if form.super_scale is None else form.super_scale.dtype
    weight = noise.matrix(shape, form.kind, form.group, dtype, offset=form.offset is not None, table=form.table)
    if form.super_scale is None:
        return weight
    step = form.super_group // form.group
    sub_scales = noise.full(weight.scale.shape, DUMMY_SUB_SCALE, torch.int8)
    supers = {"super_scale": weight.scale[:, ::step] / DUMMY_SUB_SCALE}
    if weight.offset is not None:
        supers |= {"offset": sub_scales, "super_offset": supers["super_scale"] * -MIDDLE_CODE[form.kind]}
    return replace(weight, scale=sub_scales, **supers)  # type: ignore[arg-type]


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each run of bytes gives the lowest field of every byte, then the next."""
    runs = data.unflatten(-1, (-1, run))
    return torch.stack([runs >> shift & (2**bits - 1) for shift in range(0, 8, bits)], dim=-2).flatten(-3)


def _half(data: Tensor) -> Tensor:
    return data.flatten(1).clone(memory_format=torch.contiguous_format).view(torch.float16)


def _codes(kind: CodeKind, codes: Tensor, scale: Tensor, **others: Any) -> Codes:
    codes, scale = codes.flatten(1).contiguous(), scale.flatten(1).contiguous()
    return Codes(kind, codes, scale, codes.shape[1] // scale.shape[1], **others)


def _signed(data: Tensor, less: int = 0) -> Tensor:
    return data.view(torch.int8) - less


def _with_minimums(kind: CodeKind, codes: Tensor, scales: Tensor, minimums: Tensor, d: Tensor, m: Tensor) -> Codes:
    offset = _signed(minimums).flatten(1)
    return _codes(kind, codes, _signed(scales), offset=offset, super_scale=_half(d), super_offset=-_half(m))


def _six_bit_pairs(data: Tensor) -> tuple[Tensor, Tensor]:
    """Eight scales and eight minimums from 12 bytes. The last four of each have their top bits above the first."""
    scales, minimums, nibbles = data.split(4, dim=-1)
    return (
        torch.cat([scales & 63, nibbles & 15 | scales >> 6 << 4], dim=-1),
        torch.cat([minimums & 63, nibbles >> 4 | minimums >> 6 << 4], dim=-1),
    )


def _q4_0(blocks: Tensor) -> Codes:
    d, low = blocks.split([2, 16], dim=-1)
    return _codes("int4", _fields(low, 4, 16), _half(d))


def _q4_1(blocks: Tensor) -> Codes:
    d, m, low = blocks.split([2, 2, 16], dim=-1)
    return _codes("int4", _fields(low, 4, 16), _half(d), offset=_half(m))


def _q5_0(blocks: Tensor) -> Codes:
    d, high, low = blocks.split([2, 4, 16], dim=-1)
    return _codes("int5", _fields(low, 4, 16) | _fields(high, 1, 1) << 4, _half(d))


def _q5_1(blocks: Tensor) -> Codes:
    d, m, high, low = blocks.split([2, 2, 4, 16], dim=-1)
    return _codes("int5", _fields(low, 4, 16) | _fields(high, 1, 1) << 4, _half(d), offset=_half(m))


def _q8_0(blocks: Tensor) -> Codes:
    d, signed = blocks.split([2, 32], dim=-1)
    return _codes("int8", signed ^ 0x80, _half(d))


def _q2_k(blocks: Tensor) -> Codes:
    pairs, low, d, m = blocks.split([16, 64, 2, 2], dim=-1)
    return _with_minimums("int2", _fields(low, 2, 32), pairs & 15, pairs >> 4, d, m)


def _q3_k(blocks: Tensor) -> Codes:
    high, low, low_scales, high_scales, d = blocks.split([32, 64, 8, 4, 2], dim=-1)
    scales = _fields(low_scales, 4, 8) | _fields(high_scales, 2, 4) << 4
    return _codes("int3", _fields(low, 2, 32) | _fields(high, 1, 32) << 2, _signed(scales, 32), super_scale=_half(d))


def _q4_k(blocks: Tensor) -> Codes:
    d, m, pairs, low = blocks.split([2, 2, 12, 128], dim=-1)
    return _with_minimums("int4", _fields(low, 4, 32), *_six_bit_pairs(pairs), d, m)


def _q5_k(blocks: Tensor) -> Codes:
    d, m, pairs, high, low = blocks.split([2, 2, 12, 32, 128], dim=-1)
    return _with_minimums("int5", _fields(low, 4, 32) | _fields(high, 1, 32) << 4, *_six_bit_pairs(pairs), d, m)


def _q6_k(blocks: Tensor) -> Codes:
    low, high, scales, d = blocks.split([128, 64, 16, 2], dim=-1)
    return _codes("int6", _fields(low, 4, 64) | _fields(high, 2, 32) << 4, _signed(scales), super_scale=_half(d))


def _iq4_nl(blocks: Tensor) -> Codes:
    return replace(_q4_0(blocks), kind="table4", table=IQ4_VALUES)


def _iq4_xs(blocks: Tensor) -> Codes:
    d, high_scales, low_scales, low = blocks.split([2, 2, 4, 128], dim=-1)
    scales = _fields(low_scales, 4, 1) | _fields(high_scales, 2, 1) << 4
    return _codes("table4", _fields(low, 4, 16), _signed(scales, 32), super_scale=_half(d), table=IQ4_VALUES)


def _mxfp4(blocks: Tensor) -> Codes:
    exponent, low = blocks.split([1, 16], dim=-1)
    return _codes("fp4", _fields(low, 4, 16), powers_of_two(exponent))


DECODERS: dict[str, Callable[[Tensor], Codes]] = {
    decoder.__name__.removeprefix("_").upper(): decoder
    for decoder in (_q4_0, _q4_1, _q5_0, _q5_1, _q8_0, _q2_k, _q3_k, _q4_k, _q5_k, _q6_k, _iq4_nl, _iq4_xs, _mxfp4)
}
