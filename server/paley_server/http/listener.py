"""The listening socket, and uvicorn set up to serve it."""

import asyncio
import errno
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from paley.errors import PaleyError
from paley.hardware.host import allow_many_connections
from paley_server.http.connection import GuardedConnection
from paley_server.options.config import HttpOptions

BACKLOG = 4096
KEEP_ALIVE_SECONDS = 120  # longer than clients and load balancers keep an idle connection, so they close it first
FLUSH_SECONDS = 2  # at exit, for the last bytes of ended answers


def listen(options: HttpOptions) -> socket.socket:
    allow_many_connections()
    ipv6 = ":" in options.host
    try:
        return socket.create_server(
            (options.host, options.port),
            family=socket.AF_INET6 if ipv6 else socket.AF_INET,
            dualstack_ipv6=ipv6 and socket.has_dualstack_ipv6(),
            backlog=BACKLOG,
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PaleyError(f"Port {options.port} is already in use; choose another with --port.") from error
        raise PaleyError(f"Cannot listen on --host {options.host} --port {options.port}: {error.strerror}") from error


def url(options: HttpOptions, listener: socket.socket) -> str:
    host = f"[{options.host}]" if ":" in options.host else options.host
    return f"{'https' if options.ssl_certfile else 'http'}://{host}:{listener.getsockname()[1]}"


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, options: HttpOptions) -> None:
        if options.ssl_keyfile and not options.ssl_certfile:
            raise PaleyError("--ssl-keyfile needs --ssl-certfile")
        config = uvicorn.Config(
            app,
            http=partial(GuardedConnection, options, asyncio.Lock()),  # type: ignore[arg-type]  # it is only called
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            ssl_keyfile=options.ssl_keyfile,
            ssl_certfile=options.ssl_certfile,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=FLUSH_SECONDS,
        )
        try:
            config.load()
        except OSError as error:
            raise PaleyError(f"Cannot use --ssl-certfile and --ssl-keyfile: {error}") from error
        super().__init__(config)

    @asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        task = asyncio.create_task(self.serve([listener]))
        try:
            yield
        finally:
            self.should_exit = True
            await task

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave the signals alone: uvicorn would close the port at once, and a drain must still answer 503."""
        yield
