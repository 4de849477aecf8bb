"""Runs a planned step on the model. Launching is apart from collecting, so that a GPU can work in between."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from paley.execution.graphs import Graphs, Shape
from paley.execution.layout import Pools, allocate_caches
from paley.execution.memory import Capacity
from paley.execution.state import RequestState
from paley.hardware.transfer import Buffer
from paley.messages import Logprob, Request
from paley.models.inputs import StepInputs
from paley.models.interface import Model
from paley.params import SamplingParams
from paley.sampling.sampler import Draws, Sampling, draw, masking, score
from paley.scheduling.sequence import Chunk
from paley_kernels.arithmetic import ceil_div
from paley_kernels.backend import Backend, Program, unrecorded
from paley_kernels.operands import SAMPLING_COLUMNS, State

T = TypeVar("T")
# For the row of a request that ended after the step was planned. Its own grammar is closed.
DISCARDED = Sampling(Request(0, [], SamplingParams(temperature=0)), seed=0)


@dataclass(slots=True)
class Result:
    chunk: Chunk[RequestState]
    scores: list[Logprob]  # one for each position of `chunk.scores`
    tokens: list[int]  # one for its last row if it samples, and one for each guess
    logprobs: list[Logprob]  # like `tokens`, or empty


@dataclass(slots=True)
class Launched:
    chunks: list[Chunk[RequestState]]
    scored: list[Draws]
    sampled: list[Draws]

    def collect(self) -> Iterator[Result]:
        scored, sampled = ((row for draws in part for row in draws.collect()) for part in (self.scored, self.sampled))
        for chunk in self.chunks:
            scores = [logprob for _, logprob in islice(scored, len(chunk.scores)) if logprob]
            rows = list(islice(sampled, chunk.samples + len(chunk.draft)))
            yield Result(chunk, scores, [token for token, _ in rows], [logprob for _, logprob in rows if logprob])


class Runner:
    def __init__(self, model: Model, ops: Backend, capacity: Capacity, *, overlap: bool = False) -> None:
        self.model = model
        self.ops = ops
        self.capacity = capacity
        self.overlap = overlap
        # One slot and one page past those that the scheduler has are for the padding of graphs.
        pools = Pools(capacity.pages + 1, capacity.window_pages and capacity.window_pages + 1, capacity.states)
        self.caches = allocate_caches(model, ops, pools, capacity.page_size, capacity.cache_dtype)
        self.inputs = StepInputs(
            capacity.max_rows,
            capacity.slots + 1,
            ceil_div(capacity.max_length, capacity.page_size),
            ops.device,
            windows=bool(capacity.window_pages),
            states=any(isinstance(spec, State) for spec in model.cache_specs),
        )
        if model.images:
            model.images.allocate(capacity.max_rows)
        if model.adapters:
            model.adapters.allocate(capacity.max_rows)
        self._picked = Buffer(capacity.logit_rows, ops.device)
        self._settings = Buffer(capacity.logit_rows * SAMPLING_COLUMNS, ops.device, np.float32)
        self.graphs: Graphs | None = None
        self._replays: dict[Shape, Program] = {}
        self.hidden: Tensor
        self._newest_logits: Tensor
        record = ops.record if model.recordable else unrecorded
        self._forward = model.record(ops, self._run_forward, capacity.max_rows)
        self._logits = record(self._run_logits, capacity.logit_rows)
        self._sample = record(self._run_sample, capacity.logit_rows)

    @property
    def longest(self) -> int:
        """A draft model may have fewer positions than the served one, and no kernel checks a position."""
        return min(self.capacity.max_length, self.model.max_length)

    def record_graphs(self) -> None:
        graphs = Graphs(self.capacity, self.longest)

        def program(shape: Shape) -> Program:
            self._load(graphs.padding(shape, shape.rows), shape.sequences)
            return partial(self._run_forward, shape.rows)

        self._replays = dict(zip(graphs.shapes, self.ops.capture(map(program, graphs.shapes)), strict=True))
        self.graphs = graphs

    def close(self) -> None:
        """Gives the graphs and the cache back to the GPU now, and not when the collector finds this object."""
        self.graphs = None
        self._replays = {}
        self.caches = []
        self.hidden = self._newest_logits = torch.empty(0)

    def forward(self, chunks: list[Chunk[RequestState]], meanwhile: Callable[[], None] | None = None) -> list[int]:
        """Leaves the model's result in `hidden`, and returns the first row of each chunk there."""
        if self.graphs and (fitted := self.graphs.fit(chunks)):
            shape, padded = fitted
            starts = self._load(padded, shape.sequences)
            self.hidden = self._replays[shape]()
        else:
            starts = self._load(chunks)
            self._forward(starts[-1], meanwhile)
        return starts

    def launch(self, chunks: list[Chunk[RequestState]], catch_up: Callable[[], None] | None = None) -> Launched:
        """`catch_up` takes in the last step's tokens. Penalties and grammars need them, but the model does not."""
        if catch_up:
            starts = self.forward(chunks)
            catch_up()
        else:
            starts = self.forward(chunks, masking(chunk.sequence.sampling for chunk in chunks if chunk.samples))
        to_score: list[tuple[int, int, int | None]] = []  # a row, the token after it, how many others to report
        to_sample: list[tuple[int, Sampling, int, int]] = []  # a row, its request, the new token's position, the slot
        for chunk, first_row in zip(chunks, starts, strict=False):
            sequence, shift = chunk.sequence, first_row - chunk.start
            sampling = sequence.sampling
            to_score += [(p + shift, sequence.tokens[p + 1], sampling.params.prompt_logprobs) for p in chunk.scores]
            if chunk.samples:
                last = chunk.end - 1
                sampling, slot = (DISCARDED, self.capacity.slots) if sequence.ended else (sampling, sequence.slot)
                to_sample += [(p + shift, sampling, p + 1, slot) for p in range(last, last + 1 + len(chunk.draft))]

        launched = Launched(chunks, [], [])
        for scores in self._slices(to_score):
            rows, tokens, tops = (list(column) for column in zip(*scores, strict=True))
            launched.scored.append(score(self._logits_of(rows), tokens, tops))
        for samples in self._slices(to_sample):
            logits = self._logits_of([row for row, _, _, _ in samples])
            picks = [(sampling, position) for _, sampling, position, _ in samples]
            launched.sampled.append(draw(logits, picks, self._settings, self._sample))
            if self.overlap:
                self.inputs.remember([slot for _, _, _, slot in samples], launched.sampled[-1].tokens)
        return launched

    def draw_held(self, sampling: Sampling, position: int) -> tuple[int, Logprob | None]:
        """The token after a guess that has proved right. No step may be in flight."""
        logits = self._newest_logits[:1].copy_(sampling.held.pop(position))
        return draw(logits, [(sampling, position)], self._settings, self._sample).collect()[0]

    def _load(self, chunks: list[Chunk[RequestState]], sequences: int = 0) -> list[int]:
        starts = self.inputs.load(chunks, sequences)
        if self.model.images:
            self.model.images.load(chunks, starts, self.inputs.tokens.tensor)
        if self.model.adapters:
            self.model.adapters.load(chunks)
        return starts

    def _slices(self, rows: list[T]) -> list[list[T]]:
        """Logits are made a few rows at a time: all of a prompt's at once would outweigh the model."""
        size = self.capacity.logit_rows
        return [rows[first : first + size] for first in range(0, len(rows), size)]

    def _logits_of(self, rows: list[int]) -> Tensor:
        self._picked.fill(rows)
        return self._logits(len(rows))

    def _run_forward(self, rows: int) -> Tensor:
        self.hidden = self.model.forward(self.inputs.step(rows), self.caches)
        return self.hidden

    def _run_logits(self, rows: int) -> Tensor:
        self._newest_logits = self.model.logits(self.ops.select(self.hidden, self._picked.tensor[:rows]))
        return self._newest_logits

    def _run_sample(self, rows: int) -> Tensor:
        settings = self._settings.tensor.view(-1, SAMPLING_COLUMNS)[:rows]
        return self.ops.sample(self._newest_logits[:rows, : self.model.sampled_vocab_size], settings)
