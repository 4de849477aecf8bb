"""Tensor parallelism. Rank 0 is the engine's own process, and starts the others."""

import logging
import tempfile
from dataclasses import replace
from typing import cast

import torch

from paley.checkpoint import Checkpoint
from paley.errors import LoadError
from paley.hardware.device import choose_backend, choose_device, choose_threads
from paley.models import choose_spec
from paley.models.config import NotNative
from paley.models.spec import DecoderSpec
from paley.options import EngineOptions
from paley.parallel.leader import ParallelModel, SharedModel
from paley.parallel.ranks import Ranks
from paley.parallel.shard import load_shard, make_group
from paley.parallel.sharding import refuse_uneven
from paley.parallel.shared import SharedGroup, shared_file
from paley_kernels.backend import Backend

logger = logging.getLogger(__name__)


def load_parallel(checkpoint: Checkpoint, options: EngineOptions) -> tuple[Backend, ParallelModel]:
    size = options.tensor_parallel_size
    if options.model_impl == "transformers":
        raise LoadError("--tensor-parallel-size cannot be combined with --model-impl transformers")
    if choose_device(options).type == "cuda" and torch.cuda.device_count() < size:
        raise LoadError(f"--tensor-parallel-size {size}: PyTorch sees {torch.cuda.device_count()} GPUs")
    options = replace(options, model_impl="native")
    try:
        refuse_uneven(cast(DecoderSpec, choose_spec(checkpoint, options)), size)
        return _start(checkpoint, options)
    except NotNative as error:
        raise LoadError(f"--tensor-parallel-size needs a native model, but {error}") from error


def _start(checkpoint: Checkpoint, whole: EngineOptions) -> tuple[Backend, ParallelModel]:
    size = whole.tensor_parallel_size
    options = replace(whole, threads=max(choose_threads(whole) // size, 1))
    group, ranks = make_group(options, 0), Ranks(size)
    torch.set_num_threads(choose_threads(options))
    try:
        for rank, link in enumerate(ranks.links, start=1):
            link.send((checkpoint, options, rank))
        ops, shard = load_shard(checkpoint, options, group)
        rank_bytes = [shard.weight_bytes, *ranks.loaded()]
        logger.info("Weights by rank: %s", ", ".join(f"{count / 2**20:,.0f} MiB" for count in rank_bytes))
        if isinstance(group, SharedGroup):
            with shared_file(size) as file:
                group.share(file.fileno(), ops)
                ranks.send_file(file.fileno())
            ranks.on_loss(group.abort)
            ops = choose_backend(whole, checkpoint.config)
            return ops, SharedModel(shard, group, ranks, rank_bytes, ops)
        with tempfile.TemporaryDirectory() as folder:
            ranks.send(meeting_file := f"{folder}/ranks")
            ranks.on_loss(group.abort)
            group.connect(meeting_file, ops.device)
        return ops, ParallelModel(shard, group, ranks, rank_bytes)
    except BaseException:
        ranks.close()
        raise
