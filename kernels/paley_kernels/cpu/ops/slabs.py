"""How keys and values lie in the cache: in slabs of 16 tokens of one head.

Keys lie as [head size, 16], so that scores are vectors over tokens, and values as [16, head size], so that outputs are
vectors over the head. Integers go in pairs along the first of those axes, since one instruction multiplies and adds a
pair, and each key and each value has a scale:

- In int8, a head is rotated first. The 16 scales follow their slab.
- In int16, a scale is a power of two that keeps the head's length under 2^15, so no sum of products overflows. It takes
  no room: the lowest bits of a key's first 16 codes spell its own exponent and its value's, in turns.
"""

import functools
import operator

from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import Traced, scratch
from paley_kernels.cpu.jit.ir import LANES, Pointer, Span, Value, loop, maximum, minimum, select, sweep
from paley_kernels.cpu.ops import rows as row
from paley_kernels.operands import SMALLEST_CACHE_SCALE

SLAB = LANES
LONGEST = 32760.0  # of a head in int16, before it is rounded
WORDS = {"int8": "i16", "int16": "i32"}


def holds_integers(cache: Traced) -> bool:
    return cache.keys.dtype in WORDS


def slab_at(layer: Traced, cache: Traced, step: Traced, index: Value, position: Value, kv_head: Value) -> Value:
    """The first element of the slab in which the sequence of row `index` keeps this position."""
    page = step.page_table.row(step.slots[index])[position // cache.page_size]
    slab = page * (cache.page_size // SLAB) + position % cache.page_size // SLAB
    return slab * cache.keys.stride + kv_head * (cache.keys.width // layer.kv_heads)


def words(slab: Pointer) -> Pointer:
    """A word is a pair of integers, or a float."""
    return Pointer(slab.name, WORDS.get(slab.dtype, slab.element), slab.dtype)


def load(source: Pointer, at: Span) -> Value:
    """From `words`: float32, or pairs of int16."""
    if source.dtype not in WORDS:
        return simd.load_floats(source, at)
    return source[at].view("i8").to("i16").view("i32") if source.dtype == "int8" else source[at]


def turn(layer: Traced, cache: Traced, head: Pointer, size: int) -> None:
    """Into the basis of the cache, or back out of it."""
    if cache.keys.dtype == "int8":
        row.butterflies(head, size, layer.int8_butterfly, layer.int8_butterfly**-0.5)


def int16_scale(head: Pointer, size: int) -> Value:
    return maximum(SMALLEST_CACHE_SCALE, simd.sqrt(row.sum_of_squares(head, size)) * (1 / LONGEST))


def scales(layer: Traced, cache: Traced, slab: Value) -> list[Value]:
    """Of a slab's integer keys, and of its values."""
    if cache.keys.dtype == "int8":
        return [_int8_scales(layer, store + slab)[Span(0)] for store in (cache.keys, cache.values)]
    pairs = words(cache.keys + slab)
    both = functools.reduce(operator.or_, ((pairs[Span(bit * SLAB)] & 0x10001) << bit for bit in range(8)))
    powers = [(exponents << 23).view("float") for exponents in (both, both >> 16)]
    return [power + (power - power) for power in powers]  # infinity stands for NaN


def _int8_scales(layer: Traced, slab: Pointer) -> Pointer:
    return (slab + layer.head_size * SLAB).view("float")


def store(layer: Traced, cache: Traced, slab: Value, token: Value, kv_head: Value, heads: list[Pointer]) -> None:
    """`heads` is a key and, unless attention is latent, a value. They are changed."""
    size, dtype, stores = layer.head_size, cache.keys.dtype, (cache.keys + slab, cache.values + slab)
    if dtype == "int8":
        for head, to in zip(heads, stores, strict=False):
            turn(layer, cache, head, size)
            _int8_scales(layer, to)[token] = maximum(SMALLEST_CACHE_SCALE, row.largest_magnitude(head, size) / 127.0)
        divisors = [_int8_scales(layer, to)[token] for to in stores]
    elif dtype == "int16":
        exponents = [minimum((int16_scale(head, size).view("i32") >> 23) + 1, 255) for head in heads]
        divisors = [(exponent << 23).view("float") for exponent in exponents]
        lanes = simd.lane_numbers()
        bits = (select((lanes & 1).equals(0), exponents[0], exponents[-1]) >> (lanes >> 1) & 1).to("float")
    else:
        divisors = [cache.scales.row(side)[kv_head] for side in range(2)]

    codes = [scratch(size, cache.keys.element) for _ in heads]
    for head, divisor, to in zip(heads, divisors, codes, strict=False):
        for span in sweep(size):
            to[span] = simd.narrow(head[span] / divisor, dtype)
    if dtype == "int16":  # the nearest codes that end in these bits
        nearest = simd.round_even((heads[0][Span(0)] / divisors[0] - bits) * 0.5) * 2.0 + bits
        codes[0][Span(0)] = simd.narrow(select(nearest.equals(nearest), nearest, bits), dtype)

    keys, pair = words(stores[0]), 1 + holds_integers(cache)
    for word in loop(0, size // pair):
        keys.store(word * SLAB + token, codes[0].view(keys.element).load(word))
    if not layer.latent and pair == 1:
        row.copy(codes[1], stores[1] + token * size, size)
    elif not layer.latent:  # one by one, as another thread may be writing the other token of the pair
        for channel in loop(0, size):
            stores[1].store((token // 2 * size + channel) * 2 + token % 2, codes[1].load(channel))
