"""The outermost ASGI layer: request ids, the body limits, the access log, and 503 until there is an app."""

import asyncio
import logging
import re
import time
import uuid

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paley_server.engines.client import EngineClient, NotReady, Overloaded, on_submit
from paley_server.http.auth import PROBES
from paley_server.http.intake import Claim, Intake
from paley_server.options.config import HttpOptions
from paley_server.protocol.errors import error_response
from paley_server.telemetry import logs

log = logging.getLogger("paley.access")

PLAIN_ID = re.compile(rb"[!-~]{1,128}")
CROWDED = "Too many large requests are open (--max-request-bytes-in-flight). Try again shortly."
STRIDE = 64 << 10  # bytes of body that must arrive within each --receive-timeout
CLIENT_LEFT = 499  # nginx's status for a request whose client went away before the reply


class Gateway:
    def __init__(self, client: EngineClient, options: HttpOptions, sends_id: bool = True) -> None:
        """`sends_id` is off behind a proxy that adds the x-request-id header itself."""
        self.app: ASGIApp | None = None
        self.open_requests = 0
        self._client = client
        self._options = options
        self._sends_id = sends_id
        self._intake = Intake(options)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        headers = dict(scope["headers"])
        given = headers.get(b"x-request-id", b"")
        request_id = given.decode() if PLAIN_ID.fullmatch(given) else uuid.uuid4().hex
        added = [(b"x-request-id", request_id.encode())] if self._sends_id else []
        claim = Claim(self._intake)
        exchange = _Exchange(scope, receive, send, added, self._options, claim)
        on_submit.set(claim.end_turn)
        token = logs.request_id.set(request_id)
        start = time.monotonic()
        self.open_requests += 1
        try:
            if self.app is None:
                await exchange.refuse(503, str(NotReady("loading")), NotReady.code)
            elif int(headers.get(b"content-length", 0)) > self._options.max_request_bytes:
                await exchange.refuse_body()
            else:
                await self.app(scope, exchange.receive, exchange.send)
        finally:
            self.open_requests -= 1
            claim.close()
            self._record(scope, exchange.status or CLIENT_LEFT, time.monotonic() - start)
            logs.request_id.reset(token)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if path in PROBES or (path, status) == ("/status", 200):  # asked for every few seconds
            return
        # The route's pattern, not the path: clients must not be able to mint label values.
        self._client.metrics.record_reply(getattr(scope.get("route"), "path", "other"), status)
        if not self._options.disable_uvicorn_access_log:
            peer = scope["client"][0] if scope.get("client") else None
            fields = {"client": peer, "method": scope["method"], "path": path, "status": status, "seconds": seconds}
            log.info("%s %s %.200s %d %.3fs", *fields.values(), extra={"fields": fields})


class _Exchange:
    """The two ASGI channels of one request."""

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, added_headers: list, options: HttpOptions, claim: Claim
    ) -> None:
        self.status: int | None = None
        self._scope, self._receive, self._send = scope, receive, send
        self._added_headers = added_headers
        self._options = options
        self._claim = claim
        self._body_taken = False
        self._over = False  # nothing more can reach the client

    async def receive(self) -> Message:
        """The body comes whole. To the app, a client whose body was refused is one that left."""
        if self._body_taken or self.status is not None:
            message = await self._receive()
        else:
            self._body_taken = True
            body = await self._body()
            message = {"type": "http.disconnect"} if body is None else {"type": "http.request", "body": body}
        self._over |= message["type"] == "http.disconnect"
        return message

    async def _body(self) -> bytes | None:
        body = bytearray()
        patience = self._options.receive_timeout
        try:
            async with asyncio.timeout(patience) as cutoff:
                while (message := await self._receive())["type"] == "http.request":
                    strides = len(body) // STRIDE
                    body += message.get("body", b"")
                    if len(body) > self._options.max_request_bytes:  # A chunked body states no length.
                        await self.refuse_body()
                        break
                    if not self._claim.grow(len(body)):
                        await self.refuse(503, CROWDED, Overloaded.code)
                        break
                    if not message.get("more_body"):
                        cutoff.reschedule(None)
                        await self._claim.wait_for_turn()
                        return bytes(body)
                    if len(body) // STRIDE > strides:
                        cutoff.reschedule(asyncio.get_running_loop().time() + patience)
        except TimeoutError:
            self._added_headers.append((b"connection", b"close"))
            await self.refuse(408, f"The request body stopped arriving for {patience:g} s (--receive-timeout).")
        return None

    async def send(self, message: Message) -> None:
        if self._over:
            return
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self._claim.end_turn()
            message = {**message, "headers": [*message.get("headers", ()), *self._added_headers]}
        await self._send(message)

    async def refuse_body(self) -> None:
        limit = self._options.max_request_bytes
        await self.refuse(413, f"The request body is larger than {limit} bytes (--max-request-bytes).")

    async def refuse(self, status: int, message: str, code: str | None = None) -> None:
        await error_response(self._scope["path"], status, message, code)(self._scope, self._receive, self.send)
