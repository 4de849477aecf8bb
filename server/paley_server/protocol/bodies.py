"""Reading a request's JSON, and saying in one sentence what is wrong with it."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from paley.errors import InvalidRequest
from paley_server.protocol.limits import MAX_JSON_ITEMS, MAX_NESTING

T = TypeVar("T", bound=BaseModel)
LARGE = 65536  # bytes of body that are worth a thread
# One at a time: each thread that wants the GIL makes the event loop wait longer for its own turn.
_READER = ThreadPoolExecutor(1, "paley-body")


def parse_json(text: str | bytes, subject: str, param: str | None = None) -> Any:
    """Refuses NaN, lone surrogates and deep nesting, which the standard library would let through."""
    if len(text) > MAX_JSON_ITEMS and (count := _count_items(text)) > MAX_JSON_ITEMS:
        raise InvalidRequest(f"{subject} has {count} objects, arrays and members; the limit is {MAX_JSON_ITEMS}", param)
    try:
        return from_json(text if isinstance(text, str) else text.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        cause = str(error).replace("recursion limit exceeded", f"it nests deeper than {MAX_NESTING} levels")
        raise InvalidRequest(f"{subject} is not valid JSON: {cause}", param) from None


def _count_items(text: str | bytes) -> int:
    """The parser holds the GIL to its end, and these take most of its time and memory. NumPy counts without it."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    signs = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    in_string = np.logical_xor.accumulate(signs == ord('"'))
    return sum(int(np.count_nonzero((signs == sign) & ~in_string)) for sign in b"{[:")


def validate(shape: type[T], fields: Any) -> T:
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        raise _explain(error.errors(), fields) from None


def _read(shape: type[T], body: bytes) -> T:
    fields = parse_json(body, "The request body")
    if not isinstance(fields, dict):
        raise InvalidRequest("The request body must be a JSON object.")
    return validate(shape, fields)


class _ReadRequest(Request):
    content: BaseModel

    async def json(self) -> BaseModel:
        return self.content


class JsonRoute(APIRoute):
    """Takes a body as JSON whatever its content type says: `curl -d` calls everything a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if "POST" not in (self.methods or ()):
            return handle
        shape = self.endpoint.__annotations__["request"]

        async def handle_json(request: Request) -> Response:
            headers = [(b"content-type", b"application/json"), *request.scope["headers"]]
            read = _ReadRequest({**request.scope, "headers": headers}, request.receive)
            body = await read.body()
            if len(body) > LARGE:
                read.content = await asyncio.get_running_loop().run_in_executor(_READER, _read, shape, body)
            else:
                read.content = _read(shape, body)
            return await _while_connected(handle(read), request.receive)

        return handle_json


async def until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _while_connected(route: Coroutine[Any, Any, Response], receive: Receive) -> Response:
    """A request may wait its turn for seconds of work, such as a grammar's, which nobody needs once its client left."""
    work = asyncio.ensure_future(route)
    left = asyncio.ensure_future(until_disconnect(receive))
    try:
        await asyncio.wait((work, left), return_when=asyncio.FIRST_COMPLETED)
    finally:
        left.cancel()
        work.cancel()
    if not work.done():
        await asyncio.gather(work, return_exceptions=True)
        raise ClientDisconnect
    return work.result()


def _explain(errors: Sequence[Mapping[str, Any]], fields: Any) -> InvalidRequest:
    """A union reports a failure for each of its forms. The one that got furthest is the form that was meant."""
    found = [(_path(error, fields), error) for error in errors]
    found = [(path, error) for path, error in found if path[:1] == found[0][0][:1]]
    wrong_kind = {
        error["loc"][:-1] for _, error in found if error["type"] == "literal_error" and error["loc"][-1] == "type"
    }
    meant = [
        (path, error) for path, error in found if not any(error["loc"][: len(form)] == form for form in wrong_kind)
    ]
    path, error = max(meant or found, key=lambda pair: (not pair[1]["type"].endswith("_type"), len(pair[0])))
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, InvalidRequest) and not path:
        return cause
    where = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in path).lstrip(".")
    problem = "it is not supported" if error["type"] == "none_required" else cause or error["msg"]
    return InvalidRequest(f"{where}: {problem}", str(path[0]) if path else None)


def _path(error: Mapping[str, Any], fields: Any) -> list[str | int]:
    """The steps of an error's location that are in the body, without the names of a union's forms."""
    path = []
    for step in error["loc"]:
        if (isinstance(fields, dict) and step in fields) or (isinstance(fields, list) and isinstance(step, int)):
            path.append(step)
            fields = fields[step]
    return [*path, error["loc"][-1]] if error["type"] == "missing" else path
