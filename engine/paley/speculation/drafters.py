"""The ways of guessing a sequence's next tokens. A bad guess costs only time."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from paley.execution.memory import Capacity
from paley.execution.runner import Runner
from paley.execution.state import RequestState
from paley.models.interface import Predictor
from paley.sampling.sampler import NO_TOKEN
from paley.scheduling.scheduler import Scheduler
from paley.scheduling.sequence import Chunk
from paley.speculation.config import SpeculativeConfig

Wanted = list[tuple[Chunk[RequestState], int]]  # a step's chunks that may guess, with the most guesses of each


class Drafter(ABC):
    runner: Runner | None = None  # of its own model
    paces_itself = False  # else the speculator pauses a request whose guesses are wrong

    @abstractmethod
    def propose(self, wanted: Wanted, scheduler: Scheduler) -> None:
        """Gives the chunks their drafts. It is called before every step."""

    def would_guess(self, sequence: RequestState) -> bool:
        return True

    def follow(self, chunks: list[Chunk[RequestState]]) -> None:  # noqa: B027 (most need only the tokens)
        """The served model has just run these."""

    def settle(self, chunks: list[Chunk[RequestState]]) -> None:  # noqa: B027
        """Their tokens have been taken."""


class OneAtATime(Drafter):
    def propose(self, wanted: Wanted, scheduler: Scheduler) -> None:
        for chunk, most in wanted:
            if count := scheduler.reserve_draft(chunk.sequence, most):
                scheduler.add_draft(chunk, self.draft(chunk.sequence, count))

    @abstractmethod
    def draft(self, sequence: RequestState, count: int) -> list[int]:
        """Up to `count` guesses. The sequence has pages for them."""


class PromptLookup(OneAtATime):
    """Guesses that the last few tokens go on as they did when last seen."""

    def __init__(self, config: SpeculativeConfig) -> None:
        self._lengths = range(config.prompt_lookup_max, config.prompt_lookup_min - 1, -1)

    def would_guess(self, sequence: RequestState) -> bool:
        return bool(self.draft(sequence, 1))

    def draft(self, sequence: RequestState, count: int) -> list[int]:
        text = sequence.drafts.text
        sequence.drafts.text = text = text + "".join(map(chr, sequence.tokens[len(text) :]))
        for length in self._lengths:
            if (found := text.rfind(text[-length:], 0, -1)) >= 0:
                # What reaches the end of the text is a loop, so it may go round again.
                return (sequence.tokens[found + length : found + length + count] * count)[:count]
        return []


class MultiTokenPrediction(OneAtATime):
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
        mirror = replace(sequence, tokens=list(sequence.tokens), sampling=sequence.sampling.guessing)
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
