"""Shards any native decoder from outside: its parts are packed as shares, and its back end joins them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from torch import Tensor

from paley.errors import LoadError
from paley.models.modules import Expert, Modules, Role, up_sizes
from paley.models.spec import DecoderSpec, LayerSpec, Mixture
from paley.parallel.cuts import cuts_inputs, cuts_outputs, shares, take_inputs, take_outputs
from paley.parallel.group import Group
from paley.parallel.layers import DealtExperts, Gathered, SharedLinear, Summed, SummedExperts
from paley_kernels.backend import Backend, Experts, Linear
from paley_kernels.operands import Activation, Attention, Cache, HeadSteps, Rounding, RowFunction
from paley_kernels.weights import Projection


def refuse_uneven(spec: DecoderSpec, size: int) -> None:
    """Each rank's query heads must share its key heads evenly. Ranks beyond the number of key heads hold copies."""

    def fits(ranks: int) -> bool:
        if spec.kv_heads == spec.heads:  # no head shares anything, so one rank may have a head more than another
            return True
        return spec.heads % ranks == 0 and (spec.kv_heads % ranks == 0 or ranks % spec.kv_heads == 0)

    narrowest = min(layer.mixture.width if layer.mixture else spec.mlp_width for layer in spec.layers)
    fitting = list(filter(fits, range(1, min(spec.heads, narrowest) + 1)))
    if size not in fitting:
        raise LoadError(
            f"--tensor-parallel-size {size} does not divide this model's {spec.heads} query heads and "
            f"{spec.kv_heads} key heads; it can be {', '.join(map(str, fitting))}"
        )


