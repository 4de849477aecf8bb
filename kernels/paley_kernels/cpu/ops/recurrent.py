"""Convolutions and scans. A task takes a sequence's rows one at a time, in prompts as in decode.

States are float32, and a lane is a channel or a column of a state, so no sum crosses lanes. A row's bits therefore do
not depend on where its sequence was cut into steps. A task reads and writes only its own part of each state.
"""

from dataclasses import dataclass
from math import gcd

from torch import Tensor

from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import Traced, grid, my_rows, scratch, share
from paley_kernels.cpu.jit.ir import (
    LANES,
    Cell,
    Pointer,
    Span,
    Value,
    address,
    assign,
    loop,
    maximum,
    select,
    sweep,
    when,
    zeros,
)
from paley_kernels.cpu.ops import rows as row
from paley_kernels.operands import UNIT_LENGTH_EPSILON

CHANNELS_AT_ONCE = 512
COLUMNS_AT_ONCE = 32  # of 128 keys they are 16 KiB, which stay in the first-level cache from row to row


@dataclass(frozen=True, eq=False)
class Sequences:
    count: Tensor  # int32 [1]
    starts: Tensor  # as in `Step`, like these:
    state_reads: Tensor
    state_writes: Tensor


def find_sequences(rows: Pointer, slots: Pointer, sequences: Traced) -> None:
    """A recorded step cannot read `step.starts`, whose length changes."""
    grid(1)
    found = Cell(0)
    for index in loop(0, rows[0]):
        with when(index.equals(0) | slots[index].differs(slots[maximum(index - 1, 0)])):
            sequences.starts[found.value] = index
            found.value += 1
    sequences.starts[found.value] = rows[0]
    sequences.count[0] = found.value


