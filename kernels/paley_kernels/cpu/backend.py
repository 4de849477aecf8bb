"""The back end: each operation adds a few kernel calls to a tape."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from paley_kernels.backend import Backend, Experts, Linear, Replay
from paley_kernels.cpu import layout
from paley_kernels.cpu.jit.targets import host_target
from paley_kernels.cpu.linear import project, width_after
from paley_kernels.cpu.ops import attention, elementwise, experts, matmul, sampling
from paley_kernels.cpu.runtime.pool import Pool
from paley_kernels.cpu.runtime.tape import Tape
from paley_kernels.operands import Attention, Cache, Interpolation, RowFunction, Step
from paley_kernels.weights import Projection, join_alike


class CpuBackend(Backend):
    name = "cpu"
    batch_invariant = has_own_threads = mixes_dtypes = True

    def __init__(self, *, exact: bool, threads: int, instructions: str | None = None) -> None:
        super().__init__(torch.device("cpu"), torch.float32, exact=exact)
        self.cache_dtype = torch.float32 if exact else torch.float16
        self.wants_int8_head = not exact
        self.target = host_target(instructions)
        self._pool = Pool(threads, self.target)
        self._memory = layout.WeightMemory()
        self._recording: Tape | None = None

    def pack(self, parts: Sequence[Projection]) -> Linear:
        dot = self.target.bfloat16_dot
        packed = [layout.pack(part, self._memory, exact=self.exact, bfloat16_dot=dot) for part in join_alike(parts)]
        return Linear(parts[0].inputs, sum(part.outputs for part in parts), sum(p.nbytes for p in packed), packed)

    def allocate_cache(self, layer: Attention, pages: int, page_size: int, dtype: torch.dtype) -> Cache:
        size = pages * self.page_bytes(layer, page_size, dtype)
        slab_size = layer.kv_heads * layer.head_size * attention.SLAB
        keys, values = layout.fresh_memory(size)[:size].view(dtype).view(2, -1, slab_size)
        return Cache(keys, values, layer.cache_scales(dtype), page_size)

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

    def apply(self, x: Tensor, function: RowFunction, *, residual: Tensor | None = None) -> Tensor:
        with self._tape(len(x)) as tape:
            out = tape.empty(len(x), width_after(x, function))
            tape.add(elementwise.apply, tape.rows, x, function, residual, out)
        return out

    def interpolate(self, hidden: Tensor, update: Tensor, how: Interpolation) -> Tensor:
        with self._tape(len(hidden)) as tape:
            out = tape.empty(*hidden.shape)
            tape.add(elementwise.interpolate, tape.rows, hidden, update, how, out)
        return out

    def attention(self, qkv: Tensor, layer: Attention, cache: Cache, step: Step) -> Tensor:
        step = replace(step, longest=0)  # unread here, and no reason to compile again
        with self._tape(len(qkv)) as tape:
            queries, out = (tape.empty(len(qkv), layer.heads * layer.head_size) for _ in range(2))
            tape.add(attention.write_cache, tape.rows, qkv, layer, cache, step, queries)
            tiles = tape.empty(len(qkv) + 1, dtype=torch.int32)
            tape.add(attention.attend, tape.rows, queries, layer, cache, step, tiles, out)
        return out

    def experts(self, x: Tensor, router_logits: Tensor, layer: Experts, *, residual: Tensor | None = None) -> Tensor:
        rows, count, routing = len(x), len(layer.packed), layer.routing
        with self._tape(rows) as tape:
            counts, members = tape.empty(count, dtype=torch.int32), tape.empty(count * rows, dtype=torch.int32)
            groups, out = experts.Groups(counts, members, tape.empty(count * rows)), tape.empty(*x.shape)
            capacity = torch.tensor([rows], dtype=torch.int32)
            tape.add(experts.route, tape.rows, router_logits, routing.top_k, routing.renormalize, groups, capacity)
            tape.add(experts.start, tape.rows, residual, out)
            for number, (up, down) in enumerate(layer.packed):
                its_rows, its_members, gathered = counts[number:], members[number * rows :], tape.empty(*x.shape)
                tape.add(elementwise.select, its_rows, x, its_members, gathered)
                output = project(tape, its_rows, project(tape, its_rows, gathered, up), down, routing.activation)
                tape.add(experts.accumulate, its_rows, output, its_members, groups.weights[number * rows :], out)
        return out

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        with self._tape(len(rows)) as tape:
            out = tape.empty(len(rows), x.shape[1])
            tape.add(elementwise.select, tape.rows, x, rows, out)
        return out

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        with self._tape(len(logits)) as tape:
            out = torch.empty(len(logits), dtype=torch.int32)
            tape.add(sampling.sample, tape.rows, logits, settings, out)
        return out

    def record(self, program: Callable[[int], Tensor], max_rows: int, sizes: Sequence[int] = ()) -> Replay:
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

    def close(self) -> None:
        self._pool.close()

    @contextmanager
    def _tape(self, rows: int) -> Iterator[Tape]:
        """The tape being recorded, or else one that runs at the end of the block."""
        tape = self._recording or Tape(self._pool, self.target)
        yield tape
        if tape is not self._recording:
            tape.run(rows)
