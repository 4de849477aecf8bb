"""The process of a rank other than 0.

in:  (checkpoint, options, rank, meeting file), then "connect", then a StepShape for each step
out: the bytes of its weights once it has loaded, or else one line that says why it ends
"""

import logging
import os
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from paley.errors import PaleyError
from paley.hardware.processes import attach
from paley.parallel.group import Group
from paley.parallel.shard import load_shard, unflatten
from paley_kernels.operands import Cache


@torch.inference_mode()
def follow(link: Connection) -> None:
    checkpoint, options, rank, meeting_file = link.recv()
    torch.set_num_threads(options.threads)
    group = Group(rank, options.tensor_parallel_size)
    ops, model = load_shard(checkpoint, options, group)
    model.head = model.embedding.matrix  # only rank 0 makes logits, so a head of its own can go
    link.send(model.weight_bytes)
    link.recv()
    group.connect(meeting_file, ops.device)
    if ops.has_own_threads:
        torch.set_num_threads(1)  # PyTorch's idle threads would spin on the cores that the kernels need

    caches: list[Cache | torch.Tensor] = []
    planned = None
    while True:
        shape = link.recv()
        if planned != shape.plan:  # rank 0 may rehearse on a small cache before it plans the real one
            planned = shape.plan
            caches.clear()
            caches += planned.allocate(model.cache_specs, ops)
            tables = [torch.zeros(size, dtype=torch.int32, device=ops.device) for size in planned.tables]
            model.set_context(planned.context)
        integers = group.broadcast(torch.empty(sum(shape.sizes), dtype=torch.int32, device=ops.device))
        model.forward(unflatten(integers, shape, tables), caches)


def main() -> None:
    link = Connection(attach()[0].detach())
    logging.disable(logging.WARNING)  # rank 0 says the same
    try:
        follow(link)
    except Exception as error:
        with suppress(OSError):
            link.send(str(error) if isinstance(error, PaleyError) else f"{type(error).__name__}: {error}")
    os._exit(1)  # a process group's destructor may wait for the other ranks
