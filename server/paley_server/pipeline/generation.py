"""The one internal request under every route, and the one incremental path that its output takes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Literal

from paley.errors import InvalidRequest, PaleyError
from paley.messages import Logprob, Output, Request
from paley.params import SamplingParams
from paley.sampling.grammar import TOO_COMPLEX
from paley.text.detokenizer import TextStream
from paley_server.engines.client import OutputStream
from paley_server.pipeline.parts import Part, join
from paley_server.pipeline.reasoning import ReasoningSplitter
from paley_server.pipeline.tool_calls import CallParser

FinishReason = Literal["stop", "length", "tool_calls"]


class GenerationFailed(PaleyError):
    """The engine ended a request with an error."""


@dataclass(slots=True)
class Piece:
    """What some tokens added to one choice. A whole answer is the pieces of its choice, added up."""

    index: int
    first: bool
    parts: list[Part] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # of each token, in characters of generated text
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None
    stop: str | None = None  # the stop string that ended the choice

    def add(self, later: "Piece") -> None:
        self.parts += later.parts
        self.tokens += later.tokens
        self.offsets += later.offsets
        self.logprobs += later.logprobs
        self.finish_reason, self.stop = later.finish_reason, later.stop


class Reader:
    """Reads one choice: tokens to text, then reasoning apart, then stop strings, then tool calls."""

    def __init__(
        self, text: TextStream, reasoning: ReasoningSplitter | None = None, calls: CallParser | None = None
    ) -> None:
        self.text, self.reasoning, self._calls = text, reasoning, calls
        self.reasoning_tokens = 0
        self._characters = 0
        self._first = True

    def read(self, output: Output) -> Piece:
        """Sets the piece's finish reason as soon as the choice is over, which the engine may not know yet."""
        piece = Piece(output.id, self._first, prompt_logprobs=output.prompt_logprobs)
        self._first = over = False
        for token in output.tokens:
            text = self.text.decode(token)
            piece.tokens.append(token)
            piece.offsets.append(self._characters)
            self._characters += len(text)
            was_inside = self.reasoning and self.reasoning.inside
            piece.parts += self._parts(text)
            self.reasoning_tokens += bool(self.reasoning and (was_inside or self.reasoning.inside))
            if over := self.text.stop is not None or bool(self._calls and self._calls.done):
                break
        if output.logprobs:
            piece.logprobs = output.logprobs[: len(piece.tokens)]
        if over or output.finish_reason:
            at_limit = output.finish_reason == "length" and len(piece.tokens) == len(output.tokens)
            self._finish(piece, at_limit)
        if len(piece.parts) > 1:
            piece.parts = join(piece.parts)
        return piece

    def _parts(self, text: str, final: bool = False) -> list[Part]:
        parts = []
        if self.reasoning:
            reasoning, text = self.reasoning.split(text, final)
            if reasoning:
                parts.append(Part("reasoning", reasoning))
        if text := self.text.match(text, final):
            parts += self._calls.feed(text) if self._calls else [Part("text", text)]
        return parts

    def _finish(self, piece: Piece, at_limit: bool) -> None:
        piece.parts += self._parts(self.text.decoder.flush(), final=True)
        piece.stop = self.text.stop
        cut = at_limit and piece.stop is None
        piece.finish_reason = "length" if cut else "stop"
        if calls := self._calls:
            piece.parts += calls.flush(cut)
            if calls.calls and not calls.unfinished and not cut:
                piece.finish_reason = "tool_calls"


@dataclass(frozen=True)
class Job:
    """A request that has been checked in full."""

    prompts: list[list[int]]
    params: SamplingParams
    end_tokens: frozenset[int]
    new_reader: Callable[[], Reader]
    grammar: str | None = None
    cache_salt: str | None = None
    priority: int = 0

    def requests(self) -> list[Request]:
        """One for each choice, with the choice's index as its id."""
        n = self.params.n
        return [
            Request(
                number * n + choice,
                prompt,
                self.params,
                self.end_tokens,
                choice,
                self.cache_salt,
                self.priority,
                self.grammar,
            )
            for number, prompt in enumerate(self.prompts)
            for choice in range(n)
        ]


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
            if output.finish_reason in ("error", "abort"):
                if (output.error or "").startswith(TOO_COMPLEX):
                    raise InvalidRequest(f"{output.error}. Simplify the schema or pattern.")
                raise GenerationFailed(output.error or "The engine gave up on the request.")
            piece = self.readers[output.id].read(output)
            if piece.finish_reason and not output.finish_reason:
                stream.abort(output.id)
            self.completion_tokens += len(piece.tokens)
            self._last = time.monotonic()
            if piece.first and output.id % self.job.params.n == 0:
                self.cached_tokens += output.cached_tokens
                self._queued, self._first = output.queued_seconds, self._last
            yield piece
            if piece.prompt_logprobs:
                await asyncio.sleep(0)  # writing out a scored prompt takes a while: let others have a turn

    def timings(self) -> dict[str, float | None]:
        """vLLM's per-request metrics. They describe a request with one choice."""
        scheduled, gaps = self._submitted + self._queued, self.completion_tokens - 1
        decoding, running = self._last - self._first, self._last - scheduled
        return {
            "queue_time_ms": 1000 * self._queued,
            "time_to_first_token_ms": 1000 * (self._first - scheduled),
            "generation_time_ms": 1000 * decoding,
            "mean_itl_ms": 1000 * decoding / gaps if gaps > 0 else None,
            "tokens_per_second": self.completion_tokens / running if running > 0 else None,
        }
