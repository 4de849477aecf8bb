"""Reading the input of a batch, in OpenAI's format."""

import codecs
import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paley.errors import InvalidRequest, PaleyError
from paley_server.protocol.bodies import parse_json

# The rest of such an id is a hash of the request, by which a later run sees that the input has changed.
OUR_IDS = "batch_req_paley_"
ROUTE = re.compile(r"(/[\w-]{1,64}){1,8}", re.ASCII)


@dataclass(slots=True)
class Line:
    number: int
    id: str
    custom_id: str | None
    url: str = ""
    body: Any = None
    problem: InvalidRequest | None = None  # why it cannot be sent


def read_lines(path: Path, model: str | None) -> list[Line]:
    """`model` is that of --model. Raises `PaleyError` only if no line can be sent."""
    try:
        texts = path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
    except OSError as error:
        raise PaleyError(f"Cannot read {path}: {error.strerror}.") from error
    first_uses: dict[str, int] = {}
    lines = [_line(number, text, model, first_uses) for number, text in enumerate(texts, 1) if text.strip()]
    if all(line.problem for line in lines):
        first = f" Line {lines[0].number}: {lines[0].problem}" if lines else ""
        raise PaleyError(f"{path} has no request that can be run: each line must be one, as JSON in UTF-8.{first}")
    return lines


def _line(number: int, text: bytes, model: str | None, first_uses: dict[str, int]) -> Line:
    line = Line(number, f"batch_req_line_{number}", None)
    try:
        fields = parse_json(text, "The line")
        if not isinstance(fields, dict):
            raise InvalidRequest("The line must be a JSON object")
        custom_id = fields.get("custom_id")
        if not isinstance(custom_id, str) or not custom_id:
            raise InvalidRequest("custom_id must be a string that is not empty")
        line.custom_id = custom_id
        if (first := first_uses.setdefault(custom_id, number)) != number:
            raise InvalidRequest(f"Line {first} has the same custom_id", code="duplicate_custom_id")
        _check(fields, model)
    except InvalidRequest as problem:
        line.problem = problem
        return line
    line.url = fields["url"]
    line.body = fields["body"]
    request = json.dumps([model, custom_id, line.url, line.body], sort_keys=True)
    line.id = OUR_IDS + hashlib.sha256(request.encode()).hexdigest()[:32]
    return line


def _check(fields: dict[str, Any], model: str | None) -> None:
    if fields.get("method", "POST") != "POST":
        raise InvalidRequest("method must be POST")
    if not isinstance(url := fields.get("url"), str) or not ROUTE.fullmatch(url):
        raise InvalidRequest("url must be a route, such as /v1/chat/completions")
    if not isinstance(body := fields.get("body"), dict):
        raise InvalidRequest("body must be a JSON object")
    if body.get("stream"):
        raise InvalidRequest("body.stream cannot be used in a batch")
    if not model and not (isinstance(body.get("model"), str) and body["model"]):
        raise InvalidRequest("body.model must name a model, unless --model does")