class ShardedOps:
    """A back end that also runs layers that span the ranks. Every other operation is `local`'s own."""

    def __init__(self, local: Backend, group: Group) -> None:
        self.local, self.group = local, group
        self.cache_shape: tuple[int, int, torch.dtype] | None = None  # what the engine planned, for the other ranks

    def __getattr__(self, name: str) -> Any:
        return getattr(self.local, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes it for the back end that it extends."""
        return type(self.local)

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        *,
        before: RowFunction | None = None,
        residual: Tensor | None = None,
        float32: bool = False,
    ) -> Tensor:
        if isinstance(layer.parts[0], SharedLinear):
            return layer.parts[0](x, before, residual)
        return self.local.linear(x, layer, before=before, residual=residual, float32=float32)

    def experts(self, x: Tensor, router_logits: Tensor, layer: Experts, *, residual: Tensor | None = None) -> Tensor:
        if isinstance(layer.packed, SummedExperts):
            return layer.packed(x, router_logits, residual)
        return self.local.experts(x, router_logits, layer, residual=residual)

    def allocate_cache(self, layer: Attention, pages: int, page_size: int, dtype: torch.dtype) -> Cache:
        self.cache_shape = pages, page_size, dtype
        return self.local.allocate_cache(layer, pages, page_size, dtype)

    def page_bytes(self, layer: Attention, page_size: int, dtype: torch.dtype) -> int:
        """On a CPU, the caches of all ranks come out of one memory."""
        return self.local.page_bytes(layer, page_size, dtype) * (self.group.size if self.device.type == "cpu" else 1)


class ShardedModules(Modules):
    """A rank has a share of the heads and of the MLP's width. The hidden state is whole on every rank."""

    ops: Any  # ShardedOps

    def attention(self, layer: str, settings: LayerSpec, query: HeadSteps, key: HeadSteps) -> Attention:
        whole, rank = super().attention(layer, settings, query, key), self.ops.group.rank
        queries, keys = self._heads(whole.heads)[rank], self._heads(whole.kv_heads)[rank]
        return replace(
            whole,
            heads=len(queries),
            kv_heads=len(keys),
            query=_steps_of(whole.query, queries),
            key=_steps_of(whole.key, keys),
            value_rounding=_rounding_of(whole.value_rounding, keys),
        )

    def pack(self, parts: Sequence[Projection], role: Role) -> Linear:
        spec, ops, group = self.spec, self.ops.local, self.ops.group
        shared: SharedLinear
        if role == "router":
            return ops.pack(parts)
        if role in ("qkv", "up"):
            by_head = [self._values(heads) for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
            sections = by_head if role == "qkv" else self._widths(spec.mlp_width, spec.activation)
            if own := self._own_outputs(parts, sections):
                return ops.pack(own)
            shared = Gathered(parts, ops, group, kept=[section[group.rank] for section in _end_to_end(sections)])
        else:
            ranges = self._values(spec.heads) if role == "out" else shares(spec.mlp_width, group.size)
            if cuts_inputs(parts[0], ranges):
                shared = Summed(parts[0], ranges[group.rank], ops, group)
            else:
                shared = Gathered(parts, ops, group, given=ranges[group.rank])
        return Linear(parts[0].inputs, sum(part.outputs for part in parts), shared.nbytes, [shared])

    def pack_experts(self, experts: Iterator[Expert], mixture: Mixture) -> Experts:
        ops, group, routing = self.ops.local, self.ops.group, mixture.routing
        sections = self._widths(mixture.width, routing.activation)

        def cut(expert: Expert) -> Expert | None:
            up, down = self._own_outputs(expert[0], sections), expert[1]
            return (up, take_inputs(down, sections[0][group.rank])) if up and cuts_inputs(down, sections[0]) else None

        def cut_all() -> Iterator[Expert]:
            for expert in experts:
                if (share := cut(expert)) is None:
                    raise LoadError("--tensor-parallel-size needs the experts of a layer to be compressed alike")
                yield share

        first = next(experts)
        experts = chain([first], experts)
        if cut(first):
            packed = ops.pack_experts(cut_all(), routing)
            return Experts(routing, packed.nbytes, SummedExperts(packed, ops, group))
        if mixture.experts < group.size:
            raise LoadError(f"--tensor-parallel-size {group.size} is more than this model's {mixture.experts} experts")
        held = range(mixture.experts * group.rank // group.size, mixture.experts * (group.rank + 1) // group.size)
        own = replace(routing, top_k=min(routing.top_k, len(held)), renormalize=True)
        packed = ops.pack_experts([expert for index, expert in enumerate(experts) if index in held], own)
        return Experts(
            routing, packed.nbytes, DealtExperts(packed, ops, group, held, routing.top_k, routing.renormalize)
        )

    def _own_outputs(self, parts: Sequence[Projection], sections: list[list[range]]) -> list[Projection] | None:
        """This rank's rows, if no rank needs another's. A section, such as the keys, has a range for each rank."""
        by_part = [[section] for section in sections] if len(parts) > 1 else [_end_to_end(sections)]
        pairs = list(zip(parts, by_part, strict=True))
        if not all(cuts_outputs(part, list(chain(*held))) for part, held in pairs):
            return None
        return [take_outputs(part, [section[self.ops.group.rank] for section in held]) for part, held in pairs]

    def _heads(self, heads: int) -> list[range]:
        size = self.ops.group.size
        if heads < size:
            return [range(rank * heads // size, rank * heads // size + 1) for rank in range(size)]
        # Rounded up, so that rank 0, by which memory is planned, has the most.
        return [range(*ends) for ends in pairwise(-(-heads * rank // size) for rank in range(size + 1))]

    def _values(self, heads: int) -> list[range]:
        head_size = self.spec.head_size
        return [range(share.start * head_size, share.stop * head_size) for share in self._heads(heads)]

    def _widths(self, width: int, activation: Activation) -> list[list[range]]:
        return [shares(size, self.ops.group.size) for size in up_sizes(width, activation)]


def _end_to_end(sections: list[list[range]]) -> list[list[range]]:
    offsets = accumulate((section[-1].stop for section in sections), initial=0)
    return [
        [range(offset + share.start, offset + share.stop) for share in section]
        for section, offset in zip(sections, offsets, strict=False)
    ]


def _steps_of(steps: HeadSteps, heads: range) -> HeadSteps:
    gain = None if steps.gain is None else steps.gain[heads.start : heads.stop].contiguous()
    return replace(steps, gain=gain, rounding=_rounding_of(steps.rounding, heads))


def _rounding_of(rounding: Rounding | None, heads: range) -> Rounding | None:
    def own(values: tuple[float, ...]) -> tuple[float, ...]:
        return values[heads.start : heads.stop] if len(values) > 1 else values

    return rounding and replace(rounding, scales=own(rounding.scales), zeros=own(rounding.zeros))
