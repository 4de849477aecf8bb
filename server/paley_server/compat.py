"""Every use of another library's private parts. Each fails loudly if the library changes.

Tested with Ray 2.61 and uvicorn 0.58. Ray is optional, so it is imported where it is used.
"""

import asyncio
import re
from contextlib import AbstractContextManager
from http import HTTPStatus
from ipaddress import ip_address
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT, FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class _ReadingInTurns(FlowControl):
    """Connections that a large body has paused go on one in each pass of the event loop.

    Otherwise each pass would read from them all, and a small request takes many passes.
    """

    def __init__(self, transport: asyncio.Transport, turn: asyncio.Lock) -> None:
        super().__init__(transport)
        self._turn = turn
        self._waiting: asyncio.Task | None = None

    def pause_reading(self) -> None:
        super().pause_reading()
        if self._waiting:
            self._waiting.cancel()
            self._waiting = None

    def resume_reading(self) -> None:
        if self.read_paused and not self._waiting:
            self._waiting = asyncio.create_task(self._resume_in_turn())

    async def _resume_in_turn(self) -> None:
        async with self._turn:
            await asyncio.sleep(0)
        self._waiting = None
        if not self._transport.is_closing():
            super().resume_reading()


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP/1.1, which here answers an offer to upgrade as if it had not been made.

    Its parser takes what follows such a head for the new protocol, so the body would be lost. Java's HttpClient and
    `curl --http2` offer h2c with every request. Subclasses may also use `transport`, `loop` and `on_body`.
    """

    def __init__(self, reading_turn: asyncio.Lock, **settings: Any) -> None:
        """All the connections of a server share `reading_turn`."""
        super().__init__(**settings)
        self._reading_turn = reading_turn

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _ReadingInTurns(transport, self._reading_turn)

    @property
    def answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def head_received(self) -> None:
        """Called when a request's line and headers are complete."""

    def refuse(self, status: HTTPStatus) -> None:
        if not self.transport.is_closing() and not (self.answering and self.cycle.response_started):
            self.transport.write(b"HTTP/1.1 %d %s\r\nconnection: close\r\n\r\n" % (status, status.phrase.encode()))
        self.transport.close()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            while data:
                data = self._feed(data)
        except httptools.HttpParserError:
            self.refuse(HTTPStatus.BAD_REQUEST)

    def _feed(self, data: bytes) -> bytes:
        """Gives what is to be parsed again: a head without its offer, and all that followed it."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            if (method := self.parser.get_method()) != b"CONNECT":
                line = b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())
                headers = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own
                return b"\r\n".join([line, *headers, b"", data[offer.args[0] :]])
            self.refuse(HTTPStatus.METHOD_NOT_ALLOWED)
        return b""

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            self.head_received()
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        if not self.answering and len(body) >= HIGH_WATER_LIMIT:  # uvicorn drops the rest of a refused body unpaced
            self.flow.pause_reading()
            self.flow.resume_reading()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()


def without_api_server() -> AbstractContextManager:
    """Start Ray's head without the dashboard's process, which Serve does not need.

    Ray runs it even with the dashboard and usage reporting off, and it then asks the metadata addresses of
    three clouds which one it is on.
    """
    from unittest.mock import patch

    return patch("ray._private.node.Node.start_api_server")


def keep_replica_to_loopback() -> None:
    """Call this in a replica's constructor. Serve then opens a port on every interface, even on a loopback Ray."""
    from ray.serve._private import replica
    from ray.util import get_node_ip_address

    listen = replica.add_port_to_grpc_server
    if (node := ip_address(get_node_ip_address())).is_loopback:
        address = f"[{node}]:0" if node.version == 6 else f"{node}:0"
        replica.add_port_to_grpc_server = lambda server, _: listen(server, address)


def replica_load_errors(application: str) -> list[str]:
    """Serve passes a replica's exception on only as the text of its traceback."""
    from ray import serve

    status = serve.status().applications.get(application)  # absent if start-up was interrupted
    statuses = status.deployments.values() if status else ()
    return re.findall(r"paley\.errors\.LoadError: (.*)", "\n".join(one.message for one in statuses))


def delete_without_waiting(application: str) -> None:
    from ray import serve

    serve.delete(application, _blocking=False)
