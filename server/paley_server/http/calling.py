"""Being the client of any OpenAI-compatible server."""

import json
from collections.abc import AsyncIterator
from typing import Any

import httpx

from paley.errors import PaleyError


class Failed(Exception):
    """The server refused a request, or did not finish its answer."""


def base_url(url: str) -> str:
    """The address that ends in /v1, from any that people paste."""
    root = (url if "://" in url else f"http://{url}").rstrip("/")
    root = root.removesuffix("/completions").removesuffix("/chat")
    return root if root.endswith("/v1") else f"{root}/v1"


def bearer(api_key: str | None) -> dict[str, str]:
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise PaleyError("--api-key has a character that is not printable ASCII.")
    return {"authorization": f"Bearer {api_key.strip()}"} if api_key else {}


async def first_model(client: httpx.AsyncClient, base: str, timeout: float, flag: str) -> str:
    """`flag` is the one by which the user could name a model instead."""
    url = f"{base}/models"
    try:
        reply = await client.get(url, timeout=timeout)
        if reply.status_code != 200:
            raise PaleyError(f"{url} answered {_describe(reply)}")
        return reply.json()["data"][0]["id"]
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise PaleyError(f"Cannot reach {url}: {str(error) or type(error).__name__}") from error
    except (ValueError, LookupError, TypeError) as error:
        raise PaleyError(f"{url} lists no model; name one with {flag}") from error


async def chunks(reply: httpx.Response) -> AsyncIterator[dict[str, Any]]:
    """Those of a streamed completion or chat. Raises `Failed` unless it comes to a proper end."""
    if reply.status_code != 200:
        await reply.aread()
        raise Failed(_describe(reply))
    finished = False
    async for line in _lines(reply):
        if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
            continue
        chunk = json.loads(data)
        if chunk.get("error"):
            raise Failed(f"error event: {_message(chunk)}")
        finished |= any(choice.get("finish_reason") for choice in chunk.get("choices") or ())
        yield chunk
    if not finished:
        raise Failed("the stream ended with no finish reason")


async def _lines(reply: httpx.Response) -> AsyncIterator[bytes]:
    """httpx's own `aiter_lines` also splits at U+2028 and its kin, which JSON strings may hold."""
    rest = b""
    async for data in reply.aiter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            yield line


def _describe(reply: httpx.Response) -> str:
    try:
        return f"HTTP {reply.status_code}: {_message(reply.json())}"
    except (ValueError, LookupError, TypeError):
        return f"HTTP {reply.status_code}: {reply.reason_phrase}"


def _message(body: dict[str, Any]) -> str:
    error = body["error"]
    return str(error.get("message", error) if isinstance(error, dict) else error)[:200]
