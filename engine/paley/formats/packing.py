"""The ways in which checkpoints pack narrow codes. Unpacked codes are uint8, one a byte. No input is changed."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def unpack_stream(packed: Tensor, bits: int, count: int) -> Tensor:
    """Each row's bytes are one little-endian stream of bits, of which code `i` takes `bits` from `i * bits` on."""
    data = packed.contiguous().as_strided([packed.numel()], [1]).view(torch.uint8).view(len(packed), -1)
    if bits == 8:
        return data[:, :count].clone(memory_format=torch.contiguous_format)
    if bits == 4:  # widening moves each nibble to a byte of its own with no strided write
        pairs = data.to(torch.int16)
        return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)[:, :count].contiguous()
    octets = F.pad(data, (0, -data.shape[1] % bits)).unflatten(1, (-1, bits))  # `bits` bytes hold eight codes
    codes = []
    for byte, shift in (divmod(index * bits, 8) for index in range(8)):
        code = octets[..., byte] >> shift
        codes.append(code | octets[..., byte + 1] << (8 - shift) if shift + bits > 8 else code)
    return (torch.stack(codes, dim=-1).flatten(1)[:, :count] & (2**bits - 1)).contiguous()


def pack_stream(codes: Tensor, bits: int) -> Tensor:
    """The inverse of `unpack_stream`, in int32 words."""
    stream = np.unpackbits(codes.numpy()[..., None], axis=2, count=bits, bitorder="little").reshape(len(codes), -1)
    words = np.packbits(np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32))), bitorder="little").view(np.int32)
    return torch.from_numpy(words).view(len(codes), -1)


def unpack_words(packed: Tensor, bits: int, count: int) -> Tensor:
    """Each int32 word holds `32 // bits` whole codes, the first one lowest."""
    fields = [(packed >> shift & (2**bits - 1)).to(torch.uint8) for shift in range(0, 33 - bits, bits)]
    return torch.stack(fields, dim=-1).flatten(1)[:, :count].contiguous()


def unpack_slabs(packed: Tensor, bits: int, rows: int) -> Tensor:
    """HQQ's packing: equal slabs of rows lie over each other, the first one in the highest bits."""
    shifts = _slab_shifts(bits, packed.dtype)
    return torch.cat([(packed >> shift & (2**bits - 1)).to(torch.uint8) for shift in shifts])[:rows]


def pack_slabs(codes: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    shifts = _slab_shifts(bits, dtype)
    slabs = F.pad(codes, (0, 0, 0, -len(codes) % len(shifts))).chunk(len(shifts))
    return torch.stack([slab.to(dtype) << shift for slab, shift in zip(slabs, shifts, strict=True)]).sum(0, dtype=dtype)


def _slab_shifts(bits: int, dtype: torch.dtype) -> range:
    return range(0, 8 * dtype.itemsize + 1 - bits, bits)[::-1]
