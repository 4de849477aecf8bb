import asyncio
import socket
import time

from starlette.responses import Response

from paley_server.http.listener import HttpServer, listen
from paley_server.options.config import HttpOptions

SIZE = 2_000_000


def read_steadily(port):
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        connection.connect(("127.0.0.1", port))
        connection.sendall(b"GET / HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n")
        received = b""
        while data := connection.recv(16384):
            received += data
            time.sleep(0.01)
    return received.partition(b"\r\n\r\n")[2]


def test_a_reply_that_takes_longer_than_the_send_timeout_to_read_arrives_whole():
    async def download():
        options = HttpOptions(port=0, send_timeout=0.5)
        listener = listen(options)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 65536)
        async with HttpServer(Response(b"x" * SIZE), options).serving(listener):
            return await asyncio.to_thread(read_steadily, listener.getsockname()[1])

    assert len(asyncio.run(download())) == SIZE
