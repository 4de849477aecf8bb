"""The server's routes and engines with no socket, for `paley batch` and `paley chat`."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import httpx
from starlette.types import ASGIApp, Message

from paley.errors import LoadError, PaleyError
from paley_server.engines.group import EngineGroup
from paley_server.engines.process_client import start_engines
from paley_server.http.lifecycle import load_app
from paley_server.options.config import Setup
from paley_server.telemetry import logs

log = logging.getLogger("paley.server")

WATCH_SECONDS = 1


@asynccontextmanager
async def local_client(setup: Setup) -> AsyncIterator[httpx.AsyncClient]:
    """Raises `LoadError` if a model does not load. A request raises `PaleyError` once an engine has failed."""
    engines = EngineGroup(setup, start_engines(setup))
    async with AsyncExitStack() as stack:
        stack.push_async_callback(engines.close)
        try:
            app = await load_app(setup, *engines.clients)
        except Exception as error:
            raise LoadError(logs.explain(error)) from error
        stack.callback(asyncio.create_task(_watch(engines)).cancel)
        yield httpx.AsyncClient(transport=LocalTransport(app, engines), base_url="http://paley")


async def _watch(engines: EngineGroup) -> None:
    while not engines.check():
        await asyncio.sleep(WATCH_SECONDS)


class LocalTransport(httpx.AsyncBaseTransport):
    """httpx's own ASGITransport holds a reply back until it is whole."""

    def __init__(self, app: ASGIApp, engines: EngineGroup) -> None:
        self._app = app
        self._engines = engines

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        call = _Call(self._app, request, await request.aread())
        try:
            head = await call.sent.get()
            if failure := self._engines.check():
                raise PaleyError(failure)
            if head is None:
                raise PaleyError(f"{request.url.path} gave no reply.")
        except BaseException:
            await call.aclose()
            raise
        return httpx.Response(head["status"], headers=head["headers"], stream=call)


class _Call(httpx.AsyncByteStream):
    """One request's run through the app. Closing it ends the work, as a client that leaves does."""

    def __init__(self, app: ASGIApp, request: httpx.Request, body: bytes) -> None:
        self.sent: asyncio.Queue[Message | None] = asyncio.Queue()  # None once the app has returned
        self._task = asyncio.create_task(self._run(app, request, body))

    async def _run(self, app: ASGIApp, request: httpx.Request, body: bytes) -> None:
        scope = {
            "type": "http",
            "method": request.method,
            "path": request.url.path,
            "query_string": request.url.query,
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
        }
        received: asyncio.Queue[Message] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": body})
        try:
            await app(scope, received.get, self.sent.put)
        except Exception:  # The app has answered with a 500.
            log.exception("A request failed")
        finally:
            self.sent.put_nowait(None)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while message := await self.sent.get():
            yield message.get("body", b"")

    async def aclose(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
