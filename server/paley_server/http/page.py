"""Serves the page at `/`: the files in `static/`, which hold no data and so need no key."""

import html
from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import APIRouter, Response

STATIC = Path(__file__).with_name("static")
# The system's own table is not used, since some give scripts a type that browsers refuse to run.
ASSET_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
FILES = {
    "/": STATIC / "index.html",
    **{f"/page/{file.name}": file for file in STATIC.iterdir() if file.suffix in ASSET_TYPES},
}
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with the next, no string can become HTML
    "trusted-types 'none'",
)
HEADERS = {
    "content-security-policy": "; ".join(POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # so that an upgrade never mixes old modules with new
}


def router(root_path: str) -> APIRouter:
    # A proxy may serve the page at the prefix with no slash after it, where relative links would leave the prefix.
    root = html.escape(root_path.rstrip("/") or ".")
    routes = APIRouter(include_in_schema=False)
    for path, file in FILES.items():
        text = file.read_text(encoding="utf-8")
        if path == "/":
            text = text.replace("{root}", root)
        routes.add_api_route(path, _serving(text, ASSET_TYPES.get(file.suffix, "text/html")), methods=["GET", "HEAD"])
    return routes


def _serving(text: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def file() -> Response:
        return Response(text, headers=HEADERS, media_type=media_type)

    return file
