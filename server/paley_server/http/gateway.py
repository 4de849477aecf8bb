"""The outermost ASGI layer: request ids, the body limit, the access log, and 503 until there is an app."""

import logging
import re
import time
import uuid

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paley_server.engines.client import EngineClient, NotReady
from paley_server.http.auth import PROBES
from paley_server.options.config import HttpOptions
from paley_server.protocol.errors import error_response
from paley_server.telemetry import logs

log = logging.getLogger("paley.access")

PLAIN_ID = re.compile(rb"[!-~]{1,128}")
CLIENT_LEFT = 499  # nginx's status for a request whose client went away before the reply


class Gateway:
    def __init__(self, client: EngineClient, options: HttpOptions, sends_id: bool = True) -> None:
        """`sends_id` is off behind a proxy that adds the x-request-id header itself."""
        self.app: ASGIApp | None = None
        self.open_requests = 0
        self._client, self._sends_id = client, sends_id
        self._max_request_bytes = options.max_request_bytes
        self._access_log = not options.disable_uvicorn_access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        headers = dict(scope["headers"])
        given = headers.get(b"x-request-id", b"")
        request_id = given.decode() if PLAIN_ID.fullmatch(given) else uuid.uuid4().hex
        added = [(b"x-request-id", request_id.encode())] if self._sends_id else []
        exchange = _Exchange(scope, receive, send, added, self._max_request_bytes)
        token, start = logs.request_id.set(request_id), time.monotonic()
        self.open_requests += 1
        try:
            if self.app is None:
                await exchange.refuse(503, str(NotReady("loading")), NotReady.code)
            elif int(headers.get(b"content-length", 0)) > self._max_request_bytes:
                await exchange.refuse_body()
            else:
                await self.app(scope, exchange.receive, exchange.send)
        finally:
            self.open_requests -= 1
            self._record(scope, exchange.status or CLIENT_LEFT, time.monotonic() - start)
            logs.request_id.reset(token)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if path in PROBES:  # asked for every few seconds
            return
        # The route's pattern, not the path: clients must not be able to mint label values.
        self._client.metrics.http_requests.labels(getattr(scope.get("route"), "path", "other"), status).inc()
        if self._access_log:
            peer = scope["client"][0] if scope.get("client") else None
            fields = {"client": peer, "method": scope["method"], "path": path, "status": status, "seconds": seconds}
            log.info("%s %s %.200s %d %.3fs", *fields.values(), extra={"fields": fields})


class _Exchange:
    """The two ASGI channels of one request."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, added_headers: list, max_bytes: int) -> None:
        self.status: int | None = None
        self._scope, self._receive, self._send = scope, receive, send
        self._added_headers = added_headers
        self._max_bytes = max_bytes
        self._received = 0
        self._over = False  # nothing more can reach the client

    async def receive(self) -> Message:
        message = await self._receive()
        self._received += len(message.get("body", b""))
        # A chunked body states no length. To the app, one that grows too large is a client that left.
        if self._received > self._max_bytes and self.status is None:
            await self.refuse_body()
            message = {"type": "http.disconnect"}
        self._over |= message["type"] == "http.disconnect"
        return message

    async def send(self, message: Message) -> None:
        if self._over:
            return
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message = {**message, "headers": [*message.get("headers", ()), *self._added_headers]}
        await self._send(message)

    async def refuse_body(self) -> None:
        await self.refuse(413, f"The request body is larger than {self._max_bytes} bytes (--max-request-bytes).")

    async def refuse(self, status: int, message: str, code: str | None = None) -> None:
        await error_response(self._scope["path"], status, message, code)(self._scope, self._receive, self.send)
