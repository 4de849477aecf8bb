"""The one internal request under every route, before it runs and while it does."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from itertools import product

from paley.errors import InvalidRequest, PaleyError
from paley.messages import Request
from paley.params import SamplingParams
from paley_server.engines.client import OutputStream
from paley_server.pipeline.reader import Piece, Reader


class GenerationFailed(PaleyError):
    """The engine ended a request with an error."""


@dataclass(frozen=True)
class Job:
    """A request that has been checked in full."""

    prompts: list[list[int]]
    common: Request  # what every choice of every prompt has alike
    new_reader: Callable[[], Reader]

    @property
    def params(self) -> SamplingParams:
        return self.common.params

    def requests(self) -> list[Request]:
        """One for each choice, with the choice's index as its id."""
        choices = enumerate(product(self.prompts, range(self.params.n)))
        return [replace(self.common, id=id, prompt=prompt, choice=choice) for id, (prompt, choice) in choices]


class Generation:
    """A job while it runs, with its running totals."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.readers = [job.new_reader() for _ in range(len(job.prompts) * job.params.n)]
        self.prompt_tokens = sum(map(len, job.prompts))
        self.cached_tokens = self.completion_tokens = 0
        self._queued = 0.0
        self._submitted = self._first = self._last = time.monotonic()

    @property
    def reasoning_tokens(self) -> int:
        return sum(reader.reasoning_tokens for reader in self.readers)

    async def pieces(self, stream: OutputStream) -> AsyncIterator[Piece]:
        async for output in stream:
            if isinstance(output.error, InvalidRequest):  # such as a grammar that proves too complex midway
                raise output.error
            if output.finish_reason in ("error", "abort"):
                raise GenerationFailed(str(output.error or "The engine gave up on the request."))
            piece = self.readers[output.id].read(output)
            if piece.finish_reason and not output.finish_reason:
                stream.abort(output.id)
            self.completion_tokens += len(piece.tokens)
            self._last = time.monotonic()
            if piece.first and output.id % self.job.params.n == 0:
                self.cached_tokens += output.cached_tokens
                self._queued = output.queued_seconds
                self._first = self._last
            yield piece
            if piece.prompt_logprobs:
                await asyncio.sleep(0)  # writing out a scored prompt takes a while: let others have a turn

    def timings(self) -> dict[str, float | None]:
        """vLLM's per-request metrics. They describe a request with one choice."""
        scheduled = self._submitted + self._queued
        gaps = self.completion_tokens - 1
        decoding = self._last - self._first
        running = self._last - scheduled
        return {
            "queue_time_ms": 1000 * self._queued,
            "time_to_first_token_ms": 1000 * (self._first - scheduled),
            "generation_time_ms": 1000 * decoding,
            "mean_itl_ms": 1000 * decoding / gaps if gaps > 0 else None,
            "tokens_per_second": self.completion_tokens / running if running > 0 else None,
        }
