"""From the URLs of a request's images to their bytes. Only the hosts that the operator names are ever contacted."""

import asyncio
import base64
from collections.abc import Collection, Sequence
from contextlib import suppress

import httpx

from paley.errors import InvalidRequest
from paley_server.protocol.limits import FETCH_SECONDS, MAX_FETCHED_BYTES, MAX_REDIRECTS


def read_urls(urls: Sequence[str], domains: Collection[str]) -> list[bytes]:
    """Call it outside the event loop."""
    remote = {url: _allowed(url, domains) for url in urls if not url.startswith("data:")}
    fetched = asyncio.run(_fetch_all(remote, domains)) if remote else {}
    return [fetched[url] if url in remote else _decode(url) for url in urls]


def _decode(url: str) -> bytes:
    head, _, payload = url.partition(",")
    if head.endswith(";base64"):
        with suppress(ValueError):
            return base64.b64decode(payload)
    raise _refusal("an image's data URL must be data:TYPE;base64,DATA, in valid base64")


def _allowed(text: str, domains: Collection[str]) -> httpx.URL:
    try:
        url = httpx.URL(text)
        host = url.host
    except (httpx.InvalidURL, ValueError):
        raise _refusal("an image's URL is malformed") from None
    if url.scheme not in ("http", "https"):
        raise _refusal("an image's URL must start with data:, http: or https:")
    if host not in map(str.lower, domains):
        raise _refusal(f"The host {host!r:.200} is not in --allowed-media-domains. Send the image as a data URL.")
    if (url.port or 0) not in range(2**16):
        raise _refusal("an image's URL has a port that is out of range")
    return url


async def _fetch_all(urls: dict[str, httpx.URL], domains: Collection[str]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    # Unpacked, a compressed body could be of any size.
    client = httpx.AsyncClient(timeout=None, headers={"Accept-Encoding": "identity"})
    try:
        async with client, asyncio.timeout(FETCH_SECONDS):
            for text, url in urls.items():
                files[text] = await _fetch(client, url, domains, MAX_FETCHED_BYTES - sum(map(len, files.values())))
    except TimeoutError:
        raise _refusal(f"the images were not fetched within {FETCH_SECONDS} seconds") from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:  # the last two are a redirect's
        raise _refusal(f"an image could not be fetched: {type(error).__name__}") from None
    return files


async def _fetch(client: httpx.AsyncClient, url: httpx.URL, domains: Collection[str], room: int) -> bytes:
    """A redirect's target is checked like any other URL, and its body is never read."""
    for _ in range(MAX_REDIRECTS + 1):
        async with client.stream("GET", url) as reply:
            if reply.next_request:
                url = _allowed(str(reply.next_request.url), domains)
                continue
            if reply.status_code != httpx.codes.OK:
                raise _refusal(f"{url.host} answered {reply.status_code} for an image")
            body = bytearray()
            async for piece in reply.aiter_raw():
                body += piece
                if len(body) > room:
                    raise _refusal(f"the images to fetch are over {MAX_FETCHED_BYTES} bytes")
            return bytes(body)
    raise _refusal(f"an image's URL has more than {MAX_REDIRECTS} redirects")


def _refusal(message: str) -> InvalidRequest:
    return InvalidRequest(message, "messages")
