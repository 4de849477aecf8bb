"""From a row of `qkv` to queries, and to keys and values in the cache; and the products of latent attention's heads."""

from math import gcd

from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import Traced, scratch, share
from paley_kernels.cpu.jit.ir import LANES, Cell, Pointer, Value, loop, sweep
from paley_kernels.cpu.ops import rows as row
from paley_kernels.cpu.ops import slabs


def write_cache(rows: Pointer, qkv: Pointer, layer: Traced, cache: Traced, step: Traced, queries: Pointer) -> None:
    """Prepares every head, stores keys and values, and leaves the queries in `queries`."""
    size, group, count = layer.head_size, layer.heads // layer.kv_heads, rows[0]
    query_width, key_width, _ = layer.input_widths
    prepared = [scratch(size) for _ in range(1 if layer.latent else 2)]
    for item in loop(*share(count * layer.kv_heads, tasks_per_thread=1)):
        kv_head, index = item // count, item % count
        position = step.positions[index]
        rope_row = position if step.rope_offsets is None else position + step.rope_offsets[index]
        heads = _Heads(qkv.row(index), layer.heads, size, layer.query, layer.rope, gated=layer.gated)
        for head in loop(kv_head * group, (kv_head + 1) * group):
            heads.prepare(head, rope_row, queries.row(index) + head * size)
            slabs.turn(layer, cache, queries.row(index) + head * size, size)
        if not layer.read_only:
            source = qkv.row(index) + query_width
            _Heads(source, layer.kv_heads, size, layer.key, layer.rope).prepare(kv_head, rope_row, prepared[0])
            if not layer.latent:
                source = source if layer.keys_as_values else source + key_width
                _Heads(source, layer.kv_heads, size, layer.value, None).prepare(kv_head, position, prepared[1])
            slab = slabs.slab_at(layer, cache, step, index, position, kv_head)
            slabs.store(layer, cache, slab, position % slabs.SLAB, kv_head, prepared)


class _Heads:
    """One row's queries, keys or values."""

    def __init__(self, source: Pointer, count: int, size: int, steps: Traced, rope: Traced, gated: bool = False):
        self.source, self.stride = source, size * (1 + gated)
        self.size, self.steps, self.rope = size, steps, rope
        if steps.norm is not None and steps.norm_spans_heads:
            together = scratch(count * size)
            for head in loop(0, count):
                row.copy(source + head * self.stride, together + head * size, size)
            row.normalize(steps.norm, together, together, count * size)
            self.source, self.stride = together, size

    def prepare(self, head: Value, position: Value, to: Pointer) -> None:
        size, steps = self.size, self.steps
        source = self.source + head * self.stride
        if steps.norm is not None and not steps.norm_spans_heads:
            row.normalize(steps.norm, source, normalized := scratch(size), size)
            source = normalized
        turned = 0 if self.rope is None else _apply_rope(self.rope, source, to, position)
        row.copy(source + turned, to + turned, size - turned)
        if steps.unit_length:
            row.scale_to_unit_length(to, size)
        if steps.gain is not None:
            row.multiply(to, steps.gain.row(head), size)
        if steps.position_gain is not None:
            row.scale(to, steps.position_gain[position], size)
        if steps.rotation is not None:
            row.rotate(steps.rotation, to, size)
        if steps.rounding is not None:
            row.quantize(steps.rounding, to, size, head)


def _apply_rope(rope: Traced, source: Pointer, to: Pointer, position: Value) -> int:
    """Gives the number of values that it turned."""
    cos, sin = rope.cos.row(position), rope.sin.row(position)
    half = cos.width // 2
    if rope.interleaved:
        for span in sweep(cos.width):
            partner = source[span].shuffle([lane ^ 1 for lane in range(LANES)])
            to[span] = simd.fma(partner, sin[span], source[span] * cos[span])
    else:
        for span in sweep(half):
            for own, other in ((span, span.moved(half)), (span.moved(half), span)):
                to[own] = simd.fma(source[other], sin[own], source[own] * cos[own])
    return cos.width


def multiply_heads(rows: Pointer, x: Pointer, matrices: Pointer, heads: int, out: Pointer) -> None:
    """Each output is summed in the order of the inputs, a few of them at a time, so that matrices are read in order."""
    inputs, outputs = matrices.shape
    passed = x.width // heads - inputs
    depth = gcd(inputs, 16)
    for head in loop(*share(heads)):
        done = Cell(0)
        for height in (4, 1):
            for first_row in loop(done.value, rows[0] - (height - 1), height):
                sources = [x.row(first_row + offset) + head * (inputs + passed) for offset in range(height)]
                sums = [out.row(first_row + offset) + (head * (passed + outputs) + passed) for offset in range(height)]
                for source, to in zip(sources, sums, strict=True):
                    row.copy(source + inputs, to + -passed, passed)
                    row.fill(to, 0.0, outputs)
                for first in loop(0, inputs, depth):
                    _add_products(
                        [source + first for source in sources], matrices.row(head) + first * outputs, depth, sums
                    )
                done.value = first_row + height


def _add_products(sources: list[Pointer], weights: Pointer, depth: int, sums: list[Pointer]) -> None:
    for span in sweep(weights.width):
        totals = [to[span] for to in sums]
        for index in range(depth):
            simd.prefetch(weights + ((depth + index) * weights.width + span.start))
            weight = simd.load_floats(weights + index * weights.width, span)
            totals = [simd.fma(weight, source[index], total) for source, total in zip(sources, totals, strict=True)]
        for to, total in zip(sums, totals, strict=True):
            to[span] = total
