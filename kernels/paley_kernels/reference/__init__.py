"""Plain PyTorch in float32: the specification of each operation, and the oracle for the other back ends."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paley_kernels.adapters import LowRank
from paley_kernels.backend import Backend, Experts, Linear
from paley_kernels.operands import (
    Activation,
    Attention,
    Cache,
    Convolution,
    Interpolation,
    RowFunction,
    Scan,
    Step,
)
from paley_kernels.reference import attention, recurrent, rows, sampling
from paley_kernels.reference.linear import StoredProjection
from paley_kernels.reference.routing import route
from paley_kernels.weights import Projection


class ReferenceBackend(Backend):
    name = "reference"
    has_int8_cache = True

    def pack(self, parts: Sequence[Projection]) -> Linear:
        stored = [StoredProjection(part, self.device) for part in parts]
        return Linear(parts[0].inputs, sum(part.outputs for part in parts), sum(s.nbytes for s in stored), stored)

    def allocate_cache(self, layer: Attention, pages: int, page_size: int, dtype: torch.dtype) -> Cache:
        shape = pages, page_size, layer.kv_heads, layer.cached_width(dtype)
        keys = torch.empty(shape, dtype=dtype, device=self.device)
        values = keys if layer.latent else torch.empty_like(keys)
        return Cache(keys, values, layer.cache_scales(dtype).to(self.device), page_size, pages)

    def embed(self, ids: Tensor, table: Linear, *, scale: float = 1.0, residual: Tensor | None = None) -> Tensor:
        return _plus(table.parts[0].matrix(ids.long()) * scale, residual, self.dtype)

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        *,
        before: RowFunction | None = None,
        residual: Tensor | None = None,
        float32: bool = False,
    ) -> Tensor:
        x = rows.apply(x.float(), before) if before else x.float()
        product = torch.cat([part(x) for part in layer.parts], dim=1)
        return _plus(product, residual, torch.float32 if float32 else self.dtype)

    def adapt(
        self, out: Tensor, x: Tensor, modules: tuple[LowRank, ...], adapters: Tensor, before: RowFunction | None = None
    ) -> None:
        x = rows.apply(x.float(), before) if before else x.float()
        for module in modules:
            columns = out[:, module.column : module.column + module.up.shape[1]]
            for adapter in adapters.unique().tolist():
                own, ranks = adapters == adapter, slice(*module.starts[adapter : adapter + 2].tolist())
                update = x[own] @ module.down[ranks].float().T * module.scale[ranks] @ module.up[ranks].float()
                columns[own] = _plus(update, columns[own], out.dtype)

    def apply(self, x: Tensor, function: RowFunction, *, residual: Tensor | None = None) -> Tensor:
        return _plus(rows.apply(x.float(), function), residual, x.dtype)

    def multiply(
        self, x: Tensor, by: Tensor | float, *, before: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if isinstance(by, Tensor):
            by = rows.activate(by.float(), before) if before else by.float()
        return _plus(x.float() * by, residual, x.dtype)

    def multiply_heads(self, x: Tensor, matrices: Tensor) -> Tensor:
        return attention.multiply_heads(x.float(), matrices).to(self.dtype)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def select_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        return x.index_select(1, columns)

    def interpolate(self, hidden: Tensor, update: Tensor, how: Interpolation) -> Tensor:
        return rows.interpolate(hidden.float(), update.float(), how).to(self.dtype)

    def attention(self, qkv: Tensor, layer: Attention, cache: Cache, step: Step) -> Tensor:
        return attention.attend(qkv.float(), layer, cache, step.seen_by(layer)).to(self.dtype)

    def convolve(self, x: Tensor, layer: Convolution, states: Tensor, step: Step) -> Tensor:
        return recurrent.convolve(x.float(), layer, states, step).to(self.dtype)

    def scan(self, x: Tensor, layer: Scan, states: Tensor, step: Step) -> Tensor:
        return recurrent.scan(x.float(), layer, states, step).to(self.dtype)

    def experts(self, x: Tensor, router_logits: Tensor, layer: Experts, *, residual: Tensor | None = None) -> Tensor:
        routing = layer.routing
        chosen, weights = route(router_logits.float(), routing)
        total = torch.zeros_like(x, dtype=torch.float32)
        for index, (up, down) in enumerate(layer.packed):
            row, rank = (chosen == index).nonzero(as_tuple=True)
            if len(row):
                output = self.linear(self.linear(x[row], up), down, before=routing.activation)
                total[row] += output * weights[row, rank, None]
        return _plus(total, residual, self.dtype)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows.long()]

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        return sampling.sample(logits, settings)


def _plus(value: Tensor, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (value if residual is None else value + residual).to(dtype)
