"""Error replies, in OpenAI's shape or, under /v1/messages, in Anthropic's."""

import re
from typing import Any

from starlette.responses import JSONResponse

from paley.errors import PaleyError

RETRY_AFTER = "2"
ANTHROPIC_PATH = re.compile(r"/v1/messages(/|$)")
ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


class UnknownModel(PaleyError):
    pass


def openai_error(status: int, message: str, code: str | None = None, param: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def anthropic_error(status: int, message: str) -> dict[str, Any]:
    kind = ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_response(
    path: str, status: int, message: str, code: str | None = None, param: str | None = None
) -> JSONResponse:
    anthropic = ANTHROPIC_PATH.search(path)
    body = anthropic_error(status, message) if anthropic else openai_error(status, message, code, param)
    return JSONResponse(body, status, {"retry-after": RETRY_AFTER} if status == 503 else None)
