"""Running a generation into an HTTP reply, streamed or whole, for as long as its client is there."""

import asyncio
import json
import logging
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from paley.errors import InvalidRequest
from paley_server.engines.client import EngineClient
from paley_server.pipeline.generation import Generation, GenerationFailed, Job
from paley_server.pipeline.parts import join
from paley_server.pipeline.reader import Piece

log = logging.getLogger("paley.api")

Json = dict[str, Any]
KEEP_ALIVE_SECONDS = 10.0
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the tokens back
]
OUR_FAULT = "The server failed while handling the request. Its log has the cause."

# ASCII only: some clients split a stream into lines at U+0085 and U+2028 too.
dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def typed_event(event: Json) -> str:
    return f"event: {event['type']}\ndata: {dumps(event)}\n\n"


class Writer(ABC):
    """How one API spells an answer. The methods that return text return server-sent events."""

    def __init__(self, job: Job) -> None:
        self.generation = Generation(job)

    def opening(self) -> str:
        return ""

    @abstractmethod
    def events(self, piece: Piece) -> str: ...

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def failure(self, message: str) -> str: ...

    @abstractmethod
    def choice(self, answer: Piece) -> Json:
        """One finished choice of an answer that is not streamed."""

    def whole(self, choices: list[Json]) -> Json:
        return choices[0]


class Reply(Response):
    """Submits when it is sent, so that whatever becomes of the connection, nothing is left running."""

    def __init__(self, client: EngineClient, writer: Writer, stream: bool | None) -> None:
        super().__init__()
        self._client = client
        self._writer = writer
        self._stream = stream
        self._spoke = False  # since the last look

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._writer.generation
        with self._client.submit(generation.job.requests()) as outputs:
            deliver = self._send_stream if self._stream else self._send_whole
            work = asyncio.ensure_future(deliver(generation.pieces(outputs), send))
            left = asyncio.ensure_future(_until_disconnect(receive))
            try:
                timeout = KEEP_ALIVE_SECONDS if self._stream else None
                while not (await asyncio.wait((work, left), timeout=timeout, return_when=asyncio.FIRST_COMPLETED))[0]:
                    if not self._spoke:
                        await _send_more(send, ": waiting\n\n")
                    self._spoke = False
                last = work.result() if work.done() else None
            finally:
                work.cancel()
                left.cancel()
        if last is not None:
            await send({"type": "http.response.body", "body": last})

    async def _send_stream(self, pieces: AsyncIterator[Piece], send: Send) -> bytes:
        """Sends all but the last bytes, and returns those."""
        writer = self._writer
        await send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
        try:
            if opening := writer.opening():
                await _send_more(send, opening)
            async for piece in pieces:
                if events := writer.events(piece):
                    self._spoke = True
                    await _send_more(send, events)
            return writer.closing().encode()
        except (GenerationFailed, InvalidRequest) as error:
            return writer.failure(str(error)).encode()
        except Exception:  # a stream that only stopped would pass for a finished one
            log.exception("A stream failed")
            return writer.failure(OUR_FAULT).encode()

    async def _send_whole(self, pieces: AsyncIterator[Piece], send: Send) -> bytes:
        """Sends the headers, and returns the body."""
        answers: dict[int, Piece] = {}
        choices: dict[int, Json] = {}
        async for piece in pieces:
            answer = answers.setdefault(piece.index, piece)
            if answer is not piece:
                answer.add(piece)
            if answer.finish_reason:
                answer.parts = join(answer.parts)
                choices[piece.index] = self._writer.choice(answers.pop(piece.index))
        body = dumps(self._writer.whole([choices[index] for index in sorted(choices)])).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        return body


async def _send_more(send: Send, events: str) -> None:
    await send({"type": "http.response.body", "body": events.encode(), "more_body": True})


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
