"""Rank 0's model. To the engine, its shard is the whole model."""

import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from paley.errors import PaleyError
from paley.models.decoder import Decoder
from paley.models.interface import Model
from paley.parallel.group import Group
from paley.parallel.mirror import Frame, Mirror
from paley.parallel.ranks import Ranks, lost
from paley.parallel.shard import Plan, StepShape, flatten
from paley.parallel.shared import PATIENCE_SECONDS, SharedGroup
from paley_kernels.backend import Backend, Replay, unrecorded
from paley_kernels.operands import Cache, Step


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


class SharedModel(ParallelModel):
    """On the CPU kernels. The other ranks rest after a step's layers, so `ops` makes the logits on all the threads."""

    def __init__(self, shard: Decoder, group: SharedGroup, ranks: Ranks, rank_bytes: list[int], ops: Backend) -> None:
        super().__init__(shard, group, ranks, rank_bytes)
        self.recordable, self._exchange = group.recordable, group.exchange
        self._head = copy.copy(shard)
        self._head.ops = ops
        self._recorded: list[Mirror] | None = None  # while `record` runs
        self._frame: Frame | None = None  # the one that the other ranks have

    def record(self, ops: Backend, program: Callable[[int], Tensor], max_rows: int) -> Replay:
        if not self.recordable:
            return unrecorded(program, max_rows)
        self._recorded = []
        try:
            replay, [mirror] = self.shard.ops.record(program, max_rows), self._recorded
        finally:
            self._recorded = None

        def replay_together(rows: int, meanwhile: Callable[[], None] | None = None) -> Tensor:
            with self._together(mirror, rows, is_atomic=True):
                return replay(rows, meanwhile)

        return replay_together

    def forward(self, step: Step, caches: Sequence[Cache | Tensor]) -> Tensor:
        mirror = Mirror(step, caches, self.shard.ropes.length or self.max_length)
        if self._recorded is None:
            with self._together(mirror, len(step.tokens), is_atomic=False):
                return self.shard.forward(step, caches)
        self._recorded.append(mirror)
        self._announce(mirror.frame)  # now, so that all ranks compile at once
        return self.shard.forward(step, caches)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head.logits(hidden)

    def close(self) -> None:
        self._exchange.abort()
        super().close()
        self.shard.ops.close()

    def _announce(self, frame: Frame) -> None:
        if frame != self._frame:
            self._send(frame)
            self._frame = frame

    def _send(self, message: object) -> None:
        try:
            self.ranks.send(message)
        except OSError:
            self.ranks.check(patience=2)
            raise

    @contextmanager
    def _together(self, mirror: Mirror, rows: int, *, is_atomic: bool) -> Iterator[None]:
        """The other ranks run the step too. One that `is_atomic` runs to its end once it has begun."""
        self._require_all()
        meetings = self._exchange.meetings
        try:
            self._announce(mirror.frame)
            self._send(mirror.read(rows))
            yield
        except BaseException:
            if not is_atomic or self._exchange.meetings == meetings:  # the next step would be summed with this one
                self.ranks.give_up("the tensor-parallel ranks are out of step, since a step was interrupted")
                self._exchange.abort()
            raise
        self._require_all()

    def _require_all(self) -> None:
        if failure := self._exchange.failure:
            if failure > 0:
                self.ranks.give_up(lost(failure - 1, f"it gave no answer for {PATIENCE_SECONDS} seconds"))
            self.ranks.check(patience=2)
            raise PaleyError("the tensor-parallel ranks have been closed")
