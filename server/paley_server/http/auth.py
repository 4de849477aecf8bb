"""`--api-key`: every route is closed unless it is a probe or one of the page's files."""

import hashlib
import hmac
from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from paley_server.http import page
from paley_server.protocol.errors import error_response

PROBES = ("/health", "/ping", "/metrics")
OPEN = {*PROBES, *page.FILES, ""}  # the last is --root-path alone, which leads to the page


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(key.encode()) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._admits(scope):
            await self._app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        refusal = error_response(scope["path"], 401, message, "invalid_api_key")
        refusal.headers["www-authenticate"] = "Bearer"
        await refusal(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        if scope["path"].removeprefix(scope.get("root_path", "")) in OPEN:
            return True
        headers = dict(scope["headers"])
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        offered = (bearer.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        return any(hmac.compare_digest(_digest(key), digest) for key in offered if key for digest in self._digests)


def _digest(key: bytes) -> bytes:
    """Digests have one length, so a comparison does not tell the key's."""
    return hashlib.sha256(key).digest()
