"""Tensor parallelism. Rank 0 is the engine's own process, and to the engine its shard is the whole model."""

import logging
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from paley.checkpoint import Checkpoint
from paley.errors import LoadError
from paley.hardware.device import choose_device, choose_threads
from paley.models import choose_spec
from paley.models.config import NotNative
from paley.models.decoder import Decoder
from paley.models.interface import Model
from paley.models.spec import DecoderSpec
from paley.options import EngineOptions
from paley.parallel.group import Group
from paley.parallel.ranks import Ranks
from paley.parallel.shard import Plan, StepShape, flatten, load_shard
from paley.parallel.sharding import refuse_uneven
from paley_kernels.backend import Backend
from paley_kernels.operands import Cache, Step

logger = logging.getLogger(__name__)


class ParallelModel(Model):
    implementation = "native"
    recordable = False  # collectives are calls of the host's

    def __init__(self, shard: Decoder, group: Group, ranks: Ranks, rank_bytes: list[int]) -> None:
        self.shard = shard
        self.group, self.ranks = group, ranks
        self.rank_bytes, self.weight_bytes = rank_bytes, sum(rank_bytes)
        self.vocab_size, self.sampled_vocab_size = shard.vocab_size, shard.sampled_vocab_size
        self.max_length = shard.max_length
        self.cache_specs = shard.cache_specs
        self.matrices = shard.matrices
        self.position_bytes = shard.position_bytes
        self.cache_copies = group.size if shard.ops.device.type == "cpu" else 1
        self.lifelines = [link.fileno() for link in ranks.links]
        self._close = weakref.finalize(self, ranks.close)

    def forward(self, step: Step, caches: Sequence[Cache | Tensor]) -> Tensor:
        plan = Plan.of(step, caches, self.shard.ropes.length or self.max_length)
        self.check()
        try:
            self.ranks.send(
                StepShape(len(step.tokens), len(step.starts) - 1, step.longest, step.state_reads is not None, plan)
            )
            self.group.broadcast(flatten(step))
            return self.shard.forward(step, caches)
        except (RuntimeError, OSError):
            self.ranks.check(patience=2)
            raise

    def logits(self, hidden: Tensor) -> Tensor:
        return self.shard.logits(hidden)

    def set_context(self, length: int) -> None:
        self.shard.set_context(length)

    def check(self) -> None:
        self.ranks.check()

    def close(self) -> None:
        self._close()


def load_parallel(checkpoint: Checkpoint, options: EngineOptions) -> tuple[Backend, ParallelModel]:
    size = options.tensor_parallel_size
    if options.model_impl == "transformers":
        raise LoadError("--tensor-parallel-size cannot be combined with --model-impl transformers")
    if choose_device(options).type == "cuda" and torch.cuda.device_count() < size:
        raise LoadError(f"--tensor-parallel-size {size}: PyTorch sees {torch.cuda.device_count()} GPUs")
    options = replace(options, model_impl="native", threads=max(choose_threads(options) // size, 1))
    try:
        refuse_uneven(cast(DecoderSpec, choose_spec(checkpoint, options)), size)
        return _start(checkpoint, options)
    except NotNative as error:
        raise LoadError(f"--tensor-parallel-size needs a native model, but {error}") from error


def _start(checkpoint: Checkpoint, options: EngineOptions) -> tuple[Backend, ParallelModel]:
    group, ranks = Group(0, options.tensor_parallel_size), Ranks(options.tensor_parallel_size)
    torch.set_num_threads(choose_threads(options))
    try:
        with tempfile.TemporaryDirectory() as folder:
            meeting_file = f"{folder}/ranks"
            for rank, link in enumerate(ranks.links, start=1):
                link.send((checkpoint, options, rank, meeting_file))
            ops, shard = load_shard(checkpoint, options, group)
            rank_bytes = [shard.weight_bytes, *ranks.loaded()]
            ranks.send("connect")
            ranks.on_loss(group.abort)
            group.connect(meeting_file, ops.device)
    except BaseException:
        ranks.close()
        raise
    logger.info("Weights by rank: %s", ", ".join(f"{count / 2**20:,.0f} MiB" for count in rank_bytes))
    return ops, ParallelModel(shard, group, ranks, rank_bytes)
