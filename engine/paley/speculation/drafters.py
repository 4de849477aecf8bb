"""The ways of guessing a sequence's next tokens. A bad guess costs only time."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from paley.execution.memory import Capacity
from paley.execution.runner import Runner
from paley.execution.state import DraftRecord, RequestState
from paley.models.interface import Predictor
from paley.sampling.sampler import NO_TOKEN
from paley.scheduling.sequence import Chunk
from paley.speculation.config import SpeculativeConfig

CATCH_UP_ROWS = 64  # a draft model reads a prompt this much at a step, so that other streams do not wait for it


class Drafter(ABC):
    runner: Runner | None = None  # of its own model

    @abstractmethod
    def draft(self, sequence: RequestState, count: int) -> list[int]:
        """Up to `count` guesses. The sequence has pages for them."""

    def follow(self, chunks: list[Chunk[RequestState]]) -> None:  # noqa: B027 (most need only the tokens)
        """The served model has just run these."""


class PromptLookup(Drafter):
    """Guesses that the last few tokens go on as they did when last seen."""

    def __init__(self, config: SpeculativeConfig) -> None:
        self._lengths = range(config.prompt_lookup_max, config.prompt_lookup_min - 1, -1)

    def draft(self, sequence: RequestState, count: int) -> list[int]:
        text = sequence.drafts.text
        sequence.drafts.text = text = text + "".join(map(chr, sequence.tokens[len(text) :]))
        for length in self._lengths:
            if (found := text.rfind(text[-length:], 0, -1)) >= 0:
                # What reaches the end of the text is a loop, so it may go round again.
                return (sequence.tokens[found + length : found + length + count] * count)[:count]
        return []


class DraftModel(Drafter):
    """Guesses with a smaller model, whose cache uses the same page numbers as the served one's."""

    runner: Runner

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        self.runner = runner
        self._vocab_size = vocab_size

    def draft(self, sequence: RequestState, count: int) -> list[int]:
        if len(sequence.tokens) + count > self.runner.model.max_length:
            return []
        record = sequence.drafts
        mirror = record.mirror
        if mirror is None or mirror.pages is not sequence.pages:  # new, or preempted since
            mirror = replace(sequence, tokens=[], computed=0, drafts=DraftRecord())
            record.mirror, record.certain = mirror, 0
        # It keeps what it computed of its last guesses, as far as they were right.
        kept = len(mirror.tokens)
        while mirror.tokens[record.certain : kept] != sequence.tokens[record.certain : kept]:
            kept -= 1
        mirror.tokens[kept:] = sequence.tokens[kept:]
        record.certain = known = len(sequence.tokens)
        mirror.computed = min(mirror.computed, kept, known - 1)

        while len(mirror.tokens) < known + count:
            take = min(len(mirror.tokens) - mirror.computed, self.runner.capacity.max_rows, CATCH_UP_ROWS)
            chunk = Chunk(mirror, mirror.computed, take, samples=mirror.computed + take == len(mirror.tokens))
            (result,) = self.runner.launch([chunk]).collect()
            mirror.computed += take
            if not chunk.samples or any(token == NO_TOKEN or token >= self._vocab_size for token in result.tokens):
                break
            mirror.tokens += result.tokens
        return mirror.tokens[known:]


class MultiTokenPrediction(Drafter):
    """Guesses with the checkpoint's own head, whose row for a token takes the hidden state of the token before.

    So its keys for a page depend only on the tokens that name the page, and are cached and shared with it.
    """

    runner: Runner

    def __init__(self, predictor: Predictor, served: Runner, capacity: Capacity) -> None:
        ops = served.ops
        self._predictor = predictor
        self._served = served
        predictor.previous = torch.zeros(capacity.max_rows, predictor.width, dtype=ops.dtype, device=ops.device)
        predictor.handover(predictor.previous[:1])  # so that no request waits for its kernel to compile
        self.runner = Runner(predictor, ops, capacity)

    def follow(self, chunks: list[Chunk[RequestState]]) -> None:
        previous = self._predictor.previous
        rows = sum(chunk.count + len(chunk.draft) for chunk in chunks)
        hidden = self._predictor.handover(self._served.hidden[:rows])
        previous[1:rows] = hidden[:-1]
        first = 0
        for chunk in chunks:
            # A sequence that starts, or resumes from the cache, has none. That blurs one key of the head's.
            before = _hidden_before(chunk.sequence, chunk.start)
            previous[first] = 0 if before is None else before
            last = first + chunk.count - 1
            first = last + 1 + len(chunk.draft)
            chunk.sequence.drafts.hidden = dict(enumerate(hidden[last:first].clone(), start=chunk.end - 1))
        self.runner.forward(chunks)

    def draft(self, sequence: RequestState, count: int) -> list[int]:
        known = len(sequence.tokens)
        if (before := _hidden_before(sequence, known - 1)) is None:
            return []
        mirror = replace(sequence, tokens=list(sequence.tokens))
        for position in range(known - 1, known - 1 + count):
            self._predictor.previous[0] = before
            (result,) = self.runner.launch([Chunk(mirror, position, 1, samples=True)]).collect()
            if NO_TOKEN in result.tokens:
                break
            mirror.tokens += result.tokens
            before = self.runner.hidden[0]
        return mirror.tokens[known:]


def _hidden_before(sequence: RequestState, position: int) -> Tensor | None:
    return sequence.drafts.hidden.get(position - 1)
