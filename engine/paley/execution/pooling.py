"""Runs a planned step of a model that embeds or scores, and pools each input that it completes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from paley.execution.layout import allocate_caches
from paley.execution.memory import Capacity
from paley.messages import Pooling
from paley.models.encoder import Encoder
from paley.models.inputs import StepInputs
from paley.models.interface import Model
from paley.scheduling import sequence
from paley.scheduling.sequence import Chunk
from paley_kernels.arithmetic import ceil_div
from paley_kernels.backend import Backend
from paley_kernels.operands import State


def _weighted_mean(rows: Tensor) -> Tensor:
    weights = torch.arange(1.0, len(rows) + 1, device=rows.device)[:, None]
    return (rows * weights).sum(dim=0) / weights.sum()


# Each takes the rows of one input alone, so that no sum depends on what shared its steps.
POOLERS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda rows: rows[0],
    "lasttoken": lambda rows: rows[-1],
    "max": lambda rows: rows.amax(dim=0),
    "mean": lambda rows: rows.mean(dim=0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(dim=0) * len(rows) ** -0.5,
    "weightedmean": _weighted_mean,
}


@dataclass(eq=False, slots=True, kw_only=True)
class Input(sequence.Sequence):
    token_types: Sequence[int] = ()
    submitted: float = 0.0
    queued_seconds: float | None = None
    earlier_rows: list[Tensor] = field(default_factory=list)  # a decoder may take it in chunks


class PoolingRunner:
    def __init__(self, model: Model, ops: Backend, capacity: Capacity, pooling: Pooling) -> None:
        self._model = model
        self._ops = ops
        self._capacity = capacity
        self._pooling = pooling
        self._caches = allocate_caches(model, ops, capacity.pools, capacity.page_size, capacity.cache_dtype)
        self._inputs = StepInputs(
            capacity.max_rows,
            capacity.slots,
            ceil_div(capacity.max_length, capacity.page_size),
            ops.device,
            windows=bool(capacity.window_pages),
            states=any(isinstance(spec, State) for spec in model.cache_specs),
        )
        if isinstance(model, Encoder):
            model.reserve(capacity.max_rows)
        self._forward = ops.record(lambda rows: model.forward(self._inputs.step(rows), self._caches), capacity.max_rows)

    def run(self, chunks: list[Chunk[Input]]) -> list[tuple[Input, np.ndarray]]:
        """The inputs that end in this step, each with its float32 vector or score."""
        starts = self._inputs.load(chunks)
        if isinstance(self._model, Encoder):
            self._model.load([(chunk.sequence.tokens, chunk.sequence.token_types) for chunk in chunks])
        hidden = self._forward(starts[-1]).float()
        ended: list[Input] = []
        vectors: list[Tensor] = []
        for chunk, rows in zip(chunks, hidden.split([chunk.count for chunk in chunks]), strict=True):
            earlier = chunk.sequence.earlier_rows
            if chunk.start == 0:  # it may have been preempted
                earlier.clear()
            if chunk.end < len(chunk.sequence.tokens):
                earlier.append(rows.clone())
                continue
            rows = torch.cat([*earlier, rows]) if earlier else rows
            ended.append(chunk.sequence)
            vectors.append(torch.cat([POOLERS[mode](rows) for mode in self._pooling.modes]))
        if not ended:
            return []
        pooled = torch.stack(vectors)
        if self._pooling.scores:
            pooled = self._model.logits(pooled.to(self._ops.dtype))
        return list(zip(ended, pooled.cpu().numpy(), strict=True))

    def warm(self) -> None:
        """Made-up inputs, so that no request waits for a kernel to compile. All their pages are page 0."""
        capacity = self._capacity
        most = min(capacity.max_rows, capacity.slots * capacity.max_length) if self._ops.compiles_by_rows else 1
        for rows in sorted({min(1 << power, most) for power in range(most.bit_length() + 1)}):
            chunks = []
            for slot, first in enumerate(range(0, rows, capacity.max_length)):
                length = min(capacity.max_length, rows - first)
                pages = [0] * ceil_div(length, capacity.page_size)
                made_up = Input(0, [0] * length, length, (0, 0), slot=slot, pages=pages, window_pages=pages)
                chunks.append(Chunk(made_up, 0, length, samples=False))
            self.run(chunks)
