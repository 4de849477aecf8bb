"""The front end's view of an engine: admission, request ids and the way back for outputs.

    with client.submit(requests) as stream:  # raises before anything has started
        async for output in stream:
            ...

Everything here runs on the event loop's thread. A subclass supplies only the transport.
"""

import asyncio
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Literal, Self

from paley.errors import InvalidRequest, PaleyError
from paley.messages import EngineInfo, FinishReason, Output, Request, Stats
from paley_server.telemetry.logs import of_model
from paley_server.telemetry.metrics import Metrics, Progress, progress_of

State = Literal["loading", "ready", "draining", "stalled", "dead"]

# Called by `submit`, for the layer that limits how many requests are being prepared at once.
on_submit: ContextVar[Callable[[], None]] = ContextVar("on_submit", default=lambda: None)


class Unavailable(PaleyError):
    """A 503: the same request may succeed in a moment."""

    code: str


class Overloaded(Unavailable):
    code = "overloaded"


class NotReady(Unavailable):
    code = "not_ready"

    def __init__(self, state: State) -> None:
        super().__init__(f"The server is not ready: it is {state}.")


class OutputStream:
    """The outputs of one `submit`, under the caller's own ids. It ends when every request has ended.

    A failure of the engine arrives as an output with the finish reason "error". Outputs of a request that
    are still unread are merged, so a slow reader costs no more memory than its whole answer.
    Cancelling a pending `anext` loses nothing.
    """

    def __init__(self, client: "EngineClient") -> None:
        self._client = client
        self._live: dict[int, int] = {}  # the caller's id -> the engine's
        self._unread: dict[int, Output] = {}
        self._arrived = asyncio.Event()

    def abort(self, id: int, reason: FinishReason = "stop") -> None:
        """End one request, as for a stop string. Nothing more is yielded for it; `reason` goes to the metrics."""
        self._unread.pop(id, None)
        if (engine_id := self._live.pop(id, None)) is not None:
            self._client._abandon(engine_id, reason)
            self._arrived.set()

    def close(self) -> None:
        """Abort whatever is still running. Safe to call twice."""
        for id in list(self._live):
            self.abort(id, "abort")
        self._unread.clear()

    async def linger(self, seconds: float) -> None:
        """Let outputs merge for `seconds`, or until every request has ended."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._live:
                    self._arrived.clear()
                    await self._arrived.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        while not self._unread:
            if not self._live:
                raise StopAsyncIteration
            self._arrived.clear()
            await self._arrived.wait()
        return self._unread.pop(next(iter(self._unread)))

    def _put(self, output: Output) -> None:
        if output.finish_reason:
            del self._live[output.id]
        earlier = self._unread.setdefault(output.id, output)
        if earlier is not output:
            earlier.tokens = earlier.tokens + output.tokens
            if output.logprobs:
                earlier.logprobs = (earlier.logprobs or []) + output.logprobs
            earlier.finish_reason, earlier.error = output.finish_reason, output.error
        self._arrived.set()


@dataclass(slots=True)
class _Live:
    stream: OutputStream | None  # None once the caller has let go; the engine's last output is still to come
    caller_id: int
    progress: Progress


class EngineClient(ABC):
    info: EngineInfo  # set when loading ends, which is before the routes are built
    replicas = 1

    def __init__(self, model_name: str, max_queued: int, label: str | None = None) -> None:
        self._label = label
        self.state: State = "loading"
        self.failure: str | None = None
        self.stats = Stats()
        self.metrics = Metrics(model_name)
        self.max_queued = max_queued
        self._live: dict[int, _Live] = {}
        self._ids = itertools.count()
        self._groups = itertools.count(1)
        self._last_progress = time.monotonic()

    @abstractmethod
    async def start(self) -> None:
        """Return once the engine can generate, with `info` set and `state` "ready", or raise `PaleyError`."""

    @abstractmethod
    async def close(self) -> None:
        """End the engine, whatever state it is in."""

    @abstractmethod
    def _send(self, requests: list[Request]) -> None:
        """Hand requests over without waiting. Their outputs come back through `_deliver`."""

    @abstractmethod
    def _abort(self, id: int) -> None:
        """Ask for a request to end. Its last output still comes back through `_deliver`."""

    def submit(self, requests: Sequence[Request]) -> OutputStream:
        """Start all of `requests` or none. Their ids need only differ from one another: 0, 1, 2 will do."""
        self.check_room(len(requests))
        if not self._live:
            self._last_progress = time.monotonic()
        stream = OutputStream(self)
        # A replica gets a call's requests one at a time, and keeps the group that the front end gave them.
        group = next(self._groups)
        renamed = [replace(request, id=next(self._ids), group=request.group or group) for request in requests]
        for request, ours, progress in zip(requests, renamed, progress_of(requests), strict=True):
            stream._live[request.id] = ours.id
            self._live[ours.id] = _Live(stream, request.id, progress)
        self._send(renamed)
        on_submit.get()()
        return stream

    def check_room(self, count: int = 1) -> None:
        """Raise what `submit` would for `count` requests."""
        if self.state != "ready":
            raise NotReady(self.state)
        if count > self.max_queued:
            raise InvalidRequest(
                f"prompts times n makes {count} completions; the limit is {self.max_queued} (--max-num-queued-reqs)",
                "n",
            )
        if len(self._live) + count > self.max_queued:
            raise Overloaded(f"The queue is full at {self.max_queued} requests. Try again shortly.")

    @property
    def pending(self) -> int:
        """Requests that the engine has not yet ended."""
        return len(self._live)

    @property
    def load(self) -> Stats:
        """`stats`, in which a request that the engine has not yet seen, because a step is long, counts as waiting."""
        return replace(self.stats, waiting=max(self.pending - self.stats.running, 0))

    def check_stall(self, timeout: float) -> None:
        if self._live and time.monotonic() - self._last_progress > timeout:
            self.fail("stalled", f"The engine ended no step in {timeout:g} s (--stall-timeout).")

    def fail(self, state: State, message: str) -> None:
        """Give up on the engine for good."""
        if self.failure is None:
            self.state, self.failure = state, of_model(message, self._label)
            self.end_all(self.failure)

    def end_all(self, message: str) -> None:
        self._deliver([Output(id, finish_reason="error", error=message) for id in self._live])

    def _deliver(self, outputs: Iterable[Output]) -> None:
        self._last_progress = now = time.monotonic()
        for output in outputs:
            live = self._live.pop(output.id, None) if output.finish_reason else self._live.get(output.id)
            if live and live.stream:
                self.metrics.record(live.progress, output, now)
                output.id = live.caller_id
                live.stream._put(output)

    def _count_step(self, tokens: int) -> None:
        self.metrics.step_tokens.observe(tokens)

    def _abandon(self, id: int, reason: FinishReason) -> None:
        live = self._live[id]
        live.stream = None
        self.metrics.record_end(live.progress, reason, time.monotonic())
        self._abort(id)
