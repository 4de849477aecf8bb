"""The listener and the gateway, around an application that echoes. Each test is a client on a raw socket."""

import asyncio
import re
from collections import Counter
from contextlib import asynccontextmanager

import pytest
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from paley.messages import Request as EngineRequest
from paley.params import SamplingParams
from paley_server.http.connection import GuardedConnection
from paley_server.http.gateway import Gateway
from paley_server.http.listener import HttpServer, listen
from paley_server.options.config import HttpOptions
from tests.server.engines.test_client import Recorder

H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"


class Echo:
    """A request to /hold is prepared until `prepared` is set, and then generates until `generated` is."""

    def __init__(self):
        self.client, self.reading = Recorder(100), []
        self.prepared, self.generated = asyncio.Event(), asyncio.Event()

    async def __call__(self, scope, receive, send):
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return
        self.reading.append(len(body))
        if scope["path"] == "/hold":
            await self.prepared.wait()
            self.client.submit([EngineRequest(0, [1], SamplingParams())])
            await self.generated.wait()
        await Response(body[:20])(scope, receive, send)

    async def send(self, data):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(data)
        self.writers.append(writer)
        return reader, writer


@asynccontextmanager
async def echoing(**settings):
    options, echo = HttpOptions(port=0, **settings), Echo()
    gateway, listener = Gateway(echo.client, options), listen(options)
    gateway.app, echo.port, echo.writers = echo, listener.getsockname()[1], []
    echo.gateway = gateway
    async with HttpServer(gateway, options).serving(listener), asyncio.timeout(60):
        yield echo
        for writer in echo.writers:
            writer.close()


def post(body, path="/", headers=""):
    return f"POST {path} HTTP/1.1\r\nHost: a\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


async def reply(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"content-length: (\d+)", head)
    return int(head[9:12]), await reader.readexactly(int(length[1]) if length else 0)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.mark.parametrize("cut", [0, 30, -5, -2])
def test_an_offer_to_upgrade_is_passed_over_and_keeps_its_body(cut):
    async def scenario():
        async with echoing() as echo:
            data = post(b"first", headers=H2C)
            reader, writer = await echo.send(data[:cut])
            await asyncio.sleep(0.01)
            chunked = f"POST / HTTP/1.1\r\n{H2C}Transfer-Encoding: chunked\r\n\r\n2\r\nse\r\n4\r\ncond\r\n0\r\n\r\n"
            writer.write(data[cut:] + chunked.encode() + post(b"", headers=H2C) + post(b"last"))
            assert [await reply(reader) for _ in range(4)] == [(200, b) for b in (b"first", b"second", b"", b"last")]

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("data", "status"),
    [(b"CONNECT a:1 HTTP/1.1\r\n\r\n", 405), (b"\x16\x03\x01", 400), (b"GET / HTTP/1.1\r\nA: " + b"a" * 2**20, 431)],
    ids=["tunnel", "tls", "vast head"],
)
def test_what_is_no_request_is_refused(data, status):
    async def scenario():
        async with echoing() as echo:
            reader, _ = await echo.send(data)
            assert (await reply(reader))[0] == status

    asyncio.run(scenario())


def test_a_client_that_sends_nothing_or_trickles_is_dropped_and_one_that_waits_is_not():
    async def trickle(reader, writer):
        ended = asyncio.create_task(reader.read())
        while not (await asyncio.wait([ended], timeout=0.05))[0]:
            writer.write(b"a")
        return b"" if ended.exception() else ended.result()

    async def scenario():
        async with echoing(receive_timeout=0.5) as echo:
            waiting, _ = await echo.send(post(b"slow", "/hold"))
            silent, _ = await echo.send(b"")
            stalled, _ = await echo.send(post(b"x" * 100)[:-1])
            used, writer = await echo.send(post(b"one"))
            assert await reply(used) == (200, b"one")
            writer.write(b"GET / HTTP/1.1\r\nA: ")
            head, _ = await asyncio.gather(trickle(used, writer), trickle(*await echo.send(post(b"x" * 9999)[:-9000])))
            assert (head, await silent.read(), (await reply(stalled))[0]) == (b"", b"", 408)
            echo.prepared.set()
            echo.generated.set()
            assert await reply(waiting) == (200, b"slow")

    asyncio.run(scenario())


def test_large_bodies_are_prepared_in_turn_and_hold_up_no_smaller_one():
    async def scenario():
        async with echoing(max_request_bytes=1_000_000, max_request_bytes_in_flight=3_500_000) as echo:
            await echo.send(post(b"x" * 1_000_000)[:-999_999])  # It states a length and sends next to nothing.
            large = []
            for count in (1, 2, 3):
                large.append((await echo.send(post(b"x" * 1_000_000, "/hold")))[0])
                await until(lambda count=count: echo.gateway._intake._held == count * 1_000_000)
            for size, status in ((10, 200), (200_000, 200), (1_000_000, 503)):
                assert (await reply((await echo.send(post(b"x" * size)))[0]))[0] == status
            assert echo.reading == [1_000_000, 10, 200_000]
            echo.prepared.set()
            await until(lambda: echo.client.pending == 3)  # A turn ends when generation starts.
            echo.generated.set()
            assert [(await reply(reader))[0] for reader in large] == [200] * 3
            assert (await reply((await echo.send(post(b"x" * 1_000_000)))[0]))[0] == 200

    asyncio.run(scenario())


@pytest.mark.parametrize(("limit", "status"), [(2_000_000, 200), (1000, 413)], ids=["taken", "refused"])
def test_a_pass_of_the_event_loop_reads_from_one_large_body(limit, status, monkeypatch):
    passes, reads, last_size = [0], Counter(), {}
    received = GuardedConnection.data_received

    def counted(connection, data):
        reads[passes[0]] += last_size.get(connection, 0) > 70_000
        last_size[connection] = len(data)
        received(connection, data)

    async def count_passes():
        while True:
            passes[0] += 1
            await asyncio.sleep(0)

    async def scenario():
        counting = asyncio.create_task(count_passes())
        async with echoing(max_request_bytes=limit) as echo:
            clients = await asyncio.gather(*(echo.send(post(b"x" * 2_000_000) + post(b"next")) for _ in range(8)))
            for reader, _ in clients:
                assert ((await reply(reader))[0], await reply(reader)) == (status, (200, b"next"))
        counting.cancel()

    monkeypatch.setattr(GuardedConnection, "data_received", counted)
    asyncio.run(scenario())
    assert reads.total() > 8
    assert max(reads.values()) == 1