def convolve(sequences: Traced, x: Pointer, layer: Traced, states: Pointer, out: Pointer) -> None:
    count, starts = sequences.count[0], sequences.starts
    channels = out.width
    width, remembered = gcd(channels, CHANNELS_AT_ONCE), states.width // channels
    latest = [scratch(width) for _ in range(remembered)]
    for item in loop(*share(count * (channels // width))):
        first_channel, sequence = item // count * width, item % count
        read = sequences.state_reads[starts[sequence]]
        for tap, inputs in enumerate(latest):
            row.fill(inputs, 0.0, width)
            with when(read >= 0):
                row.copy(states.row(read) + (tap * channels + first_channel), inputs, width)
        for index in loop(starts[sequence], starts[sequence + 1]):
            for span in sweep(width):
                own = span.moved(first_channel)
                simd.prefetch(x.row(index + 1) + own.start)
                new = x.row(index)[own]
                if layer.gated:
                    new *= x.row(index)[own.moved(2 * channels)]
                window = [*(inputs[span] for inputs in latest), new]
                total = zeros() if layer.bias is None else layer.bias[own]
                for tap, value in enumerate(window):
                    total = simd.fma(value, layer.weight.row(tap)[own], total)
                for inputs, value in zip(latest, window[1:], strict=True):
                    inputs[span] = value
                total = row.silu(total) if layer.silu else total
                out.row(index)[own] = total * x.row(index)[own.moved(channels)] if layer.gated else total
            with when(sequences.state_writes[index] >= 0):
                for tap, inputs in enumerate(latest):
                    row.copy(
                        inputs, states.row(sequences.state_writes[index]) + (tap * channels + first_channel), width
                    )


def prepare(
    rows: Pointer, qkv: tuple[Pointer, ...], dt: Pointer, b: Pointer | None, layer: Traced, gates: tuple[Pointer, ...]
) -> None:
    """Finds each head's decay and the strength of its update. The delta rule's queries and keys change in place."""
    queries, keys, _ = qkv
    decays, strengths = gates
    for index in my_rows(rows):
        for span in sweep(layer.heads):
            time = _softplus(dt.row(index)[span] + layer.dt_bias[span])
            time = simd.clamp(time, layer.dt_limits[0], layer.dt_limits[1])
            decays.row(index)[span] = simd.exp2(time * layer.decay_rate[span] * -simd.LOG2_E)
            strengths.row(index)[span] = time if b is None else simd.sigmoid(b.row(index)[span])
        if layer.rule == "delta":
            for start in loop(0, keys.width, layer.key_size):
                for heads, length in ((queries, layer.key_size**-0.5), (keys, 1.0)):
                    head = heads.row(index) + start
                    squares = row.sum_of_squares(head, layer.key_size)
                    row.scale(head, length / simd.sqrt(squares + UNIT_LENGTH_EPSILON), layer.key_size)


def _softplus(x: Value) -> Value:
    """`log(1 + u)` is `2 atanh(u / (2 + u))`, whose series is good to 1e-8 for a `u` of at most 1."""
    u = simd.exp2(simd.absolute(x) * -simd.LOG2_E)
    ratio = u / (u + 2.0)
    series = zeros()
    for power in range(15, 0, -2):
        series = simd.fma(series, ratio * ratio, 2 / power)
    return simd.fma(series, ratio, maximum(0.0, x))


def scan(
    sequences: Traced,
    qkv: tuple[Pointer, ...],
    gates: tuple[Pointer, ...],
    layer: Traced,
    states: Pointer,
    out: Pointer,
) -> None:
    """A state is [heads, blocks, key size, columns]. A row turns a block into the next, wherever that is to be kept."""
    count, starts = sequences.count[0], sequences.starts
    width = gcd(layer.value_size, COLUMNS_AT_ONCE)
    blocks, block_size = layer.value_size // width, layer.key_size * width
    spans = [Span(start, min(width, LANES)) for start in range(0, width, LANES)]
    unsaved = scratch(block_size)
    for item in loop(*share(layer.heads * count * blocks)):
        head, sequence, block = item // blocks // count, item // blocks % count, item % blocks
        own_part = states + (head * blocks + block) * block_size
        key_start = head // (layer.heads // layer.key_heads) * layer.key_size
        column = head * layer.value_size + block * width
        read = sequences.state_reads[starts[sequence]]
        with when(read < 0):
            row.fill(unsaved, 0.0, block_size)
        latest = Cell(_state_address(own_part, read, unsaved))
        for index in loop(starts[sequence], starts[sequence + 1]):
            before = address(latest.value, "float")
            latest.value = _state_address(own_part, sequences.state_writes[index], unsaved)
            after = address(latest.value, "float")
            query, key = (heads.row(index) + key_start for heads in qkv[:2])
            value = qkv[2].row(index) + column
            for part, size in ((query, layer.key_size), (key, layer.key_size), (value, width)):
                for offset in range(0, size, LANES):
                    simd.prefetch(part.row(1) + offset)
            decay, strength = (gate.row(index)[head] for gate in gates)

            updates = [value[span] for span in spans]
            if layer.rule == "delta":
                recalled = _recall(before, key, layer.key_size, spans)
                updates = [update - known * decay for update, known in zip(updates, recalled, strict=True)]
            updates = [update * strength for update in updates]
            results = [Cell(zeros()) for _ in spans]
            together = gcd(layer.key_size, 4)
            for first in loop(0, layer.key_size, together):
                for channel in (first + offset for offset in range(together)):
                    for span, update, result in zip(spans, updates, results, strict=True):
                        place = span.moved(channel * width)
                        simd.prefetch(before + (place.start + block_size))
                        after[place] = new = simd.fma(update, key[channel], before[place] * decay)
                        result.value = simd.fma(new, query[channel], result.value)
            for span, result in zip(spans, results, strict=True):
                y = result.value if layer.skip is None else simd.fma(value[span], layer.skip[head], result.value)
                out.row(index)[span.moved(column)] = y


def _state_address(states: Pointer, number: Value, otherwise: Pointer) -> Value:
    chosen, other = (Value(assign(f"ptrtoint {pointer} to i64"), "i64") for pointer in (states.row(number), otherwise))
    return select(number >= 0, chosen, other)


def _recall(block: Pointer, key: Pointer, key_size: int, spans: list[Span]) -> list[Value]:
    """`Sᵀk`. Even and odd keys have sums of their own, so that no multiply-add waits for the last."""
    width, together = sum(span.lanes for span in spans), gcd(key_size, 4)
    sums = [(Cell(zeros()), Cell(zeros())) for _ in spans]
    for first in loop(0, key_size, together):
        for offset in range(together):
            for span, pair in zip(spans, sums, strict=True):
                total = pair[offset % 2]
                total.value = simd.fma(block[span.moved((first + offset) * width)], key[first + offset], total.value)
    return [even.value + odd.value for even, odd in sums]


def gated_norm(rows: Pointer, z: Pointer, layer: Traced, y: Pointer) -> None:
    """In place."""
    size = layer.norm_group

    def gate(values: Pointer, gates: Pointer) -> None:
        for span in sweep(size):
            values[span] *= row.silu(gates[span])

    for index in my_rows(rows):
        for start in loop(0, y.width, size):
            values, gates = y.row(index) + start, z.row(index) + start
            if layer.rule == "mamba":
                gate(values, gates)
            factor = 1.0 / simd.sqrt(row.sum_of_squares(values, size) / float(size) + layer.norm.epsilon)
            for span in sweep(size):
                values[span] *= layer.norm.weight[span.moved(start)] * factor
            if layer.rule == "delta":
                gate(values, gates)
