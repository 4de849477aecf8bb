"""Running a generation into an HTTP reply, streamed or whole, for as long as its client is there."""

import asyncio
import logging
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from paley.errors import InvalidRequest
from paley_server.api.encoding import Json, dumps, dumps_in_slices
from paley_server.engines.client import EngineClient
from paley_server.pipeline.generation import Generation, GenerationFailed, Job
from paley_server.pipeline.parts import join
from paley_server.pipeline.reader import Piece
from paley_server.protocol.bodies import until_disconnect

log = logging.getLogger("paley.api")

T = TypeVar("T")
KEEP_ALIVE_SECONDS = 10.0
LONG_PIECE = 64  # tokens
LONG_BODY = 2**20  # bytes
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the tokens back
]
OUR_FAULT = "The server failed while handling the request. Its log has the cause."


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


class Writer(ABC):
    """How one API spells an answer. The methods that return text return server-sent events."""

    verbose = False  # whether a token, or the prompt, takes much writing

    def __init__(self, job: Job) -> None:
        self.generation = Generation(job)

    def encode(self, value: Any) -> str:
        return dumps_in_slices(value) if self.verbose else dumps(value)

    def keep_alive(self) -> str:
        return ": waiting\n\n"

    def opening(self) -> str:
        return ""

    @abstractmethod
    def events(self, piece: Piece) -> str: ...

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def failure(self, message: str, status: int) -> str: ...

    @abstractmethod
    def choice(self, answer: Piece) -> Json:
        """One finished choice of an answer that is not streamed."""

    def whole(self, choices: list[str]) -> list[str]:
        """The body in parts, given each choice as JSON."""
        return choices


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
            left = asyncio.ensure_future(until_disconnect(receive))
            try:
                timeout = KEEP_ALIVE_SECONDS if self._stream else None
                while not (await asyncio.wait((work, left), timeout=timeout, return_when=asyncio.FIRST_COMPLETED))[0]:
                    if not self._spoke:
                        await _send_more(send, self._writer.keep_alive())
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
                long = piece.first or len(piece.tokens) > LONG_PIECE
                if events := await self._write(writer.events, piece) if long else writer.events(piece):
                    self._spoke = True
                    await _send_more(send, events)
            return writer.closing().encode()
        except InvalidRequest as error:
            return writer.failure(str(error), 400).encode()
        except GenerationFailed as error:
            return writer.failure(str(error), 500).encode()
        except Exception:  # a stream that only stopped would pass for a finished one
            log.exception("A stream failed")
            return writer.failure(OUR_FAULT, 500).encode()

    async def _send_whole(self, pieces: AsyncIterator[Piece], send: Send) -> bytes:
        """Sends all but the last bytes, and returns those."""
        answers: dict[int, Piece] = {}
        choices: dict[int, str] = {}
        async for piece in pieces:
            answer = answers.setdefault(piece.index, piece)
            if answer is not piece:
                answer.add(piece)
            if answer.finish_reason:
                choices[piece.index] = await self._write(self._choice, answers.pop(piece.index))
        parts = await self._write(self._writer.whole, [choices[index] for index in sorted(choices)])
        length = sum(map(len, parts))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % length)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        *earlier, last = parts if length > LONG_BODY else ["".join(parts)]
        for part in earlier:
            await _send_more(send, part)
            await asyncio.sleep(0)
        return last.encode()

    def _choice(self, answer: Piece) -> str:
        answer.parts = join(answer.parts)
        return self._writer.encode(self._writer.choice(answer))

    async def _write(self, write: Callable[[Any], T], subject: Any) -> T:
        return await asyncio.to_thread(write, subject) if self._writer.verbose else write(subject)


async def _send_more(send: Send, events: str) -> None:
    await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
