"""Shards any native decoder from outside: its layers are packed as shares, which join themselves over the ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from typing import Any

from paley.errors import LoadError
from paley.models.layers.attention import SelfAttention
from paley.models.layers.feed_forward import Mixture, Mlp
from paley.models.modules import Expert, Modules, Operation, Section
from paley.models.spec import DecoderSpec
from paley.parallel.cuts import cuts_inputs, cuts_outputs, shares, take_inputs, take_outputs
from paley.parallel.group import Group
from paley.parallel.layers import DealtExperts, Gathered, summed
from paley_kernels.arithmetic import ceil_div
from paley_kernels.operands import Attention, HeadSteps, Rounding, Routing
from paley_kernels.weights import Projection


def refuse_uneven(spec: DecoderSpec, size: int) -> None:
    """Each rank's query heads must share its key heads evenly. Ranks beyond the number of key heads hold copies."""

    def fits(ranks: int, heads: int, kv_heads: int) -> bool:
        if kv_heads == heads:  # no head shares anything, so one rank may have a head more than another
            return True
        return heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)

    narrowest = min(layer.width for block in spec.blocks if isinstance(layer := block.feed_forward, Mlp | Mixture))
    for mixer in (block.mixer for block in spec.blocks if isinstance(block.mixer, SelfAttention)):
        fitting = [n for n in range(1, min(mixer.heads, narrowest) + 1) if fits(n, mixer.heads, mixer.kv_heads)]
        if size not in fitting:
            raise LoadError(
                f"--tensor-parallel-size {size} does not divide this model's {mixer.heads} query heads and "
                f"{mixer.kv_heads} key heads; it can be {', '.join(map(str, fitting))}"
            )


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
        )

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
        own = replace(routing, top_k=min(routing.top_k, len(held)), renormalize=True)
        local = super().experts((expert for index, expert in enumerate(experts) if index in held), len(held), own)
        return DealtExperts(local, group, slice(held.start, held.stop), routing)

    def _own_outputs(self, parts: Sequence[Projection], sections: list[list[range]]) -> list[Projection] | None:
        """This rank's rows, if no rank needs another's. A section, such as the keys, has a range for each rank."""
        by_part = [[section] for section in sections] if len(parts) > 1 else [_end_to_end(sections)]
        pairs = list(zip(parts, by_part, strict=True))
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
