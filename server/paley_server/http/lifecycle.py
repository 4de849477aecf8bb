"""A server's life: load, serve, then drain or fail."""

import asyncio
import gc
import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from importlib.util import find_spec
from typing import NoReturn

import uvloop
from starlette.types import ASGIApp

from paley.errors import PaleyError
from paley_server.engines import status
from paley_server.engines.client import EngineClient
from paley_server.engines.process_client import ProcessClient
from paley_server.http.gateway import Gateway
from paley_server.http.listener import HttpServer, listen, url
from paley_server.options.config import Setup
from paley_server.telemetry import logs

log = logging.getLogger("paley.server")

POLL_SECONDS = 0.05
LAST_WORDS_SECONDS = 1.5  # how long /health reports a failed engine before the process ends


def serve(setup: Setup, notices: list[str]) -> NoReturn:
    """Run the server, then end the process: with 0 after a signal, with 1 and one line after a failure."""
    logs.configure(setup.logs)
    for notice in notices:
        log.info("%s", notice)
    failed = False
    try:
        listener = listen(setup.http)
        uvloop.new_event_loop().run_until_complete(_Service(setup, _new_client(setup)).run(listener))
    except Exception as error:
        log.error("%s", logs.explain(error))
        failed = True
    # An ordinary exit would wait for the thread that may still be fetching the tokenizer.
    os._exit(failed)


def _new_client(setup: Setup) -> EngineClient:
    if setup.service.replicas == 1 and not setup.service.ray_address:
        return ProcessClient(setup)
    if not find_spec("ray"):
        raise PaleyError('--replicas and --ray-address need Ray: pip install "ray[serve]"')
    if not setup.service.ray_address:
        # Despite its name, this keeps a Ray on any system to loopback. Ray reads it when it is imported.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    from paley_server.replicas.cluster import ClusterClient

    return ClusterClient(setup)


async def load_app(setup: Setup, client: EngineClient) -> ASGIApp:
    """The slow imports and the tokenizer load in a thread, beside the engine."""

    def prepare() -> Callable[[], ASGIApp]:
        from paley.text.tokenizer import Tokenizer
        from paley_server.http import health
        from paley_server.http.app import create_app

        tokenizer = Tokenizer.load(setup.engine, without_torch=True)

        def finish() -> ASGIApp:
            app = create_app(client, tokenizer, setup.api)
            app.include_router(health.router(client))
            return app

        return finish

    _, finish = await asyncio.gather(client.start(), asyncio.to_thread(prepare))
    app = finish()
    gc.freeze()  # A full collection that walked transformers would hold up every stream.
    return app


class _Service:
    def __init__(self, setup: Setup, client: EngineClient) -> None:
        self._setup, self._client = setup, client
        self._gateway = Gateway(client, setup.http)
        self._signals = 0

    async def run(self, listener: socket.socket) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._count_signal)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._client.close)
            await stack.enter_async_context(HttpServer(self._gateway, self._setup.http).serving(listener))
            loading = asyncio.create_task(self._load(url(self._setup.http, listener)))
            stack.callback(loading.cancel)
            while not loading.done() and not self._signals:
                await asyncio.sleep(POLL_SECONDS)
            if loading.done():
                loading.result()
                await self._serve()

    def _count_signal(self) -> None:
        self._signals += 1

    async def _load(self, address: str) -> None:
        start = time.monotonic()
        log.info("Loading %s", self._setup.engine.model)
        self._gateway.app = await load_app(self._setup, self._client)
        status.log_choices(self._setup.api, self._client)
        log.info("Ready at %s/v1 after %.1f s", address, time.monotonic() - start)

    async def _serve(self) -> None:
        client, service = self._client, self._setup.service
        line = None if service.disable_log_stats else status.StatusLine(client)
        deadline = None
        while True:
            client.check_stall(service.stall_timeout)
            if client.failure:
                await asyncio.sleep(LAST_WORDS_SECONDS)
                raise PaleyError(client.failure)
            if self._signals and deadline is None:
                client.state, deadline = "draining", time.monotonic() + service.shutdown_timeout
                log.info("Stopping: %d open requests have %g s to end", client.pending, service.shutdown_timeout)
            if deadline is not None and (
                not self._gateway.open_requests or self._signals > 1 or time.monotonic() >= deadline
            ):
                client.end_all("The server shut down before the answer was complete.")
                return
            if line:
                line.tick()
            await asyncio.sleep(POLL_SECONDS)
