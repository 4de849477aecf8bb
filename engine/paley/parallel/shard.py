"""What every rank does: load its shard, and run the steps that rank 0 announces."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from paley.checkpoint import Checkpoint
from paley.hardware.device import choose_backend, choose_device, choose_kernels
from paley.models import load_model
from paley.models.decoder import Decoder
from paley.options import EngineOptions
from paley.parallel.group import Group
from paley.parallel.sharding import ShardedModules
from paley.parallel.shared import SharedGroup
from paley_kernels.backend import Backend
from paley_kernels.operands import Attention, Cache, State, Step


def make_group(options: EngineOptions, rank: int) -> Group:
    return (SharedGroup if choose_kernels(options) == "cpu" else Group)(rank, options.tensor_parallel_size)


def load_shard(checkpoint: Checkpoint, options: EngineOptions, group: Group) -> tuple[Backend, Decoder]:
    if choose_device(options).type == "cuda":
        torch.cuda.set_device(group.rank)
    ops = choose_backend(options, checkpoint.config, group.rank)
    try:
        return ops, cast(Decoder, load_model(checkpoint, ops, options, partial(ShardedModules, group=group)))
    except BaseException:
        ops.close()
        raise


class Plan(NamedTuple):
    """What rank 0 has allocated, which each other rank then does too."""

    caches: tuple[tuple[int, int, torch.dtype] | int, ...]  # pages, page size and dtype; or a number of states
    tables: tuple[tuple[int, ...], ...]  # the shapes of the page table, and of the windows' if there is one
    context: int

    @classmethod
    def of(cls, step: Step, caches: Sequence[Cache | Tensor], context: int) -> "Plan":
        sizes = tuple(len(c) if isinstance(c, Tensor) else (c.pages, c.page_size, c.keys.dtype) for c in caches)
        return cls(sizes, tuple(tuple(table.shape) for table in tables_of(step)), context)

    def allocate(self, specs: Sequence[Attention | State], ops: Backend) -> list[Cache | Tensor]:
        return [
            ops.allocate_states(spec, size) if isinstance(spec, State) else ops.allocate_cache(spec, *size)  # type: ignore
            for spec, size in zip(specs, self.caches, strict=True)
        ]


@dataclass(frozen=True)
class StepShape:
    """Goes ahead of a step's integers, which are broadcast from the device so that the host need not wait for them."""

    rows: int
    sequences: int
    longest: int
    has_states: bool
    plan: Plan

    @property
    def sizes(self) -> list[int]:
        pages = [self.sequences * width for _, width in self.plan.tables]
        return [self.rows] * 3 + [self.sequences + 1, *pages] + [self.rows] * (2 if self.has_states else 0)


def flatten(step: Step) -> Tensor:
    """Of the page tables, only the rows of this step's sequences."""
    pages = [table[step.slots[step.starts[:-1]]].flatten() for table in tables_of(step)]
    states = [places for places in (step.state_reads, step.state_writes) if places is not None]
    return torch.cat([step.tokens, step.positions, step.slots, step.starts, *pages, *states])


def unflatten(integers: Tensor, shape: StepShape, tables: Sequence[Tensor]) -> Step:
    # Copies, since kernels may count on a tensor's alignment.
    tokens, positions, slots, starts, *rest = (part.clone() for part in integers.split(shape.sizes))
    for table, pages in zip(tables, rest, strict=False):
        table[slots[starts[:-1]]] = pages.view(shape.sequences, -1)
    reads, writes = rest[len(tables) :] or (None, None)
    window_table = tables[1] if len(tables) > 1 else None
    return Step(tokens, positions, slots, tables[0], starts, shape.longest, reads, writes, window_table)


def tables_of(step: Step) -> list[Tensor]:
    return [step.page_table] if step.window_table is None else [step.page_table, step.window_table]
