import json
import shutil
import socket
from contextlib import contextmanager
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
TINY = ROOT / "tests/fixtures/bf16"
KEY = "open sesame"
# Minutes of work for the tiny model, unless something ends it.
ENDLESS = {"prompt": "The", "max_tokens": 19_000, "ignore_eos": True, "seed": 0}


def copy_model(folder, **config):
    shutil.copytree(TINY, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((TINY / "config.json").read_text()) | config))
    return folder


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


def events(lines):
    """The data of a stream's events, parsed, but for the closing "[DONE]"."""
    for line in lines:
        if line.startswith("data: "):
            yield "[DONE]" if line == "data: [DONE]" else json.loads(line[6:])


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
