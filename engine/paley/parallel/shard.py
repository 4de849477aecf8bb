"""What every rank does: load its shard, and run the steps that rank 0 announces."""

from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor

from paley.checkpoint import Checkpoint
from paley.hardware.device import choose_backend, choose_device
from paley.models import load_model
from paley.models.decoder import Decoder
from paley.options import EngineOptions
from paley.parallel.group import Group
from paley.parallel.sharding import ShardedModules
from paley_kernels.backend import Backend
from paley_kernels.operands import Step


def load_shard(checkpoint: Checkpoint, options: EngineOptions, group: Group) -> tuple[Backend, Decoder]:
    if choose_device(options).type == "cuda":
        torch.cuda.set_device(group.rank)
    ops = choose_backend(options, checkpoint.config)
    try:
        return ops, cast(Decoder, load_model(checkpoint, ops, options, partial(ShardedModules, group=group)))
    except BaseException:
        ops.close()
        raise


@dataclass(frozen=True)
class StepShape:
    """Goes ahead of a step's integers, which are broadcast from the device so that the host need not wait for them."""

    rows: int
    sequences: int
    longest: int
    table: tuple[int, int]
    cache: tuple[int, int, torch.dtype]  # pages, page size, dtype

    @property
    def sizes(self) -> list[int]:
        return [self.rows] * 3 + [self.sequences + 1, self.sequences * self.table[1]]


def flatten(step: Step) -> Tensor:
    """Of the page table, only the rows of this step's sequences."""
    pages = step.page_table[step.slots[step.starts[:-1]]]
    return torch.cat([step.tokens, step.positions, step.slots, step.starts, pages.flatten()])


def unflatten(integers: Tensor, shape: StepShape, page_table: Tensor) -> Step:
    # Copies, since kernels may count on a tensor's alignment.
    tokens, positions, slots, starts, pages = (part.clone() for part in integers.split(shape.sizes))
    page_table[slots[starts[:-1]]] = pages.view(shape.sequences, -1)
    return Step(tokens, positions, slots, page_table, starts, shape.longest)
