"""The process of a rank other than 0.

in:  (checkpoint, options, rank); then a meeting file, and a StepShape for each step; or, on the CPU kernels, the
     descriptor of the shared memory, a Frame for each recording, and what `Mirror.read` gives for each step
out: the bytes of its weights once it has loaded, or else one line that says why it ends
"""

import logging
import os
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import torch

from paley.errors import PaleyError
from paley.hardware.host import numa_nodes
from paley.hardware.processes import attach
from paley.models.decoder import Decoder
from paley.parallel.group import Group
from paley.parallel.mirror import Frame, Mirror, blank_step, first_rows
from paley.parallel.shard import load_shard, make_group, unflatten
from paley.parallel.shared import SharedGroup
from paley_kernels.backend import Backend, unrecorded
from paley_kernels.operands import Cache


@torch.inference_mode()
def follow(link: Connection) -> None:
    checkpoint, options, rank = link.recv()
    torch.set_num_threads(options.threads)
    group = make_group(options, rank)
    ops, model = load_shard(checkpoint, options, group)
    model.head = model.embedding.matrix  # only rank 0 makes logits, so a head of its own can go
    link.send(model.weight_bytes)
    if isinstance(group, SharedGroup):
        torch.set_num_threads(1)  # PyTorch's idle threads would spin on the cores that the kernels need
        if nodes := numa_nodes(rank, group.size):
            os.sched_setaffinity(0, frozenset().union(*nodes))
        group.share(recv_handle(link), ops)
        _replay_steps(link, group, ops, model)
    else:
        group.connect(link.recv(), ops.device)
        _run_steps(link, group, ops, model)


def _replay_steps(link: Connection, group: SharedGroup, ops: Backend, model: Decoder) -> None:
    """It goes on after a failed exchange, for rank 0 sees that too, and knows better what to say."""
    caches: list[Cache | torch.Tensor] = []
    planned, message = None, link.recv()
    while True:
        if planned != message.plan:
            planned = message.plan
            caches = planned.allocate(model.cache_specs, ops)
            model.set_context(planned.context)
        step = blank_step(message)
        mirror, record = Mirror(step, caches, message.plan.context), ops.record if group.recordable else unrecorded
        replay = record(lambda rows: model.forward(first_rows(step, rows), caches), message.most_rows)  # noqa: B023
        while not isinstance(message := link.recv(), Frame):
            replay(mirror.write(*message))


def _run_steps(link: Connection, group: Group, ops: Backend, model: Decoder) -> None:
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
