"""The back end: each operation adds a few kernel calls to a tape."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from paley_kernels.adapters import LowRank
from paley_kernels.backend import Backend, Experts, Linear, Replay
from paley_kernels.cpu import layout
from paley_kernels.cpu.exchange import Exchange
from paley_kernels.cpu.experts import make_mixture, mix
from paley_kernels.cpu.jit.targets import UnsupportedInstructions, host_target
from paley_kernels.cpu.linear import project, width_after
from paley_kernels.cpu.ops import attention, elementwise, heads, matmul, recurrent, sampling
from paley_kernels.cpu.ops.adapters import adapt
from paley_kernels.cpu.ops.slabs import SLAB
from paley_kernels.cpu.runtime.pool import Pool
from paley_kernels.cpu.runtime.tape import Tape
from paley_kernels.cpu.runtime.teams import Node
from paley_kernels.operands import (
    Activation,
    Attention,
    Cache,
    Convolution,
    Interpolation,
    Routing,
    RowFunction,
    Scan,
    State,
    Step,
)
from paley_kernels.weights import Codes, Projection, join_alike

# Stores begin this far into their memory, in turn. Else all would reach a new huge page at the same token, and clearing
# so many in one step would hold up every stream.
STAGGER = range(0, layout.SMALL_START * 7 // 8, 28 << 10)


class CpuBackend(Backend):
    name = "cpu"
    batch_invariant = has_own_threads = mixes_dtypes = has_int8_cache = True

    def __init__(
        self,
        *,
        exact: bool,
        threads: int,
        instructions: str | None = None,
        nodes: Sequence[Node] = (),
        lingers: bool = True,
    ) -> None:
        super().__init__(torch.device("cpu"), torch.float32, exact=exact)
        self.wants_int8_head = not exact
        self.target = host_target(instructions)
        self._pool = Pool(threads, self.target, nodes, lingers=lingers)
        self._memory = layout.WeightMemory(self._pool.teams.place)
        # x86 multiplies int16 twice as fast as float32, and need not widen it first.
        self.cache_dtype = torch.float32 if exact else torch.int16 if self.target.register_bytes > 16 else torch.float16
        self._recording: Tape | None = None
        self._staggers = itertools.cycle(STAGGER)
        if self.target.instructions == "amx":
            self._compare_amx_with_vnni()

    def pack(self, parts: Sequence[Projection]) -> Linear:
        packed = [layout.pack(part, self._memory, exact=self.exact, target=self.target) for part in join_alike(parts)]
        return Linear(parts[0].inputs, sum(part.outputs for part in parts), sum(p.nbytes for p in packed), packed)

    def keep(self, weights: Tensor) -> Tensor:
        return self._memory.keep(weights)

    def pack_experts(self, experts: Iterable[tuple[Sequence[Projection], Projection]], routing: Routing) -> Experts:
        mixture = make_mixture([(self.pack(up), self.pack([down])) for up, down in experts])
        return Experts(routing, mixture.nbytes, mixture)

    def allocate_cache(self, layer: Attention, pages: int, page_size: int, dtype: torch.dtype) -> Cache:
        if dtype == torch.int16 and not (layer.has_even_heads and layer.head_size >= SLAB):
            dtype = torch.float16
        size = pages * self.page_bytes(layer, page_size, dtype)
        slabs = pages * page_size // SLAB
        count = 1 if layer.latent else 2
        skips = itertools.islice(self._staggers, count)
        stores = [layout.growing_memory(skip + size // count)[skip:].view(dtype).view(slabs, -1) for skip in skips]
        return Cache(stores[0], stores[-1], layer.cache_scales(dtype), page_size, pages)

    def allocate_states(self, state: State, count: int) -> Tensor:
        size = count * math.prod(state.shape) * torch.float32.itemsize
        return layout.fresh_memory(size)[:size].view(torch.float32).view(count, *state.shape)

    def embed(self, ids: Tensor, table: Linear, *, scale: float = 1.0, residual: Tensor | None = None) -> Tensor:
        with self._tape(len(ids)) as tape:
            out = tape.empty(len(ids), table.inputs)
            tape.add(matmul.embed, tape.rows, ids, table.parts[0].tiles, float(scale), residual, out)
        return out

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        *,
        before: RowFunction | None = None,
        residual: Tensor | None = None,
        float32: bool = False,
    ) -> Tensor:
        with self._tape(len(x)) as tape:
            return project(tape, tape.rows, x, layer, before, residual)

    def adapt(
        self, out: Tensor, x: Tensor, modules: tuple[LowRank, ...], adapters: Tensor, before: RowFunction | None = None
    ) -> None:
        with self._tape(len(x)) as tape:
            tape.add(adapt, tape.rows, x, before, modules, adapters, out)

    def apply(self, x: Tensor, function: RowFunction, *, residual: Tensor | None = None) -> Tensor:
        with self._tape(len(x)) as tape:
            out = tape.empty(len(x), width_after(x, function))
            tape.add(elementwise.apply, tape.rows, x, function, residual, out)
        return out

    def multiply(
        self, x: Tensor, by: Tensor | float, *, before: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        with self._tape(len(x)) as tape:
            out = tape.empty(*x.shape)
            tape.add(
                elementwise.multiply, tape.rows, x, by if isinstance(by, Tensor) else float(by), before, residual, out
            )
        return out

    def multiply_heads(self, x: Tensor, matrices: Tensor) -> Tensor:
        count, inputs, outputs = matrices.shape
        with self._tape(len(x)) as tape:
            out = tape.empty(len(x), x.shape[1] + count * (outputs - inputs))
            tape.add(heads.multiply_heads, tape.rows, x, matrices, count, out)
        return out

    def interpolate(self, hidden: Tensor, update: Tensor, how: Interpolation) -> Tensor:
        with self._tape(len(hidden)) as tape:
            out = tape.empty(*hidden.shape)
            tape.add(elementwise.interpolate, tape.rows, hidden, update, how, out)
        return out

    def attention(self, qkv: Tensor, layer: Attention, cache: Cache, step: Step) -> Tensor:
        _check_width(qkv, sum(layer.input_widths))
        # Unread here, and no reason to compile again.
        step, cache = replace(step.seen_by(layer), longest=0), replace(cache, pages=0)
        with self._tape(len(qkv)) as tape:
            queries, out = (tape.empty(len(qkv), layer.heads * size) for size in (layer.head_size, layer.value_size))
            tape.add(heads.write_cache, tape.rows, qkv, layer, cache, step, queries)
            plan = attention.Plan.allocate(tape.empty, len(qkv), layer)
            tape.add(attention.attend, tape.rows, queries, qkv, layer, cache, step, plan, out)
        return out

    def convolve(self, x: Tensor, layer: Convolution, states: Tensor, step: Step) -> Tensor:
        _check_width(x, layer.channels * (3 if layer.gated else 1))
        _check_width(states, *layer.state.shape)
        with self._tape(len(x)) as tape:
            out = tape.empty(len(x), layer.channels)
            tape.add(recurrent.convolve, _find_sequences(tape, step), x, layer, states, out)
        return out

    def scan(self, x: Tensor, layer: Scan, states: Tensor, step: Step) -> Tensor:
        _check_width(states, *layer.state.shape)
        parts = layer.columns(x)
        latest_inputs, matrices = layer.split_states(states)
        with self._tape(len(x)) as tape:
            sequences = _find_sequences(tape, step)
            convolved, out = tape.empty(*parts["qkv"].shape), tape.empty(*parts["z"].shape)
            gates = tape.empty(len(x), layer.heads), tape.empty(len(x), layer.heads)
            qkv = layer.split_convolved(convolved)
            tape.add(recurrent.convolve, sequences, parts["qkv"], layer.convolution, latest_inputs, convolved)
            tape.add(recurrent.prepare, tape.rows, qkv, parts["dt"], parts.get("b"), layer, gates)
            tape.add(recurrent.scan, sequences, qkv, gates, layer, matrices, out)
            tape.add(recurrent.gated_norm, tape.rows, parts["z"], layer, out)
        return out

    def experts(self, x: Tensor, router_logits: Tensor, layer: Experts, *, residual: Tensor | None = None) -> Tensor:
        with self._tape(len(x)) as tape:
            return mix(tape, x, router_logits, layer.packed, layer.routing, residual)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        with self._tape(len(rows)) as tape:
            out = tape.empty(len(rows), x.shape[1])
            tape.add(elementwise.select, tape.rows, x, rows, out)
        return out

    def select_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        with self._tape(len(x)) as tape:
            out = tape.empty(len(x), len(columns))
            tape.add(elementwise.select_columns, tape.rows, x, columns, out)
        return out

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        with self._tape(len(parts[0])) as tape:
            out = tape.empty(len(parts[0]), sum(part.shape[1] for part in parts))
            tape.add(elementwise.join, tape.rows, tuple(parts), out)
        return out

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        with self._tape(len(logits)) as tape:
            out = torch.empty(len(logits), dtype=torch.int32)
            tape.add(sampling.sample, tape.rows, logits, settings, out)
        return out

    def record(self, program: Callable[[int], Tensor], max_rows: int) -> Replay:
        self._recording = tape = Tape(self._pool, self.target)
        try:
            result = program(max_rows)
        finally:
            self._recording = None

        # After a step has swept the processor's caches, even slicing a tensor takes tens of microseconds.
        first_rows = functools.cache(lambda rows: result[:rows])

        def replay(rows: int, meanwhile: Callable[[], None] | None = None) -> Tensor:
            if rows > max_rows:
                raise ValueError(f"{rows} rows for a program of {max_rows}")
            tape.run(rows, meanwhile)
            return first_rows(rows)

        return replay

    def exchange(self, file: int, rank: int, ranks: int, seconds: float) -> Exchange:
        return Exchange(self._tape, file, rank, ranks, seconds)

    def close(self) -> None:
        self._pool.close()

    def _compare_amx_with_vnni(self) -> None:
        """A row by itself is multiplied by VNNI, and must have the bits that it has among many."""
        random = torch.Generator().manual_seed(0)
        x = torch.randn(35, 704, generator=random)
        codes = torch.randint(256, (64, 704), generator=random, dtype=torch.uint8)
        scales = torch.rand(64, 22, generator=random)
        for weight in (Codes("int4", codes // 16, scales, 32), Codes("int8", codes, scales[:, :11], 64)):
            layer = Linear(704, 64, 0, [layout.pack(Projection(weight), self._memory, exact=False, target=self.target)])
            if not torch.equal(self.linear(x, layer), torch.cat([self.linear(row[None], layer) for row in x])):
                self.close()
                raise UnsupportedInstructions("AMX gives other sums than VNNI here; unset PALEY_CPU_INSTRUCTIONS")

    @contextmanager
    def _tape(self, rows: int) -> Iterator[Tape]:
        """The tape being recorded, or else one that runs at the end of the block."""
        tape = self._recording or Tape(self._pool, self.target)
        yield tape
        if tape is not self._recording:
            tape.run(rows)


def _check_width(x: Tensor, width: int) -> None:
    """A kernel would read past the end of a row."""
    if x.shape[1] != width:
        raise ValueError(f"rows of {x.shape[1]} values for a layer that takes {width}")


def _find_sequences(tape: Tape, step: Step) -> recurrent.Sequences:
    assert step.state_reads is not None and step.state_writes is not None
    count, starts = (tape.empty(size, dtype=torch.int32) for size in (1, len(step.slots) + 1))
    sequences = recurrent.Sequences(count, starts, step.state_reads, step.state_writes)
    tape.add(recurrent.find_sequences, tape.rows, step.slots, sequences)
    return sequences
