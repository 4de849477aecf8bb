"""A server's life: load, serve, then drain or fail."""

import asyncio
import gc
import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from importlib import import_module
from typing import TYPE_CHECKING, NoReturn

import uvloop
from starlette.types import ASGIApp

from paley.errors import PaleyError
from paley.hardware import heap
from paley_server.engines import status
from paley_server.engines.client import EngineClient
from paley_server.engines.group import EngineGroup
from paley_server.http.gateway import Gateway
from paley_server.http.listener import HttpServer, listen, url
from paley_server.options.config import Setup
from paley_server.pipeline.detection import check_parser_names
from paley_server.telemetry import logs

if TYPE_CHECKING:
    from paley.text.tokenizer import Tokenizer

log = logging.getLogger("paley.server")

POLL_SECONDS = 0.05
LAST_WORDS_SECONDS = 1.5  # how long /health reports a failed engine before the process ends


def serve(setup: Setup, notices: list[str], new_clients: Callable[[Setup], Sequence[EngineClient]]) -> NoReturn:
    """Run the server, then end the process: with 0 after a signal, with 1 and one line after a failure."""
    logs.configure(setup.logs)
    for notice in notices:
        log.info("%s", notice)
    failed = False
    try:
        listener = listen(setup.http)
        uvloop.new_event_loop().run_until_complete(_Service(setup, new_clients(setup)).run(listener))
    except Exception as error:
        log.error("%s", logs.explain(error))
        failed = True
    # An ordinary exit would wait for the thread that may still be fetching the tokenizer.
    os._exit(failed)


async def load_app(setup: Setup, *clients: EngineClient) -> ASGIApp:
    """Takes a client for each model. The slow imports and the tokenizers load in a thread, beside the engines."""
    engines = EngineGroup(setup, clients)
    for model in setup.models:
        with logs.about(model.label):
            check_parser_names(model.api)
    _, tokenizers = await asyncio.gather(engines.start(), asyncio.to_thread(_prepare, setup))
    from paley_server.http.app import create_app
    from paley_server.pipeline.service import Service

    services = []
    for (model, client), tokenizer in zip(engines.members, tokenizers, strict=True):
        with logs.about(model.label):
            services.append(Service(client, tokenizer, model.api))
    app = create_app(*services)
    gc.freeze()  # A full collection that walked transformers would hold up every stream.
    return app


@heap.lasting()
def _prepare(setup: Setup) -> list["Tokenizer"]:
    from paley.text.tokenizer import Tokenizer

    import_module("paley_server.http.app")
    tokenizers = []
    for model in setup.models:
        with logs.about(model.label):
            tokenizers.append(Tokenizer.load(model.engine, without_torch=True))
    heap.trim()
    return tokenizers


class _Service:
    def __init__(self, setup: Setup, clients: Sequence[EngineClient]) -> None:
        self._setup = setup
        self._engines = EngineGroup(setup, clients)
        self._gateway = Gateway(clients[0], setup.http)
        self._signals = 0

    async def run(self, listener: socket.socket) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._count_signal)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._engines.close)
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
        log.info("Loading %s", ", ".join(model.engine.model for model in self._setup.models))
        self._gateway.app = await load_app(self._setup, *self._engines.clients)
        for model, client in self._engines.members:
            status.log_choices(model.api, client)
        log.info("Ready at %s/v1 after %.1f s", address, time.monotonic() - start)

    async def _serve(self) -> None:
        engines, service = self._engines, self._setup.service
        lines = [status.StatusLine(client, model.label) for model, client in engines.members]
        deadline = None
        while True:
            if failure := engines.check():
                await asyncio.sleep(LAST_WORDS_SECONDS)
                raise PaleyError(failure)
            if self._signals and deadline is None:
                engines.stop_admitting("draining")
                deadline = time.monotonic() + service.shutdown_timeout
                log.info("Stopping: %d open requests have %g s to end", engines.pending, service.shutdown_timeout)
            if deadline is not None and (
                not self._gateway.open_requests or self._signals > 1 or time.monotonic() >= deadline
            ):
                engines.end_all("The server shut down before the answer was complete.")
                return
            if not service.disable_log_stats:
                for line in lines:
                    line.tick()
            await asyncio.sleep(POLL_SECONDS)
