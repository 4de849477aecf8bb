"""One HTTP/1.1 connection: what a client may leave undone, and for how long."""

import asyncio
import math
from http import HTTPStatus
from typing import Any

from paley_server.compat import Connection
from paley_server.options.config import HttpOptions

MAX_HEAD_BYTES = 1 << 20


class GuardedConnection(Connection):
    """Drops a client that sends no request or has stopped reading, which frees what was held for it."""

    def __init__(self, options: HttpOptions, reading_turn: asyncio.Lock, **settings: Any) -> None:
        super().__init__(reading_turn, **settings)
        self._options = options
        self._head_cutoff: asyncio.TimerHandle | None = None
        self._send_cutoff: asyncio.TimerHandle | None = None
        self._head_bytes = 0  # received since the last end of a head or piece of a body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for cutoff in filter(None, (self._head_cutoff, self._send_cutoff)):
            cutoff.cancel()

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            self.refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)
        elif not self.answering:
            self._expect_head()  # Any byte stops uvicorn's own timer for idle connections.

    def head_received(self) -> None:
        self._head_bytes = 0
        if self._head_cutoff:
            self._head_cutoff.cancel()
            self._head_cutoff = None

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def _expect_head(self) -> None:
        if self._head_cutoff is None:
            self._head_cutoff = self.loop.call_later(self._options.receive_timeout, self.transport.close)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_progress(math.inf)

    def _expect_progress(self, unsent_before: float) -> None:
        # A whole answer is one write, so writing can stay paused for long while the client reads on.
        if (unsent := self.transport.get_write_buffer_size()) < unsent_before:
            self._send_cutoff = self.loop.call_later(self._options.send_timeout, self._expect_progress, unsent)
        else:
            self.transport.abort()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._send_cutoff:
            self._send_cutoff.cancel()
