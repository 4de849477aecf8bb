import json
import os
import shutil
import socket
from contextlib import contextmanager

import psutil
import pytest

from benchmarks.serving import ROOT as ROOT
from benchmarks.serving import TINY as TINY
from benchmarks.serving import copy_model as copy_model
from benchmarks.serving import events

KEY = "open sesame"
# Minutes of work for the tiny model, unless something ends it.
ENDLESS = {"prompt": "The", "max_tokens": 19_000, "ignore_eos": True, "seed": 0}


def program(name):
    if not shutil.which(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return name


def post(server, body, path="/v1/completions", receive_buffer=None):
    """Send a request, and return its socket with nothing read."""
    connection = socket.socket()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", server.port))
    content = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(content)}\r\n"
    connection.sendall(f"{head}Content-Type: application/json\r\n\r\n{content}".encode())
    return connection


@contextmanager
def streaming(server, **body):
    """The further events of a stream whose first has arrived."""
    with server.http.stream("POST", "/v1/completions", json={"stream": True, **body}) as reply:
        stream = events(reply.raise_for_status().iter_lines())
        assert next(stream)["choices"]
        yield stream


@contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_unharmed(server):
    assert server.complete(prompt="The", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
    server.wait_until_idle()
    assert "Traceback" not in server.log()
