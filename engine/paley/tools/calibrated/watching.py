"""A back end that notes what each matrix reads, and what comes before it. So the quantizer knows no architecture."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from paley.formats.base import Loaded, Module
from paley.models.modules import Expert, Modules, Operation
from paley.tools.calibrated.site import Site
from paley_kernels.backend import Linear
from paley_kernels.operands import Attention, Cache, Norm, Routing, RowFunction, Step
from paley_kernels.reference import ReferenceBackend, rows
from paley_kernels.weights import Projection, take_rows

STACK_PATH = re.compile(r"(\.experts\.switch_glu|\.experts|\.switch_mlp)?\.(\d+)\.\w+$")


class Watcher(ReferenceBackend):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device, torch.float32, exact=True)
        self._watching = True
        self.sites: dict[Linear, Site] = {}
        self.norms: dict[Tensor, str] = {}  # by their weights
        self.stacks: set[str] = set()  # stored tensors that were cut into experts
        self._readers: dict[Tensor, set[Linear | None]] = defaultdict(set)  # of each norm
        self._product: tuple[Tensor, Site] | None = None  # the newest
        self._attended: tuple[Tensor, tuple[Site, Tensor]] | None = None  # the newest, and its producer

    @contextmanager
    def looking_away(self) -> Iterator[None]:
        self._watching = False
        yield
        self._watching = True

    def take_sites(self, keep: Sequence[Linear] = ()) -> list[Site]:
        """Those that have been packed since it was last asked, in that order."""
        for weight, (reader, *others) in self._readers.items():
            if reader in self.sites and not others:
                self.sites[reader].norm = self.norms.get(weight)
        taken = [self.sites.pop(layer) for layer in list(self.sites) if layer not in keep]
        self._readers.clear()
        self._product = self._attended = None
        return taken

    def pack(self, parts: Sequence[Projection]) -> Linear:
        layer = super().pack(parts)
        self.sites[layer] = Site(cast(Sequence[Loaded], parts), self.device)
        return layer

    def embed(self, ids: Tensor, table: Linear, *, scale: float = 1.0, residual: Tensor | None = None) -> Tensor:
        result = super().embed(ids, table, scale=scale, residual=residual)
        if self._watching and torch.is_grad_enabled():
            site = self.sites[table]
            result.requires_grad_().register_hook(lambda gradient: site.note_lookups(ids, gradient * scale))
        return result

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        *,
        before: RowFunction | None = None,
        residual: Tensor | None = None,
        float32: bool = False,
    ) -> Tensor:
        site = self.sites[layer]
        self._trace(x, layer, before)
        x = (rows.apply(x, before) if before else x).to(site.matrix.dtype)
        product = x @ site.matrix.T
        if self._watching and product.requires_grad:
            product.register_hook(partial(site.note, x.detach()))
        result = site.finish(product.float())
        result = result if residual is None else result + residual
        self._product = result, site
        return result

    def _trace(self, x: Tensor, layer: Linear, before: RowFunction | None) -> None:
        """Notes what could take the inverse of a balance."""
        site = self.sites[layer]
        if isinstance(before, Norm):
            self._readers[before.weight].add(layer)
        elif before is None:
            site.producer = self._attended[1] if self._attended and self._attended[0] is x else None
        elif before.gate and before.function != "clamped_swiglu" and self._product and self._product[0] is x:
            producer = self._product[1]
            site.producer = producer, torch.arange(producer.outputs, device=x.device).chunk(2)[before.gate == "first"]

    def apply(self, x: Tensor, function: RowFunction, *, residual: Tensor | None = None) -> Tensor:
        if isinstance(function, Norm):
            self._readers[function.weight].add(None)
        return super().apply(x, function, residual=residual)

    def attention(self, qkv: Tensor, layer: Attention, cache: Cache, step: Step) -> Tensor:
        result = super().attention(qkv, layer, cache, step)
        values = layer.input_widths[2]
        if self._product and self._product[0] is qkv and values and not layer.value_norm:
            by_head = torch.arange(qkv.shape[1], device=qkv.device)[-values:].view(layer.kv_heads, -1)
            outputs = by_head.repeat_interleave(layer.heads // layer.kv_heads, dim=0).flatten()
            self._attended = result, (self._product[1], outputs)
        return result


class WatchedModules(Modules):
    ops: Watcher

    def norm(self, module: str, width: int | None = None) -> Norm:
        norm = super().norm(module, width)
        self.ops.norms[norm.weight] = module
        return norm

    def experts(self, experts: Iterator[Expert], count: int, routing: Routing) -> Operation:
        unread = set(self.weights.store.unread)
        stored = [cast(tuple[list[Loaded], Loaded], expert) for expert in experts]
        if stored[0][1].module.role == "stacked":
            self.ops.stacks |= unread - self.weights.store.unread.keys()
            stored = [_unstacked(up, down, gated=routing.activation.gate is not None) for up, down in stored]
        return super().experts(iter(cast(list[Expert], stored)), count, routing)


def _unstacked(up: list[Loaded], down: Loaded, gated: bool) -> tuple[list[Loaded], Loaded]:
    """As llm-compressor stores an expert of a stack: a module each for its gate, its way up and its way down."""

    def named(part: Loaded, name: str) -> Loaded:
        module = Module(STACK_PATH.sub(rf".experts.\2.{name}", part.module.name), part.outputs, part.inputs)
        return replace(part, module=module)

    if gated and len(up) == 1:
        up = [take_rows(up[0], half) for half in torch.arange(up[0].outputs).chunk(2)]
    return list(map(named, up, ("gate_proj", "up_proj")[-len(up) :])), named(down, "down_proj")
