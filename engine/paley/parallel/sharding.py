"""Shards any native decoder from outside: its layers are packed as shares, which join themselves over the ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from torch import Tensor

from paley.errors import LoadError
from paley.models.layers.attention import SelfAttention
from paley.models.layers.block import Sublayer
from paley.models.layers.feed_forward import Mixture, Mlp
from paley.models.layers.gemma import MlpBesideExperts
from paley.models.layers.latent import LatentAttention
from paley.models.layers.recurrent import DeltaNet, Mamba2
from paley.models.modules import Expert, Heads, Modules, Operation, Section
from paley.models.spec import DecoderSpec
from paley.parallel.cuts import cuts_inputs, cuts_outputs, shares, take_inputs, take_outputs
from paley.parallel.group import Group
from paley.parallel.layers import DealtExperts, Gathered, summed
from paley_kernels.arithmetic import ceil_div
from paley_kernels.operands import Attention, HeadSteps, Rounding, Routing
from paley_kernels.weights import Projection

MOST_RANKS = 128  # that a message suggests


def refuse_uneven(spec: DecoderSpec, size: int) -> None:
    sublayers = [layer for block in spec.blocks for layer in (block.mixer, block.feed_forward)]
    for layer in sublayers:
        if reason := _misfit(layer, size):
            fitting = [n for n in range(1, MOST_RANKS + 1) if not any(_misfit(other, n) for other in sublayers)]
            raise LoadError(f"--tensor-parallel-size {size} {reason}; it can be {', '.join(map(str, fitting))}")


def _misfit(layer: Sublayer | None, ranks: int) -> str | None:
    """Why the layer cannot be shared out between so many ranks."""
    match layer:
        case SelfAttention(norms_span_heads=True) if ranks > 1:
            return "cannot divide attention whose query and key norms span all heads"
        case SelfAttention(heads=heads, kv_heads=kv_heads):
            # Each rank's query heads must share its key heads evenly. Ranks beyond the key heads hold copies of them.
            even = heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)
            if not (even or ranks <= heads == kv_heads):
                return f"does not divide this model's {heads} query heads and {kv_heads} key heads"
        case LatentAttention(heads=heads) if ranks > heads:
            return f"is more than the {heads} heads of this model's latent attention"
        case DeltaNet(key_heads=count) if ranks > count:
            return f"is more than the {count} key heads of this model's gated DeltaNet"
        case Mamba2(key_heads=count) if ranks > count:
            return f"is more than this model's Mamba-2 has groups ({count}), each of which is normalised as a whole"
        case Mlp(width=width) | Mixture(width=width) | MlpBesideExperts(width=width) if ranks > width:
            return f"is more than the width of this model's feed-forward, {width}"
    return None


class ShardedModules(Modules):
    """A rank has a share of the heads and of the MLP's width. The hidden state is whole on every rank."""

    def __init__(self, *arguments: Any, group: Group) -> None:
        super().__init__(*arguments)
        self.group = group

    def own_heads(self, layer: Attention) -> Attention:
        queries, keys = (self._heads(heads)[self.group.rank] for heads in (layer.heads, layer.kv_heads))
        return replace(
            layer,
            heads=len(queries),
            kv_heads=len(keys),
            query=_steps_of(layer.query, queries),
            key=_steps_of(layer.key, keys),
            value_rounding=_rounding_of(layer.value_rounding, keys),
            sinks=None if layer.sinks is None else self.own(layer.sinks, Heads(layer.heads, 1)),
        )

    def own(self, tensor: Tensor, *sections: Section) -> Tensor:
        held = (section[self.group.rank] for section in _end_to_end([self._shares(section) for section in sections]))
        return torch.cat([tensor[share.start : share.stop] for share in held])

    def column_parallel(self, parts: Sequence[Projection], sections: Sequence[Section]) -> Operation:
        by_rank = [self._shares(section) for section in sections]
        if own := self._own_outputs(parts, by_rank):
            return self.replicated(own)
        return Gathered(parts, self, self.group, kept=[section[self.group.rank] for section in _end_to_end(by_rank)])

    def row_parallel(self, part: Projection, section: Section) -> Operation:
        by_rank = self._shares(section)
        if cuts_inputs(part, by_rank):
            return summed(self.replicated([take_inputs(part, by_rank[self.group.rank])]), self.group)
        return Gathered([part], self, self.group, given=by_rank[self.group.rank])

    def experts(self, experts: Iterator[Expert], count: int, routing: Routing) -> Operation:
        """Each rank has a share of the width of every expert, if that can be cut."""
        group = self.group
        first = next(experts)
        experts = chain([first], experts)
        by_rank = self._shares(first[1].inputs)

        def cut(expert: Expert) -> Expert | None:
            up, down = self._own_outputs(expert[0], [by_rank] * (2 if routing.activation.gate else 1)), expert[1]
            return (up, take_inputs(down, by_rank[group.rank])) if up and cuts_inputs(down, by_rank) else None

        def cut_all() -> Iterator[Expert]:
            for expert in experts:
                if (share := cut(expert)) is None:
                    raise LoadError("--tensor-parallel-size needs the experts of a layer to be compressed alike")
                yield share

        if cut(first):
            return summed(super().experts(cut_all(), count, routing), group)
        if count < group.size:
            raise LoadError(f"--tensor-parallel-size {group.size} is more than this model's {count} experts")
        held = range(count * group.rank // group.size, count * (group.rank + 1) // group.size)
        scales = None if routing.expert_scales is None else routing.expert_scales[held.start : held.stop].clone()
        own = Routing(min(routing.top_k, len(held)), True, routing.activation, expert_scales=scales)
        local = super().experts((expert for index, expert in enumerate(experts) if index in held), len(held), own)
        group.recordable = False  # PyTorch routes between them
        return DealtExperts(local, group, slice(held.start, held.stop), replace(routing, expert_scales=None))

    def _own_outputs(self, parts: Sequence[Projection], sections: list[list[range]]) -> list[Projection] | None:
        """This rank's rows, if no rank needs another's. A section, such as the keys, has a range for each rank."""
        remaining = iter(sections)
        pairs = [(part, _end_to_end(_take_sections(remaining, part.outputs))) for part in parts]
        if not all(cuts_outputs(part, list(chain(*held))) for part, held in pairs):
            return None
        return [take_outputs(part, [section[self.group.rank] for section in held]) for part, held in pairs]

    def _heads(self, heads: int) -> list[range]:
        size = self.group.size
        if heads < size:
            return [range(rank * heads // size, rank * heads // size + 1) for rank in range(size)]
        # Rounded up, so that rank 0, by which memory is planned, has the most.
        return [range(*ends) for ends in pairwise(ceil_div(heads * rank, size) for rank in range(size + 1))]

    def _shares(self, section: Section) -> list[range]:
        if isinstance(section, int):
            return shares(section, self.group.size)
        return [range(share.start * section.size, share.stop * section.size) for share in self._heads(section.number)]


def _take_sections(sections: Iterator[list[range]], outputs: int) -> list[list[range]]:
    """The next sections, which together are one module's outputs."""
    taken: list[list[range]] = []
    while sum(section[-1].stop for section in taken) < outputs:
        taken.append(next(sections))
    return taken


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
