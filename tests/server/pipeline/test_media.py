"""Fetching images, from a server of this test's own."""

import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from paley.errors import InvalidRequest
from paley_server.pipeline import media

ALLOWED = ["127.0.0.1"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        _, kind, value = self.path.split("/", 2)
        self.send_response({"bytes": 200, "slow": 200, "to": 302, "loop": 307}.get(kind, 404))
        self.send_header("Location", unquote(value) if kind == "to" else self.path)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(b"x" * int(value) if kind == "bytes" else b"")
            for _ in range(100 * (kind == "slow")):
                self.wfile.write(b"x")
                time.sleep(0.05)

    def log_message(self, *_): ...


@pytest.fixture(scope="module")
def _site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def site(_site, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    _site.paths = []
    return _site


def refusal(urls, domains=ALLOWED):
    with pytest.raises(InvalidRequest) as caught:
        media.read_urls(urls, domains)
    return str(caught.value)


def test_allowed_urls_are_fetched_once_and_redirects_followed(site):
    urls = [f"{site.url}/bytes/3", "data:image/png;base64,aGk=", f"{site.url}/to/%2Fbytes%2F5", f"{site.url}/bytes/3"]
    assert media.read_urls(urls, ALLOWED) == [b"xxx", b"hi", b"xxxxx", b"xxx"]
    assert len(site.paths) == 3


def test_no_other_host_is_contacted(site):
    """`localhost` is this same server, by a name that is not allowed."""
    other = f"localhost:{site.server_port}/bytes/1"
    assert "--allowed-media-domains" in refusal([f"{site.url}/bytes/1"], domains=())
    for url in (f"http://{other}", f"http://127.0.0.1@{other}"):
        assert "'localhost' is not in --allowed-media-domains" in refusal([f"{site.url}/bytes/1", url])
    assert not site.paths
    assert "'localhost' is not in" in refusal([f"{site.url}/to/http:%2F%2F{other}"])
    assert len(site.paths) == 1


def test_limits(site, monkeypatch):
    monkeypatch.setattr(media, "MAX_FETCHED_BYTES", 1000)
    assert "over 1000 bytes" in refusal([f"{site.url}/bytes/600", f"{site.url}/bytes/401"])
    assert "more than 5 redirects" in refusal([f"{site.url}/loop/"])
    assert "answered 404" in refusal([f"{site.url}/gone/"])
    monkeypatch.setattr(media, "FETCH_SECONDS", 0.3)
    assert "within 0.3 seconds" in refusal([f"{site.url}/slow/"])


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("file:///no/such/image.png", "must start with data:"),
        ("", "must start with data:"),
        ("http://127.0.0.1:99999/", "port"),
        ("http://\n", "malformed"),
        ("data:image/png,text", "base64"),
        ("data:image/png;base64,a", "base64"),
    ],
)
def test_bad_urls(url, message):
    assert message in refusal([url])
