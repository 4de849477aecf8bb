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
from functools import partial
from typing import NoReturn

import uvloop
from starlette.types import ASGIApp

from paley.errors import PaleyError
from paley_server.engines import status
from paley_server.engines.client import EngineClient
from paley_server.http.gateway import Gateway
from paley_server.http.listener import HttpServer, listen, url
from paley_server.options.config import Setup
from paley_server.pipeline.detection import check_parser_names
from paley_server.telemetry import logs

log = logging.getLogger("paley.server")

POLL_SECONDS = 0.05
LAST_WORDS_SECONDS = 1.5  # how long /health reports a failed engine before the process ends


def serve(setup: Setup, notices: list[str], new_client: Callable[[Setup], EngineClient]) -> NoReturn:
    """Run the server, then end the process: with 0 after a signal, with 1 and one line after a failure."""
    logs.configure(setup.logs)
    for notice in notices:
        log.info("%s", notice)
    failed = False
    try:
        listener = listen(setup.http)
        uvloop.new_event_loop().run_until_complete(_Service(setup, new_client(setup)).run(listener))
    except Exception as error:
        log.error("%s", logs.explain(error))
        failed = True
    # An ordinary exit would wait for the thread that may still be fetching the tokenizer.
    os._exit(failed)


async def load_app(setup: Setup, client: EngineClient) -> ASGIApp:
    """The slow imports and the tokenizer load in a thread, beside the engine."""
    check_parser_names(setup.api)
    _, build = await asyncio.gather(client.start(), asyncio.to_thread(_prepare, setup))
    app = build(client)
    gc.freeze()  # A full collection that walked transformers would hold up every stream.
    return app


def _prepare(setup: Setup) -> Callable[[EngineClient], ASGIApp]:
    from paley.text.tokenizer import Tokenizer
    from paley_server.http.app import create_app

    return partial(create_app, tokenizer=Tokenizer.load(setup.engine, without_torch=True), settings=setup.api)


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
