"""Codes of 1 to 8 bits in whole bytes, with no bit to spare, laid out so that vectors unpack them cheaply.

A bundle is the fewest codes that fill whole bytes: two of 4 bits in one byte, eight of 3 bits in three. Each byte
holds as many whole codes as fit, which a shift and a mask take out. The other codes are pieced together from the bits
left over. Bundles are interleaved, so that the same piece of neighbouring codes lies in neighbouring bytes.
"""

from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

WORD = 4  # bytes that are handled as one integer
EACH_BYTE = 0x01010101


class Piece(NamedTuple):
    """`width` bits of a code from bit `place` up, which lie in `byte` of the bundle from bit `shift` up."""

    byte: int
    shift: int
    width: int
    place: int

    @property
    def mask(self) -> int:
        """Of the piece within its code."""
        return (1 << self.width) - 1 << self.place


def bundle_codes(bits: int) -> int:
    return 8 // gcd(bits, 8)


def bundle_bytes(bits: int) -> int:
    return bits // gcd(bits, 8)


def pieces(bits: int) -> list[list[Piece]]:
    """Of each code of a bundle."""
    every_byte, used = range(bundle_bytes(bits)), 8 - 8 % bits
    codes = [[Piece(byte, shift, bits, 0)] for byte in every_byte for shift in range(0, used, bits)]
    place = 0
    for byte in every_byte:
        shift = used
        while shift < 8:
            if place == 0:
                codes.append([])
            width = min(8 - shift, bits - place)
            codes[-1].append(Piece(byte, shift, width, place))
            shift += width
            place = (place + width) % bits
    return codes


def pack(codes: Tensor, bits: int, run: int = WORD) -> Tensor:
    """uint8 [rows, inputs] to rows of bytes, in which `run` bundles are interleaved. Rows are padded with zeros."""
    missing = -codes.shape[1] % (bundle_codes(bits) * run)
    if missing or codes.stride() != (codes.shape[1], 1) or codes.storage_offset() % WORD:
        codes = torch.cat([codes, codes.new_zeros(len(codes), missing)], dim=1).contiguous()
    if bits == 8:
        return codes
    planes = codes.view(torch.int32).unflatten(1, (-1, bundle_codes(bits), run // WORD)).unbind(2)
    words: dict[int, Tensor] = {}
    for plane, code in zip(planes, pieces(bits), strict=True):
        for piece in code:
            field = plane if piece.width == bits else (plane & piece.mask * EACH_BYTE) >> piece.place
            words[piece.byte] = words[piece.byte] | field << piece.shift if piece.shift else field
    return torch.stack(list(words.values()), dim=2).flatten(1).view(torch.uint8)


def unpack(packed: Tensor, bits: int, run: int = WORD) -> Tensor:
    """The inverse of `pack`, with its padding."""
    fields = packed.unflatten(1, (-1, bundle_bytes(bits), run)).unbind(2)
    planes = [
        sum((fields[piece.byte] >> piece.shift << piece.place & piece.mask for piece in code), packed.new_zeros(()))
        for code in pieces(bits)
    ]
    return torch.stack(planes, dim=2).flatten(1)
