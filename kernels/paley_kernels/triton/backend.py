"""The back end: each operation is a few launches, none of which reads a result on the host."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from paley_kernels.adapters import LowRank
from paley_kernels.backend import Backend, Experts, Linear, Program
from paley_kernels.operands import (
    Activation,
    Attention,
    Cache,
    Convolution,
    Interpolation,
    Routing,
    RowFunction,
    Scan,
    Step,
)
from paley_kernels.triton import (
    attention,
    compat,
    elementwise,
    graphs,
    heads,
    linear,
    recurrent,
    rotation,
    rows,
    sampling,
    unpack,
)
from paley_kernels.triton.adapters import adapt
from paley_kernels.triton.experts import make_mixture, mix
from paley_kernels.triton.launch import Context
from paley_kernels.triton.tiles import MOST_SPLIT_TILES, Target, current_target
from paley_kernels.weights import Projection, join_alike


class TritonBackend(Backend):
    """Its launches share one set of counters, so they must not run on two streams at once."""

    name = "triton"
    compiles_by_rows = True

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        exact: bool,
        target: Target | None = None,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(device, dtype, exact=exact)
        compat.settle()
        self.records_graphs = device.type == "cuda"
        counters = torch.zeros(MOST_SPLIT_TILES, dtype=torch.int32, device=device)
        self.batch_invariant = batch_invariant
        target = replace(target or current_target(), invariant=batch_invariant)
        self.context = Context(target, device, dtype, counters)
        self._factorize = cache(rotation.factorize)
        self._plan_heads = cache(partial(heads.plan_heads, self.context, factorize=self._factorize))

    def pack(self, parts: Sequence[Projection]) -> Linear:
        packed = [linear.make_part(self.context, [part], self._factorize) for part in join_alike(parts)]
        nbytes = sum(part.weight.nbytes for part in packed)
        return Linear(parts[0].inputs, sum(part.outputs for part in parts), nbytes, packed)

    def pack_experts(self, experts: Iterable[tuple[Sequence[Projection], Projection]], routing: Routing) -> Experts:
        mixture = make_mixture(self.context, experts, self._factorize)
        return Experts(routing, mixture.nbytes, mixture)

    def allocate_cache(self, layer: Attention, pages: int, page_size: int, dtype: torch.dtype) -> Cache:
        shape = pages, layer.kv_heads, page_size, layer.head_size
        keys = self.context.empty(*shape, dtype=dtype)
        values = keys if layer.latent else self.context.empty(*shape, dtype=dtype)
        return Cache(keys, values, layer.cache_scales(dtype).to(self.device), page_size, pages)

    def embed(self, ids: Tensor, table: Linear, *, scale: float = 1.0, residual: Tensor | None = None) -> Tensor:
        return unpack.embed(self.context, ids, table.parts[0].weight, scale, residual)

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        *,
        before: RowFunction | None = None,
        residual: Tensor | None = None,
        float32: bool = False,
    ) -> Tensor:
        out = self.context.empty(len(x), layer.outputs, dtype=torch.float32 if float32 else None)
        return linear.project(self.context, x, layer.parts, out, before=before, residual=residual)

    def adapt(
        self, out: Tensor, x: Tensor, modules: tuple[LowRank, ...], adapters: Tensor, before: RowFunction | None = None
    ) -> None:
        adapt(self.context, self.apply(x, before) if before else x, modules, adapters, out)

    def apply(self, x: Tensor, function: RowFunction, *, residual: Tensor | None = None) -> Tensor:
        out = self.context.empty(len(x), rows.width_after(function, x.shape[1]), dtype=x.dtype)
        return rows.transform_rows(self.context, x, out, function, residual=residual)

    def multiply(
        self, x: Tensor, by: Tensor | float, *, before: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return elementwise.multiply(self.context, x, by, before, residual)

    def multiply_heads(self, x: Tensor, matrices: Tensor) -> Tensor:
        return elementwise.multiply_heads(self.context, x, matrices)

    def interpolate(self, hidden: Tensor, update: Tensor, how: Interpolation) -> Tensor:
        return elementwise.interpolate(self.context, hidden, update, how)

    def attention(self, qkv: Tensor, layer: Attention, cache: Cache, step: Step) -> Tensor:
        step = step.seen_by(layer)
        queries = heads.prepare_heads(self.context, qkv, layer, self._plan_heads(layer), cache, step)
        return attention.attend(self.context, queries, qkv, layer, cache, step)

    def convolve(self, x: Tensor, layer: Convolution, states: Tensor, step: Step) -> Tensor:
        return recurrent.convolve(self.context, x, layer, states, step, self.dtype)

    def scan(self, x: Tensor, layer: Scan, states: Tensor, step: Step) -> Tensor:
        return recurrent.scan(self.context, x, layer, states, step)

    def experts(self, x: Tensor, router_logits: Tensor, layer: Experts, *, residual: Tensor | None = None) -> Tensor:
        return mix(self.context, x, router_logits, layer.packed, layer.routing, residual)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def select_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        return x.index_select(1, columns)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        return sampling.sample(self.context, logits, settings)

    def capture(self, programs: Iterable[Program]) -> list[Program]:
        return graphs.capture(self.context, programs)
