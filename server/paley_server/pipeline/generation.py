"""The one internal request under every route, before it runs and while it does."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from itertools import product

from paley.errors import InvalidRequest, PaleyError
from paley.messages import Logprob, Request
from paley.params import SamplingParams
from paley_server.engines.client import OutputStream
from paley_server.pipeline.reader import Piece, Reader

TOKENS_PER_TURN = 64  # read before other requests get the event loop


class GenerationFailed(PaleyError):
    """The engine ended a request with an error."""


@dataclass(frozen=True)
class Job:
    """A request that has been checked in full."""

    prompts: list[list[int]]
    common: Request  # what every choice of every prompt has alike
    new_reader: Callable[[], Reader]
    truncated: bool = False  # whether part of an infill's code was left out
    build_grammar: Callable[[], str] | None = None  # the last check, which gives `common` its grammar

    @property
    def params(self) -> SamplingParams:
        return self.common.params

    def requests(self) -> list[Request]:
        """One for each choice, with the choice's index as its id."""
        params = self.params
        # Only a prompt's first choice scores it. The others can then take it from the prefix cache.
        unscored = replace(params, prompt_logprobs=None) if self.shares_scores else params
        return [
            replace(self.common, id=id, prompt=prompt, choice=choice, params=unscored if choice else params)
            for id, (prompt, choice) in enumerate(product(self.prompts, range(params.n)))
        ]

    @property
    def shares_scores(self) -> bool:
        return self.params.n > 1 and self.params.prompt_logprobs is not None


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

    def pieces(self, stream: OutputStream) -> AsyncIterator[Piece]:
        pieces = self._read(stream)
        return _share_scores(pieces, self.job.params.n) if self.job.shares_scores else pieces

    async def _read(self, stream: OutputStream) -> AsyncIterator[Piece]:
        in_a_row = 0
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
            in_a_row += max(1, len(piece.tokens))
            if in_a_row >= TOKENS_PER_TURN:  # outputs that are already there come without a wait
                in_a_row = 0
                await asyncio.sleep(0)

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


async def _share_scores(pieces: AsyncIterator[Piece], n: int) -> AsyncIterator[Piece]:
    """Gives every choice its prompt's scores. A choice that is ahead of the one which brings them has to wait."""
    scores: dict[int, list[Logprob] | None] = {}
    waiting: dict[int, list[Piece]] = defaultdict(list)
    async for piece in pieces:
        prompt, choice = divmod(piece.index, n)
        if piece.first and choice == 0:
            scores[prompt] = piece.prompt_logprobs
        waiting[prompt].append(piece)
        for ready in waiting.pop(prompt) if prompt in scores else ():
            if ready.first:
                ready.prompt_logprobs = scores[prompt]
            yield ready
