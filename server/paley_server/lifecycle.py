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
from dataclasses import dataclass
from typing import NoReturn

import uvloop
from starlette.types import ASGIApp

from paley.errors import PaleyError
from paley.options import EngineOptions
from paley_server import logs, status
from paley_server.client import MAX_QUEUED, EngineClient
from paley_server.gateway import Gateway
from paley_server.listener import HttpOptions, HttpServer, listen, url
from paley_server.process_client import ProcessClient
from paley_server.settings import ApiSettings

log = logging.getLogger("paley.server")

POLL_SECONDS = 0.05
LAST_WORDS_SECONDS = 1.5  # how long /health reports a failed engine before the process ends


@dataclass(frozen=True)
class ServiceOptions:
    max_num_queued_reqs: int = MAX_QUEUED
    stall_timeout: float = 300
    shutdown_timeout: float = 25  # within the 30 s that Kubernetes allows by default
    disable_log_stats: bool = False


@dataclass(frozen=True)
class Setup:
    """All that `paley serve` was told. Each field of each part is the flag of that name."""

    engine: EngineOptions
    api: ApiSettings
    http: HttpOptions
    service: ServiceOptions
    logs: logs.LogOptions


def serve(setup: Setup, notices: list[str]) -> NoReturn:
    """Run the server, then end the process: with 0 after a signal, with 1 and one line after a failure."""
    logs.configure(setup.logs)
    for notice in notices:
        log.info("%s", notice)
    failed = False
    try:
        listener = listen(setup.http)
        name, limit = setup.api.served_model_name[0], setup.service.max_num_queued_reqs
        client = ProcessClient(setup.engine, setup.logs, name, limit)
        uvloop.new_event_loop().run_until_complete(_Service(setup, client).run(listener))
    except Exception as error:
        log.error("%s", logs.explain(error))
        failed = True
    # An ordinary exit would wait for the thread that may still be fetching the tokenizer.
    os._exit(failed)


class _Service:
    def __init__(self, setup: Setup, client: EngineClient) -> None:
        self._setup, self._client = setup, client
        self._gateway = Gateway(client, setup.http.max_request_bytes, not setup.http.disable_uvicorn_access_log)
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
        _, make_app = await asyncio.gather(self._client.start(), asyncio.to_thread(self._prepare_app))
        self._gateway.app = make_app()
        gc.freeze()  # A full collection that walked transformers would hold up every stream.
        if not self._client.failure:
            self._client.state = "ready"
        status.log_choices(self._setup.api, self._client)
        log.info("Ready at %s/v1 after %.1f s", address, time.monotonic() - start)

    def _prepare_app(self) -> Callable[[], ASGIApp]:
        """The slow imports and the tokenizer, beside the engine's own load."""
        from paley.tokenizer import Tokenizer
        from paley_server import health
        from paley_server.app import create_app

        tokenizer = Tokenizer.load(self._setup.engine, without_torch=True)

        def make_app() -> ASGIApp:
            app = create_app(self._client, tokenizer, self._setup.api)
            app.include_router(health.router(self._client))
            return app

        return make_app

    async def _serve(self) -> None:
        client, service = self._client, self._setup.service
        line = None if service.disable_log_stats else status.StatusLine(client)
        deadline = None
        while not client.failure:
            if client.silent_seconds > service.stall_timeout:
                client.fail("stalled", f"The engine ended no step in {service.stall_timeout:g} s (--stall-timeout).")
                break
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
        await asyncio.sleep(LAST_WORDS_SECONDS)
        raise PaleyError(client.failure)
